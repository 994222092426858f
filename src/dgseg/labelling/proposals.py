"""Turning a click into full-resolution regions: SAM's masks, and the regions of the current prediction."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.labelling.caching import Arrays
from dgseg.labelling.records import BoolMask, Proposal
from dgseg.labelling.sam import RegionModel
from dgseg.media.images import Pixels

_LOGIT_SCALE = 8
"""Logits are upsampled as bytes, `128 + 8 * logit`, which is several times faster."""
_MIN_RELATIVE_AREA = 0.02
"""Parts of a SAM mask with less than this fraction of its largest part's area are noise."""
_DUPLICATE_IOU = 0.98


def propose_sam_regions(
    model: RegionModel,
    embedding: Arrays,
    points: NDArray[np.intp],
    is_positive: NDArray[np.bool_],
    size: tuple[int, int],
) -> list[Proposal]:
    """Masks that agree with more of the N×2 (x, y) `points` come first, and then those with higher scores."""
    all_logits, scores = model.decode(embedding, (points + 0.5) / size[::-1], is_positive)
    ranked = []
    for logits, score in zip(all_logits, scores.tolist(), strict=True):
        cells = ((points + 0.5) / size[::-1] * logits.shape[::-1]).astype(int)
        levels = np.clip(128 + _LOGIT_SCALE * _remove_specks(logits, cells[is_positive]), 0, 255)
        mask = cv2.resize(levels.astype(np.uint8), size[::-1], interpolation=cv2.INTER_LINEAR) >= 128
        if mask.any():
            agreement = int((mask[points[:, 1], points[:, 0]] == is_positive).sum())
            ranked.append((agreement, _crop_mask(mask, Proposal("sam", score, (0, 0, 0, 0), mask, size))))
    return [proposal for _, proposal in sorted(ranked, key=lambda item: (-item[0], -item[1].score))]


def iter_model_regions(
    mask: Pixels, points: NDArray[np.intp], sam_proposals: list[Proposal]
) -> Iterator[Proposal]:
    """The parts of `sam_proposals` that have the classes at `points`, and the connected regions there.

    The former correct a mislabelled object without covering what is correctly labelled in front of it.
    """
    size, indices = (len(mask), mask.shape[1]), set(mask[points[:, 1], points[:, 0]].tolist())
    if indices == {IGNORE_INDEX}:
        return
    lut = np.isin(np.arange(256), list(indices)).astype(np.uint8)
    has_class = np.asarray(cv2.LUT(mask, lut))
    for proposal in sam_proposals:
        if (crop := proposal.crop & has_class[proposal.window].view(bool)).any():
            yield _crop_mask(crop, replace(proposal, source="model"))
    for x, y in points.tolist():
        cv2.floodFill(has_class, None, (x, y), (2,), flags=8)
    yield _crop_mask(has_class == 2, Proposal("model", 0.0, (0, 0, 0, 0), has_class.view(bool), size))


def remove_duplicates(proposals: list[Proposal]) -> list[Proposal]:
    distinct: list[Proposal] = []
    for proposal in proposals:
        if all(_compute_iou(proposal, other) < _DUPLICATE_IOU for other in distinct):
            distinct.append(proposal)
    return distinct


def _remove_specks(logits: NDArray[np.float32], cells: NDArray[np.intp]) -> NDArray[np.float32]:
    """Small parts are kept only if they contain one of the (x, y) `cells`."""
    _, parts, stats, _ = cv2.connectedComponentsWithStats((logits > 0).view(np.uint8))
    areas = stats[:, cv2.CC_STAT_AREA]
    is_speck = areas < _MIN_RELATIVE_AREA * areas[1:].max(initial=0)
    is_speck[[0, *parts[cells[:, 1], cells[:, 0]]]] = False
    return np.where(is_speck[np.asarray(parts, np.intp)], -logits, logits)


def _crop_mask(mask: BoolMask, template: Proposal) -> Proposal:
    """`template` with the non-empty `mask`, whose top left corner is that of `template.box`."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    left, top = template.box[0] + x, template.box[1] + y
    crop = mask[y : y + height, x : x + width].copy()
    return replace(template, box=(left, top, left + width, top + height), crop=crop)


def _compute_iou(first: Proposal, second: Proposal) -> float:
    low = np.maximum(first.box[:2], second.box[:2])
    high = np.maximum(np.minimum(first.box[2:], second.box[2:]), low)
    crops = []
    for proposal in (first, second):
        (left, top), (right, bottom) = low - proposal.box[:2], high - proposal.box[:2]
        crops.append(proposal.crop[top:bottom, left:right])
    intersection = np.count_nonzero(crops[0] & crops[1])
    return float(intersection / (np.count_nonzero(first.crop) + np.count_nonzero(second.crop) - intersection))
