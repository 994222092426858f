"""Converting a network to an ONNX graph of standard operators, and verifying it against PyTorch."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dgseg.errors import DgsegError
from dgseg.exports.onnx_file import COARSE_LOGITS_NAME, INPUT_NAME, OUTPUT_NAME
from dgseg.exports.opsets import DEFAULT_OPSET, MIN_PYTORCH_OPSET, set_opset
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.inference.folding import compute_relative_error, fold_network
from dgseg.media.sizing import Size
from dgseg.messages import Message, format_option
from dgseg.models.ops import resize_bilinear
from dgseg.models.segmenter import Segmenter
from dgseg.optional import import_optional

_MAX_MODEL_BYTES = 2**31 - 2**26
_TOLERANCE = 1e-3
_MIN_COMPRESSED_SIZE = 1024
_FOLDING_ERROR = 3e-7
"""The relative rounding error of a weight that was divided and then multiplied by LayerScale."""
_DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}
_EXAMPLE_INPUT_SHAPE = (2, 3, 139, 211)
_VERIFICATION_SHAPES = ((1, 3, 128, 224), (2, 3, 75, 45), (1, 3, 32, 32))


class _CoarseLogits(nn.Module):
    def __init__(self, network: Segmenter) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.outputs(images).logits


@torch.no_grad()
def to_onnx(network: Segmenter, size: Size | None, opset: int = DEFAULT_OPSET) -> Any:
    """An onnx.ModelProto that outputs the head's logits. Without `size`, its shapes are dynamic."""
    import_optional("onnxscript", "onnx")
    byte_count = sum(parameter.nbytes for parameter in network.parameters())
    if byte_count > _MAX_MODEL_BYTES:
        raise DgsegError(
            f"The model's {byte_count / 2**30:.2f} GB of weights exceed ONNX's limit of 2 GB. "
            "Use a smaller encoder."
        )
    dynamic_dims = dict.fromkeys(_DYNAMIC_AXES, torch.export.Dim.DYNAMIC)
    module = _CoarseLogits(fold_network(network, torch.device("cpu"))).eval()
    try:
        with suppress_exporter_output():
            program = torch.onnx.export(
                module,
                (torch.zeros((1, 3, *size) if size else _EXAMPLE_INPUT_SHAPE),),
                input_names=[INPUT_NAME],
                output_names=[COARSE_LOGITS_NAME],
                dynamic_shapes=None if size else (dynamic_dims,),
                opset_version=max(opset, MIN_PYTORCH_OPSET),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DgsegError(f"PyTorch cannot export this model ({reason}). ", _get_export_hint(size)) from None
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # stack traces, which contain local paths
    set_opset(model, opset)
    _prevent_pad_pool_fusion(graph)
    if not size:
        for axis, name in _DYNAMIC_AXES.items():
            graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
        del graph.value_info[:]
        graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _prevent_pad_pool_fusion(graph: Any) -> None:
    """An older ONNX Runtime (1.24) merges a Pad into the AveragePool after it, and gets the edges wrong.

    A Concat of one tensor between the two prevents that.
    """
    pooled = {node.input[0] for node in graph.node if node.op_type == "AveragePool"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Pad" and (name := node.output[0]) in pooled:
            node.output[0] = f"{name}_padded"
            concat = import_optional("onnx", "onnx").helper.make_node("Concat", node.output, [name], axis=0)
            graph.node.insert(index + 1, concat)


def compress_weights(model: Any) -> None:
    """Store the matrices whose values are all fp16 values as fp16. Runtimes convert them when they load."""
    onnx, graph = import_optional("onnx", "onnx"), model.graph
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.FLOAT or len(tensor.dims) != 2:
            continue
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        if values.size >= _MIN_COMPRESSED_SIZE and np.allclose(halves, values, rtol=_FOLDING_ERROR, atol=0):
            tensor.CopyFrom(onnx.numpy_helper.from_array(halves, f"{name}_fp16"))
            graph.node.insert(
                0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            )


def append_upsampling(model: Any, class_count: int, align_corners: bool) -> None:
    """Make the graph end in logits of the input's size."""
    onnx, graph = import_optional("onnx", "onnx"), model.graph
    node, mode = onnx.helper.make_node, "align_corners" if align_corners else "half_pixel"
    graph.node.extend(
        [
            node("Shape", [COARSE_LOGITS_NAME], ["batch_and_classes"], end=2),
            node("Shape", [INPUT_NAME], ["image_size"], start=2),
            node("Concat", ["batch_and_classes", "image_size"], ["logits_shape"], axis=0),
            node(
                "Resize",
                [COARSE_LOGITS_NAME, "", "", "logits_shape"],
                [OUTPUT_NAME],
                mode="linear",
                coordinate_transformation_mode=mode,
            ),
        ]
    )
    graph.output[0].name = OUTPUT_NAME
    graph.output[0].type.CopyFrom(graph.input[0].type)
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = class_count


@torch.no_grad()
def verify_export(model: Any, network: Segmenter, size: Size | None) -> float:
    """Compare a graph from `to_onnx` with the unfolded `network`, and return the maximum relative error."""
    session = create_onnxruntime_session(model.SerializeToString(), torch.device("cpu"))
    generator, max_error = torch.Generator().manual_seed(0), 0.0
    for shape in [(1, 3, *size)] if size else _VERIFICATION_SHAPES:
        smooth_noise = resize_bilinear(torch.rand(*shape[:2], 5, 7, generator=generator), shape[2:])
        images = 0.8 * smooth_noise + 0.2 * torch.rand(shape, generator=generator)
        expected = network.outputs(images).logits
        try:
            logits = torch.from_numpy(session.run(None, {INPUT_NAME: images.numpy()})[0])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise DgsegError(
                f"The export fails at {shape[3]}×{shape[2]} ({error}). ", _get_export_hint(size)
            ) from None
        max_error = max(compute_relative_error(logits, expected), max_error)
        if not max_error <= _TOLERANCE:
            raise DgsegError(
                f"The export's logits differ from PyTorch's by {max_error:.2g} at {shape[3]}×{shape[2]}, "
                "so it was not written. ",
                _get_export_hint(size),
            )
    return max_error


def _get_export_hint(size: Size | None) -> str:
    if size:
        return "Run the model file in PyTorch instead."
    return Message("Try a fixed size, such as ", format_option("size", "1024x512"), ".")


@contextmanager
def suppress_exporter_output() -> Iterator[None]:
    """Silence the exporter's diagnostics, which are for PyTorch's developers. The result is verified."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
