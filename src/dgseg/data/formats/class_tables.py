"""Readers for the class lists of labelling tools. They return the `[classes]` table of a dataset.toml."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dgseg.data.classes import normalise_class_name
from dgseg.errors import DgsegError
from dgseg.files import read_text

ClassTable = dict[str, list[Any]]


def build_class_table(rows: Iterable[tuple[str, Any]]) -> ClassTable:
    """Group (class name, label value) `rows` by normalised class name."""
    table: dict[str, tuple[str, list[Any]]] = {}
    for name, value in rows:
        table.setdefault(normalise_class_name(name), (" ".join(name.split()), []))[1].append(value)
    return dict(table.values())


def read_labelmap(path: Path, indexed: bool) -> ClassTable:
    """Read CVAT's `name:r,g,b:parts:actions` lines. If `indexed`, the label values are the row indices."""
    pattern = r"(?P<name>.+?):\s*(?P<r>\d{1,3})\s*,\s*(?P<g>\d{1,3})\s*,\s*(?P<b>\d{1,3})\s*(:[^:]*){0,2}"
    rows = _read_colour_rows(path, pattern, "car:0,0,142::")
    return build_class_table(
        (name, index if indexed else colour) for index, (name, colour) in enumerate(rows)
    )


def read_label_colors(path: Path) -> ClassTable:
    """Read the CamVid format's lines of `r g b name`."""
    pattern = r"(?P<r>\d{1,3})\s+(?P<g>\d{1,3})\s+(?P<b>\d{1,3})\s+(?P<name>.+)"
    return build_class_table(_read_colour_rows(path, pattern, "0 0 142 car"))


def _read_colour_rows(path: Path, pattern: str, example: str) -> Iterator[tuple[str, list[int]]]:
    for line_number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if line and not line.startswith("#"):
            match = re.fullmatch(pattern, line)
            if not match or max(colour := [int(value) for value in match.group("r", "g", "b")]) > 255:
                raise DgsegError(f"Line {line_number} of {path} is malformed. Use the format '{example}'.")
            yield match["name"], colour


def read_pixel_values(paths: Iterable[Path]) -> ClassTable:
    """Read Roboflow's per-split `_classes.csv`: a header, then rows of pixel value and class name."""
    names: dict[int, str] = {}
    for path in paths:
        text = read_text(path)
        separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # spreadsheets may change it
        lines = enumerate(text.split("\n"), 1)
        rows = [
            (line_number, cells) for line_number, line in lines if (cells := _parse_csv_line(line, separator))
        ]
        header = [normalise_class_name(cell) for cell in rows.pop(0)[1]] if rows else []
        if not {"pixel value", "class"} <= set(header):
            raise DgsegError(
                f"{path} does not begin with 'Pixel Value, Class'. Make that its first line, or "
                "export the project as Semantic Segmentation Masks."
            )
        for line_number, cells in rows:
            row = dict(zip(header, cells, strict=False))
            value, name = row.get("pixel value", ""), row.get("class", "")
            if len(cells) > len(header) or not re.fullmatch(r"\d{1,5}", value) or not name:
                raise DgsegError(f"Line {line_number} of {path} is malformed. Use the format '1, car'.")
            first_name = names.setdefault(int(value), name)
            if normalise_class_name(first_name) != normalise_class_name(name):
                raise DgsegError(
                    f"Line {line_number} of {path} names the value {value} '{name}', but it is "
                    f"'{first_name}' elsewhere. Export all splits together."
                )
    return build_class_table((name, value) for value, name in sorted(names.items()))


def _parse_csv_line(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, without the trailing empty ones that spreadsheets add."""
    line = line.rstrip(separator + " ")[: csv.field_size_limit()]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
