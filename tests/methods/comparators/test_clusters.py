"""One-dimensional k-means."""

from itertools import combinations, pairwise

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from dgseg.methods.comparators.clusters import find_lowest_cluster_max, mask_above_lowest_cluster


@given(st.lists(st.integers(0, 40), min_size=5, max_size=11), st.integers(2, 4), st.integers(0, 99))
def test_lowest_cluster_max_matches_exhaustive_search(numbers, clusters, seed):
    noise = np.random.default_rng(seed).random(len(numbers))
    values = np.sort(np.append(np.square(numbers) + noise, [0.0] * 3))

    def compute_error(cuts):
        return sum(values[a:b].var() * (b - a) for a, b in pairwise((0, *cuts, len(values))))

    best = min(combinations(range(1, len(values)), clusters - 1), key=compute_error)
    assert find_lowest_cluster_max(values[::-1], clusters) == values[best[0] - 1]


def test_cluster_mask_finds_separated_clusters():
    centres = torch.tensor([0.0, 2, 5, 7.5, 10]).repeat(30)
    values = torch.stack([centres, 1e-6 * centres + 1e-5]) * (1 + 0.01 * torch.randn(150))
    assert torch.equal(mask_above_lowest_cluster(values, 5), (centres > 0).float().expand(2, -1))
