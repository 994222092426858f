"""Train and score the default recipes on four tasks, and store the results with their commit and hardware.

    python benchmarks/accuracy.py DATA RUNS [--tasks TASK...] [--stages STAGE...] [--seeds N...] [--steps N]

DATA contains sim2real/ and beyond-streets/. The stages are `fast`, `adapt` on unlabelled target images,
`realtime` distilled from that model, and `latency`, which needs an idle machine. `--steps` shortens `fast`,
and with it the adaptation. Repeating the command resumes it. The results are in RUNS/accuracy.json, which
`render_results.py` turns into the tables and the chart of the docs.
"""

import argparse
import json
import platform
import subprocess
import time
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.sampling import subsample_evenly
from dgseg.evaluation.cost import measure_latency
from dgseg.evaluation.records import get_primary_score
from dgseg.files import write_text

STAGES = ("fast", "adapt", "realtime", "latency")
AREA_PIXEL_COUNT = 6_000_000


class Task(NamedTuple):
    directory: str
    source: str
    unlabelled: str
    test_sets: tuple[str, ...]


TASKS = {
    "streets": Task("sim2real", "idda-train", "camvid-pool", ("camvid-test", "kitti-test")),
    "vessels": Task("beyond-streets", "hrf-train", "chase-dev", ("chase-test",)),
    "cracks": Task("beyond-streets", "deepcrack-train", "cfd-dev", ("cfd-test",)),
    "cells": Task("beyond-streets", "cells-train", "cells-dev", ("cells-test",)),
}


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def describe_environment() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    cpu_names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    commit = subprocess.check_output(
        ["git", "rev-parse", "--short", "HEAD"], cwd=Path(__file__).parent, text=True
    )
    return {
        "commit": commit.strip(),
        "cpu": f"{next(iter(cpu_names), platform.processor())}, {torch.backends.cpu.get_cpu_capability()}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def measure_area_ratio(model: dgseg.Predictor, source: Path) -> float:
    """The predicted area of class 1 divided by its true area, on source images."""
    dataset = open_dataset(source)
    image_count = AREA_PIXEL_COUNT // dataset.read_label(dataset.pairs[0]).size
    images, labels = zip(*map(dataset.read, subsample_evenly(dataset.pairs[3:], image_count)), strict=True)
    predicted_area, true_area = (
        sum(int(np.sum(mask == 1)) for mask in masks) for masks in (model.predict_batch(images), labels)
    )
    return predicted_area / true_area


def get_row_name(options: argparse.Namespace, task_name: str) -> str:
    """A shortened task has its own runs and results."""
    return task_name if options.steps is None else f"{task_name}@{options.steps}"


def get_run_directory(options: argparse.Namespace, task_name: str, stage: str, seed: int) -> Path:
    return options.runs / f"{get_row_name(options, task_name)}-{stage}-{seed}"


def run_stage(options: argparse.Namespace, task_name: str, stage: str, seed: int) -> dict[str, Any]:
    task = TASKS[task_name]
    data = options.data / task.directory
    runs = {name: get_run_directory(options, task_name, name, seed) for name in STAGES}
    source, unlabelled = data / task.source, data / task.unlabelled / "images"
    keywords = {"seed": seed, "set": {"keep_pictures": False}}
    start_time = time.monotonic()
    if stage == "fast":
        dgseg.train("fast", source, runs[stage], steps=options.steps, **keywords)
    elif stage == "adapt":
        dgseg.adapt(runs["fast"], runs[stage], source=source, unlabelled=unlabelled, **keywords)
    else:
        dgseg.train("realtime", source, runs[stage], teacher=runs["adapt"], unlabelled=unlabelled, **keywords)
    seconds, model = time.monotonic() - start_time, dgseg.load(runs[stage])
    results = dgseg.evaluate(model, [data / name for name in task.test_sets])["results"]
    training = model.provenance.trainings[0]
    entry = {
        "steps": training.recipe.steps,
        "seconds": round(max(seconds, training.training_seconds)),  # the second is larger after a resume
        "trained_on": training.trained_on,
        "scores": {
            name: round(get_primary_score(result).value, 2)
            for name, result in zip(task.test_sets, results, strict=True)
        },
    }
    if stage == "fast" and len(model.classes) == 2:
        entry["area_ratio"] = round(measure_area_ratio(model, source), 3)
    return entry | describe_environment()


def measure_latencies(options: argparse.Namespace, task_name: str, seed: int) -> dict[str, Any]:
    """Each model's time from the first test image's array to its mask, in PyTorch on the CPU in fp32."""
    task = TASKS[task_name]
    dataset = open_dataset(options.data / task.directory / task.test_sets[0])
    image, _ = dataset.read(dataset.pairs[0])
    milliseconds = {
        stage: round(1000 * measure_latency(dgseg.load(run, "cpu", "fp32"), image), 1)
        for stage in STAGES
        if (run := get_run_directory(options, task_name, stage, seed)).exists()
    }
    return {"milliseconds": milliseconds} | describe_environment()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    configure_malloc()
    results_path = options.runs / "accuracy.json"
    for seed, task, stage in product(options.seeds, options.tasks, options.stages):
        key = f"{get_row_name(options, task)}/{stage}/{seed}"
        if key in read_results(results_path) or (stage in ("realtime", "latency") and task != "streets"):
            continue
        is_latency = stage == "latency"
        entry = (
            measure_latencies(options, task, seed) if is_latency else run_stage(options, task, stage, seed)
        )
        print(key, entry, flush=True)
        results = read_results(results_path) | {key: entry}
        write_text(results_path, json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
