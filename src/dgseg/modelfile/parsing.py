"""Recognising an export, and parsing the configuration in it or in a model file. It imports no torch."""

from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.files import parse_json
from dgseg.messages import format_command
from dgseg.modelfile.config import FORMAT_VERSION, ModelConfig
from dgseg.modelfile.migrations import migrate_config
from dgseg.settings import validate_settings


def parse_config(text: str, path: Path, without_methods: bool = False) -> ModelConfig:
    """Parse the JSON `text` from `path`. Pass `without_methods` for an export, which runs without them."""
    try:
        stored = parse_json(text)
        is_newer_format = stored["format_version"] > FORMAT_VERSION
        if not is_newer_format:
            if without_methods:
                stored["architecture"]["methods"] = {}
            migrate_config(stored)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DgsegError(
            f"{path} is not a dgseg model file. Pass a file that ",
            format_command("train"),
            " or ",
            format_command("average"),
            " wrote, or the directory of a transformers SegFormer.",
        ) from None
    if is_newer_format:
        raise DgsegError(
            f"{path} has format {stored['format_version']}, and this dgseg reads up to {FORMAT_VERSION}. "
            "Upgrade dgseg."
        )
    try:
        return validate_settings(ModelConfig, stored)
    except DgsegError as error:
        raise DgsegError(f"{path} cannot be opened. ", error) from None


def is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()
