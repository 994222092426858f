"""The command `bench`."""

from pathlib import Path
from typing import Annotated

import typer

import dgseg
from dgseg.cli.options import DeviceOption, JsonOption, ModelArgument, OverwriteOption
from dgseg.cli.progress import ConsoleProgress
from dgseg.cli.tables import print_result, print_table
from dgseg.evaluation.speed_table import BenchResults, get_benchmark_score, get_metric_name
from dgseg.experiments.table_files import format_value


def bench(
    model: ModelArgument,
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="Labelled dataset, to also measure accuracy.")
    ] = None,
    fps: Annotated[
        float, typer.Option(help="Frame rate that the recommended configuration must reach.")
    ] = 25,
    size: Annotated[
        list[str] | None,
        typer.Option(help="Resolution to benchmark. Repeatable. Default: the model's and two lower ones."),
    ] = None,
    images: Annotated[int, typer.Option(help="Maximum number of DATA images to evaluate.")] = 100,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Path of the accuracy-latency plot; requires DATA. Default: bench.svg."
        ),
    ] = None,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure inference speed per runtime, precision and resolution.

    With DATA, also recommend the most accurate configuration that reaches --fps.
    """
    results = dgseg.bench(
        model,
        data,
        fps=fps,
        size=size or (),
        images=images,
        out=out or (Path("bench.svg") if data else None),
        device=device,
        overwrite=overwrite,
        progress=ConsoleProgress(),
    )
    print_result(results, as_json, print_benchmarks)


def print_benchmarks(report: BenchResults) -> None:
    choice, results = report.get("choice"), sorted(report["results"], key=lambda result: result["ms"])
    header, rows = ["runtime", "precision", "size", "ms", "frames/s"], []
    if choice:
        header.append(f"{get_metric_name(results)} %")
    for result in results:
        numbers = [result["ms"], 1000 / result["ms"]]
        if choice:
            numbers.append(get_benchmark_score(result))
        rows.append([result["runtime"], result["precision"], result["resize"], *map(format_value, numbers)])
    print_table(header, rows)
    print(f"Latency from image to mask, for {report['timed_on']}.")
    if not choice:
        print("Pass a labelled dataset to also measure the accuracy of these configurations.")
        return
    print(f"Scores are on {report['scored_on']}. {report['chart']} plots them against latency.")
    if choice["in_time"]:
        print(f"The most accurate configuration at {report['fps']:g} frames/s:")
    else:
        print(f"No configuration reaches {report['fps']:g} frames/s. The fastest:")
    print(*(f"  {command}" for command in choice["commands"]), sep="\n")
