"""Thread and worker counts."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import run_cli

from dgseg import cgroups, threads

VARIABLES = ("GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OMP_WAIT_POLICY")


@pytest.fixture(autouse=True)
def _unset_variables(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def read_variables():
    return [os.environ.get(name) for name in VARIABLES]


@pytest.mark.parametrize(
    ("user_variables", "expected"),
    [
        ({}, ["500", "0", None]),
        ({"GOMP_SPINCOUNT": "7"}, ["7", "0", None]),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, [None, None, "ACTIVE"]),
    ],
)
def test_cli_limits_spin_wait_unless_variables_are_set(monkeypatch, user_variables, expected):
    for name, value in user_variables.items():
        monkeypatch.setenv(name, value)
    before, during = read_variables(), []
    monkeypatch.setattr("dgseg.cli.app", lambda **_: sys.exit(during.extend(read_variables())))
    run_cli()
    assert (during, read_variables()) == (expected, before)


@pytest.mark.slow
def test_openmp_reports_limited_spin_count(monkeypatch):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "VERBOSE")
    code = "import os, dgseg.threads as t; t.import_torch(); print(os.environ.get('GOMP_SPINCOUNT'))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert re.search(r"GOMP_SPINCOUNT = '500'|KMP_BLOCKTIME ?= ?'0(ms)?'", result.stderr)
    assert result.stdout == "None\n"


@pytest.mark.parametrize(
    ("device", "cores", "processes", "start", "free_gigabytes", "expected"),
    [
        ("cpu", 64, 1, "fork", 99, 0),
        ("cuda", 64, 1, "fork", 1, 16),
        ("cuda", 32, 4, "fork", 1, 7),
        ("cuda", 1, 1, "fork", 1, 1),
        ("cuda", 24, 1, "spawn", 8, 6),
        ("cuda", 24, 2, "spawn", 8, 3),
        ("mps", 8, 1, "spawn", 64, 7),
        ("mps", 8, 1, "spawn", 0, 1),
    ],
)
def test_worker_count_fits_cores_and_memory(
    monkeypatch, device, cores, processes, start, free_gigabytes, expected
):
    monkeypatch.setattr(threads, "count_usable_cores", lambda: cores)
    monkeypatch.setattr("dgseg.launch.get_local_world_size", lambda: processes)
    monkeypatch.setattr(threads, "get_start_method", lambda: start)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_gigabytes << 30))
    assert threads.get_default_worker_count(device) == expected


def test_cgroup_limits_cap_threads_and_memory(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "_count_allowed_cores", lambda: 64)
    monkeypatch.setattr(threads, "_get_cpu_quota", lambda: 2.5)
    monkeypatch.setattr(cgroups, "get_memory_limit", lambda: 2**30)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=2**28))
    assert (threads.count_usable_cores(), threads.get_default_worker_count("cuda")) == (3, 2)
    assert threads.get_available_memory() == 3 * 2**28
    with threads.limit_spin_wait():
        assert os.environ["OMP_NUM_THREADS"] == "3"
