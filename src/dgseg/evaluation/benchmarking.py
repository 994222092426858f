"""Measuring a model's latency and accuracy in every installed runtime and precision, at several sizes."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dgseg.augment.geometry import resize_image
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import DataLike, open_dataset
from dgseg.data.sampling import subsample_evenly
from dgseg.data.synthetic_scenes import render_scene
from dgseg.errors import DgsegError, format_list
from dgseg.evaluation.cost import measure_latency
from dgseg.evaluation.records import EvalResult
from dgseg.evaluation.scoring import Evaluator, check_targets, warn_training_overlap
from dgseg.evaluation.speed_table import BenchmarkResult
from dgseg.exports.in_memory_graph import build_onnx_predictor, calibrate_int8, finalise_graph
from dgseg.exports.model_export import prepare_for_export
from dgseg.exports.onnx_export import to_onnx, verify_export
from dgseg.exports.onnx_file import read_export
from dgseg.exports.runtimes import create_export_runner
from dgseg.hardware import get_default_precision, resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels
from dgseg.media.sizing import format_area
from dgseg.messages import Message
from dgseg.progress import Progress

_DEFAULT_FRAME_SIZE = (720, 1280)
"""Height and width of the image that is timed if there is no dataset."""
_AREA_FRACTIONS = (0.5, 0.25)
_CALIBRATION_IMAGE_COUNT = 8


def read_benchmark_images(dataset: LabelledDataset | None) -> list[Pixels]:
    """Return the INT8 calibration images. The first one is also used for timing."""
    if dataset is None:
        return [resize_image(render_scene("day", 0)[0], _DEFAULT_FRAME_SIZE)]
    return [dataset.read(pair)[0] for pair in subsample_evenly(dataset.pairs, _CALIBRATION_IMAGE_COUNT)]


def open_benchmark_dataset(
    predictor: Predictor, model_name: str, data: DataLike, max_image_count: int, progress: Progress
) -> LabelledDataset:
    """Check and subsample `data`, and warn if its scores would not measure generalization."""
    if target_data := predictor.provenance.target:
        progress.warn(
            f"{model_name} was trained on {format_list(target_data)}, so scores on that domain do not "
            "measure generalization."
        )
    (target,) = check_targets(predictor.config, [open_dataset(data, "val")], progress)
    warn_training_overlap(predictor, model_name, target, progress)
    return target.subsample(max_image_count).dataset


def list_default_sizes(predictor: Predictor, image: Pixels) -> list[str]:
    """Return the model's resize rule and, unless its input size is fixed, rules for `_AREA_FRACTIONS`."""
    rule = predictor.options
    if predictor.runner.fixed_size:
        return [rule.size]
    if rule.has_fixed_scale:
        percent = 100 * rule.compute_scale_factor(1, 1)
        sizes = [f"{max(1, percent * fraction**0.5):.3g}%" for fraction in _AREA_FRACTIONS]
    else:
        area = math.prod(rule.compute_size(len(image), image.shape[1]))
        sizes = [format_area(float(f"{area * fraction:.2g}")) for fraction in _AREA_FRACTIONS]
    return list(dict.fromkeys([rule.size, *sizes]))


def iter_runtime_predictors(
    predictor: Predictor,
    load_with_precision: Callable[[str], Predictor],
    onnx_path: Path | None,
    images: list[Pixels],
    device: str,
    progress: Progress,
) -> Iterator[Predictor]:
    """Yield a variant of `predictor` per runtime and precision. `onnx_path` is set if it is an export."""
    graphs: list[tuple[Any, bool]] = []
    if predictor.runner.tracker:
        precisions = dict.fromkeys(("fp32", get_default_precision(predictor.hardware.device)))
        yield from map(load_with_precision, precisions)
        graphs = _export_graphs(predictor, images, progress)
    elif onnx_path:
        graph, _, is_int8 = read_export(onnx_path)
        graphs = [(graph, is_int8)]
    else:
        yield predictor
    for graph, is_int8 in graphs:
        backends = [
            ("onnxruntime", "cpu" if device == "cpu" else "auto", "fp32"),
            ("openvino", "cpu", "fp32"),
        ]
        if not is_int8 and resolve_hardware("cpu").precision == "bf16":
            backends.append(("openvino", "cpu", "bf16"))
        for runtime, runtime_device, precision in backends:
            if find_spec(runtime):
                runner = create_export_runner(deepcopy(graph), is_int8, runtime, runtime_device, precision)
                yield Predictor(runner, predictor.config).with_options(predictor.options.model_dump())


