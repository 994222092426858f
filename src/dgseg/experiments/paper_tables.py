"""Formatting reproduced and published values as text cells, CSV, LaTeX and plots."""

import io
from string import ascii_lowercase
from typing import cast

from dgseg.experiments.reproduction import ReproducedRow, ReproducedTable, TableValue
from dgseg.experiments.table_files import (
    CsvRow,
    escape_latex,
    format_latex_row,
    format_latex_tabular,
    format_value,
    list_csv_titles,
    render_table_files,
)

_PUBLISHED = "published"


def format_paper_cells(table: ReproducedTable) -> list[list[str]]:
    """Return the header and up to two lines per row, whose second cell is "ours" or "published"."""
    lines, markers = [["", "", *table["columns"]]], _assign_footnote_markers(table)
    for row in table["rows"]:
        title = row["title"] + "".join(f" {markers[remark]}" for remark in row["remarks"])
        for origin, values in _list_row_values(row) or [("", {})]:
            cells = (
                format_value(*_get_value(values, column), table["digits"]) for column in table["columns"]
            )
            lines.append([title, origin, *cells])
            title = ""
    return lines


def format_paper_notes(table: ReproducedTable) -> list[str]:
    return [
        *table["notes"],
        *(f"{marker} {remark}" for remark, marker in _assign_footnote_markers(table).items()),
    ]


def render_paper_files(table: ReproducedTable) -> dict[str, str | bytes]:
    plots = _plot_curves(table) if any(row["curve"] for row in table["rows"]) else []
    return render_table_files(table["name"], _build_csv_rows(table), _build_latex_lines(table), table, plots)


def _build_csv_rows(table: ReproducedTable) -> list[CsvRow]:
    """Every line of reproduced values repeats all notes, so that it keeps its caveats when filtered."""
    lines: list[CsvRow] = [["row", "figures", *list_csv_titles(table["columns"]), "notes"]]
    for row in table["rows"]:
        for origin, values in _list_row_values(row):
            numbers = (number for column in table["columns"] for number in _get_value(values, column))
            notes = "" if origin == _PUBLISHED else " ".join([*row["remarks"], *table["notes"]])
            lines.append([row["title"], origin, *numbers, notes])
    return lines


def _build_latex_lines(table: ReproducedTable) -> list[str]:
    """The table needs the packages booktabs and graphicx. Published values are italic."""
    header, *rows = format_paper_cells(table)
    body = (
        (r"\addlinespace[2pt] " if index and row[0] else "")
        + format_latex_row(row, 1 if row[1] == _PUBLISHED else None)
        for index, row in enumerate(rows)
    )
    notes = escape_latex(" ".join(format_paper_notes(table)))
    return [
        r"\begin{table}\centering\footnotesize",
        rf"\caption{{{escape_latex(table['title'])}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        format_latex_tabular(header, body, 2) + "}",
        rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize\raggedright {notes}}}",
        r"\end{table}",
    ]


def _plot_curves(table: ReproducedTable) -> list[bytes]:
    """Plot the first column's scores against the member count, one line per curve, as PDF and SVG."""
    from matplotlib.figure import Figure  # imported lazily to keep --help fast

    from dgseg.report.charts import Chart, make_legend_entry, open_axes

    column, chart, pdf = table["columns"][0], Chart(table["title"]), io.BytesIO()
    with open_axes(chart, "models", "our mIoU, %") as axes:
        for index, curve in enumerate(dict.fromkeys(row["curve"] for row in table["rows"])):
            rows = [row for row in table["rows"] if row["curve"] == curve]
            counts, scores = [row["members"] for row in rows], [row["ours"][column]["value"] for row in rows]
            style = make_legend_entry(curve, index)
            axes.plot(counts, scores, color=style.colour, marker=style.marker, markersize=4.5, label=curve)
            axes.set_xticks(counts)
        axes.set_position((0.19, 0.17, 0.78, 0.66))
        axes.legend(loc="lower center", bbox_to_anchor=(0.45, 1), ncols=2, frameon=False, fontsize=8)
        cast(Figure, axes.figure).savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return [pdf.getvalue(), chart.svg]


def _list_row_values(row: ReproducedRow) -> list[tuple[str, dict[str, TableValue]]]:
    return [
        (origin, values)
        for origin, values in (("ours", row["ours"]), (_PUBLISHED, row["published"]))
        if values
    ]


def _get_value(values: dict[str, TableValue], column: str) -> tuple[float | None, float | None]:
    """Return the value and standard deviation in `column`."""
    return (values[column]["value"], values[column]["deviation"]) if column in values else (None, None)


def _assign_footnote_markers(table: ReproducedTable) -> dict[str, str]:
    remarks = dict.fromkeys(remark for row in table["rows"] for remark in row["remarks"])
    return {remark: f"({letter})" for remark, letter in zip(remarks, ascii_lowercase, strict=False)}
