"""The user's cache: private, bounded in size and age, and shared by concurrent jobs.

An entry is a file or directory `<kind>/<key>`. A job leases the entries that it reads, and eviction skips
the entries of every lease whose lock is held. The operating system releases the lock of a killed job.
"""

import hashlib
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_dir

from dgseg.errors import DgsegError
from dgseg.files import expand_path, read_lines, write_atomically

EntryKind = Literal["frames", "labels", "checks", "arrays"]


_DEFAULT_MAX_GIGABYTES = 10
_MAX_IDLE_SECONDS = 14 * 24 * 3600
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(\.json)?")
_LEGACY_FILENAME_PATTERN = re.compile(r"\d+\.jpg|digests\.json|[0-9a-f]{32}\.png|\..*")


def compute_cache_key(*components: object) -> str:
    return hashlib.sha256(ascii(components).encode()).hexdigest()[:32]


def get_entry_path(kind: EntryKind, key: str) -> Path:
    return _get_private_root() / kind / key


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a file below an entry path atomically, with mode 0600 in directories of mode 0700."""
    _create_private_directory(path.parent)
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(content)
    except PermissionError:  # Windows cannot replace a file that a concurrent job has written and opened
        if not path.is_file():
            raise


class CacheLease:
    """Protects entries from eviction until it is garbage-collected or its process exits.

    A pickled copy holds no lock, since a loader worker does not outlive its parent process.
    """

    def __init__(self) -> None:
        self._lock: BaseFileLock | None = None
        self._token = secrets.token_hex(16)

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        return CacheLease, ()

    def open_entry(self, kind: EntryKind, key: str) -> Path:
        """Create the entry's directory if necessary, mark it as recently used, and add it to this lease."""
        lease_path, directory = _get_private_root() / "leases" / self._token, get_entry_path(kind, key)
        _create_private_directory(lease_path.parent)
        with _build_lock(_get_private_root() / "eviction"):
            if self._lock is None:
                self._lock = _build_lock(lease_path)
                self._lock.acquire()
            lease_path.touch(0o600)
            with lease_path.open("a", encoding="ascii") as lease_file:
                lease_file.write(f"{kind}/{key}\n")
            _create_private_directory(directory)
            os.utime(directory)
        return directory


def evict_entries() -> None:
    """Delete expired frames and labels, then the least recently used entries above `DGSEG_CACHE_GB`."""
    root, max_bytes = _get_private_root(), _get_max_bytes()
    _create_private_directory(root)
    with _build_lock(root / "eviction"):
        leased_paths = set(_iter_leased_entries(root))
        entries = []
        for path in (*_iter_entries(root), *_iter_legacy_entries()):
            with suppress(FileNotFoundError):  # the user may delete the cache at any time
                entries.append((path.stat().st_mtime, _compute_size(path), path))
        total_bytes = sum(size for _, size, _ in entries)
        for last_use, size, path in sorted(entries):
            expires = path.is_dir() or not path.is_relative_to(root)  # current statistics hold no pixels
            is_expired = expires and time.time() - last_use > _MAX_IDLE_SECONDS
            if path not in leased_paths and (is_expired or total_bytes > max_bytes):
                with suppress(OSError):  # the next eviction retries
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
                    total_bytes -= size


def _get_cache_directory() -> Path:
    return expand_path(os.environ.get("DGSEG_CACHE") or user_cache_dir("dgseg", appauthor=False))


def _get_private_root() -> Path:
    """Return a per-user subdirectory, since `DGSEG_CACHE` may have other content or other users."""
    return _get_cache_directory() / (f"user-{os.getuid()}" if hasattr(os, "getuid") else "user")


def _get_max_bytes() -> float:
    text = os.environ.get("DGSEG_CACHE_GB") or _DEFAULT_MAX_GIGABYTES
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise DgsegError(f"DGSEG_CACHE_GB is '{text}'. Set it to a non-negative number of gigabytes, such as 10.")


def _build_lock(path: Path) -> BaseFileLock:
    return FileLock(path.with_suffix(".lock"), mode=0o600, thread_local=False)


def _create_private_directory(directory: Path) -> None:
    root = _get_private_root()
    root.parent.mkdir(0o700, parents=True, exist_ok=True)
    root.mkdir(0o700, exist_ok=True)
    if root.stat().st_mode & 0o077:
        root.chmod(0o700)  # raises if another user owns it
    path = root
    for part in directory.relative_to(root).parts:
        path /= part
        path.mkdir(0o700, exist_ok=True)


def _iter_leased_entries(root: Path) -> Iterator[Path]:
    """Yield the entries of active leases, and delete the leases whose process has exited."""
    for lease_path in list((root / "leases").glob("?" * 32)):
        try:
            _build_lock(lease_path).acquire(blocking=False).lock.release()
        except Timeout:
            yield from (root / name for name in read_lines(lease_path))
        else:
            lease_path.with_suffix(".lock").unlink(missing_ok=True)
            lease_path.unlink()


def _iter_entries(root: Path) -> Iterator[Path]:
    return (
        path
        for kind in get_args(EntryKind)
        for path in (root / kind).glob("*")
        if _ENTRY_NAME_PATTERN.fullmatch(path.name)
    )


def _iter_legacy_entries() -> Iterator[Path]:
    """Yield the entries of releases up to 0.8.0, and make them private. Other files are not touched."""
    for path in _iter_entries(_get_cache_directory()):
        with suppress(OSError):
            if path.is_dir():
                is_entry = all(_LEGACY_FILENAME_PATTERN.fullmatch(child.name) for child in path.iterdir())
            else:
                is_entry = path.parent.name == "checks"
            if is_entry and not path.is_symlink():
                path.chmod(0o700 if path.is_dir() else 0o600)  # raises if another user owns it
                yield path


def _compute_size(path: Path) -> int:
    size = 0
    for file in path.rglob("*") if path.is_dir() else [path]:
        with suppress(FileNotFoundError):  # the temporary file of a concurrent job
            size += file.stat().st_size
    return size