def _export_graphs(predictor: Predictor, images: list[Pixels], progress: Progress) -> list[tuple[Any, bool]]:
    """Return `(graph, is_int8)` for the fp32 and INT8 ONNX graphs, or nothing if export is unavailable."""
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        progress.note("Exports are often faster. To time them too: pip install 'dgseg[onnx,openvino]'")
        return []
    progress.note("Exporting and calibrating INT8, which takes up to a few minutes")
    model = prepare_for_export(predictor.model)
    try:
        graph = to_onnx(model.network, None)
        verify_export(graph, model.network, None)
    except DgsegError as error:
        progress.warn(Message("Only PyTorch is timed. ", error))
        return []
    int8_graph = calibrate_int8(graph, build_onnx_predictor(graph, model), images)
    return [(finalise_graph(graph, model), False), (finalise_graph(int8_graph, model), True)]


def run_benchmarks(
    predictors: Iterable[Predictor],
    sizes: Sequence[str],
    image: Pixels,
    dataset: LabelledDataset | None,
    progress: Progress,
) -> list[BenchmarkResult]:
    """Time every predictor at every size on `image`, and evaluate it on `dataset` if there is one."""
    results, scores = [], dict[tuple[str, ...], EvalResult]()
    evaluator = Evaluator(progress=progress.brief())
    for predictor in predictors:
        progress.note(f"Timing on {predictor.runner}")
        variants = [predictor.with_options({"size": size}) for size in sizes]
        # All sizes are timed first, because evaluation feeds other input shapes to the runner.
        latencies = [measure_latency(variant, image) for variant in variants]
        for variant, seconds in zip(variants, latencies, strict=True):
            runtime, precision, resize = (variant.protocol[key] for key in ("runtime", "precision", "resize"))
            result = BenchmarkResult(
                runtime=runtime, precision=precision, resize=resize, ms=1000 * seconds, miou=None
            )
            if dataset:
                # In fp32, the runtimes are verified to agree, so one evaluation serves all of them.
                key = (resize,) if precision == "fp32" else (resize, runtime, precision)
                if key not in scores:
                    scores[key] = evaluator.score_dataset(variant, f"{precision} at {resize}", dataset)
                result["miou"] = scores[key]["miou"]
                if foreground := scores[key].get("object"):
                    result["object_iou"] = foreground["iou"]
            results.append(result)
    return results


def build_deployment_commands(
    result: BenchmarkResult, predictor: Predictor, model_name: str, dataset_name: str
) -> list[str]:
    """Return the shell commands that export `predictor`, if necessary, and run it as in `result`."""
    is_int8, commands = result["precision"] == "int8", []
    options = ["--precision", "fp32" if is_int8 else result["precision"]]
    if not predictor.runner.fixed_size:
        options += ["--size", result["resize"]]
    if result["runtime"] != "pytorch":
        options += ["--runtime", result["runtime"]]
        if predictor.runner.tracker:
            int8_options = ["--int8", dataset_name] if is_int8 else []
            commands.append(["export", model_name, "--out", "model.onnx", *int8_options])
            model_name = "model.onnx"
    commands.append(["predict", model_name, "INPUT", "--out", "predictions", *options])
    return [shlex.join(["dgseg", *command]) for command in commands]
