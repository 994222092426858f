"""Path arguments, bounded parsing of text files, and atomic writes."""

import glob
import json
import os
import re
import secrets
import shutil
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dgseg.errors import DgsegError, format_list, reject_url
from dgseg.messages import format_option

PathLike = str | os.PathLike[str]
PathOrPaths = PathLike | Sequence[PathLike]

MAX_TEXT_BYTES = 64 * 2**20
MAX_NESTING_DEPTH = 64

_NESTING_MESSAGE = f"it is nested more than {MAX_NESTING_DEPTH} levels deep"
_MAX_INTEGER_BITS = 128
_ELEMENT_SIZE = 8
"""The bytes that an element of a list or a dict counts for. Its text has at least one character."""
_LONG_DOTTED_KEY_PATTERN = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING_DEPTH}}}"""
)
"""tomllib needs time and memory that are quadratic in the number of parts of a dotted key."""


def expand_path(argument: PathLike) -> Path:
    """A path with `~` expanded. Path.expanduser would raise on an unknown user, such as in `~data/x`."""
    text = os.path.expanduser(_to_path_string(argument))  # noqa: PTH111
    reject_url(text)
    return Path(text)


def to_path_strings(argument: PathOrPaths) -> list[str]:
    return list(map(_to_path_string, ensure_list(argument)))


def _to_path_string(argument: object) -> str:
    if not isinstance(argument, str | os.PathLike):
        raise DgsegError(
            f"Expected a path, got a value of type {type(argument).__name__}. Check the call's arguments."
        )
    return os.fspath(argument)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    if path.stat().st_size > max_bytes:
        raise DgsegError(f"{path} is over {max_bytes >> 20} MB. Check that it is the right file.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DgsegError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(read_text(path))
    except ValueError as error:
        raise DgsegError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads` within the limits of `parse_bounded`."""
    if _LONG_DOTTED_KEY_PATTERN.search(text):
        raise ValueError(_NESTING_MESSAGE)
    return dict(parse_bounded(tomllib.loads, text))


def parse_json(text: str | bytes) -> Any:
    """`json.loads` within the limits of `parse_bounded`."""
    return parse_bounded(json.loads, text)


def parse_bounded(parse: Callable[[Any], Any], text: str | bytes) -> Any:
    """Return `parse(text)`, or raise ValueError if the result is unsafe to print or to process recursively.

    The limits cover the nesting depth, the size of integers, and the expansion of YAML aliases.
    """
    try:
        document = parse(text)
    except RecursionError:
        raise ValueError(_NESTING_MESSAGE) from None
    remaining_size = max_size = _ELEMENT_SIZE * len(text) + 2**20
    stack = [(document, 0)]
    while stack:
        value, depth = stack.pop()
        if isinstance(value, dict | list):
            children = [*value, *value.values()] if isinstance(value, dict) else value
            stack += [(child, depth + 1) for child in children]
            remaining_size -= _ELEMENT_SIZE * len(children)
        elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise ValueError(f"an integer has more than {_MAX_INTEGER_BITS} bits")
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(_NESTING_MESSAGE)
        remaining_size -= len(value) if isinstance(value, str) else 0
        if remaining_size < 0:
            raise ValueError(f"its aliases expand to more than {max_size:,} bytes")
    return document


def read_lines(path: Path) -> list[str]:
    """The stripped lines of a text file, without the blank ones."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path whose file replaces `path` if the block succeeds.

    The file is in a separate directory, since a library may create more temporary files next to it. With
    `durable`, it is synced to disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = path.parent / f"{_get_partial_prefix(path)}{secrets.token_hex(6)}.partial"
    directory.mkdir()  # on Windows, a file moved out of tempfile's private directories would stay private
    try:
        yield (temporary_path := directory / "content")
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        try:
            temporary_path.replace(path)
        except PermissionError as error:  # Windows replaces no open file
            raise PermissionError(
                error.errno, f"{error.strerror}, or another program has it open", os.fspath(path)
            ) from None
        if durable:
            with suppress(OSError):  # not every system can sync a directory
                descriptor = os.open(path.parent, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def replace_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files replace those of the same names in `directory`: all or none.

    The old files are moved out before any new one is moved in, so not even a killed process mixes versions.
    """
    work_directory = directory / f".staging.{secrets.token_hex(6)}.partial"
    staging_directory, backup_directory = work_directory / "new", work_directory / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        staging_directory.mkdir(parents=True)
        backup_directory.mkdir()
        yield staging_directory
        names = sorted(path.name for path in staging_directory.iterdir())
        backups = [
            (directory / name, backup_directory / name) for name in names if (directory / name).is_file()
        ]
        for source, destination in backups + [(staging_directory / name, directory / name) for name in names]:
            source.replace(destination)
            moves.append((source, destination))
    except BaseException:
        for source, destination in reversed(moves):
            destination.replace(source)  # if this fails too, the backups are not deleted
        shutil.rmtree(work_directory, ignore_errors=True)
        raise
    shutil.rmtree(work_directory, ignore_errors=True)


def _get_partial_prefix(path: Path) -> str:
    """The prefix of `path`'s temporary directories. It omits non-UTF-8 bytes, which libraries reject."""
    return f".{path.name[:40]}.".encode(errors="ignore").decode()


def check_overwrite(
    paths: Iterable[Path],
    is_replaceable: Callable[[Path], bool],
    writer: str,
    overwrite: bool,
    path_option: str = "out",
) -> None:
    """Raise unless `overwrite` is set or each existing path is replaceable, as a file of `writer` is."""
    if overwrite:
        return
    if foreign_paths := [path for path in paths if path.exists() and not is_replaceable(path)]:
        raise DgsegError(
            writer,
            f" did not write {format_list(foreign_paths, 3)}, and would replace it. Choose another ",
            format_option(path_option),
            ", or pass ",
            format_option("overwrite", True),
            ".",
        )


def remove_partial_files(path: Path) -> None:
    """Delete killed processes' temporary files for `path`. No other process may be writing it."""
    for partial in path.parent.glob(f"{glob.escape(_get_partial_prefix(path))}*.partial"):
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, without translating line endings."""
    write_bytes(path, text.encode(errors="backslashreplace"))  # file names may hold non-UTF-8 bytes


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def ensure_list(argument: object) -> list[Any]:
    """The items of a collection or an iterator, or a list of any other single `argument`."""
    return list(argument) if isinstance(argument, list | tuple | Iterator | Set) else [argument]
