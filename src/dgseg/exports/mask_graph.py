"""The pre- and postprocessing nodes of an ONNX graph that maps camera frames to masks."""

from typing import Any

import numpy as np

from dgseg.exports.onnx_file import FRAMES_NAME, INPUT_NAME, MASK_NAME, OUTPUT_NAME, PROCESSING_NODE_PREFIX
from dgseg.media.sizing import MIN_SIDE, ResizeRule, Size
from dgseg.optional import import_optional


class _NodeBuilder:
    """Calling it adds a node and returns its output's name. Inputs are tensor names or constants."""

    def __init__(self, prefix: str) -> None:
        self.onnx, self.prefix = import_optional("onnx", "onnx"), prefix
        self.nodes: list[Any] = []

    def __call__(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        name = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op_type, names, [output or name], name, **attributes))
        return output or name

    def add_constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self("Constant", value=self.onnx.numpy_helper.from_array(array))

    def add_cast(self, name: str, dtype: str, output: str = "") -> str:
        return self("Cast", name, to=getattr(self.onnx.TensorProto, dtype), output=output)

    def add_range(self, stop: str) -> str:
        """The floats 0.0, 1.0, ... below `stop`."""
        return self.add_cast(self("Range", 0, self.add_cast(stop, "INT64"), 1), "FLOAT")


def add_pre_and_postprocessing(model: Any, rule: ResizeRule, size: Size | None) -> None:
    """Extend a graph from images to logits, so that it maps N×H×W×3 uint8 to N×H×W class indices.

    With a fixed frame `size`, the graph must have been exported for `rule.compute_size(*size)`.
    """
    graph = model.graph
    preprocessing = _NodeBuilder(f"{PROCESSING_NODE_PREFIX}in/")
    postprocessing = _NodeBuilder(f"{PROCESSING_NODE_PREFIX}out/")
    # TensorRT supports UINT8 only in a Cast from or to floating point, at a graph's input or output.
    pixels = preprocessing.add_cast(FRAMES_NAME, "FLOAT")
    _add_resize_nodes(preprocessing, pixels, rule, size)
    sizes = postprocessing(
        "Concat",
        postprocessing("Shape", OUTPUT_NAME, end=2),
        postprocessing("Shape", pixels, start=1, end=3),
        axis=0,
    )
    logits = postprocessing("Resize", OUTPUT_NAME, "", "", sizes, mode="linear")
    postprocessing.add_cast(
        postprocessing.add_cast(postprocessing("ArgMax", logits, axis=1, keepdims=0), "FLOAT"),
        "UINT8",
        MASK_NAME,
    )
    nodes = [*preprocessing.nodes, *graph.node, *postprocessing.nodes]
    graph.value_info.extend([graph.input.pop(), graph.output.pop()])
    graph.ClearField("node")
    graph.node.extend(nodes)
    make_value_info = preprocessing.onnx.helper.make_tensor_value_info
    shape = (1, *size) if size else ("batch", "H", "W")
    graph.input.append(make_value_info(FRAMES_NAME, preprocessing.onnx.TensorProto.UINT8, [*shape, 3]))
    graph.output.append(make_value_info(MASK_NAME, preprocessing.onnx.TensorProto.UINT8, shape))


def _add_resize_nodes(node: _NodeBuilder, pixels: str, rule: ResizeRule, size: Size | None) -> None:
    if size:
        input_sides, output_sides = (
            [node.add_constant(float(side)) for side in sides] for sides in (size, rule.compute_size(*size))
        )
    else:
        shape = node.add_cast(node("Shape", pixels), "FLOAT")
        input_sides = [node("Gather", shape, axis) for axis in (1, 2)]
        factor = _add_scale_factor_nodes(node, rule, *input_sides)
        rounded = (node("Floor", node("Add", node("Mul", side, factor), 0.5)) for side in input_sides)
        output_sides = [node("Max", side, float(MIN_SIDE)) for side in rounded]
    steps = [node("Div", *sides) for sides in zip(input_sides, output_sides, strict=True)]
    is_downsampling = node("Greater", node("Min", *steps), 1.0) if rule.antialias else ""
    if size and size == rule.compute_size(*size):
        pixels = node("Transpose", pixels, perm=(0, 3, 1, 2))
    else:  # an axis is resized while it is the outermost, where gathering copies whole blocks
        for input_side, output_side, step in zip(input_sides, output_sides, steps, strict=True):
            box = node("Where", is_downsampling, step, 1.0) if is_downsampling else node.add_constant(1.0)
            pixels = node(
                "Transpose",
                _add_resample_nodes(node, pixels, input_side, output_side, step, box),
                perm=(0, 2, 3, 1),
            )
    node("Div", pixels, 255.0, output=INPUT_NAME)


def _add_scale_factor_nodes(node: _NodeBuilder, rule: ResizeRule, height: str, width: str) -> str:
    """`ResizeRule.compute_scale_factor`, for a height and width that are known only at run time."""
    if box := rule.box:
        factors = (
            node("Div", float(side), node(op_type, height, width))
            for side, op_type in zip(box, ("Min", "Max"), strict=True)
        )
        return node("Min", *factors)
    factor = node.add_constant(rule.compute_scale_factor(1, 1))
    return factor if rule.has_fixed_scale else node("Div", factor, node("Sqrt", node("Mul", height, width)))


def _add_resample_nodes(
    node: _NodeBuilder, pixels: str, input_side: str, output_side: str, step: str, box: str
) -> str:
    """Resample N×input_side×A×B to N×output_side×A×B with a box filter of width `box`.

    A box of one pixel is bilinear interpolation, and a box of one `step` is OpenCV's INTER_AREA. ONNX's
    Resize has neither that filter nor, in opset 17 and in TensorRT, any antialiasing.
    """
    centres = node("Mul", node("Add", node("Unsqueeze", node.add_range(output_side), [1]), 0.5), step)
    start = node("Sub", centres, node("Mul", box, 0.5))
    taps = node("Add", node("Floor", start), node.add_range(node("Add", node("Ceil", box), 1.0)))
    overlaps = node(
        "Sub", node("Min", node("Add", taps, 1.0), node("Add", start, box)), node("Max", taps, start)
    )
    weights = node("Unsqueeze", node("Div", node("Relu", overlaps), box), [2, 3])
    clamped_taps = node.add_cast(node("Min", node("Relu", taps), node("Sub", input_side, 1.0)), "INT64")
    gathered = node("Gather", pixels, clamped_taps, axis=1)  # N×output_side×taps×A×B
    return node("ReduceSum", node("Mul", gathered, weights), [2], keepdims=0)
