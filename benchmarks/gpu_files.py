"""The parts of `gpu_check.py` that work from files. It leaves importing PyTorch to the commands."""

import argparse
import io
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import SkipTest, mock

import cv2
import numpy as np
from gpu_runner import (
    check_at_least,
    check_at_most,
    get_start_time,
    record_errors,
    record_measurement,
    skip_if_not_installed,
)
from PIL import Image

import dgseg
from dgseg.cli import main
from dgseg.cli.progress import ConsoleProgress
from dgseg.data import synthetic_scenes
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.progress import AdvanceCallback
from dgseg.threads import count_usable_cores

_RENAMED = {"vehicle": "car", "sign": "traffic sign"}
_TO_19 = np.uint8([CLASSES_19.index(_RENAMED.get(name, name)) for name in synthetic_scenes.SCENE_CLASS_NAMES])
_DISTINCT = 16
_SCORED_ON_BOTH = 16


def get_tiny_overrides(recipe: dgseg.Recipe) -> dict[str, Any]:
    """The overrides for `--device cpu`."""
    encoder = {"vit": "test_vit", "mit": "mit_b0"}.get(recipe.encoder.name[:3], "test_resnet")
    overrides = {"encoder.name": encoder, "encoder.weights": "random", "head.width": 16}
    overrides |= {"encoder.blocks": 0, "encoder.shrink": 1}
    return overrides | {"augment.crop": 48, "augment.resize.size": "128x64"}


def list_small_sources(options: argparse.Namespace) -> list[Path]:
    return [options.temporary_directory / style for style in ("dusk", "winter")]


