"""The base exception and warning, and helpers for their messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from dgseg.messages import Message, format_command
from dgseg.urls import find_url, redact_url


class DgsegError(Exception):
    """Invalid input. The message names the file or setting, its value and the fix.

    Args:
        parts: the parts of the message, which are concatenated.
    """

    def __init__(self, *parts: object) -> None:
        super().__init__(Message(*parts))


class DgsegWarning(UserWarning):
    """A condition that the caller should know about, and that does not stop the work."""


def reject_url(argument: str) -> None:
    if url := find_url(argument):
        raise DgsegError(
            f"{redact_url(url)} is a URL, but a local path is expected. Download or record it first. Only ",
            format_command("predict"),
            " opens a URL, if it is given as a string and as the only input.",
        )


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggest_choice(invalid_name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists the valid ones."""
    names = list(choices)
    nearest = [name for name in names if name.endswith(f".{invalid_name}")] or get_close_matches(
        invalid_name, names, n=1
    )
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {format_list(names, 20)}."


def validate_choice(subject: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise DgsegError(f"Unknown {subject} '{name}'. {suggest_choice(str(name), choices)}")


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is an allocation failure. PyTorch has an exception type for it only on GPUs."""
    return isinstance(error, MemoryError) or any(
        text in str(error) for text in ("out of memory", "allocate memory")
    )


def escape_non_utf8(name: str) -> str:
    """A file name with its non-UTF-8 bytes escaped, for formats that accept only UTF-8."""
    return name.encode(errors="backslashreplace").decode()
