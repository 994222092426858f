"""The commands `eval`, `score`, `sweep` and `report`."""

from pathlib import Path
from typing import Annotated, Unpack

import typer

import dgseg
from dgseg.cli.options import (
    DatasetsArgument,
    DeviceOption,
    EveryDecoderOption,
    HeldOutOption,
    JsonOption,
    ModelArgument,
    NoImagesOption,
    OverwriteOption,
    PrecisionOption,
    ProtocolOption,
    RuntimeOption,
    WithModelsOption,
    add_inference_options,
)
from dgseg.cli.progress import ConsoleProgress
from dgseg.cli.tables import print_class_scores, print_result, print_scores, print_sweeps
from dgseg.inference.settings import InferenceKeywords, MaskEncoding


@add_inference_options
def evaluate(
    model: ModelArgument,
    data: DatasetsArgument,
    protocol: ProtocolOption = "model",
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Baseline model. Reports the paired score difference.")
    ] = None,
    other_models: WithModelsOption = None,
    every_decoder: EveryDecoderOption = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "fp32",
    as_json: JsonOption = False,
    **options: Unpack[InferenceKeywords],
) -> None:
    """Evaluate a model on labelled datasets."""
    report = dgseg.evaluate(
        [model, *(other_models or [])],
        data,
        protocol=protocol,
        device=device,
        precision=precision,
        every_decoder=every_decoder,
        against=against,
        progress=ConsoleProgress(),
        **options,
    )
    print_result(report, as_json, print_scores if every_decoder or against else print_class_scores)


def score(
    masks: Annotated[
        str, typer.Argument(metavar="MASKS", help="Directory with one predicted mask per image.")
    ],
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled dataset.")],
    encoding: Annotated[
        MaskEncoding | None, typer.Option(help="Encoding of the mask values. Default: indices.")
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Class names of the masks, if their order differs from DATA's."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate precomputed masks against a labelled dataset."""
    report = dgseg.score(masks, data, encoding=encoding, classes=classes, progress=ConsoleProgress())
    print_result(report, as_json, print_class_scores)


def sweep(
    model: ModelArgument,
    data: DatasetsArgument,
    images: Annotated[
        int, typer.Option(help="Maximum number of images per dataset. Every image is run 25 times.")
    ] = 40,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "fp32",
    runtime: RuntimeOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Evaluate robustness to synthetic image corruptions.

    Applies fog, rain, darkness, blur, noise and JPEG compression at four severity levels. If MODEL is a
    run directory, the results are added to its report.
    """
    sweeps = dgseg.sweep(
        model,
        data,
        images=images,
        device=device,
        precision=precision,
        runtime=runtime,
        progress=ConsoleProgress(),
    )
    print_result(sweeps, as_json, print_sweeps)


def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Run directories, or any models if --eval is passed."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="HTML file to write.")],
    targets: Annotated[
        list[str] | None,
        typer.Option("--eval", metavar="DATA", help="Additional dataset to evaluate. Repeatable."),
    ] = None,
    held_out: HeldOutOption = None,
    no_images: NoImagesOption = False,
    device: DeviceOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Write an HTML report with scores and failure cases."""
    path = dgseg.write_report(
        runs,
        out,
        eval=targets or [],
        held_out=held_out or [],
        pictures=not no_images,
        device=device,
        overwrite=overwrite,
        progress=ConsoleProgress(),
    )
    print(f"Wrote {path}")
