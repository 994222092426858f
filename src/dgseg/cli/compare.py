"""The command `compare`."""

from typing import Annotated

import typer

import dgseg
from dgseg.cli.options import (
    DeviceOption,
    JsonOption,
    OverwriteTablesOption,
    PrecisionOption,
    ProtocolOption,
    SetOption,
    SizeOption,
    SourcesOption,
    StepsOption,
    TablesDirectoryOption,
    parse_overrides,
)
from dgseg.cli.progress import open_resumable_progress
from dgseg.cli.tables import print_result, print_table
from dgseg.experiments.comparison import Comparison
from dgseg.experiments.comparison_tables import format_comparison_cells, format_comparison_notes


def compare(
    recipes: Annotated[
        list[str], typer.Argument(metavar="RECIPE...", help="Built-in recipe names or TOML files.")
    ],
    source: SourcesOption,
    targets: Annotated[
        list[str], typer.Option("--eval", metavar="DATA", help="Dataset to evaluate. Repeatable.")
    ],
    out: TablesDirectoryOption,
    shifted: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DATA", help="Dataset to evaluate under synthetic fog and darkness. Repeatable."
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(help="Number of seeds per recipe. Other finished seeds in DIR are included.")
    ] = 3,
    steps: StepsOption = None,
    overrides: SetOption = None,
    protocol: ProtocolOption = "model",
    size: SizeOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    overwrite: OverwriteTablesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare the accuracy and cost of recipes over several seeds."""
    with open_resumable_progress(out) as progress:
        comparison = dgseg.compare(
            recipes,
            source,
            out,
            eval=targets,
            shifted=shifted or [],
            seeds=seeds,
            steps=steps,
            set=parse_overrides(overrides),
            protocol=protocol,
            size=size,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=progress,
        )
    print_result(comparison, as_json, print_comparison)
    progress.note(f"The table is also in {out / 'comparison.csv'}, .tex and .json.")


def print_comparison(comparison: Comparison) -> None:
    """Print scores and costs as two tables, so that both fit a narrow terminal."""
    table, split = format_comparison_cells(comparison), 2 + len(comparison["protocols"])
    for header, *rows in ([row[:split] for row in table], [row[:1] + row[split:] for row in table]):
        print_table(header, rows)
    print("\n".join(format_comparison_notes(comparison)))