def write_datasets(options: argparse.Namespace) -> None:
    """Sensor noise gives the large PNGs about the bytes of Cityscapes', and so as much to decode."""
    size, count = ((2048, 1024), 480) if options.on_gpu else ((128, 64), 2 * _DISTINCT)
    sets = {path: (path.name, (256, 128), _DISTINCT) for path in list_small_sources(options)}
    sets |= {
        options.temporary_directory / "source": ("day", size, 96),
        options.temporary_directory / "scored": ("fog", size, count),
    }

    def write(root: Path, style: str, size: tuple[int, int], count: int, seed: int) -> None:
        image, label = synthetic_scenes.render_scene(style, seed, (min(size[1], 256), min(size[0], 512)))
        noise = np.random.default_rng(seed).normal(0, 0.8, (*size[::-1], 1))
        image = (cv2.resize(image, size) + noise).round().clip(0, 255).astype(np.uint8)
        label = cv2.resize(_TO_19[label], size, interpolation=cv2.INTER_NEAREST)
        for directory, pixels in (("images", image), ("labels", label)):
            (root / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(first := root / directory / f"{seed}.png")
            for index in range(seed + _DISTINCT, count, _DISTINCT):
                first.with_stem(str(index)).hardlink_to(first)

    with ThreadPoolExecutor(count_usable_cores()) as pool:
        jobs = [pool.submit(write, root, *sets[root], seed) for root in sets for seed in range(_DISTINCT)]
    for job in jobs:
        job.result()
    for root in sets:
        (root / "classes.txt").write_text("\n".join(CLASSES_19))
    record_measurement(
        "MB of a scored image", (options.temporary_directory / "scored/images/0.png").stat().st_size / 1e6
    )


class Utilisation:
    """Samples the GPU's utilisation in a thread, until it is closed."""

    def __init__(self, on_gpu: bool) -> None:
        self._samples, self._closed = list[tuple[float, int]](), threading.Event()
        self._error: Exception | None = None if on_gpu else SkipTest("There is no GPU.")
        if on_gpu:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        import torch

        try:
            while not self._closed.wait(0.1):
                self._samples.append((time.time(), torch.cuda.utilization(0)))
        except Exception as error:
            self._error = error

    def close(self) -> None:
        self._closed.set()

    def between(self, start_time: float, end_time: float) -> float:
        """The mean in percent. A reading covers up to a second before it, so the first ones are excluded."""
        if self._error:
            with skip_if_not_installed():  # nvidia-ml-py
                raise self._error
        start_time += min(1, (end_time - start_time) / 2)
        return fmean(value for when, value in self._samples if start_time < when < end_time)


@dataclass
class Task:
    """One of a command's progress bars."""

    title: str
    done_before: int
    busy: Utilisation
    start_time: float = field(default_factory=time.time)
    end_time: float = 0.0
    ticks: list[float] = field(default_factory=list)

    @property
    def steady(self) -> list[float]:
        """The times of its items, less the first quarter, in which kernels load and queues fill."""
        return self.ticks[len(self.ticks) // 4 :]

    @property
    def rate(self) -> float:
        return (len(self.steady) - 1) / (self.steady[-1] - self.steady[0])


class Command:
    """Runs the command line in this process, and times its progress bars."""

    def __init__(self, options: argparse.Namespace, *arguments: object, stop_after: int = 0) -> None:
        """Training gets a SIGTERM after the step `stop_after`."""
        self.tasks, self.stop_after, self.on_gpu = list[Task](), stop_after, options.on_gpu
        self._original_task, output = ConsoleProgress.task, io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["dgseg", *map(str, arguments), "--device", options.device]),
            mock.patch.object(ConsoleProgress, "task", lambda *arguments: self._time_task(*arguments)),
            redirect_stdout(output),
        ):
            try:
                main()
            except SystemExit as end:
                if end.code != (128 + signal.SIGTERM if stop_after else 0):
                    raise RuntimeError(f"dgseg {arguments[0]} ended with: {end.code}") from end
        self.output = output.getvalue()

    @contextmanager
    def _time_task(
        self, progress: ConsoleProgress, title: str, total: int, done: int = 0
    ) -> Iterator[AdvanceCallback]:
        self.tasks.append(task := Task(title, done, Utilisation(self.on_gpu)))
        with closing(task.busy), self._original_task(progress, title, total, done) as advance:

            def tick(status: str) -> None:
                advance(status)
                task.ticks.append(time.time())
                if title.startswith("Training") and len(task.ticks) == self.stop_after:
                    signal.raise_signal(signal.SIGTERM)

            yield tick
        task.end_time = time.time()

    def task(self, word: str) -> Task:
        return next(task for task in self.tasks if task.title.startswith(word))

    def report(self, word: str, images_per_item: int = 1, busy_target: float | None = None) -> None:
        """The times of the command, and the speed of its main task."""
        task, process_start_time = self.task(word), get_start_time()
        checking = sum(
            task.end_time - task.start_time for task in self.tasks if task.title.startswith("Checking")
        )
        record_measurement("seconds of start-up", task.start_time - process_start_time - checking)
        record_measurement("seconds of the first check", checking)
        record_measurement("seconds to the first result", task.ticks[0] - task.start_time)
        record_measurement("total seconds", time.time() - process_start_time)
        record_measurement("images/s, steady state", images_per_item * task.rate)
        if self.on_gpu:
            record_measurement("peak MB", sys.modules["torch"].cuda.max_memory_allocated() / 2**20)
        with record_errors(name := "percent busy"):
            busy = task.busy.between(task.steady[0], task.steady[-1])
            check_at_least(name, busy, busy_target, True)


def _build_train_arguments(options: argparse.Namespace, name: str, steps: int) -> list[object]:
    recipe, temporary_directory = dgseg.Recipe.named(name), options.temporary_directory
    overrides = (
        {"encoder.weights": "random"} if options.on_gpu else get_tiny_overrides(recipe) | {"workers": 1}
    )
    settings = [f"--set={key}={value}" for key, value in overrides.items()]
    return [
        "train",
        name,
        "--source",
        temporary_directory / "source",
        "--out",
        temporary_directory / name,
        "--steps",
        steps,
        *settings,
    ]


def time_fast_training(options: argparse.Namespace) -> None:
    """`fast`, stopped as a scheduler would, and resumed."""
    stop, steps = (150, 170) if options.on_gpu else (12, 16)
    arguments = _build_train_arguments(options, "fast", steps)
    Command(options, *arguments, stop_after=stop).report("Training", dgseg.Recipe.named("fast").batch_size)
    resumed = Command(options, *arguments, "--eval", list_small_sources(options)[0], "--json")
    check_at_most("steps lost by the stop", stop - resumed.task("Training").done_before, 0)
    record_measurement("mIoU", json.loads(resumed.output)["results"][0]["miou"])
    assert (options.temporary_directory / "fast/report.html").is_file()


