"""CPU and memory limits, from the files that cgroup v1 and v2 provide."""

import math

import pytest

from dgseg import cgroups

V1_QUOTA, V1_PERIOD = "cpu,cpuacct/cpu.cfs_quota_us", "cpu,cpuacct/cpu.cfs_period_us"
V1_MEMBERSHIP = "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}, (1.5, 4096)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (math.inf, math.inf)),
        (
            "0::/job/step",
            {"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000", "job/memory.max": "512"},
            (4, 512),
        ),
        (
            V1_MEMBERSHIP,
            {V1_QUOTA: "200000", V1_PERIOD: "100000", "memory/memory.limit_in_bytes": "8"},
            (2, 8),
        ),
        (V1_MEMBERSHIP, {V1_QUOTA: "-1", V1_PERIOD: "100000"}, (math.inf, math.inf)),
    ],
)
def test_limits_are_the_smallest_among_ancestors(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    assert (cgroups.get_cpu_limit(), cgroups.get_memory_limit()) == expected


def test_limits_are_infinite_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "absent")
    assert cgroups.get_cpu_limit() == cgroups.get_memory_limit() == math.inf
