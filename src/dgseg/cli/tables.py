"""Results on standard output, as tables or JSON."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from rich import box
from rich.console import JustifyMethod
from rich.table import Table

from dgseg import launch
from dgseg.cli.progress import create_console
from dgseg.evaluation.records import EvalResult, EvalResults, get_foreground_scores
from dgseg.experiments.table_files import format_value
from dgseg.report.titles import (
    describe_protocol,
    describe_scored_data,
    format_difference,
    format_interval,
    format_similar_augmentations,
    list_caveats,
    shorten_paths,
)

if TYPE_CHECKING:
    from dgseg.api.sweep import SweepResults


_MAX_COLUMN_COUNT = 6
"""A score table with more columns is transposed."""
_EXTRA_METRICS = (
    ("pixel_accuracy", "pixel accuracy", 1),
    ("calibration_error", "calibration error", 1),
    ("trust_correlation", "trust's rank correlation", 2),
)


def print_result[ReportT](report: ReportT, as_json: bool, print_text: Callable[[ReportT], None]) -> None:
    if not launch.is_global_rank_zero():
        return
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_text(report)


def print_scores(report: EvalResults) -> None:
    """Print mIoU with one row per model and one column per dataset."""
    results = report["results"]
    datasets = {result["dataset"]: result for result in results}
    titles = dict(zip(datasets, shorten_paths(list(datasets)), strict=True))
    unit = "score %" if any("object" in result for result in results) else "mIoU %"
    rows: dict[str, dict[str, str]] = {}
    for result in results:
        row, title = rows.setdefault(result["model"], {}), titles[result["dataset"]]
        foreground_scores = get_foreground_scores(result)
        for metric_name, score in foreground_scores.items():
            row[f"{title}, {metric_name}"] = _format_score(result, score)
        row[f"{title}, mIoU" if foreground_scores else title] = _format_score(result, result["miou"])
        if result["protocol"].get("kind") == "synthia" and "means" in result:
            row[f"{title}, 16 classes"] = format_value(result["means"].get("16 classes"))
    for average in report.get("averages", []):
        rows[average["model"]][average["name"]] = format_value(average["miou"])
    for summary in report.get("summary", []):
        title = titles.get(summary["dataset"], summary["dataset"])
        if "object" in datasets.get(summary["dataset"], {}):
            title += ", mIoU"
        row = rows.setdefault(f"mean of {summary['group']}", {})
        row[title] = format_value(summary["mean"], summary["deviation"])
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if columns:
        table = [[unit, *columns]]
        table += ([name, *(row.get(column, "-") for column in columns)] for name, row in rows.items())
        header, *body = zip(*table, strict=True) if len(columns) > _MAX_COLUMN_COUNT else table
        print_table(header, body)
    for name, result in datasets.items():
        if result["skipped"] or result["protocol"].get("kind", "folder") != "folder":
            print(f"{titles[name]}: {describe_scored_data(result)}")
    for result in results:
        if "against" in result:
            print(f"{titles[result['dataset']]}: {format_difference(result['against'])}")
    _print_caveats(results, [titles[result["dataset"]] for result in results])


def print_class_scores(report: EvalResults) -> None:
    """Print one model's IoU with one row per class and one column per dataset."""
    results = report["results"]
    titles = shorten_paths([result["dataset"] for result in results])

    def build_rows(columns: list[dict[str, float | None]], prefix: str = "") -> list[list[str]]:
        names = dict.fromkeys(name for column in columns for name in column)
        return [[prefix + name, *(format_value(column.get(name)) for column in columns)] for name in names]

    footer = [["mIoU", *(_format_score(result, result["miou"]) for result in results)]]
    if any(intervals := [format_interval(result.get("miou_interval")) for result in results]):
        footer.append(["95% interval", *(interval or "-" for interval in intervals)])
    footer += build_rows([result.get("means", {}) for result in results], "over ")
    footer += build_rows(
        [
            {name: scores["miou"] for name, scores in result.get("conditions", {}).items()}
            for result in results
        ],
        "in ",
    )
    footer += [
        [title, *(format_value(cast(float | None, result.get(key)), digits=digits) for result in results)]
        for key, title, digits in _EXTRA_METRICS
        if key in results[0]
    ]
    for title, result in zip(titles, results, strict=True):
        if foreground := result.get("object"):
            iou, dice = _format_score(result, foreground["iou"]), _format_score(result, foreground["dice"])
            interval = format_interval(foreground.get("iou_interval"))
            print(f"{title}: {foreground['name']} IoU {iou}{interval and f' ({interval})'}, Dice {dice}")
    print_table(["IoU %", *titles], build_rows([result["iou"] for result in results]), footer=footer)
    for average in report.get("averages", []):
        print(f"{average['name']}: {average['miou']:.1f}")
    for title, result in zip(titles, results, strict=True):
        print(f"{title}: {describe_scored_data(result)}; {describe_protocol(result['protocol'])}")
    _print_caveats(results, titles)


def print_sweeps(report: "SweepResults") -> None:
    for sweep in report["results"]:
        rows = [
            [
                name,
                *map(format_value, curve["miou"]),
                format_similar_augmentations(curve["seen_in_training"]),
            ]
            for name, curve in sweep["corruptions"].items()
        ]
        print("{dataset}: {images} images".format_map(sweep))
        print_table(["mIoU %", "clean", *map(str, range(1, len(rows[0]) - 2)), "similar augmentation"], rows)
        _print_caveats([sweep], [sweep["dataset"]])


def _format_score(result: EvalResult, score: float | None) -> str:
    return format_value(score) + ("*" if list_caveats(result) else "")


def _print_caveats(results: Sequence[Mapping[str, Any]], titles: Sequence[str]) -> None:
    pairs = zip(results, titles, strict=True)
    for line in dict.fromkeys(
        f"* {title}: {caveat}." for result, title in pairs for caveat in list_caveats(result)
    ):
        print(line)


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    justify: JustifyMethod = "right",
    footer: Sequence[Sequence[str]] = (),
) -> None:
    table = Table(box=box.SIMPLE, show_footer=bool(footer))
    for index, title in enumerate(header):
        alignment: JustifyMethod = justify if index else "left"
        table.add_column(title, "\n".join(row[index] for row in footer), justify=alignment, overflow="fold")
    for row in rows:
        table.add_row(*row)
    create_console().print(table)
