"""The ONNX export pipeline: trace, verify, quantise, add pre- and postprocessing, and write."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch

from dgseg.data.digests import compute_image_digests
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.sampling import subsample_evenly
from dgseg.errors import DgsegError
from dgseg.exports.in_memory_graph import build_onnx_predictor, calibrate_int8, finalise_graph
from dgseg.exports.mask_graph import add_pre_and_postprocessing
from dgseg.exports.onnx_export import compress_weights, to_onnx, verify_export
from dgseg.exports.onnx_file import read_export, write_onnx_metadata
from dgseg.files import (
    PathLike,
    expand_path,
    write_bytes,
)
from dgseg.inference.tiling import get_max_untiled_pixels
from dgseg.inference.weight_tracking import copy_for_evaluation
from dgseg.media.images import find_images, read_image, resolve_file_value_range
from dgseg.media.sizing import Size, TilingRule
from dgseg.messages import format_option
from dgseg.modelfile.build import ConfiguredModel
from dgseg.progress import Progress
from dgseg.settings import validate_settings

_CALIBRATION_IMAGE_COUNT = 32
_DEFAULT_FRAME_SIZE = (720, 1280)

OnnxOutput = Literal["logits", "mask"]


class ExportResult(TypedDict):
    file: str
    error: NotRequired[float]
    """The maximum error of the fp32 graph's logits against PyTorch's, relative to their magnitude."""
    int8_agreement: NotRequired[float]
    """The percentage of pixels on which INT8 and fp32 agree."""
    compared_pictures: NotRequired[int]
    """The number of images on which `int8_agreement` was measured."""


def prepare_for_export(model: ConfiguredModel, resize: str | None = None) -> ConfiguredModel:
    """Return a CPU copy of `model` in evaluation mode. `resize` replaces its resize rule and tiling."""
    config = model.config
    if resize:
        rule = validate_settings(
            TilingRule, {"size": resize, "antialias": config.resize.antialias}, "resize."
        )
        config = config.model_copy(update={"resize": rule})
    return ConfiguredModel(copy_for_evaluation(model.network, torch.device("cpu")), config)


def export_onnx(
    model: ConfiguredModel,
    path: Path,
    output: OnnxOutput,
    input_size: Size | None,
    opset: int,
    calibration_paths: list[Path],
    symmetric: bool,
    progress: Progress,
) -> ExportResult:
    """Export a model from `prepare_for_export`. It is quantised to INT8 if there are `calibration_paths`."""
    network_size = _compute_untiled_size(model, input_size) if output == "mask" else input_size
    model = _apply_fixed_window(model, network_size)
    progress.note("Exporting, which takes up to a few minutes")
    graph = to_onnx(model.network, network_size, opset)
    result = ExportResult(file=str(path), error=verify_export(graph, model.network, network_size))
    if calibration_paths:
        fp32_predictor = build_onnx_predictor(graph, model)
        value_range = resolve_file_value_range(calibration_paths, trained_range=model.config.value_range)
        read = partial(read_image, value_range=value_range)
        # Even-indexed images calibrate, and odd-indexed ones measure the agreement.
        progress.note("Calibrating INT8")
        graph = calibrate_int8(graph, fp32_predictor, map(read, calibration_paths[::2]), symmetric)
        int8_predictor = build_onnx_predictor(graph, model)
        test_paths, agreements = calibration_paths[1::2], []
        with progress.task("Comparing INT8 with fp32", len(test_paths)) as advance:
            for image in map(read, test_paths):
                agreements.append((fp32_predictor.predict(image) == int8_predictor.predict(image)).mean())
                advance("")
        result["int8_agreement"] = float(100 * np.mean(agreements))
        result["compared_pictures"] = len(test_paths)
    graph = finalise_graph(graph, model)
    compress_weights(graph)
    if output == "mask":
        add_pre_and_postprocessing(graph, model.config.resize, input_size)
    write_onnx_metadata(graph, model.config, int8=bool(calibration_paths))
    write_bytes(path, graph.SerializeToString())
    return result


def _compute_untiled_size(model: ConfiguredModel, frame_size: Size | None) -> Size | None:
    """Return the network's input size for frames of `frame_size`. Raise if they would be tiled."""
    rule, max_pixels = model.config.resize, get_max_untiled_pixels(model.config.architecture.encoder)
    size = rule.compute_size(*(frame_size or _DEFAULT_FRAME_SIZE))
    if rule.window or math.prod(size) > max_pixels:
        raise DgsegError(
            "This model works in tiles, which one graph cannot stitch. Omit ",
            format_option("output", "mask"),
            ", or pass a ",
            format_option("resize"),
            f" of up to {max_pixels // 10**5 / 10}MP to run frames untiled.",
        )
    return size if frame_size else None


def _apply_fixed_window(model: ConfiguredModel, size: Size | None) -> ConfiguredModel:
    """For a tiled model, a fixed input `size` becomes the tile size."""
    rule = model.config.resize
    if not (size and rule.window) or size == (rule.window, rule.window):
        return model
    if size[0] != size[1]:
        raise DgsegError(
            f"This model works on square tiles, got {size[1]}x{size[0]}. Pass a square ",
            format_option("size"),
            f", such as {rule.window}x{rule.window}.",
        )
    return ConfiguredModel(
        model.network, model.config.model_copy(update={"resize": rule.with_window(size[0])})
    )


def select_calibration_images(data: PathLike) -> list[Path]:
    """Subsample the images of a directory evenly. The masks of a labelled dataset are excluded."""
    try:
        paths = [pair.image_path for pair in list_dataset(data, "all")[0].pairs]
    except DgsegError:
        paths = find_images(expand_path(data)) if expand_path(data).is_dir() else []
    if len(paths) < 2:
        raise DgsegError(
            format_option("int8"),
            f" needs a directory with two or more typical images, and {data} has {len(paths)}.",
        )
    paths = subsample_evenly(paths, 2 * _CALIBRATION_IMAGE_COUNT)
    compute_image_digests(paths)  # reports a corrupt image before the slow export
    return paths


def is_dgseg_export(path: Path) -> bool:
    with suppress(DgsegError):
        return bool(read_export(path))
    return False
