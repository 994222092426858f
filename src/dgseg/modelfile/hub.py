"""Locating files in a local directory or a Hugging Face Hub repository. All Hub downloads go through here."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from dgseg.errors import DgsegError
from dgseg.files import expand_path

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".onnx")
_LOGIN_HINT = "log in with 'hf auth login' or set HF_TOKEN"
_TELEMETRY_LOCK = threading.Lock()


def is_hub_name(source: str) -> bool:
    """Whether `source` has the form `owner/name`, and is not a local path, even a mistyped one."""
    owner, _, name = source.partition("/")
    looks_local = (
        owner.startswith((".", "~")) or Path(owner).exists() or name.lower().endswith(_WEIGHT_SUFFIXES)
    )
    return bool(name) and "/" not in name and not looks_local


def fetch_file(source: str, filenames: Sequence[str], hint: str) -> Path:
    """Return the first of `filenames` that `source` has. `hint` ends every error message.

    Cached files are tried first: without a connection, the client retries an uncached one for 23 seconds.
    """
    for filename in sorted(filenames, key=lambda filename: find_cached_file(source, filename) is None):
        if path := _resolve_file(source, filename, hint):
            return path
    raise DgsegError(f"{source} has no {' or '.join(filenames)}. ", hint)


def fetch_optional_file(source: str, filename: str, hint: str) -> Path | None:
    """Like `fetch_file`, but return None if `source` is known not to have `filename`."""
    if _query_cache(source, filename) is _CACHED_NO_EXIST:
        return None
    return _resolve_file(source, filename, hint)


def find_cached_file(source: str, filename: str) -> Path | None:
    """Look `filename` up in the Hub cache, without a request."""
    cached = _query_cache(source, filename)
    return Path(cached) if isinstance(cached, str) else None


def _query_cache(source: str, filename: str) -> object:
    with suppress(ValueError):  # the download reports an invalid repository name
        return try_to_load_from_cache(source, filename) if is_hub_name(source) else None
    return None


def _resolve_file(source: str, filename: str, hint: str) -> Path | None:
    if not is_hub_name(source):
        if not expand_path(source).exists():
            raise DgsegError(f"{source} does not exist. ", hint)
        path = expand_path(source) / filename
        return path if path.is_file() else None
    try:
        with _disable_telemetry():
            return Path(hf_hub_download(source, filename))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError:
        reason = f"is gated. Request access at https://huggingface.co/{source}, and {_LOGIN_HINT}"
    except RepositoryNotFoundError:
        reason = f"is neither a local path nor public on huggingface.co. If it is private, {_LOGIN_HINT}"
    except Exception as error:  # the client propagates its HTTP library's errors, which have no common base
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error).__name__
        reason = (
            f"is not a local path, and its {filename} is not cached and could not be downloaded from "
            f"huggingface.co ({cause}). Check the name and the connection"
        )
    raise DgsegError(f"{source} {reason}. ", hint)


@contextmanager
def _disable_telemetry() -> Iterator[None]:
    """`huggingface_hub` reads its environment variable on import, and this constant for each request."""
    with _TELEMETRY_LOCK:
        previous, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = previous
