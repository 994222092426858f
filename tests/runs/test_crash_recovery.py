"""A killed run resumes to the weights of an uninterrupted one. Each run signals itself, at a fixed point.

For a longer test, run `pytest tests/runs/test_crash_recovery.py --kills 20`.
"""

import multiprocessing
import os
import random
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
from safetensors import safe_open
from support import (
    SMALLEST_OVERRIDES,
    SPCNET_OVERRIDES,
    have_same_weights,
    run_before_step,
    run_cli,
    to_set_options,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")

RUNS = {
    "revt": {"members.presets": [1, 4, 6], "workers": 1},
    "spcnet": SPCNET_OVERRIDES | {"augment.class_uniform": 0.5, "augment.effects.probability": 0.5},
}


def send_signal_before_step(step_index, signal_number, to_group, patch):
    send = os.killpg if to_group else os.kill
    run_before_step(patch, step_index, lambda: send(os.getpid(), signal_number))


def kill_during_write(pattern, write_index, is_renamed, patch):
    """Kill the process in that atomic write of a file matching `pattern`: halfway, or after its rename."""
    replace, write_indices = Path.replace, count()

    def replace_or_kill(temporary_path, path):
        if not (path.match(pattern) and next(write_indices) == write_index):
            return replace(temporary_path, path)
        if is_renamed:
            replace(temporary_path, path)
        else:
            os.truncate(temporary_path, temporary_path.stat().st_size // 2)
        return os.kill(os.getpid(), signal.SIGKILL)

    patch.setattr(Path, "replace", replace_or_kill)


def choose_kill_point(kill_index, run, rng):
    """In turn: in the first write, halfway through a save, between two steps, and after a save's rename."""
    return [
        partial(kill_during_write, "*.safetensors" if kill_index else f"{run.name}/*", 0, False),
        partial(kill_during_write, "*.safetensors", rng.randint(1, 3), False),
        partial(send_signal_before_step, rng.randint(1, 4), signal.SIGKILL, False),
        partial(kill_during_write, "*.safetensors", rng.randint(1, 3), True),
    ][kill_index % 4]


def run_command(arguments, cache, install_interruption):
    os.environ["DGSEG_CACHE"] = cache
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    if install_interruption:
        install_interruption(pytest.MonkeyPatch())
    sys.exit(run_cli(*arguments))


def start_training(source, target, run, overrides, steps, install_interruption=None):
    """Fork from a server that has only imported the package."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dgseg.api.train", "dgseg.cli", "pytest"])
    arguments = [
        "train",
        "baseline-b2",
        "--source",
        source,
        "--source",
        target,
        "--out",
        run,
        "--steps",
        steps,
    ]
    arguments += ["--device", "cpu", *to_set_options(SMALLEST_OVERRIDES | overrides)]
    process = context.Process(
        target=run_command, args=(arguments, os.environ["DGSEG_CACHE"], install_interruption)
    )
    process.start()
    return process


def count_saved_steps(run, steps):
    member = len(list(run.glob("members/*/model.safetensors")))
    try:
        with safe_open(run / "checkpoints" / f"member-{member}.safetensors", "np") as file:
            return member * steps + int(file.metadata()["step"])
    except FileNotFoundError:
        return member * steps


def wait_for_exit(process):
    process.join(240)
    return process.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("method", RUNS)
def test_killed_run_resumes_bit_identically(tmp_path, source, target, request, method):
    kills, rng, run = request.config.getoption("--kills"), random.Random(0), tmp_path / "resumed"
    members = len(RUNS[method].get("members.presets", [1]))
    steps = (4 * kills + 20) // members
    assert wait_for_exit(start_training(source, target, tmp_path / "uninterrupted", RUNS[method], steps)) == 0
    overrides = RUNS[method] | {"checkpoint_every": 1}
    for kill_index in range(kills):
        process = start_training(
            source, target, run, overrides, steps, choose_kill_point(kill_index, run, rng)
        )
        assert wait_for_exit(process) == -signal.SIGKILL
    assert wait_for_exit(start_training(source, target, run, overrides, steps)) == 0
    models = [path.relative_to(run) for path in run.rglob("*.safetensors")]
    assert len(models) == members + (members > 1)
    assert all(have_same_weights(tmp_path / "uninterrupted" / model, run / model) for model in models)
    assert not list(run.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_to_process_group_saves_checkpoint(tmp_path, source, target, signal_number, status):
    interruption = partial(send_signal_before_step, 3, signal_number, True)
    process = start_training(source, target, tmp_path, {"workers": 2}, 10_000, interruption)
    assert wait_for_exit(process) == status
    assert count_saved_steps(tmp_path, 10_000) == 4


@pytest.mark.slow
def test_loader_workers_exit_with_killed_parent(tmp_path, source, target, wait_until):
    process = start_training(source, target, tmp_path, {"workers": 1, "checkpoint_every": 1}, 10_000)
    wait_until(lambda: count_saved_steps(tmp_path, 10_000) > 0, timeout_seconds=240)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert children and psutil.wait_procs(children, timeout=30)[1] == []
