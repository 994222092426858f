"""The ONNX opsets that an export supports."""

from typing import Any

from dgseg.errors import DgsegError
from dgseg.messages import format_option
from dgseg.optional import import_optional

SUPPORTED_OPSETS = range(17, 21)
DEFAULT_OPSET = 20
MIN_PYTORCH_OPSET = 18

_OPSET_18_ATTRIBUTES: dict[str, dict[str, object]] = {
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": b"stretch"},
    **{
        f"Reduce{kind}": {"noop_with_empty_axes": 0}
        for kind in ("Mean", "Max", "Min", "Prod", "L2", "LogSumExp")
    },
}
"""Attributes that opset 18 added, with the values at which the operator behaves as in opset 17."""


def validate_opset(opset: int) -> None:
    if opset not in SUPPORTED_OPSETS:
        raise DgsegError(
            format_option("opset"),
            f" must be from {SUPPORTED_OPSETS[0]} to {SUPPORTED_OPSETS[-1]}, got {opset!r}.",
        )


def set_opset(model: Any, opset: int) -> None:
    """Set the opset of an onnx.ModelProto, and the lowest IR version that supports it."""
    onnx = import_optional("onnx", "onnx")
    if opset < MIN_PYTORCH_OPSET:
        _downgrade_to_opset_17(model.graph, onnx)
    model.ClearField("opset_import")
    model.opset_import.add(domain="", version=opset)
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        reason = str(error).partition("\n")[0]
        raise DgsegError(
            f"Opset {opset} does not support this model ({reason}). Use a higher ",
            format_option("opset"),
            ".",
        ) from None


def _downgrade_to_opset_17(graph: Any, onnx: Any) -> None:
    """ONNX's version converter cannot downgrade these operators from opset 18."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for attribute in list(node.attribute):
            default_value = _OPSET_18_ATTRIBUTES.get(node.op_type, {}).get(attribute.name)
            # Without `num_outputs`, a Split makes equal parts. If that is wrong, verification fails.
            if attribute.name == "num_outputs" or onnx.helper.get_attribute_value(attribute) == default_value:
                node.attribute.remove(attribute)
        if node.op_type in _OPSET_18_ATTRIBUTES and node.op_type != "Resize" and node.input[-1] in constants:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(onnx.helper.make_attribute("axes", axes.ravel().tolist()))
    used_names = {name for node in graph.node for name in node.input}
    for name in constants.keys() - used_names:
        graph.initializer.remove(constants[name])
