"""The order of training samples, and class-uniform sampling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

from dgseg.data.sampling import (
    EpochSampler,
    RoundRobinSampler,
    compute_class_centroids,
    compute_class_sampling_weights,
)


def test_compute_class_centroids_finds_one_per_tile():
    label = np.full((10, 1030), 255, np.uint8)
    label[2:5, 1020:1028] = 7
    assert compute_class_centroids(label).tolist() == [[7, 3, 1021.5], [7, 3, 1025.5]]


def test_epoch_sampler_divides_anchors_evenly_among_classes():
    centroids = [np.float32([[0, 1, 1]] + [[5, 2, 2]] * (index == 17)) for index in range(40)]
    epoch = EpochSampler(40, 0.5, centroids).sample_epoch(default_rng(0))
    assert np.isnan(epoch[:, 1]).sum() == 20
    assert epoch[epoch[:, 1] == 2, 0].tolist() == [17] * 10
    assert len(set(epoch[epoch[:, 1] == 1, 0])) == 10


def test_class_sampling_weights_favour_rare_classes_up_to_limit():
    weights = compute_class_sampling_weights(np.array([640_000, 40_000, 0, 319_999, 1]), 0.5)
    np.testing.assert_allclose(weights[[0, 1, 4]], [1.25, 5, 1000**0.5])
    centroids = [np.float32([[0, 0, 0], [1, 1, 1]])] * 100
    epoch = EpochSampler(100, 0.5, centroids, weights).sample_epoch(np.random.default_rng(0))
    assert [(epoch[:, 1] == index).sum() for index in (0, 1)] == [10, 40]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 1000))
def test_round_robin_sampler_yields_every_image_once_per_epoch(sizes, seed):
    sampler = RoundRobinSampler([EpochSampler(size) for size in sizes], seed)
    for source, size in enumerate(sizes):
        stream = [sampler[cycle * len(sizes) + source][:2] for cycle in range(2 * size)]
        assert sorted(stream[:size]) == sorted(stream[size:]) == [(source, index) for index in range(size)]
