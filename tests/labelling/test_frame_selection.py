"""Selecting uncertain and diverse frames."""

import numpy as np

from dgseg.labelling.selection import select_candidates


def test_select_candidates_covers_clusters_and_prefers_low_trust():
    rng = np.random.default_rng(0)
    cluster = np.repeat([0, 1, 2], [60, 30, 10])
    descriptors = (3 * rng.normal(size=(3, 150))[cluster] + rng.normal(size=(100, 150))).astype(np.float32)
    trust = (0.9 - 0.2 * cluster + rng.uniform(0, 0.1, 100)).astype(np.float32)
    selected = select_candidates(descriptors, trust, descriptors[:0], 10)
    assert len(set(selected)) == 10 and set(cluster[selected[:3]]) == {0, 1, 2}
    assert trust[selected].mean() < trust.mean()
    assert cluster[select_candidates(descriptors, trust, descriptors[[0, 99]], 1)].tolist() == [1]
    identical = np.zeros((3, 150), np.float32)
    assert select_candidates(identical, np.float32([0.9, 0.1, 0.5]), descriptors[:0], 5) == [1, 2, 0]
