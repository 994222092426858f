"""`dgseg bench`."""

import math
from collections.abc import Sequence
from functools import partial

from dgseg.api.load import load
from dgseg.api.model_reference import ModelReference
from dgseg.data.discovery.loading import DataLike
from dgseg.errors import DgsegError
from dgseg.evaluation.benchmarking import (
    build_deployment_commands,
    iter_runtime_predictors,
    list_default_sizes,
    open_benchmark_dataset,
    read_benchmark_images,
    run_benchmarks,
)
from dgseg.evaluation.speed_table import BenchmarkChoice, BenchResults, select_best_result
from dgseg.files import PathLike, check_overwrite, ensure_list, expand_path, write_bytes
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_command, format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.report.speed_plot import is_speed_plot, plot_speed


def bench(
    model: PathLike | Predictor,
    data: DataLike | None = None,
    *,
    fps: float = 25,
    size: str | Sequence[str] = (),
    images: int = 100,
    out: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> BenchResults:
    """Measure image-to-mask latency in every installed runtime and precision, at several sizes.

    Args:
        model, device: see `dgseg.load`.
        data: a labelled dataset. Its first image is timed, and every configuration is evaluated on it.
        fps: the frame rate that the recommended configuration must reach.
        size: resize rules. The default is the model's rule, and a half and a quarter of its area.
        images: the maximum number of images to evaluate.
        out: an .svg file for the plot of accuracy against latency. Requires `data`.
        overwrite: replace a file at `out` that `bench` did not write.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    if not 0 < fps < math.inf:
        raise DgsegError(format_option("fps"), f" must be finite and above 0, got {fps}.")
    if images < 1:
        raise DgsegError(format_option("images"), f" must be at least 1, got {images}.")
    plot_path = expand_path(out) if out else None
    if plot_path:
        if not data:
            raise DgsegError(
                format_option("out"),
                " is for a plot of accuracy against latency. Pass a labelled dataset too.",
            )
        if plot_path.suffix.lower() != ".svg":
            raise DgsegError(format_option("out"), f" must be an .svg file, got {plot_path}.")
        check_overwrite([plot_path], is_speed_plot, format_command("bench"), overwrite)
    predictor, reference = load(model, device, "fp32"), ModelReference(model, "MODEL")
    dataset = open_benchmark_dataset(predictor, reference.name, data, images, progress) if data else None
    samples = read_benchmark_images(dataset)
    sizes = [
        predictor.with_options({"size": rule}).options.size
        for rule in ensure_list(size) or list_default_sizes(predictor, samples[0])
    ]
    predictors = iter_runtime_predictors(
        predictor, partial(load, predictor, device), reference.onnx_path, samples, device, progress
    )
    results = run_benchmarks(predictors, sizes, samples[0], dataset, progress)
    height, width = samples[0].shape[:2]
    report = BenchResults(
        results=results, timed_on=f"a {width}×{height} image, on {predictor.hardware.device}", fps=fps
    )
    if dataset:
        best, reaches_fps = select_best_result(results, fps)
        commands = build_deployment_commands(best, predictor, reference.name, dataset.name)
        report["scored_on"] = f"{len(dataset.pairs)} images of {dataset.name}"
        report["choice"] = BenchmarkChoice(way=best, in_time=reaches_fps, commands=commands)
    if plot_path:
        write_bytes(plot_path, plot_speed(results, fps))
        report["chart"] = str(plot_path)
    return report
