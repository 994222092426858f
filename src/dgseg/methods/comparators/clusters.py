"""k-means in one dimension, of which RobustNet and SAN-SAW need only the lowest cluster."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ITERATION_COUNT = 10
_RAMP_WIDTH = 0.01


def find_lowest_cluster_max(values: NDArray[np.float64], cluster_count: int) -> float:
    """Return the maximum of the lowest cluster in the optimal clustering, found by dynamic programming.

    `best[i]` is the minimum squared error of splitting the points from i on into the current number of
    clusters. The optimal first cut is non-decreasing in i, so divide and conquer takes O(n log n) per
    cluster.
    """
    points, counts = np.unique(values, return_counts=True)
    size = len(points)
    if size <= cluster_count:
        return float(points[0])
    centred = (points - points.mean()) / np.ptp(points)
    weight, total, squares = (np.append(0, np.cumsum(counts * centred**power)) for power in range(3))

    def compute_error(start: NDArray[np.intp], stop: NDArray[np.intp]) -> NDArray[np.float64]:
        return (
            squares[stop]
            - squares[start]
            - (total[stop] - total[start]) ** 2 / (weight[stop] - weight[start])
        )

    best, cuts = compute_error(np.arange(size), np.full(size, size)), np.zeros(size, np.intp)
    for count in range(2, cluster_count + 1):
        previous_best, best = best, np.full(size, np.inf)
        first, last, low, high = (np.array([bound]) for bound in (0, size - count, 1, size - count + 1))
        while len(first):
            middle = (first + last) // 2
            lowest = np.maximum(low, middle + 1)
            lengths = high - lowest + 1
            offsets, range_indices = lengths.cumsum() - lengths, np.repeat(np.arange(len(middle)), lengths)
            candidates = np.arange(len(range_indices)) - offsets[range_indices] + lowest[range_indices]
            errors = compute_error(middle[range_indices], candidates) + previous_best[candidates]
            best[middle] = np.minimum.reduceat(errors, offsets)
            cuts[middle] = cut = np.minimum.reduceat(
                np.where(errors == best[middle][range_indices], candidates, size), offsets
            )
            halves = np.concatenate([[first, middle - 1, low, cut], [middle + 1, last, cut, high]], axis=1)
            first, last, low, high = halves[:, halves[0] <= halves[1]]
    return float(points[cuts[0] - 1])


def mask_above_lowest_cluster(values: Tensor, cluster_count: int) -> Tensor:
    """Return a mask of the ...×N `values` that Lloyd's algorithm assigns to any but the lowest cluster.

    Membership is a linear ramp over 1% of the value range. With a step function, a rounding error could
    reassign a pixel, and an export would not match its model.
    """
    low = values.amin(-1, keepdim=True)
    values = (values - low) / (values.amax(-1, keepdim=True) - low).clamp(min=1e-30)

    def compute_soft_step(bounds: Tensor) -> Tensor:
        return ((values[..., None, :] - bounds[..., None]) / _RAMP_WIDTH + 0.5).clamp(0, 1)

    centres = torch.zeros_like(low) + (torch.arange(cluster_count, device=low.device) + 0.5) / cluster_count
    for _ in range(_ITERATION_COUNT):
        higher = compute_soft_step((centres[..., 1:] + centres[..., :-1]) / 2)
        memberships = torch.cat(
            [1 - higher[..., :1, :], higher[..., :-1, :] - higher[..., 1:, :], higher[..., -1:, :]], -2
        )
        # A small weight on the previous centre keeps an empty cluster's centre unchanged.
        centres = ((memberships * values[..., None, :]).sum(-1) + 0.01 * centres) / (
            memberships.sum(-1) + 0.01
        )
    return compute_soft_step(centres[..., :2].mean(-1, keepdim=True))[..., 0, :]
