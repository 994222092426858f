"""The argmax of upsampled scores, computed at full resolution only along class boundaries.

An upsampled score is a convex combination of nearby cells. So where those cells agree on the argmax, it is
the pixel's too, and a class that scores below another in all of them cannot win.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import NUMPY_DEVICE, compute_argmax
from dgseg.inference.strips import compute_row_weights
from dgseg.media.images import Pixels
from dgseg.media.sizing import Size

Scores = NDArray[np.float32]

_BLOCK_SIDE = 16
"""The mask is resolved in square blocks of this many pixels a side."""
_MAX_SCORES_PER_CHUNK = 2**22
_MIN_SCALE = 2


def is_boundary_argmax_faster(coarse_size: Size, size: Size) -> bool:
    """Whether `compute_upsampled_argmax` is faster than upsampling all scores from `coarse_size`."""
    return all(side >= _MIN_SCALE * coarse_side for side, coarse_side in zip(size, coarse_size, strict=True))


def compute_upsampled_argmax(scores: Scores, input_size: Size, size: Size, align_corners: bool) -> Pixels:
    """The argmax of classes×h×w `scores` after `ScoreStrips.resize` with the same arguments."""
    (rows, row_weights), (columns, column_weights) = (
        _compute_block_taps(*sides, align_corners)
        for sides in zip(scores.shape[1:], input_size, size, strict=True)
    )
    labels = np.minimum(compute_argmax(scores), len(scores) - 1)[rows]  # NaN gives an index past the end
    lowest, highest = labels.min(0)[:, columns].min(1), labels.max(0)[:, columns].max(1)
    mask = lowest.repeat(_BLOCK_SIDE, 1).repeat(_BLOCK_SIDE, 0)
    blocks = mask.reshape(rows.shape[1], _BLOCK_SIDE, -1, _BLOCK_SIDE)
    boundary_blocks = np.argwhere(lowest != highest)
    chunk_length = _MAX_SCORES_PER_CHUNK // (len(scores) * _BLOCK_SIDE**2)
    for start in range(0, len(boundary_blocks), chunk_length):
        y, x = boundary_blocks[start : start + chunk_length].T
        cells = rows[:, None, y] * scores.shape[2] + columns[:, x]
        patches = scores.reshape(len(scores), -1).take(cells, axis=1)
        is_candidate = _find_candidates(patches, lowest[y, x], highest[y, x])
        blocks[y, :, x] = _resolve_blocks(patches, is_candidate, row_weights[y], column_weights[x])
    return np.ascontiguousarray(mask[: size[0], : size[1]])


@lru_cache(maxsize=16)
def _compute_block_taps(
    coarse_side: int, input_side: int, side: int, align_corners: bool
) -> tuple[NDArray[np.intp], Scores]:
    """Along one axis: the taps×blocks cells that each block reads, and their blocks×pixels×taps weights."""
    spans = compute_row_weights(coarse_side, input_side, side, align_corners, _BLOCK_SIDE, NUMPY_DEVICE)
    starts, stops = np.array([(cells.start, cells.stop) for cells, _ in spans]).T
    tap_count = int((stops - starts).max())
    weights = np.zeros((len(spans), _BLOCK_SIDE, tap_count), np.float32)
    for padded_weights, (_, block_weights) in zip(weights, spans, strict=True):
        padded_weights[: len(block_weights), : block_weights.shape[1]] = block_weights
    return np.minimum(starts + np.arange(tap_count)[:, None], stops - 1), weights


def _find_candidates(patches: Scores, first_class: Pixels, second_class: Pixels) -> NDArray[np.bool_]:
    """classes×blocks: which classes may win somewhere in each of the classes×taps×taps×blocks `patches`.

    A class cannot win if it is everywhere below `first_class`, below `second_class`, or below their mean.
    """
    indices = np.arange(patches.shape[-1])
    first, second = (
        np.ascontiguousarray(np.moveaxis(patches[classes, :, :, indices], 0, -1))
        for classes in (first_class, second_class)
    )
    is_dominated = [(patches < bound).all((1, 2)) for bound in (first, second, first / 2 + second / 2)]
    return ~np.any(is_dominated, 0)


def _resolve_blocks(
    patches: Scores, is_candidate: NDArray[np.bool_], row_weights: Scores, column_weights: Scores
) -> NDArray[Any]:
    """blocks×pixels×pixels: the argmax of the upsampled candidates. Equal counts of them form a batch."""
    labels = np.empty((len(row_weights), _BLOCK_SIDE, _BLOCK_SIDE), np.uint8)
    candidate_counts = is_candidate.sum(0)
    for count in np.flatnonzero(np.bincount(candidate_counts)):
        indices = np.flatnonzero(candidate_counts == count)
        classes = np.nonzero(is_candidate[:, indices].T)[1].reshape(-1, count).T
        scores = row_weights[indices] @ patches[classes, :, :, indices] @ column_weights[indices].mT
        ranks = (255 - classes).astype(np.uint8)[..., None, None]  # the first of equal scores wins
        labels[indices] = 255 - ((scores == scores.max(0)).view(np.uint8) * ranks).max(0)
    return labels
