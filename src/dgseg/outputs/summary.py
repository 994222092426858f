"""Reading and writing the `summary.csv` of an output directory."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dgseg.files import write_text
from dgseg.spreadsheets import format_csv

SUMMARY_FILENAME = "summary.csv"

_LEGACY_COLUMNS = ("file", "trust", "output")
"""The columns that earlier releases wrote."""
_ESCAPED_BYTE_PATTERN = re.compile(r"\\u(dc[89a-f][0-9a-f])")
"""How `write_text` stores a byte of a file name that is not valid UTF-8."""


class SummaryRow(NamedTuple):
    file: str = ""
    trust: str = ""
    output: str = ""
    model: str = "unknown"
    options: str = ""
    bit_depth: str = ""
    input_id: str = ""
    """`InputFile.path_digest` and `InputFile.compute_content_digest`, joined by a hyphen."""

    @property
    def model_digest(self) -> str:
        """The last word of `model`, which identifies the weights."""
        return self.model.rpartition(" ")[2]

    @property
    def path_digest(self) -> str:
        return self.input_id.partition("-")[0]

    @property
    def content_digest(self) -> str:
        return self.input_id.partition("-")[2]


def read_summary(path: Path) -> list[SummaryRow]:
    """Read the rows that have an `output`, ignoring unknown columns. An unreadable file has no rows."""
    header, *lines = read_csv_rows(path)
    rows = (dict(zip(header, line, strict=False)) for line in lines)
    return [
        SummaryRow(**{key: row[key] for key in SummaryRow._fields if key in row})
        for row in rows
        if row.get("output")
    ]


def is_summary_file(path: Path) -> bool:
    """Whether the file has exactly dgseg's columns, so that rewriting it loses no data."""
    header, *lines = read_csv_rows(path)
    return tuple(header) in (_LEGACY_COLUMNS, SummaryRow._fields) and all(
        len(line) == len(header) for line in lines
    )


def write_summary(path: Path, rows: Iterable[SummaryRow]) -> None:
    write_text(path, format_csv([SummaryRow._fields, *sorted(rows, key=lambda row: row.output)]))


def remove_frame_index(file_name: str) -> str:
    """The input's name in a value of the column `file`, such as "drive.mp4#000012"."""
    return re.sub(r"#\d+$", "", file_name)


def read_csv_rows(path: Path) -> list[list[str]]:
    """The header and the rows. An unreadable file has an empty header."""
    with (
        suppress(FileNotFoundError, ValueError, csv.Error),
        path.open(encoding="utf-8-sig", newline="") as file,
    ):
        text = (_ESCAPED_BYTE_PATTERN.sub(lambda match: chr(int(match[1], 16)), line) for line in file)
        return list(filter(None, csv.reader(text))) or [[]]
    return [[]]
