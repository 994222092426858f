"""Importing a trained `transformers` SegFormer, without importing the `transformers` package."""

from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.files import parse_json, read_text
from dgseg.modelfile.build import ConfiguredModel, build_model
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.hub import WEIGHT_FILES, fetch_file, fetch_optional_file
from dgseg.modelfile.segformer_names import convert_segmenter_tensors
from dgseg.modelfile.tensors import read_tensors
from dgseg.settings import validate_settings

_HINT = "Pass a model file, a run directory, or the directory or Hub name of a transformers SegFormer."
VALUE_RANGE_KEY = "dgseg_value_range"
RESIZE_KEY = "dgseg_resize"
"""The key under which dgseg's exports store their resize rule in preprocessor_config.json."""
FIXED_CONFIG: dict[str, object] = {
    "model_type": "segformer",
    "hidden_act": "gelu",
    "strides": [4, 2, 2, 2],
    "patch_sizes": [7, 3, 3, 3],
}


def import_segformer(source: str) -> ConfiguredModel:
    """Import the model in `source`, which is a directory or a Hub name."""
    config = _read_segformer_config(fetch_file(source, ["config.json"], _HINT))
    if preprocessor := fetch_optional_file(source, "preprocessor_config.json", _HINT):
        config = _apply_preprocessor_config(config, preprocessor)
    tensors = convert_segmenter_tensors(read_tensors(fetch_file(source, WEIGHT_FILES, _HINT)))
    return build_model(config, tensors, source, _HINT)


def _read_segformer_config(path: Path) -> ModelConfig:
    try:
        stored = parse_json(read_text(path))
        for key, value in FIXED_CONFIG.items():
            if stored[key] != value:
                raise ValueError(f"its {key} is {stored[key]!r}, not {value!r}")
        # transformers omits `id2label` if it has the default value.
        labels = stored.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
        classes = [labels[str(index)].strip() for index in range(len(labels))]
        architecture = {
            "encoder": {"name": "mit"},
            "head": {"kind": "segformer", "width": stored["decoder_hidden_size"]},
            "mit": {
                "widths": stored["hidden_sizes"],
                "depths": stored["depths"],
                "heads": stored["num_attention_heads"],
                "reductions": stored["sr_ratios"],
                "ffn_ratios": stored["mlp_ratios"],
                "norm_eps": 1e-5,  # transformers uses this value regardless of its config
            },
        }
        return ModelConfig.from_import(architecture, classes)
    except (AttributeError, KeyError, TypeError, ValueError, DgsegError) as error:
        raise DgsegError(f"{path} does not describe a SegFormer (", error, f"). {_HINT}") from None


def _apply_preprocessor_config(config: ModelConfig, path: Path) -> ModelConfig:
    """Apply the preprocessor's normalisation, and its size as an area, which keeps the aspect ratio."""
    try:
        stored, values = parse_json(read_text(path)), config.model_dump()
        mean, std = (stored.get(f"image_{key}", values["normalisation"][key]) for key in ("mean", "std"))
        if not stored.get("do_normalize", True):
            mean, std = (0, 0, 0), (1, 1, 1)
        scale = 255 * stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 255
        values["normalisation"] = {
            "mean": [value / scale for value in mean],
            "std": [value / scale for value in std],
        }
        values["value_range"] = stored.get(VALUE_RANGE_KEY)
        values["resize"] = stored.get(RESIZE_KEY, values["resize"])
        if (size := stored.get("size")) and stored.get("do_resize", True):
            area = size**2 if isinstance(size, int) else size["height"] * size["width"]
            values["resize"] = {"size": f"{area / 1e6:.6f}MP"}
        return validate_settings(ModelConfig, values)
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError, DgsegError) as error:
        raise DgsegError(f"{path} is invalid (", error, "). Correct or remove it.") from None
