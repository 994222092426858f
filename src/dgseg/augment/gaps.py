"""Morphological closing of the gaps that rendered labels have, and that human annotations do not.

A simulator labels the sky between twigs and the road behind railings. Real datasets assign those pixels to
the tree and the fence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.augment.geometry import CropWindow
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.rle import count_values
from dgseg.data.stats import DatasetStats
from dgseg.media.images import Pixels

_MIN_BACKGROUND_FREQUENCY = 0.05
"""A class with a lower pixel frequency is more likely an occluding object, such as a pole."""
_RENDERED_SPECKLE_THRESHOLD = 15
"""The measured `speckle` is at most 4 for human annotations, and at least 39 for simulated trees."""
_MIN_BOUNDARY_LENGTH = 1000
"""The minimum denominator of `speckle`, so that a few stray pixels of a rare class have no effect."""
_MAX_LABEL_COUNT, _SAMPLE_PIXELS = 32, 8_000_000


@dataclass(frozen=True)
class GapCloser:
    closed_classes: tuple[int, ...] = ()
    """The classes that fill their gaps. Where they interleave, the later one wins."""
    protected_classes: tuple[int, ...] = ()
    """The classes whose pixels are never overwritten, like ignored pixels."""

    @classmethod
    def from_source(
        cls, names: Sequence[str], classes: Sequence[str], pixel_counts: NDArray[np.int64]
    ) -> Self:
        """Close the gaps of those source `classes` that are in `names`. `pixel_counts` is per class."""
        is_named = build_class_lut(classes, names)[: len(classes)] != IGNORE_INDEX
        is_rare = pixel_counts < _MIN_BACKGROUND_FREQUENCY * pixel_counts.sum()
        descending_order = np.argsort(-pixel_counts, kind="stable")
        return cls(
            tuple(descending_order[is_named[descending_order]].tolist()),
            tuple(np.flatnonzero(is_rare & ~is_named).tolist()),
        )

    def close_gaps(self, label: Pixels, window: CropWindow, gap: int) -> Pixels:
        """Return a `window` of the H×W `label`, with gaps of up to `gap` pixels filled.

        An odd `gap` is rounded up.
        """
        margin, crop = gap + gap % 2, label[window]
        if not (margin and self.closed_classes):
            return crop
        (top, left), (height, width) = (axis_slice.start for axis_slice in window), crop.shape
        padded = np.pad(label, margin, constant_values=IGNORE_INDEX)
        context = np.ascontiguousarray(
            padded[top : top + height + 2 * margin, left : left + width + 2 * margin]
        )
        closed, counts, kernel = crop.copy(), count_values(context), np.ones((margin + 1,) * 2, np.uint8)
        for index in self.closed_classes:
            if not counts[index]:
                continue
            filled = cv2.morphologyEx((context == index).view(np.uint8), cv2.MORPH_CLOSE, kernel)
            np.copyto(closed, np.uint8(index), where=filled[margin:-margin, margin:-margin].view(bool))
        np.copyto(closed, crop, where=np.isin(crop, (*self.protected_classes, IGNORE_INDEX), kind="table"))
        return closed


def find_gap_classes(stats: DatasetStats, names: Sequence[str], width: float) -> tuple[str, ...]:
    """Return the source's classes among `names` if its labels are rendered, and otherwise none.

    `width` is `augment.close_gaps`. The class with the highest `speckle` decides for all, since a class such
    as bicycle is too rare to measure.
    """
    classes = stats.dataset.classes
    class_indices = np.flatnonzero(
        (build_class_lut(classes, names)[: len(classes)] != IGNORE_INDEX) & (stats.pixel_counts > 0)
    ).tolist()
    if width and class_indices and max(speckle(stats, class_indices)) >= _RENDERED_SPECKLE_THRESHOLD:
        return tuple(classes[index] for index in class_indices)
    return ()


def speckle(stats: DatasetStats, indices: list[int]) -> list[float]:
    """For each class in `indices`, the holes and islands of at most 2 pixels per 1,000 boundary pixels.

    It is measured on a sample of the labels. Rendered twigs and wires that are thinner than a pixel produce
    such specks, and polygon annotations do not. The narrow space between separate tree crowns counts as
    boundary, even where closing would fill it.
    """
    pair_indices = [
        index for index, pair_stats in enumerate(stats.pair_stats) if pair_stats.pixel_counts[indices].any()
    ]
    area = np.mean([np.prod(stats.pair_stats[index].size) for index in pair_indices])
    label_count = min(len(pair_indices), _MAX_LABEL_COUNT, max(2, int(_SAMPLE_PIXELS / area)))
    speck_counts, boundary_lengths = np.zeros((2, len(indices)))
    for step in range(label_count):
        pair_index = pair_indices[(2 * step + 1) * len(pair_indices) // (2 * label_count)]
        label = stats.dataset.read_label(stats.dataset.pairs[pair_index])
        for position in np.flatnonzero(stats.pair_stats[pair_index].pixel_counts[indices]):
            mask = label == indices[position]
            rows = mask[max(0, mask.any(axis=1).argmax() - 1) :][: _SAMPLE_PIXELS // 2 // mask.shape[1] + 1]
            boundary_lengths[position] += np.count_nonzero(np.diff(rows, axis=0)) + np.count_nonzero(
                np.diff(rows, axis=1)
            )
            for region_mask in (rows, ~rows):
                regions = cv2.connectedComponentsWithStats(region_mask.view(np.uint8), connectivity=8)[2]
                speck_counts[position] += np.count_nonzero(regions[1:, cv2.CC_STAT_AREA] <= 2)
    return (1000 * speck_counts / np.maximum(boundary_lengths, _MIN_BOUNDARY_LENGTH)).tolist()
