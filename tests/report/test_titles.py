"""Short names of runs and datasets."""

from dgseg.report.titles import shorten_paths


def test_shorten_paths_keeps_names_distinct():
    assert shorten_paths(["a/seed-0", "b/seed-0", "x/c", "x/c"]) == ["a/seed-0", "b/seed-0", "c", "c (2)"]
    seeds = ["a/seed-0", "b/seed-0", "b/seed-1"]
    assert shorten_paths([f"runs/{seed}" for seed in seeds], same_depth=True) == seeds
