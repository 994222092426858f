"""Running and quantising a graph that is not yet a file."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from dgseg.exports.onnx_export import append_upsampling
from dgseg.exports.quantization import quantize_graph
from dgseg.exports.runtimes import create_export_runner
from dgseg.inference.predictor import Predictor
from dgseg.inference.transfers import to_image_batch
from dgseg.media.images import Pixels
from dgseg.modelfile.build import ConfiguredModel


def finalise_graph(graph: Any, model: ConfiguredModel) -> Any:
    """A copy of a graph from `to_onnx` that ends in full-size logits."""
    graph = deepcopy(graph)
    append_upsampling(graph, model.network.classes, model.network.head.align_corners)
    return graph


def build_onnx_predictor(graph: Any, model: ConfiguredModel) -> Predictor:
    """A predictor that runs a graph from `to_onnx` in ONNX Runtime on the CPU."""
    return Predictor(
        create_export_runner(finalise_graph(graph, model), False, "onnxruntime", "cpu", "fp32"), model.config
    )


def calibrate_int8(
    graph: Any, fp32_predictor: Predictor, images: Iterable[Pixels], symmetric: bool = False
) -> Any:
    """Quantise `graph`, which `fp32_predictor` runs. A tiled image calibrates with its middle tile."""
    tiles = (
        resized[windows[len(windows) // 2]]
        for resized, windows in map(fp32_predictor.split_into_tiles, images)
    )
    return quantize_graph(
        graph, (to_image_batch([tile], fp32_predictor.hardware.device) for tile in tiles), symmetric
    )
