"""The layout of an exported ONNX file."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from dgseg.errors import DgsegError
from dgseg.media.sizing import Size
from dgseg.messages import format_command
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.parsing import parse_config
from dgseg.optional import import_optional

INPUT_NAME, OUTPUT_NAME = "images", "logits"
FRAMES_NAME, MASK_NAME = "frames", "mask"
"""The input and output names of a graph that resizes frames and outputs masks."""
PROCESSING_NODE_PREFIX = "dgseg_ends/"
"""The name prefix of that graph's pre- and postprocessing nodes."""
COARSE_LOGITS_NAME = "coarse_logits"
"""The input of the final upsampling node. dgseg reads this tensor, and upsamples it in strips."""

_CONFIG_KEY = "dgseg"


def get_fixed_size(model: Any) -> Size | None:
    """The input size of an onnx.ModelProto, or None if it is dynamic."""
    height, width = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[2:])
    return (height, width) if height else None


def write_onnx_metadata(model: Any, config: ModelConfig, int8: bool) -> None:
    """Write the metadata of an onnx.ModelProto. All but the last key are for other programs."""
    rule, takes_frames = config.resize, model.graph.input[0].name == FRAMES_NAME
    properties = {
        "input": "uint8 N×H×W×3, RGB; the graph resizes and normalises it"
        if takes_frames
        else "float32 N×3×H×W, RGB in [0, 1]; the graph normalises it",
        "classes": json.dumps(config.classes),
        "colours": json.dumps(config.colours),
        "resize": "native" if takes_frames else rule.format_size(get_fixed_size(model)),
        "antialias": json.dumps(rule.antialias),
        **({"window": str(rule.window), "stride": str(rule.effective_stride)} if rule.window else {}),
        **({"bit_depth": str(config.bit_depth)} if config.bit_depth else {}),
        **({"value_range": json.dumps(config.value_range)} if config.value_range else {}),
        "precision": "int8" if int8 else "fp32",
        _CONFIG_KEY: config.model_dump_json(),
    }
    import_optional("onnx", "onnx").helper.set_model_props(model, properties)


def read_export(path: Path, extra: str = "onnx") -> tuple[Any, ModelConfig, bool]:
    """The onnx.ModelProto from images to logits, its config, and whether it is quantised."""
    if not path.exists():
        raise DgsegError(f"{path} does not exist. Check the path.")
    onnx = import_optional("onnx", extra)
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except import_module("google.protobuf.message").DecodeError:
        raise DgsegError(f"{path} is truncated, or is not an ONNX file. Export it again.") from None
    properties = {entry.key: entry.value for entry in model.metadata_props}
    _remove_processing_nodes(model.graph)
    nodes = model.graph.node
    if _CONFIG_KEY not in properties or not nodes or COARSE_LOGITS_NAME not in nodes[-1].input:
        raise DgsegError(
            f"{path} was not written by ",
            format_command("export"),
            ", or was modified. Export the model again.",
        )
    config = parse_config(properties[_CONFIG_KEY], path, without_methods=True)
    return model, config, properties.get("precision") == "int8"


def _remove_processing_nodes(graph: Any) -> None:
    """dgseg resizes by itself, and needs the logits for trust and confidence."""
    value_infos = {value.name: value for value in graph.value_info}
    if [value.name for value in graph.input] == [FRAMES_NAME] and value_infos.keys() >= {
        INPUT_NAME,
        OUTPUT_NAME,
    }:
        graph.input[0].CopyFrom(value_infos[INPUT_NAME])
        graph.output[0].CopyFrom(value_infos[OUTPUT_NAME])
        graph.ClearField("value_info")
        for index in reversed(range(len(graph.node))):
            if graph.node[index].name.startswith(PROCESSING_NODE_PREFIX):
                del graph.node[index]
