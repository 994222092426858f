"""Percentile bootstrap intervals of the mIoU, over images."""

import numpy as np
from numpy.typing import NDArray

IntersectionUnions = NDArray[np.int64]
"""images×2×classes: each class's intersection and union in each image."""

_RESAMPLE_COUNT = 1000
_RESAMPLES_PER_CHUNK = 20
_MIN_IMAGE_COUNT = 5
"""With fewer images, a bootstrap interval is far too narrow."""


def compute_bootstrap_interval(
    image_counts: IntersectionUnions, baseline: IntersectionUnions | None = None
) -> list[float] | None:
    """The 95% interval of the mIoU, or of its difference from `baseline` on the same resamples."""
    if np.count_nonzero(image_counts[:, 1].any(1)) < _MIN_IMAGE_COUNT:
        return None
    scores = _resample_miou(image_counts) - (0 if baseline is None else _resample_miou(baseline))
    return np.nanpercentile(scores, (2.5, 97.5)).tolist()


def _resample_miou(image_counts: IntersectionUnions) -> NDArray[np.float64]:
    """The mIoU of each resample, or NaN. The resamples depend only on the number of images."""
    image_count, rng, scores = len(image_counts), np.random.default_rng(0), []
    flat = image_counts.reshape(image_count, -1).astype(np.float64)
    for _ in range(_RESAMPLE_COUNT // _RESAMPLES_PER_CHUNK):
        multiplicities = np.stack(
            [
                np.bincount(indices, minlength=image_count)
                for indices in rng.integers(image_count, size=(_RESAMPLES_PER_CHUNK, image_count))
            ]
        )
        intersections, unions = np.split(multiplicities @ flat, 2, axis=1)
        with np.errstate(invalid="ignore"):
            scores.append(100 * (intersections / np.maximum(unions, 1)).sum(1) / (unions > 0).sum(1))
    return np.concatenate(scores)
