"""Recognising a report that dgseg has written, without importing Matplotlib."""

from contextlib import suppress
from pathlib import Path

_SIGNATURE = b'<meta name="generator" content="dgseg '


def is_report_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _SIGNATURE in file.read(256)
    return False
