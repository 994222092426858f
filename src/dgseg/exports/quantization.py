"""INT8 quantisation of an exported graph, in the QDQ format that both runtimes read."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from dgseg.exports.onnx_export import suppress_exporter_output
from dgseg.exports.onnx_file import INPUT_NAME
from dgseg.optional import import_optional


def quantize_graph(model: Any, images: Iterable[Tensor], symmetric: bool) -> Any:
    """Quantise the onnx.ModelProto `model`, calibrated on `images` of shape 1×3×H×W.

    TensorRT accepts only `symmetric` graphs: signed values, no zero points, and float biases.
    """
    onnx = import_optional("onnx", "onnx")
    import_optional("onnxruntime", "onnx")
    quantization = import_optional("onnxruntime.quantization", "onnx")
    inputs = ({INPUT_NAME: np.ascontiguousarray(image)} for image in images)
    with tempfile.TemporaryDirectory() as directory, suppress_exporter_output():
        fp32_path, int8_path = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, fp32_path)
        quantization.quantize_static(
            fp32_path,
            int8_path,
            SimpleNamespace(get_next=lambda: next(inputs, None)),  # a CalibrationDataReader
            nodes_to_quantize=list(_find_quantizable_nodes(model.graph)),
            op_types_to_quantize=["Conv", "Gemm"],
            per_channel=True,
            reduce_range=True,  # 7-bit weights, whose sums cannot saturate on processors without VNNI
            activation_type=quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["Gemm"],
                "CalibMovingAverage": True,
                "ActivationSymmetric": symmetric,
                "QuantizeBias": not symmetric,
            },
        )
        return onnx.load(int8_path)


def _find_quantizable_nodes(graph: Any) -> Iterator[str]:
    """The layers with weights, except the first, last and depthwise ones, which lose accuracy."""
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    weighted = [node for node in graph.node if node.op_type in ("Conv", "Gemm") and node.input[1] in shapes]
    return (node.name for node in weighted[1:-1] if shapes[node.input[1]][1] > 1)
