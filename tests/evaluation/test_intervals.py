import numpy as np
import pytest
from scipy import stats

from dgseg.evaluation.intervals import compute_bootstrap_interval


def make_image_counts(seed, count=60):
    rng = np.random.default_rng(seed)
    unions = rng.integers(100, 1000, (count, 3))
    return np.stack([(unions * rng.uniform(0.2, 0.9, (count, 1))).astype(int), unions], 1)


def test_bootstrap_interval_matches_scipy():
    counts = make_image_counts(0)

    def compute_miou(indices):
        intersections, unions = counts[indices].sum(0)
        return 100 * (intersections / unions).mean()

    expected = stats.bootstrap(
        [np.arange(60)], compute_miou, n_resamples=3000, method="percentile", random_state=0
    )
    assert compute_bootstrap_interval(counts) == pytest.approx(expected.confidence_interval, abs=0.5)


def test_paired_interval_detects_gain_within_overlapping_intervals():
    worse = make_image_counts(1)
    better = worse.copy()
    better[:, 0] += better[:, 1] // 50
    assert compute_bootstrap_interval(better)[0] < compute_bootstrap_interval(worse)[1]
    assert compute_bootstrap_interval(better, worse) == pytest.approx([1.9, 1.9], abs=0.1)
    assert compute_bootstrap_interval(worse, worse) == [0, 0]


def test_bootstrap_interval_skips_absent_classes_and_needs_five_images():
    counts = np.array([[[1, 0], [2, 0]]] * 5 + [[[0, 0], [0, 0]]] * 20)
    assert compute_bootstrap_interval(counts) == [50, 50]
    assert compute_bootstrap_interval(counts[1:]) is None
