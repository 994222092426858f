"""Dataset statistics: their cache, their fingerprint, and the errors for invalid files."""

import os

import numpy as np
import pytest
from support import make_dataset, train_tiny, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data import pair_checks
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "set", count=3)


def compute_stats(root):
    return compute_dataset_stats(open_dataset(root))


def test_stats_cache_is_valid_until_file_or_label_map_changes(root, tmp_path, monkeypatch):
    check_pair, decoded_names = pair_checks._check_pair, []

    def record_check(dataset, pair):
        decoded_names.append(pair.name)
        return check_pair(dataset, pair)

    monkeypatch.setattr(pair_checks, "_check_pair", record_check)
    computed = compute_stats(root)
    dgseg.check(root)
    assert len(decoded_names) == 6  # `check` bypasses the cache
    cached = compute_stats(root)
    assert (len(decoded_names), cached.fingerprint) == (6, computed.fingerprint)
    for expected, actual in zip(computed.pair_stats, cached.pair_stats, strict=True):
        assert np.array_equal(actual.centroids, expected.centroids)

    label_path = root / "labels/2.png"
    original = label_path.stat()
    write_file(label_path, np.full((48, 64), 9, np.uint8))
    label_path.write_bytes(label_path.read_bytes().ljust(original.st_size, b"\0"))
    os.utime(label_path, ns=(original.st_atime_ns, original.st_mtime_ns))
    with pytest.raises(DgsegError, match=r"2\.png contains the value\(s\) 9"):
        train_tiny(root, tmp_path / "run")
    assert decoded_names[6:] == ["2"] and not (tmp_path / "run").exists()

    write_file(root / "dataset.toml", "ignore = 9\n[rename]\nbar = 'box'")
    assert compute_stats(root).pixel_counts[1] == sum(
        stats.pixel_counts[1:].sum() for stats in computed.pair_stats[:2]
    )


def test_stats_cache_tolerates_corrupt_or_unwritable_file(root, tmp_path, monkeypatch):
    monkeypatch.setenv("DGSEG_CACHE", str(tmp_path / "cache"))
    fingerprint = compute_stats(root).fingerprint
    (cache_path,) = (tmp_path / "cache").rglob("*.json")
    for content in ("{", "[1]", '{"images/0.png": [1]}'):
        cache_path.write_text(content)
        assert compute_stats(root).fingerprint == fingerprint
    monkeypatch.setenv("DGSEG_CACHE", str(cache_path))
    assert compute_stats(root).fingerprint == fingerprint
