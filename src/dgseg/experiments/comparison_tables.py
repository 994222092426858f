"""Formatting a comparison of recipes as text cells, CSV and LaTeX."""

from dgseg.errors import format_list
from dgseg.experiments.comparison import Comparison, ComparisonRow, SeedStatistics
from dgseg.experiments.table_files import (
    CsvRow,
    escape_latex,
    format_latex_row,
    format_latex_tabular,
    format_value,
    list_csv_titles,
    render_table_files,
)
from dgseg.report.titles import shorten_paths

COMPARISON_TABLE_NAME = "comparison"
_DIGITS_BY_COST_COLUMN = {"M parameters": 2, "GFLOP": 1, "training min": 1, "inference ms": 0}


def format_comparison_cells(comparison: Comparison) -> list[list[str]]:
    """Return the header, followed by one row per recipe."""
    lines = [["recipe", "seeds", *_list_score_titles(comparison), *_DIGITS_BY_COST_COLUMN]]
    for row in comparison["rows"]:
        title = f"{row['recipe']} †" if row["outside_pictures"] else row["recipe"]
        scores = (format_value(score["mean"], score["deviation"]) for score in _list_scores(row))
        costs = (
            format_value(cost, digits=digits)
            for cost, digits in zip(_list_costs(row), _DIGITS_BY_COST_COLUMN.values(), strict=True)
        )
        lines.append([title, str(len(row["seeds"])), *scores, *costs])
    return lines


def format_comparison_notes(comparison: Comparison) -> list[str]:
    hardware = dict.fromkeys(name for row in comparison["rows"] for name in row["trained_on"])
    protocols = comparison["protocols"]
    protocol_by_title = dict(zip(shorten_paths(list(protocols)), protocols.values(), strict=True))
    external_data = dict.fromkeys(filter(None, (row["outside_pictures"] for row in comparison["rows"])))
    return [
        "mIoU in percent: mean ± sample standard deviation over the seeds.",
        f"Trained on {', '.join(hardware)}. FLOPs and inference time are for "
        f"{comparison['cost_measured_on']}.",
        *(
            f"{title} is the mean of {protocol['shift']}."
            for title, protocol in protocol_by_title.items()
            if "shift" in protocol
        ),
        *(
            f"{title} has no {format_list(protocol['stray_classes'])}. "
            "Absent classes are excluded from the means, and predicting them counts as an error."
            for title, protocol in protocol_by_title.items()
            if protocol["stray_classes"]
        ),
        *(f"† Training also used external images: {description}." for description in external_data),
    ]


def render_comparison_files(comparison: Comparison) -> dict[str, str | bytes]:
    score_titles = list_csv_titles(_list_score_titles(comparison))
    csv_rows: list[CsvRow] = [["recipe", "seeds", *score_titles, *_DIGITS_BY_COST_COLUMN, "outside pictures"]]
    for row in comparison["rows"]:
        scores = (value for score in _list_scores(row) for value in (score["mean"], score["deviation"]))
        csv_rows.append(
            [row["recipe"], len(row["seeds"]), *scores, *_list_costs(row), row["outside_pictures"]]
        )
    header, *rows = format_comparison_cells(comparison)
    latex_lines = [
        r"\begin{table}\centering",
        rf"\caption{{{escape_latex(' '.join(format_comparison_notes(comparison)))}}}",
        format_latex_tabular(header, map(format_latex_row, rows), 1),
        r"\end{table}",
    ]
    return render_table_files(COMPARISON_TABLE_NAME, csv_rows, latex_lines, comparison)


def _list_score_titles(comparison: Comparison) -> list[str]:
    return [*comparison["rows"][0]["object"], *shorten_paths(list(comparison["protocols"]))]


def _list_scores(row: ComparisonRow) -> list[SeedStatistics]:
    return [*row["object"].values(), *row["miou"].values()]


def _list_costs(row: ComparisonRow) -> list[float | None]:
    minutes = None if row["training_seconds"] is None else row["training_seconds"] / 60
    return [row["parameters"] / 1e6, row["flops"] / 1e9, minutes, 1000 * row["inference_seconds"]]
