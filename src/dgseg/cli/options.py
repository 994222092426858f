"""The arguments and options that are common to several commands."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dgseg.errors import DgsegError, reject_url
from dgseg.files import parse_toml
from dgseg.inference.settings import EnsembleKind

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="Model file, run directory, .onnx export, hub name or SegFormer checkpoint."
    ),
]
DatasetsArgument = Annotated[list[str], typer.Argument(metavar="DATA...", help="Labelled datasets.")]
DeviceOption = Annotated[str, typer.Option(help="Device: auto, cpu, cuda, cuda:N or mps.")]
PrecisionOption = Annotated[
    str, typer.Option(help="fp32, bf16, fp16 (CUDA only), or auto: bf16 if the device supports it.")
]
RuntimeOption = Annotated[
    str, typer.Option(help="Runtime for an .onnx file: onnxruntime, openvino, or auto for the faster one.")
]
SizeOption = Annotated[
    str | None,
    typer.Option(help="Inference resolution instead of the model's, such as native, 0.3MP, 1024x512 or 50%."),
]
WithModelsOption = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="MODEL", help="Additional model for --ensemble. Repeatable."),
]
DecoderOption = Annotated[int, typer.Option(help="Index of the model or run member whose decoder is used.")]
BitDepthOption = Annotated[
    int | None,
    typer.Option(help="Significant bits of 16-bit images, such as 12. Default: the value used in training."),
]
ValueRangeOption = Annotated[
    tuple[int, int] | None,
    typer.Option(metavar="LOW HIGH", help="Pixel values of 16-bit images that map to black and to white."),
]
EveryDecoderOption = Annotated[
    bool,
    typer.Option(
        "--every-decoder", help="Evaluate with every member's decoder; report mean ± standard deviation."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a recipe key, such as optimizer.lr=1e-4. Repeatable."
    ),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace existing files at --out.")]
TablesDirectoryOption = Annotated[
    Path, typer.Option(metavar="DIR", help="Directory for the runs and tables. Rerun the command to resume.")
]
OverwriteTablesOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing table files in DIR. Runs are never replaced.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the results as one JSON object.")]
SourcesOption = Annotated[
    list[str], typer.Option(metavar="DATA", help="Labelled training dataset. Repeatable.")
]
StepsOption = Annotated[
    int | None, typer.Option(help="Training steps per network. The warm-up is scaled proportionally.")
]
ProtocolOption = Annotated[
    str,
    typer.Option(
        help="Evaluation protocol: model (the model's resize rule), revt, spcnet, robustnet or sliding."
    ),
]
HeldOutOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DATA", help="Held-out split of a source dataset, to measure the domain gap. Repeatable."
    ),
]
RunDirectoryOption = Annotated[
    Path, typer.Option(metavar="RUN", help="Run directory to write. Rerun the command to resume.")
]
NoImagesOption = Annotated[
    bool, typer.Option("--no-pictures", help="Store no images in the run directory or the report.")
]


def _declare_inference_options(
    *,
    size: SizeOption = None,
    window: Annotated[
        int | None,
        typer.Option(help="Maximum tile side in pixels. With 0, only very large images are tiled."),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="Maximum tile stride in pixels. Default with --window: two thirds of it."),
    ] = None,
    flip: Annotated[
        bool, typer.Option("--flip", help="Average the predictions for the image and its horizontal flip.")
    ] = False,
    scales: Annotated[
        list[float] | None,
        typer.Option("--scale", help="Scale factor on the inference resolution. Repeat to average scales."),
    ] = None,
    ensemble: Annotated[
        EnsembleKind | None,
        typer.Option(help="Ensemble the members of a ReVT run, or MODEL and the --with models."),
    ] = None,
    decoder: DecoderOption = 0,
    runtime: RuntimeOption = "auto",
    bit_depth: BitDepthOption = None,
    value_range: ValueRangeOption = None,
) -> None:
    """The signature declares the flags for `InferenceKeywords`."""


def _declare_run_options(
    *,
    eval: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help="Dataset to evaluate after training. Repeatable.")
    ] = None,
    dev: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="Dataset to evaluate during and after training. Repeatable."),
    ] = None,
    held_out: HeldOutOption = None,
    unlabelled: Annotated[
        list[str] | None,
        typer.Option(metavar="IMAGES", help="Unlabelled image, video or directory of them. Repeatable."),
    ] = None,
    teacher: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Model that pseudo-labels the --unlabelled images.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Random seed. Default: the recipe's.")] = None,
    set: SetOption = None,
    no_images: NoImagesOption = False,
    tracker: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Also log settings, curves and scores to mlflow or wandb."),
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """The signature declares the flags that `train` and `adapt` have in common."""


def _add_options[CommandT: Callable[..., None]](
    declaration: Callable[..., None], command: CommandT
) -> CommandT:
    """Replace the `**options` parameter in the signature of `command` with those of `declaration`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    parameters += inspect.signature(declaration).parameters.values()
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


add_inference_options = partial(_add_options, _declare_inference_options)
add_run_options = partial(_add_options, _declare_run_options)


def parse_run_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the values of the `add_run_options` flags to keyword arguments of `train` and `adapt`."""
    keywords = {name: value for name, value in options.items() if value is not None}
    keywords["set"] = parse_overrides(options["set"])
    if keywords.pop("no_images"):
        keywords["set"]["keep_pictures"] = False
    return keywords


def parse_overrides(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse `KEY=VALUE` arguments. A value that is not valid TOML, such as a path, is kept as a string."""
    overrides = {}
    for assignment in assignments or ():
        reject_url(assignment.partition("=")[0])
        key, separator, text = (part.strip() for part in assignment.partition("="))
        if not (key and separator):
            raise DgsegError(f"--set expects KEY=VALUE, such as optimizer.lr=1e-4, got '{assignment}'.")
        try:
            overrides[key] = parse_toml(f"value = {text}")["value"]
        except ValueError:
            overrides[key] = text
    return overrides
