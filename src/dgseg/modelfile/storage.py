"""The model file: one safetensors file whose metadata holds the configuration."""

from pathlib import Path

from safetensors import SafetensorError

from dgseg.errors import DgsegError
from dgseg.modelfile.build import ConfiguredModel, build_model
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.parsing import parse_config
from dgseg.modelfile.tensors import (
    StateDict,
    open_safetensors,
    read_safetensors,
    validate_state_dict,
    write_tensors,
)
from dgseg.models.segmenter import Segmenter

_METADATA_KEY = "dgseg"
_DAMAGED_FILE_HINT = "The file is damaged; copy it again."


def save_model(model: ConfiguredModel, path: Path) -> None:
    write_tensors(path, model.network.state_dict(), {_METADATA_KEY: model.config.model_dump_json()})


def read_config(path: Path) -> ModelConfig:
    """Read a model file's configuration, without its tensors."""
    try:
        with open_safetensors(path) as file:
            return parse_config((file.metadata() or {}).get(_METADATA_KEY, ""), path)
    except SafetensorError:
        raise DgsegError(
            f"{path} is truncated, or is not a safetensors file. Copy the model again."
        ) from None


def read_weights(path: Path, network: Segmenter) -> StateDict:
    """Read a model file's tensors, and check that their names and shapes match `network`."""
    tensors = read_safetensors(path)
    validate_state_dict(network, tensors, str(path), _DAMAGED_FILE_HINT)
    return tensors


def load_model(path: Path) -> ConfiguredModel:
    return build_model(read_config(path), read_safetensors(path), str(path), _DAMAGED_FILE_HINT)
