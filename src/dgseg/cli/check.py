"""The command `check`."""

from typing import TYPE_CHECKING

import dgseg
from dgseg.cli.options import DatasetsArgument, JsonOption
from dgseg.cli.progress import ConsoleProgress
from dgseg.cli.tables import print_result, print_table
from dgseg.errors import DgsegError
from dgseg.messages import format_dataset_kind, get_cli_text

if TYPE_CHECKING:
    from dgseg.data.validation import CheckReport, DatasetCheck


def check(data: DatasetsArgument, as_json: JsonOption = False) -> None:
    """Validate datasets and print their class statistics."""
    report = dgseg.check(data, progress=ConsoleProgress())
    problems = [problem for result in report["results"] for problem in result["problems"]]
    for problem in problems:
        problem["message"] = get_cli_text(problem["message"])
    for result in report["results"]:
        result["notes"] = list(map(get_cli_text, result["notes"]))
    print_result(report, as_json, _print_checks)
    if problems:
        detail = f"First problem: {problems[0]['message']}" if as_json else "They are listed above."
        raise DgsegError(f"The check found {len(problems)} problem(s). {detail}")


def _print_checks(report: "CheckReport") -> None:
    for result in report["results"]:
        if result["kind"]:
            kind = format_dataset_kind(result["kind"])
            summary = f"{result['dataset']}: {result['images']} valid images ({kind}, split {result['split']}"
            print(f"{summary}, {result['bit_depth']} bits)" if result["bit_depth"] else f"{summary})")
        if result["splits"]:
            print("Splits: " + ", ".join(f"{split} {count:,}" for split, count in result["splits"].items()))
        if result["images"]:
            _print_class_stats(result)
        for note in result["notes"]:
            print(f"Note: {note}")
        for problem in result["problems"]:
            print(f"Problem: {problem['message']}")
        print("" if result["problems"] else "No problems.\n")


def _print_class_stats(result: "DatasetCheck") -> None:
    total_pixel_count = sum(result["pixels"].values()) + result["ignored_pixels"]

    def format_pixels(count: int) -> tuple[str, str]:
        return f"{count:,}", f"{100 * count / total_pixel_count:.2f}"

    rows = (
        [
            name,
            f"{result['images_per_class'][name]:,}",
            *format_pixels(count),
            str(result["widths"][name] or "-"),
        ]
        for name, count in result["pixels"].items()
    )
    footer = [["ignored", "", *format_pixels(result["ignored_pixels"]), ""]]
    print_table(["class", "images", "pixels", "pixels %", "width px"], rows, footer=footer)
