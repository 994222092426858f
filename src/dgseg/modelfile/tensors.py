"""Reading, writing and validating state dicts."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dgseg.errors import DgsegError, format_list
from dgseg.files import write_atomically

StateDict = dict[str, Tensor]


def open_safetensors(path: Path) -> Any:
    """`safe_open` without a memory map, which needs a UTF-8 path and on Windows keeps the file in use."""
    return safe_open(path, "pt", backend="pread")


def read_safetensors(path: Path) -> StateDict:
    with open_safetensors(path) as file:
        return file.get_tensors()


def read_tensors(path: Path) -> StateDict:
    """Read the state dict in a safetensors or PyTorch file."""
    try:
        content = (read_safetensors if path.suffix.lower() == ".safetensors" else read_pytorch_file)(path)
    except SafetensorError:
        raise _build_unreadable_error(path) from None
    if not all(isinstance(value, Tensor) for value in content.values()):
        raise _build_unreadable_error(path)
    return content


class _UnpickleStub:
    """A no-op replacement for every class and function that a pickle refers to."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def read_pytorch_file(path: Path) -> dict[str, Any]:
    """Unpickle tensors and primitive values only. Most other objects, such as logs, become stubs."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(type("Stub", (_UnpickleStub,), {}), name) for name in names]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, OSError):
        raise
    except Exception:  # a damaged pickle can raise any exception type
        raise _build_unreadable_error(path) from None
    if not isinstance(content, dict):
        raise _build_unreadable_error(path)
    return content


def _build_unreadable_error(path: Path) -> DgsegError:
    return DgsegError(
        f"{path} is damaged, or holds objects other than named tensors, which are not unpickled. "
        "Download it again, or save its state dict alone as safetensors."
    )


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise DgsegError(
                f"{path} could not be written ({error}). Free some space, and try again."
            ) from None
        temporary_path.chmod(default_mode)  # safetensors creates files that only their owner can read


def validate_state_dict(module: nn.Module, tensors: StateDict, source: str, hint: str) -> None:
    """Raise if `tensors`, read from `source`, has missing or unexpected names or wrong shapes."""
    expected = module.state_dict()
    mismatches = {
        # Older files lack BatchNorm's `num_batches_tracked`, which dgseg never reads.
        "missing": [
            name for name in expected if name not in tensors and not name.endswith("num_batches_tracked")
        ],
        "unexpected": [name for name in tensors if name not in expected],
        "wrong shape": [
            f"{name} {list(tensors[name].shape)} instead of {list(expected[name].shape)}"
            for name in expected
            if name in tensors and tensors[name].shape != expected[name].shape
        ],
    }
    if descriptions := [
        f"{mismatch}: {format_list(names, 3)}" for mismatch, names in mismatches.items() if names
    ]:
        raise DgsegError(
            f"The tensors of {source} do not fit the network ({'; '.join(descriptions)}). ", hint
        )


def load_state_dict_strict(module: nn.Module, tensors: StateDict, source: str, hint: str) -> None:
    validate_state_dict(module, tensors, source, hint)
    module.load_state_dict(tensors)
