"""The command `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import dgseg
from dgseg.cli.options import JsonOption, ModelArgument, OverwriteOption
from dgseg.cli.progress import ConsoleProgress
from dgseg.cli.tables import print_result
from dgseg.exports.opsets import DEFAULT_OPSET

if TYPE_CHECKING:
    from dgseg.exports.model_export import ExportResult


def export(
    model: ModelArgument,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Output .onnx file, or directory for other formats.")
    ],
    export_format: Annotated[
        Literal["onnx", "transformers", "hub"],
        typer.Option("--format", help="Export format. hub writes the model file and a model card."),
    ] = "onnx",
    output: Annotated[
        Literal["logits", "mask"],
        typer.Option(help="ONNX output. mask takes uint8 frames and includes resizing and argmax."),
    ] = "logits",
    opset: Annotated[
        int, typer.Option(help="ONNX opset, from 17 (for ONNX Runtime 1.16) to 20.")
    ] = DEFAULT_OPSET,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Static input size. Default: dynamic.")
    ] = None,
    resize: Annotated[
        str | None,
        typer.Option(metavar="RULE", help="Resize rule to export instead of the model's rule and tiling."),
    ] = None,
    int8: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Quantise to INT8, with the calibration images in DIR."),
    ] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric", help="Use symmetric quantisation, which TensorRT requires.")
    ] = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Export a model to ONNX, transformers or Hugging Face Hub files."""
    result = dgseg.export(
        model,
        out,
        format=export_format,
        output=output,
        size=size,
        resize=resize,
        opset=opset,
        int8=int8,
        symmetric=symmetric,
        overwrite=overwrite,
        progress=ConsoleProgress(),
    )
    print_result(result, as_json, print_export_result)


def print_export_result(result: "ExportResult") -> None:
    print(f"Wrote {result['file']}")
    if "error" in result:
        print(f"In fp32, the maximum relative error of its logits against PyTorch is {result['error']:.1e}.")
    if "int8_agreement" in result:
        print(
            f"INT8 agrees with fp32 on {result['int8_agreement']:.2f}% of the pixels of "
            f"{result['compared_pictures']} image(s) not used for calibration. Run 'dgseg eval' for its mIoU."
        )
