"""The CSV, LaTeX and JSON formats that the tables of `compare` and `reproduce` have in common."""

import json
from collections.abc import Iterable, Mapping, Sequence

from dgseg.spreadsheets import format_csv

CsvRow = list[str | float | None]

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "†": r"\dag{}",
        "×": r"$\times$",
    }
)


def format_value(value: float | None, deviation: float | None = None, digits: int = 1) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}f}" + ("" if deviation is None else f" ± {deviation:.1f}")


def list_csv_titles(score_titles: Iterable[str]) -> list[str]:
    """Return the headers of two CSV columns per score: its value and its standard deviation."""
    return [title + suffix for title in score_titles for suffix in ("", " deviation")]


def escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def format_latex_row(cells: Iterable[str], italic_from: int | None = None) -> str:
    """Escape and join `cells`. Those from index `italic_from` on are italic."""
    texts = list(map(escape_latex, cells))
    if italic_from is not None:
        texts[italic_from:] = (rf"\textit{{{text}}}" for text in texts[italic_from:])
    return " & ".join(texts) + r" \\"


def format_latex_tabular(header: Sequence[str], rows: Iterable[str], label_column_count: int) -> str:
    """Return a booktabs `tabular` of `format_latex_row` rows. The leading label columns are left-aligned."""
    begin = rf"\begin{{tabular}}{{{('l' * label_column_count).ljust(len(header), 'r')}}}"
    lines = [
        begin,
        r"\toprule",
        format_latex_row(header),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def list_table_filenames(name: str, has_plot: bool = False) -> list[str]:
    suffixes = ["csv", "tex", "json", *(["pdf", "svg"] if has_plot else [])]
    return [f"{name}.{suffix}" for suffix in suffixes]


def render_table_files(
    name: str,
    csv_rows: Iterable[CsvRow],
    latex_lines: Iterable[str],
    record: Mapping[str, object],
    plots: Sequence[bytes] = (),
) -> dict[str, str | bytes]:
    """Return the contents of a table's files by file name. `plots` is empty, or a PDF and an SVG."""
    rounded_rows = ([round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in csv_rows)
    contents = (format_csv(rounded_rows), "\n".join(latex_lines) + "\n", json.dumps(record, indent=2) + "\n")
    return dict(zip(list_table_filenames(name, bool(plots)), [*contents, *plots], strict=True))