def time_strong_training(options: argparse.Namespace) -> None:
    command = Command(options, *_build_train_arguments(options, "strong", 200 if options.on_gpu else 12))
    command.report("Training", dgseg.Recipe.named("strong").batch_size, busy_target=80)


def _build_model_arguments(options: argparse.Namespace) -> list[object]:
    """The model of `train`, or else a random one, whose creation counts as start-up."""
    if not (file := options.temporary_directory / "fast/model.safetensors").exists():
        from random_models import build_random_model

        from dgseg.modelfile.storage import save_model

        recipe, file = (
            dgseg.Recipe.named("fast").resolve_auto_defaults(),
            options.temporary_directory / "random.safetensors",
        )
        save_model(
            build_random_model(recipe if options.on_gpu else recipe.changed(get_tiny_overrides(recipe))), file
        )
    return [file, "--size", "0.4MP" if options.on_gpu else "native"]


def time_evaluation(options: argparse.Namespace) -> None:
    command = Command(
        options, "eval", *_build_model_arguments(options), options.temporary_directory / "scored", "--json"
    )
    command.report("Scoring")
    task, (result,) = command.task("Scoring"), json.loads(command.output)["results"]
    record_measurement("seconds of scoring", seconds := task.end_time - task.start_time)
    check_at_least("scored images/s", result["images"] / seconds, 100, options.on_gpu)


def time_prediction(options: argparse.Namespace) -> None:
    images, out = options.temporary_directory / "scored/images", options.temporary_directory / "predictions"
    Command(options, "predict", *_build_model_arguments(options), images, "--out", out).report("Predicting")
    check_at_most("masks missing", len(list(images.iterdir())) - len(list(out.glob("masks/**/*.png"))), 0)


def time_serving(options: argparse.Namespace) -> None:
    with skip_if_not_installed():
        import_module("dgseg.web.serving.app")  # FastAPI and the server's other packages
        from serve_throughput import PERCENT_OF_PREDICT, measure_throughput

    (directory := options.temporary_directory / "serve").mkdir()
    results = measure_throughput(directory, options.device, 400 if options.on_gpu else 4, client_count=8)
    for name, value in results.items():
        check_at_least(name, value, 85 if name == PERCENT_OF_PREDICT else None, options.on_gpu)


def train_on_user_data(options: argparse.Namespace) -> None:
    """`fast` at full length, on the user's weights and data."""
    if not options.weights:
        raise SkipTest("It needs --weights, --source and --eval.")
    from dgseg.data.discovery.loading import open_dataset
    from dgseg.data.stats import compute_dataset_stats
    from dgseg.evaluation.scoring import Evaluator

    overrides = {"encoder.weights": options.weights, "workers": min(8, count_usable_cores())}
    if not options.on_gpu:
        overrides |= {"steps": 4, "workers": 0, "augment.crop": 56, "augment.resize.size": "112x56"}
    run = options.temporary_directory / "given"
    trained = dgseg.train(
        "fast", options.source, run, eval=options.eval, set=overrides, device=options.device
    )
    record_measurement("mIoU", miou := trained["results"][0]["miou"])
    with record_errors(name := "points from --cpu-miou"):
        if options.cpu_miou is None or not options.on_gpu:
            raise SkipTest("It needs --cpu-miou, and the full run on a GPU.")
        check_at_most(name, abs(miou - options.cpu_miou), 2)

    dataset = compute_dataset_stats(open_dataset(options.eval, "val")).dataset
    subset = replace(dataset, pairs=dataset.pairs[:: -(-len(dataset.pairs) // _SCORED_ON_BOTH)])
    on_cpu = Evaluator().score_dataset(dgseg.load(run, "cpu"), "", subset)["miou"]
    for precision, tolerance in (("fp32", 0.02), ("auto", 0.3)):
        miou = Evaluator().score_dataset(dgseg.load(run, options.device, precision), "", subset)["miou"]
        check_at_most(
            f"precision {precision}: points from the CPU's score of this model", abs(miou - on_cpu), tolerance
        )
