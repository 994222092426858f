"""Intersection over union as the Cityscapes benchmark defines it."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.media.images import Pixels

_MAX_EXACT_FLOAT32_COUNT = 2**24
"""OpenCV returns histogram counts as float32."""


def compute_joint_histogram(first: Pixels, second: Pixels) -> NDArray[np.int64]:
    """256×256: the number of pixels with each pair of values in two H×W arrays."""
    counts, flat = np.zeros((256, 256), np.int64), (first.reshape(1, -1), second.reshape(1, -1))
    for start in range(0, first.size, _MAX_EXACT_FLOAT32_COUNT):
        chunks = [array[:, start : start + _MAX_EXACT_FLOAT32_COUNT] for array in flat]
        counts += cv2.calcHist(chunks, [0, 1], None, [256, 256], [0, 256, 0, 256]).astype(np.int64)
    return counts


def compute_intersection_union(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """2×classes: each class's intersection and union, from `ConfusionMatrix.counts`."""
    intersections = counts.diagonal()
    return np.stack([intersections, counts.sum(1) + counts.sum(0)[:-1] - intersections])


class ConfusionMatrix:
    """Pixel counts over a dataset, with a row for each true class and a column for each predicted one.

    An extra last column counts predictions of classes that the dataset does not have. They are false
    negatives for the true class, and false positives for none.
    """

    def __init__(self, class_count: int) -> None:
        self.counts = np.zeros((class_count, class_count + 1), np.int64)

    def add(self, label: Pixels, prediction: Pixels) -> NDArray[np.int64]:
        """Count two H×W masks, and return their `compute_intersection_union`. Ignored pixels are skipped."""
        class_count = len(self.counts)
        counts = compute_joint_histogram(label, prediction)[:class_count]
        image_counts = np.column_stack([counts[:, :class_count], counts[:, class_count:].sum(1)])
        self.counts += image_counts
        return compute_intersection_union(image_counts)

    def compute_iou(self) -> list[float | None]:
        """A percentage for each class, or None for one that is neither present nor predicted."""
        pairs = compute_intersection_union(self.counts).T.tolist()
        return [100 * intersection / union if union else None for intersection, union in pairs]
