"""The slowdown of `fast` on a CPU under other load, with OpenMP's default spin-wait and with dgseg's.

    python benchmarks/shared_machine.py [--seconds 180]

The load is three busy processes pinned to one core, which needs Linux. Weights are random and the images
are synthetic. Each spin-wait policy has its own process, and they alternate. Start it on an idle machine.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import product
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, SOURCE_STYLE, render_scene
from dgseg.progress import AdvanceCallback, Progress
from dgseg.threads import count_usable_cores, import_torch

JOBS = ("training step", "prediction")
SPIN_POLICIES = ("OpenMP's default", "dgseg's")
TIMEOUT_SECONDS = 10
"""Seconds after which the load is removed, and the job counts as unfinished."""
IDLE_ROUND_COUNT = 3
"""Idle rounds for each round under load, since the idle difference is small."""


class SteppingProgress(Progress):
    """Pauses training after each step, and runs the jobs that are requested through the pipe."""

    def __init__(self, pipe: Connection, directory: Path) -> None:
        self.pipe, self.predictor = pipe, dgseg.load(directory / "model", device="cpu")
        self.image = np.asarray(Image.open(directory.parent / "data/images/0.png"))

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[AdvanceCallback]:
        yield self.serve if title.startswith("Training") else lambda status: None

    def serve(self, _status: str) -> None:
        self.pipe.send("done")
        while self.pipe.recv() == "prediction":
            self.predictor.predict(self.image)
            self.pipe.send("done")


def run_worker(policy: str, directory: Path, pipe: Connection) -> None:
    assert "torch" not in sys.modules
    if policy == "dgseg's":
        import_torch()
    else:
        import_module("torch")
    configure_malloc()
    data, options = directory.parent / "data", {"set": {"encoder.weights": "random"}, "device": "cpu"}
    dgseg.train("fast", data, directory / "model", steps=1, **options)
    dgseg.train("fast", data, directory / "run", progress=SteppingProgress(pipe, directory), **options)


def write_dataset(directory: Path) -> None:
    for part in ("images", "labels"):
        (directory / part).mkdir(parents=True)
    for seed in range(8):
        for part, pixels in zip(("images", "labels"), render_scene(SOURCE_STYLE, seed), strict=True):
            upsampled = Image.fromarray(pixels).resize((960, 720), Image.Resampling.NEAREST)
            upsampled.save(directory / part / f"{seed}.png")
    (directory / "classes.txt").write_text("\n".join(SCENE_CLASS_NAMES) + "\n")


@contextmanager
def run_busy_processes(count: int) -> Iterator[None]:
    """The processes also exit if this process is killed."""
    with ExitStack() as stack:
        for _ in range(count):
            code = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", code]))
            stack.callback(busy.kill)
            os.sched_setaffinity(busy.pid, {max(os.sched_getaffinity(0))})
        time.sleep(0.1 + 0.1 * count)  # for them to start, and for the last job's threads to stop spinning
        yield


def time_job(job: str, pipe: Connection, loaded: bool) -> float:
    with run_busy_processes(3 * loaded):
        start_time = time.perf_counter()
        pipe.send(job)
        seconds = time.perf_counter() - start_time if pipe.poll(TIMEOUT_SECONDS) else inf
    pipe.recv()
    return seconds


def measure_jobs(directory: Path, deadline: float) -> dict[tuple[str, str, bool], float]:
    """The median seconds for each job and side, idle and under load."""
    context, pipes, times = multiprocessing.get_context("spawn"), {}, defaultdict(list)
    with ExitStack() as stack:
        for index, policy in enumerate(SPIN_POLICIES):
            pipes[policy], child_pipe = context.Pipe()
            worker = context.Process(target=run_worker, args=(policy, directory / str(index), child_pipe))
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
            child_pipe.close()
            pipes[policy].recv()
        for job, policy in product(JOBS, SPIN_POLICIES):
            time_job(job, pipes[policy], loaded=False)  # a warm-up
        while not times or time.monotonic() < deadline:
            for loaded, job, policy in product([False] * IDLE_ROUND_COUNT + [True], JOBS, SPIN_POLICIES):
                times[job, policy, loaded].append(time_job(job, pipes[policy], loaded))
    round_count = len(times[JOBS[0], SPIN_POLICIES[0], True])
    print(f"{count_usable_cores()} cores; medians of {round_count} round(s) under load")
    return {key: median(durations) for key, durations in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="after which no further round starts")
    deadline = time.monotonic() + parser.parse_args().seconds
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["DGSEG_CACHE"] = f"{temporary_directory}/cache"
        write_dataset(Path(temporary_directory, "data"))
        medians = measure_jobs(Path(temporary_directory), deadline)
    for job in JOBS:
        for policy in SPIN_POLICIES:
            idle, loaded = medians[job, policy, False], medians[job, policy, True]
            over, loaded = "over " if loaded == inf else "", min(loaded, TIMEOUT_SECONDS)
            ratio = f"{over}{loaded / idle:.2f} times as long"
            print(f"{job}, {policy}: {idle:.3f} s idle, {over}{loaded:.3f} s under load, {ratio}")
        default, limited = (medians[job, policy, False] for policy in SPIN_POLICIES)
        print(f"{job}, idle: dgseg's spin-wait takes {limited / default:.3f} times as long as the default")


if __name__ == "__main__":
    main()
