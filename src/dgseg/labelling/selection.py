"""Selecting frames that are both uncertain and diverse."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.rle import count_values
from dgseg.media.images import Pixels

FloatArray = NDArray[np.float32]

_THUMBNAIL_SIZE = (8, 6)


def compute_descriptor(image: Pixels, mask: Pixels, class_count: int) -> FloatArray:
    """Concatenate a CIELAB thumbnail of `image` and the square roots of the class frequencies in `mask`."""
    thumbnail = cv2.cvtColor(
        cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2LAB
    )
    frequencies = count_values(mask)[:class_count] / mask.size
    return np.concatenate([thumbnail.ravel(), np.sqrt(frequencies)]).astype(np.float32)


def select_candidates(
    descriptors: FloatArray, trust: FloatArray, labelled_descriptors: FloatArray, count: int
) -> list[int]:
    """Return the indices of up to `count` of the N×D `descriptors`, given the M×D `labelled_descriptors`.

    This is greedy k-medoids: each step selects the candidate that most reduces the sum of distances to the
    nearest labelled or selected frame. Both a candidate's gain and its term in the sum are weighted by its
    `trust` rank, from 1 for the lowest to 0.25 for the highest.
    """
    features = np.concatenate([descriptors, labelled_descriptors])
    # The thumbnail and the class frequencies get equal total variance.
    for block in np.split(features, [3 * _THUMBNAIL_SIZE[0] * _THUMBNAIL_SIZE[1]], axis=1):
        block -= block.mean(0)
        block /= max(float(np.linalg.norm(block)), 1e-6)
    candidate_features, candidate_count = features[: len(descriptors)], len(descriptors)
    squared_norms = np.square(features).sum(1)
    distances = np.sqrt(
        np.maximum(
            squared_norms[:, None] + squared_norms[:candidate_count] - 2 * features @ candidate_features.T, 0
        )
    )
    nearest_distances = distances[candidate_count:].min(0, initial=distances.max())
    distances = distances[:candidate_count]
    weights = np.linspace(1, 0.25, candidate_count, dtype=np.float32)[trust.argsort(kind="stable").argsort()]
    selected: list[int] = []
    for _ in range(min(count, candidate_count)):
        gains = weights * (np.maximum(nearest_distances - distances, 0) @ weights + 1e-9)
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        nearest_distances = np.minimum(nearest_distances, distances[selected[-1]])
    return selected
