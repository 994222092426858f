"""The commands `pick` and `adapt`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import dgseg
from dgseg.cli.options import (
    BitDepthOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    PrecisionOption,
    RunDirectoryOption,
    ValueRangeOption,
    add_run_options,
    parse_run_options,
)
from dgseg.cli.progress import ConsoleProgress, open_resumable_progress
from dgseg.cli.tables import print_result, print_scores
from dgseg.labelling.settings import DEFAULT_CANDIDATE_COUNT, LabelFormat


def pick(
    model: ModelArgument,
    inputs: Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Images, videos and directories.")],
    count: Annotated[int, typer.Option(help="Number of frames to select.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Output directory: a new one, or that of an earlier round.")
    ],
    label_format: Annotated[
        LabelFormat | None,
        typer.Option("--format", help="Format of the pre-labels. Default: the format of DIR, or labelme."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Dataset whose images are excluded from selection. Repeatable."),
    ] = None,
    candidates: Annotated[
        int, typer.Option(help="Maximum number of frames to run the model on, sampled evenly.")
    ] = DEFAULT_CANDIDATE_COUNT,
    bit_depth: BitDepthOption = None,
    value_range: ValueRangeOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Select the most informative frames for labelling.

    The model's predictions are written as pre-labels, to be corrected in a labelling tool.
    """
    from dgseg.modelfile.parsing import is_onnx_path

    picked = dgseg.pick(
        model,
        inputs,
        out,
        count=count,
        format=label_format,
        skip=skip or [],
        candidates=candidates,
        bit_depth=bit_depth,
        value_range=value_range,
        device=device,
        precision=precision,
        progress=ConsoleProgress(),
    )
    is_onnx = is_onnx_path(Path(model))  # an export cannot be trained
    command = ["dgseg", "adapt", "MODEL" if is_onnx else model, "--source", "SOURCE", "--source", str(out)]
    print(f"Wrote {len(picked)} frame(s) with pre-labels. {out / 'README.txt'} says how to correct them.")
    print(f"Then: {shlex.join(command)} --out RUN")
    if is_onnx:
        print(f"MODEL is the model file or run directory from which {model} was exported.")


@add_run_options
def adapt(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="Model file, run directory or SegFormer checkpoint.")
    ],
    out: RunDirectoryOption,
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Labelled dataset of the source or the target domain. Repeatable."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Training steps. Default: 40% of the steps that trained MODEL.")
    ] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Fine-tune a model on labelled or unlabelled target images."""
    keywords = parse_run_options(options)
    with open_resumable_progress(out, out if keywords["overwrite"] else None) as progress:
        report = dgseg.adapt(model, out, source=source or [], steps=steps, progress=progress, **keywords)
    print_result(report, as_json, print_scores)
    progress.note(f"The adapted model is {out / 'model.safetensors'}.")
