"""The command `predict`."""

from pathlib import Path
from typing import Annotated, Literal, Unpack

import typer

import dgseg
from dgseg.cli.options import (
    DeviceOption,
    ModelArgument,
    PrecisionOption,
    WithModelsOption,
    add_inference_options,
)
from dgseg.cli.progress import ConsoleProgress
from dgseg.inference.settings import InferenceKeywords
from dgseg.launch import is_global_rank_zero
from dgseg.signals import raise_on_signals


@add_inference_options
def predict(
    model: ModelArgument,
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Images, videos and directories; or one camera index or stream URL.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Directory for masks/, overlays/ and summary.csv, or a recording."),
    ] = None,
    encoding: Annotated[
        Literal["indices", "cityscapes"],
        typer.Option(help="Mask values: class indices, or label ids for the Cityscapes server."),
    ] = "indices",
    other_models: WithModelsOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    frame_masks: Annotated[
        bool, typer.Option("--frame-masks", help="Also write a mask per video frame.")
    ] = False,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Also write per-pixel confidence maps.")
    ] = False,
    polygons: Annotated[bool, typer.Option("--polygons", help="Also write the objects as GeoJSON.")] = False,
    simplify: Annotated[
        float, typer.Option(metavar="PIXELS", help="Tolerance of the polygon simplification.")
    ] = 0,
    measure: Annotated[
        bool, typer.Option("--measure", help="Also write each class's area, object count and length.")
    ] = False,
    pixel_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Pixel size of images without a CRS, such as 0.5mm or 0.5x0.8mm."),
    ] = None,
    no_legend: Annotated[
        bool, typer.Option("--no-legend", help="Omit the class names from overlays.")
    ] = False,
    no_smoothing: Annotated[
        bool, typer.Option("--no-smoothing", help="Disable temporal smoothing of videos.")
    ] = False,
    show: Annotated[bool, typer.Option("--show", help="Preview a camera or stream in a browser.")] = False,
    seconds: Annotated[
        float | None, typer.Option(help="Stop a camera or stream after this many seconds.")
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Also replace results of other models or options, and files that dgseg did not write.",
        ),
    ] = False,
    **options: Unpack[InferenceKeywords],
) -> None:
    """Segment images, videos, a camera or a network stream.

    Writes masks, overlays and a trust score, which estimates how reliable a prediction is.
    """
    with raise_on_signals():
        paths = dgseg.predict(
            [model, *(other_models or [])],
            inputs,
            out,
            device=device,
            precision=precision,
            encoding=encoding,
            frame_masks=frame_masks,
            confidence=confidence,
            polygons=polygons,
            simplify=simplify,
            measure=measure,
            pixel_size=pixel_size,
            legend=not no_legend,
            smoothing=not no_smoothing,
            show=show,
            seconds=seconds,
            overwrite=overwrite,
            progress=ConsoleProgress(),
            **options,
        )
    from dgseg.media.live_sources import LiveSource

    if is_global_rank_zero() and not LiveSource.parse(inputs[0]):
        print(f"Wrote {len(paths)} result(s) to {out}. summary.csv has their trust scores.")
