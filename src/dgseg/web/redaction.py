"""Removing local paths from the messages that a server sends."""

import os
import re

from dgseg.errors import escape_non_utf8
from dgseg.messages import get_cli_text

_PATH_START_PATTERN = re.compile(r"(?<![\w./\\])(?:[A-Za-z]:)?[/\\](?=\S)")
_COMPONENT_PATTERN = re.compile(r"[^/\\\n]+[/\\]+")


def redact_paths(text: str) -> str:
    """Remove the existing directories from each absolute path in `text`.

    The file system decides where a path ends, because a directory's name may contain spaces.
    """
    position = 0
    while root := _PATH_START_PATTERN.search(text, position):
        start, end = root.span()
        while component := _COMPONENT_PATTERN.match(text, end):
            if not os.path.isdir(text[start : component.end()]):  # noqa: PTH112 (it never raises)
                break
            end = component.end()
        if end > root.end():
            text = text[:start] + text[end:]
        position = start + 1
    return escape_non_utf8(text)


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    return redact_paths(get_cli_text(error))
