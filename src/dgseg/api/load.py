"""`dgseg.load`."""

from copy import copy
from typing import Unpack

from dgseg.api.model_reference import ModelLike, ModelReference
from dgseg.errors import DgsegError
from dgseg.exports.loading import open_predictor
from dgseg.inference.predictor import Predictor
from dgseg.inference.settings import InferenceKeywords, collect_option_overrides
from dgseg.media.value_range import parse_value_range
from dgseg.messages import format_command, format_option
from dgseg.threads import import_torch


def load(
    model: ModelLike, device: str = "auto", precision: str | None = None, **options: Unpack[InferenceKeywords]
) -> Predictor:
    """Load a model for prediction.

    Args:
        model: a model file, run directory, .onnx export, hub name or SegFormer checkpoint; a list of them
            for an ensemble; or a `Predictor`. A `Predictor` is not modified: the result uses the same
            `network`, and inherits its device, precision and options unless others are passed.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "fp32" (the default), "bf16", "fp16", or "auto" for bf16 if the device supports it.
        options: `size` overrides the stored resize rule, and `bit_depth` or `value_range` the stored range
            of 16-bit images. `window` and `stride` set the tiling. `flip` and `scales` add test-time
            augmentation. `ensemble` is "encoder", "mean" or "product", for a ReVT run or a list of models;
            `decoder` is the index of the member whose decoder the "encoder" ensemble uses. `runtime` is
            "onnxruntime" or "openvino", for an export.
    """
    overrides = collect_option_overrides(**options)
    predictor = _open_predictor(ModelReference(model), device, precision, options).with_options(overrides)
    if value_range := parse_value_range(options.get("bit_depth"), options.get("value_range")):
        predictor.config = predictor.config.model_copy(update={"value_range": value_range})
        predictor.requested_range = value_range
    return predictor


def _open_predictor(
    model: ModelReference, device: str, precision: str | None, options: InferenceKeywords
) -> Predictor:
    ensemble, decoder = options.get("ensemble"), options.get("decoder") or 0
    runtime = options.get("runtime") or "auto"
    if model.predictor:
        if ensemble or decoder or runtime not in ("auto", model.predictor.runner.runtime):
            raise DgsegError(
                "'ensemble', 'decoder' and 'runtime' cannot be changed on a Predictor. Pass the model's path."
            )
        return _copy_predictor(model.predictor, str(device), precision or "auto")
    precision = precision or "fp32"
    if model.onnx_path and not (ensemble or decoder):
        return open_predictor(model.name, str(device), precision, runtime)
    if runtime != "auto":
        raise DgsegError(
            format_option("runtime", runtime),
            f" is for .onnx files. Export {model.name} with ",
            format_command("export"),
            " first.",
        )
    import_torch()
    from dgseg.api.torch_loading import open_torch_predictor

    return open_torch_predictor(model, device, precision, options)


def _copy_predictor(predictor: Predictor, device: str, precision: str) -> Predictor:
    """Here, "auto" keeps the device or precision of `predictor`. On another device type, it means fp32."""
    runner, result = predictor.runner, copy(predictor)
    result.config = predictor.config.model_copy(update={"provenance": predictor.provenance})
    if device in ("auto", runner.device_type):
        device = str(runner.device)
    if precision == "auto":
        precision = runner.precision if device.startswith(runner.device_type) else "fp32"
    if (device, precision) != (str(runner.device), runner.precision):
        if runner.tracker is None:
            raise DgsegError(
                f"This export is loaded on {runner}. To change the device or precision, pass its path."
            )
        from dgseg.api.torch_loading import build_moved_runner

        result.runner = build_moved_runner(runner.tracker, device, precision)
    return result
