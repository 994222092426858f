"""CSV output that spreadsheets cannot run as formulas."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(rows: Iterable[Sequence[str | float | None]]) -> str:
    """The CSV text of `rows`. A cell that starts like a formula is prefixed with an apostrophe."""
    return "".join(map(_format_row, rows))


def escape_formula(cell: str) -> str:
    """The cell as `format_csv` writes it."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def _format_row(row: Sequence[str | float | None]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(  # only with its default line ending does it quote a carriage return
        escape_formula(cell) if isinstance(cell, str) else cell for cell in row
    )
    return text.getvalue().removesuffix("\r\n") + "\n"
