"""Writing a SegFormer as a directory that `transformers` loads, without importing `transformers`."""

import json
from contextlib import suppress
from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.files import check_overwrite, parse_json, read_text, replace_files, write_text
from dgseg.messages import format_command
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.segformer_names import convert_to_transformers
from dgseg.modelfile.tensors import write_tensors
from dgseg.modelfile.transformers_import import FIXED_CONFIG, RESIZE_KEY, VALUE_RANGE_KEY
from dgseg.models.settings import MIT_SHAPES

_FILENAMES = ("config.json", "preprocessor_config.json", "model.safetensors")
_VERSION_KEY = "dgseg_version"


def export_segformer(model: ConfiguredModel, directory: Path, overwrite: bool) -> None:
    config, architecture = model.config, model.config.architecture
    shape = architecture.mit or MIT_SHAPES.get(architecture.encoder.name)
    if shape is None or architecture.head.kind != "segformer" or architecture.methods:
        raise DgsegError(
            "transformers supports only a MiT encoder with the segformer head and no methods, got "
            f"{architecture.encoder.name} with the {architecture.head.kind} head "
            f"and the methods {list(architecture.methods)}. "
            "Export this model as ONNX instead."
        )
    check_overwrite(
        [directory / name for name in _FILENAMES],
        lambda _: _is_dgseg_export(directory),
        format_command("export"),
        overwrite,
    )
    transformers_config = FIXED_CONFIG | {
        "architectures": ["SegformerForSemanticSegmentation"],
        "hidden_sizes": shape.widths,
        "depths": shape.depths,
        "num_attention_heads": shape.heads,
        "sr_ratios": shape.reductions,
        "mlp_ratios": shape.ffn_ratios,
        "layer_norm_eps": shape.norm_eps,
        "decoder_hidden_size": architecture.head.width,
        "id2label": dict(enumerate(config.classes)),
        "label2id": {name: index for index, name in enumerate(config.classes)},
        _VERSION_KEY: config.provenance.dgseg_version,
    }
    preprocessor = {
        "image_processor_type": "SegformerImageProcessor",
        "do_resize": False,  # it can only stretch to one size
        "image_mean": config.normalisation.mean,
        "image_std": config.normalisation.std,
        RESIZE_KEY: config.resize.model_dump(),
        **({VALUE_RANGE_KEY: config.value_range} if config.value_range else {}),
    }
    tensors = convert_to_transformers(model.network.state_dict())
    with replace_files(directory) as staging_directory:
        for name, content in zip(_FILENAMES, (transformers_config, preprocessor), strict=False):
            write_text(staging_directory / name, json.dumps(content, indent=2) + "\n")
        write_tensors(staging_directory / _FILENAMES[2], tensors, {"format": "pt"})


def _is_dgseg_export(directory: Path) -> bool:
    """When `transformers` saves a fine-tuned export, it keeps `_VERSION_KEY` and adds its version."""
    with suppress(DgsegError, OSError, TypeError, ValueError):
        transformers_config = parse_json(read_text(directory / _FILENAMES[0]))
        return _VERSION_KEY in transformers_config and "transformers_version" not in transformers_config
    return False
