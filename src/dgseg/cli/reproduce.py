"""The command `reproduce`."""

from typing import Annotated

import typer

import dgseg
from dgseg.cli.options import (
    DeviceOption,
    JsonOption,
    OverwriteTablesOption,
    PrecisionOption,
    SetOption,
    SizeOption,
    StepsOption,
    TablesDirectoryOption,
    parse_overrides,
)
from dgseg.cli.progress import create_console, open_resumable_progress
from dgseg.cli.tables import print_result, print_table
from dgseg.errors import DgsegError
from dgseg.experiments.paper_tables import format_paper_cells, format_paper_notes
from dgseg.experiments.reproduction import ReproducedTable, Reproduction
from dgseg.messages import get_cli_text

_COLUMN_PADDING_CHARACTERS = 3


def reproduce(
    tables: Annotated[
        list[str],
        typer.Argument(metavar="TABLE...", help="revt-3 to revt-7, revt-fig4, or spcnet-1 to spcnet-8."),
    ],
    out: TablesDirectoryOption,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=PATH", help="Path of one of the paper's datasets, or of a substitute. Repeatable."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the runs, their step counts and missing datasets.")
    ] = False,
    steps: StepsOption = None,
    overrides: SetOption = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RECIPE", help="Run only the rows of recipe NAME, using RECIPE instead. Repeatable."
        ),
    ] = None,
    protocol: Annotated[
        str | None, typer.Option(help="Evaluation protocol instead of the paper's; see eval.")
    ] = None,
    size: SizeOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    overwrite: OverwriteTablesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Reproduce result tables of the ReVT and SPC-Net papers.

    Trains and evaluates the required models, and prints the results next to the published values.
    """
    datasets = _parse_assignments(data or [], "--data", "gta5=/data/gta5")
    substitutes = _parse_assignments(recipe or [], "--recipe", "revt-b5=revt-small")
    with open_resumable_progress(out) as progress:
        reproduction = dgseg.reproduce(
            tables,
            datasets,
            out,
            dry_run=dry_run,
            steps=steps,
            set=parse_overrides(overrides),
            recipes=substitutes,
            protocol=protocol,
            size=size,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=progress,
        )
    reproduction["missing"] = {name: get_cli_text(hint) for name, hint in reproduction["missing"].items()}
    print_result(reproduction, as_json, _print_plan if dry_run else _print_paper_tables)
    if not reproduction["tables"]:
        progress.note(
            f"Other jobs are processing the remaining runs in {out}. The last job writes only its requested "
            "tables; rerun this command afterwards if you need different ones."
        )
    elif not dry_run:
        progress.note(f"The tables are also in {out}, as .csv, .tex and .json.")


def _parse_assignments(texts: list[str], flag: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = text.partition("=")
        if not (name and value):
            raise DgsegError(f"{flag} expects NAME=VALUE, such as {example}, got '{text}'.")
        if pairs.setdefault(name, value) != value:
            raise DgsegError(f"{flag} has two values for '{name}'. Pass only one.")
    return pairs


def _print_paper_tables(reproduction: Reproduction) -> None:
    for table in reproduction["tables"]:
        print(table["title"])
        _print_paper_table(table)
        print("\n".join(format_paper_notes(table)), end="\n\n")


def _print_paper_table(table: ReproducedTable) -> None:
    """Split the columns into groups that fit the terminal width. The two label columns are repeated."""
    lines = format_paper_cells(table)
    widths = [max(map(len, column)) + _COLUMN_PADDING_CHARACTERS for column in zip(*lines, strict=True)]
    parts: list[list[int]] = []
    for index in range(2, len(widths)):
        if not parts or sum(widths[column] for column in (*parts[-1], index)) >= create_console().width:
            parts.append([0, 1])
        parts[-1].append(index)
    for part in parts:
        header, *rows = ([line[index] for index in part] for line in lines)
        print_table(header, rows)


def _print_plan(reproduction: Reproduction) -> None:
    _print_paper_tables(reproduction)
    if runs := reproduction["runs"]:
        templates = ("{folder}", "{members}", "{trained}", "{steps:,}", "{batch_size}×{crop}²")
        rows = ([template.format_map(run) for template in templates] for run in runs)
        print_table(["run", "members", "trained", "steps", "batch"], rows)
    untrained = [(run["members"] - run["trained"], run) for run in runs]
    steps = sum(count * run["steps"] for count, run in untrained)
    pixels = sum(count * run["steps"] * run["batch_size"] * run["crop"] ** 2 for count, run in untrained)
    print(
        f"To train: {sum(count for count, _ in untrained)} of {sum(run['members'] for run in runs)} members, "
        f"in {steps:,} steps on {pixels / 1e9:,.1f} gigapixels."
    )
    print("To evaluate: {scores:,} scores on {scored_pictures:,} available images.".format_map(reproduction))
    for name, hint in reproduction["missing"].items():
        print(f"Missing: {name}. {hint}")
