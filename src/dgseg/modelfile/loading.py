"""Opening a model file, a run directory, a Hub name, or a SegFormer trained by another library."""

import re
from contextlib import suppress
from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.files import expand_path
from dgseg.messages import format_command, format_option
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.hub import fetch_file, fetch_optional_file, find_cached_file, is_hub_name
from dgseg.modelfile.mmseg_import import CHECKPOINT_SUFFIXES, import_checkpoint
from dgseg.modelfile.parsing import is_onnx_path
from dgseg.modelfile.storage import load_model, read_config
from dgseg.modelfile.transformers_import import import_segformer

REJECTED_MODEL_FILE = "rejected.safetensors"
_HINT = "Pass a model file, a run directory, or the Hub name of a dgseg model or a SegFormer."


def open_model(name: str) -> ConfiguredModel:
    path = expand_path(name)
    if is_onnx_path(path):
        raise DgsegError(f"{path} is an export, which can only be run. Pass the original model.")
    if path.suffix.lower() in CHECKPOINT_SUFFIXES and path.is_file():
        return import_checkpoint(path)
    if (path / "config.json").is_file() or _is_hub_segformer(name):
        return import_segformer(name)
    return load_model(resolve_model_file(name))


def _is_hub_segformer(name: str) -> bool:
    """A Hub export has no config.json. Offline, only the metadata of its cached weights identifies it."""
    if cached_weights := find_cached_file(name, "model.safetensors"):
        with suppress(DgsegError):
            read_config(cached_weights)
            return False
    return is_hub_name(name) and fetch_optional_file(name, "config.json", _HINT) is not None


def resolve_model_file(model: str | Path) -> Path:
    """Return the model file for a file path, a run directory or a Hub name. A `Path` is never a Hub name."""
    path = expand_path(model)
    hub_name = model if isinstance(model, str) and is_hub_name(model) else ""
    is_segformer = (path / "config.json").is_file() or _is_hub_segformer(hub_name)
    if is_segformer or path.suffix.lower() in (*CHECKPOINT_SUFFIXES, ".onnx"):
        raise DgsegError(
            f"{path} is an import or export, whose initial weights are unknown. "
            "Pass models that dgseg trained."
        )
    if hub_name:
        return fetch_file(hub_name, ["model.safetensors"], _HINT)
    file = path / "model.safetensors" if path.is_dir() else path
    if file.is_file():
        return file
    if (rejected_model := file.with_name(REJECTED_MODEL_FILE)).is_file():
        raise DgsegError(
            f"The adaptation {file.parent} has no model, because it scored worse than its initial model or "
            "its scoring was interrupted. Repeat the command that started it, use the initial model, or pass "
            f"{rejected_model} explicitly."
        )
    if (path / "run.json").is_file():
        raise DgsegError(
            f"The run {path} is not finished. To resume it, repeat the ",
            format_command("train"),
            " that started it.",
        )
    if re.fullmatch(r"[a-z][a-z0-9-]*", str(path)) and not path.exists():
        raise DgsegError(
            f"{path} does not exist. {_HINT} A recipe has no weights until it is trained: use ",
            format_command("train"),
            f" with {path} and ",
            format_option("source"),
            ", or run 'dgseg demo' for an example model.",
        )
    raise DgsegError(f"{file} does not exist. {_HINT}")
