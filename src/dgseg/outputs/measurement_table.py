"""The `measurements.csv` of an output directory or a recording."""

import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from dgseg.files import write_text
from dgseg.outputs.measurements import Measurement
from dgseg.outputs.summary import read_csv_rows, remove_frame_index
from dgseg.spreadsheets import escape_formula, format_csv

MEASUREMENTS_FILENAME = "measurements.csv"

_COLUMNS = ["file", "class", "pixel_count", "area", "object_count", "length", "unit"]
_append_lock = threading.Lock()


def append_measurements(path: Path, file_name: str, measurements: Iterable[Measurement]) -> None:
    """Append the rows of one image or frame. Several threads may do so at once."""
    rows: list[Sequence[str | float]] = [
        [file_name, name, pixel_count, f"{area:.12g}", object_count, f"{length:.7g}", unit]
        for name, pixel_count, area, object_count, length, unit in measurements
    ]
    with _append_lock, path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(format_csv(rows if file.tell() else [_COLUMNS, *rows]))


def read_measurements(path: Path) -> list[list[str]]:
    """The rows below the header. A missing file has none."""
    return read_csv_rows(path)[1:]


def is_measurement_file(path: Path) -> bool:
    """Whether the file has exactly dgseg's columns, so that rewriting it loses no data."""
    header, *rows = read_csv_rows(path)
    return header == _COLUMNS and all(len(row) == len(header) for row in rows)


def merge_measurements(
    path: Path, rows_by_input: Mapping[str, list[list[str]]], summary_names: Set[str]
) -> None:
    """Replace the rows of each input in `rows_by_input`, and drop those of inputs that have no results.

    The keys of `rows_by_input`, and `summary_names`, are values of the summary's column `file`.
    """
    is_own_file = is_measurement_file(path)
    if not (is_own_file or any(rows_by_input.values())):
        return
    new_rows = {_get_input_key(name): rows for name, rows in rows_by_input.items()}
    kept_keys = set(map(_get_input_key, summary_names)) - new_rows.keys()
    rows = [row for row in read_measurements(path) if is_own_file and _get_input_key(row[0]) in kept_keys]
    rows += (row for input_rows in new_rows.values() for row in input_rows)
    if rows:
        write_text(path, format_csv([_COLUMNS, *sorted(rows, key=lambda row: row[0])]))
    else:
        path.unlink()


def _get_input_key(file_name: str) -> str:
    return escape_formula(remove_frame_index(file_name))
