"""The trust score: an estimate of a mask's quality that needs no label."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import Array, compute_softmax, get_namespace
from dgseg.inference.strips import ScoreStrips
from dgseg.inference.transfers import copy_to_device

_MAX_CELL_COUNT = 2**14


def compute_probabilities(scores: Array, summed: bool) -> Array:
    """Normalise classes×h×w `scores`, which are logits or the `summed` probabilities of several passes."""
    return scores / scores.sum(0) if summed else compute_softmax(scores)


def compute_trust(scores: Array, summed: bool, nodata: NDArray[np.bool_] | None = None) -> Array:
    """The mean margin between the two highest probabilities, in classes×h×w scores.

    Each cell is weighted by its area outside the image's H×W `nodata`. Without any such area, trust is 1.
    """
    probabilities, xp = compute_probabilities(scores, summed), get_namespace(scores.device)
    top_probabilities = xp.amax(probabilities, 0)
    is_top = probabilities == top_probabilities
    margins = (top_probabilities - xp.amax(probabilities * ~is_top, 0)) * (is_top.sum(0, dtype=xp.uint8) == 1)
    if nodata is None:
        return margins.mean()
    validity = np.where(nodata, np.uint8(0), np.uint8(255))
    weights = cv2.resize(validity, (scores.shape[2], scores.shape[1]), interpolation=cv2.INTER_AREA)
    if not weights.any():
        return xp.ones((), dtype=xp.float32, device=scores.device)
    return (margins * copy_to_device([(weights / weights.sum()).astype(np.float32)], scores.device)).sum()


class ScoreSubsampler:
    """Records a regular grid of the scores that are read through its `scores` attribute."""

    def __init__(self, scores: ScoreStrips) -> None:
        self._step = max(1, int((scores.size[0] * scores.size[1] / _MAX_CELL_COUNT) ** 0.5))
        rows, columns = (len(range(0, side, self._step)) for side in scores.size)
        xp = get_namespace(scores.device)
        self._cells = xp.empty((scores.class_count, rows, columns), dtype=xp.float32, device=scores.device)
        self.nan_flag = xp.zeros((), dtype=xp.float32, device=scores.device)
        """Zero, or NaN once any score was not finite, on the grid or off it."""
        self.scores = scores.with_strips(_iter_sampled_strips(scores, self._step, self._cells, self.nan_flag))

    def collect_cells(self) -> Array:
        """classes×rows×columns. It consumes any strips that have not been read."""
        for _ in self.scores.strips:
            pass
        return self._cells


def _iter_sampled_strips(scores: ScoreStrips, step: int, cells: Array, nan_flag: Array) -> Iterator[Array]:
    top = 0
    for strip in scores.strips:
        first_row, sampled = -(-top // step), strip[:, -top % step :: step, ::step]
        cells[:, first_row : first_row + sampled.shape[1]] = sampled
        nan_flag += 0 * strip.sum()
        top += strip.shape[1]
        yield strip
