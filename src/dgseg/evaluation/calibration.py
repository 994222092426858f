"""Calibration of per-pixel confidence, and rank correlation of per-image trust, against the labels."""

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.evaluation.confusion import compute_joint_histogram
from dgseg.media.images import Pixels

_BIN_COUNT = 15
_CONFIDENCE_LEVELS = np.arange(256)
_MIN_RANKED_IMAGE_COUNT = 3


class CalibrationAccumulator:
    def __init__(self, image_count: int) -> None:
        self.counts = np.zeros((2, 256), np.int64)
        """2×256: the number of incorrect and of correct pixels at each confidence level."""
        self.image_stats = np.zeros((image_count, 3))
        """images×3: each image's incorrect pixel count, correct pixel count and trust."""

    def add(self, index: int, label: Pixels, prediction: Pixels, confidence: Pixels, trust: float) -> None:
        """`label`, `prediction` and `confidence` (0 to 255) are H×W. Ignored pixels are not counted."""
        outcome = (label == prediction).view(np.uint8) | (label == IGNORE_INDEX).view(np.uint8) * np.uint8(2)
        counts = compute_joint_histogram(outcome, confidence)[:2]
        self.counts += counts
        self.image_stats[index] = *counts.sum(1), trust

    def compute_bins(self) -> list[tuple[float, float, float]]:
        """The pixel fraction, confidence and accuracy, in percent, of each non-empty one of 15 equal bins."""
        bin_indices = np.minimum(_CONFIDENCE_LEVELS * _BIN_COUNT // 255, _BIN_COUNT - 1)
        pixel_counts = self.counts.sum(0)
        sums = (
            np.bincount(bin_indices, weights).tolist()
            for weights in (pixel_counts, pixel_counts * _CONFIDENCE_LEVELS / 255, self.counts[1])
        )
        return [
            (100 * count / int(pixel_counts.sum()), 100 * confidence / count, 100 * correct / count)
            for count, confidence, correct in zip(*sums, strict=True)
            if count
        ]

    def compute_ece(self) -> float:
        """The expected calibration error (Guo et al., 2017), in points."""
        return sum(
            percent / 100 * abs(confidence - accuracy)
            for percent, confidence, accuracy in self.compute_bins()
        )

    def compute_image_scores(self) -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.float64]]:
        """The indices of the images with labelled pixels, their accuracy in percent, and their trust."""
        indices = np.flatnonzero(self.image_stats[:, :2].sum(1))
        incorrect, correct, trust = self.image_stats[indices].T
        return indices, 100 * correct / (incorrect + correct), trust

    def compute_rank_correlation(self) -> float | None:
        """Spearman's correlation between trust and accuracy. None for too few images or constant values."""
        indices, accuracy, trust = self.compute_image_scores()
        if len(indices) < _MIN_RANKED_IMAGE_COUNT or not (np.ptp(accuracy) and np.ptp(trust)):
            return None
        return float(np.corrcoef(_compute_ranks(trust), _compute_ranks(accuracy))[0, 1])


def _compute_ranks(values: NDArray[np.float64]) -> NDArray[np.intp]:
    """Twice the mid-rank of each value. Importing scipy.stats would add a second to every command."""
    ordered = np.sort(values)
    return ordered.searchsorted(values) + ordered.searchsorted(values, "right")
