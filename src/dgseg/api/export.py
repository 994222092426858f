"""`dgseg export`."""

from typing import Literal

from dgseg.api.model_reference import ModelReference
from dgseg.errors import DgsegError
from dgseg.exports.model_export import (
    ExportResult,
    OnnxOutput,
    export_onnx,
    is_dgseg_export,
    prepare_for_export,
    select_calibration_images,
)
from dgseg.exports.opsets import DEFAULT_OPSET, validate_opset
from dgseg.exports.transformers_export import export_segformer
from dgseg.files import PathLike, check_overwrite, expand_path
from dgseg.inference.predictor import Predictor
from dgseg.inference.saving import rebuild_model
from dgseg.media.sizing import parse_size
from dgseg.messages import format_command, format_option
from dgseg.optional import import_optional
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.runs.hub_export import export_for_hub


def export(
    model: PathLike | Predictor,
    out: PathLike,
    *,
    format: Literal["onnx", "transformers", "hub"] = "onnx",
    output: OnnxOutput = "logits",
    size: str | None = None,
    resize: str | None = None,
    opset: int = DEFAULT_OPSET,
    int8: PathLike | None = None,
    symmetric: bool = False,
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> ExportResult:
    """Export a model as an ONNX file, a directory for the Hugging Face Hub, or a `transformers` SegFormer.

    Args:
        model: a path or a `Predictor`, which is not modified. Its current weights, resize rule and window
            are exported; `flip` and `scales` are not.
        out: the .onnx file, or the directory for the other formats.
        format: "onnx", "transformers", or "hub" for the model file with a model card.
        output: "logits" for resized float images, or "mask" for uint8 frames at their original size.
        size: a static input width and height, such as "1024x512". For a tiled model, this is the tile size.
        resize: a resize rule to export instead of the model's rule and window.
        opset: the ONNX opset, from 17 to 20.
        int8: a directory of typical images, to calibrate INT8 quantisation.
        symmetric: quantise without zero points, as TensorRT requires.
        overwrite: replace files at `out` that are not dgseg exports.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    out, reference = expand_path(out), ModelReference(model)
    if format in ("transformers", "hub"):
        is_set = {
            "size": size,
            "int8": int8,
            "symmetric": symmetric,
            "output": output != "logits",
            "opset": opset != DEFAULT_OPSET,
        }
        if name := next(filter(is_set.get, is_set), None):
            raise DgsegError(format_option(name), f" is for ONNX. Omit it with the {format} format.")
        source = reference.path and reference.path.resolve()
        if (source and out.resolve() in (source, source.parent)) or (out / "run.json").exists():
            raise DgsegError(
                format_option("out"), f" {out} holds the model itself, or a run. Choose another directory."
            )
        rebuilt_model = rebuild_model(prepare_for_export(reference.open_model(), resize))
        if format == "hub":
            export_for_hub(rebuilt_model, None if resize else source, out, overwrite)
        else:
            export_segformer(rebuilt_model, out, overwrite)
        return {"file": str(out)}
    if format != "onnx":
        raise DgsegError(format_option("format"), f" must be onnx, transformers or hub, got {format!r}.")
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise DgsegError(
            format_option("out"),
            f" must be an .onnx file, got {out}. For a directory, use the hub or transformers format.",
        )
    if output not in ("logits", "mask"):
        raise DgsegError(format_option("output"), f" must be logits or mask, got {output!r}.")
    if symmetric and not int8:
        raise DgsegError(
            format_option("symmetric", True), " applies to INT8. Also pass ", format_option("int8"), "."
        )
    validate_opset(opset)
    import_optional("onnxruntime", "onnx")
    check_overwrite([out], is_dgseg_export, format_command("export"), overwrite)
    input_size = parse_size(size) if size else None
    calibration_paths = select_calibration_images(int8) if int8 else []
    cpu_model = prepare_for_export(reference.open_model(), resize)
    return export_onnx(cpu_model, out, output, input_size, opset, calibration_paths, symmetric, progress)
