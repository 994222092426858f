"""`dgseg info`."""

import math
import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import TypedDict, overload

import torch

from dgseg.api.model_reference import ModelReference
from dgseg.exports.onnx_file import get_fixed_size, read_export
from dgseg.files import PathLike
from dgseg.hardware import diagnose_cuda_device, get_default_device, get_default_precision, list_devices
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.config import ModelConfig, Provenance
from dgseg.models.ops import count_parameters
from dgseg.threads import count_usable_cores

_REQUIRED_PACKAGES = ("dgseg", "torch", "torchvision", "timm", "numpy")
_OPTIONAL_PACKAGES = ("onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "openvino", "av")


class SourceInfo(TypedDict):
    name: str
    kind: str
    split: str
    images: int


class TrainingInfo(TypedDict):
    steps: int
    seed: int
    hardware: str | None
    fine_tuned_from: str | None
    teacher: str | None


class ModelHistory(TypedDict):
    made_by: str
    """"train", "average" or "import"."""
    dgseg_version: str
    trainings: list[TrainingInfo]
    """One per member that contributed to the weights."""
    sources: list[SourceInfo]
    earlier_sources: int
    """The number of datasets that trained the initial model or the teacher."""
    reference_pictures: str | None
    """Describes unlabelled training images from outside the sources."""
    target: list[str]
    """Describes the target-domain images used in adaptation or distillation."""
    unknown_training: str | None
    """Describes any training on images that dgseg has no record of."""


class ModelInfo(TypedDict):
    encoder: str
    head: str
    methods: list[str]
    """The stored methods. An export does not record them."""
    parameters: int | None
    """None for a `Predictor` that runs an export."""
    classes: list[str]
    colours: list[list[int]]
    resize: str
    window: int | None
    """The maximum tile side in pixels, or None without tiling."""
    bit_depth: int | None
    """Significant bits of the 16-bit training images, if there were any."""
    value_range: list[int] | None
    """The value range of those images. `bit_depth` is None if that range is narrow."""
    history: ModelHistory


class DeviceInfo(TypedDict):
    device: str
    name: str
    gigabytes: float | None
    """GPU memory, or None for other devices."""


class MachineInfo(TypedDict):
    system: str
    versions: dict[str, str]
    cuda: str | None
    """The CUDA version that PyTorch is built for."""
    optional: dict[str, str]
    """Versions of the installed optional dependencies."""
    devices: list[DeviceInfo]
    device: str
    precision: str
    """`device` and `precision` are the values that "auto" resolves to."""
    cores: int
    threads: int
    unused_cards: list[str]
    """For every unusable NVIDIA GPU, the reason and the fix."""


@overload
def info(model: None = None) -> MachineInfo: ...
@overload
def info(model: PathLike | Predictor) -> ModelInfo: ...
def info(model: PathLike | Predictor | None = None) -> MachineInfo | ModelInfo:
    """Describe a model, or this machine if `model` is None.

    `model` is a model file, run directory, .onnx export, SegFormer checkpoint or `Predictor`.
    """
    if model is None:
        return _build_machine_info()
    reference = ModelReference(model)
    if predictor := reference.predictor:
        config = predictor.config.model_copy(
            update={"provenance": predictor.provenance, "resize": predictor.options}
        )
        tracker = predictor.runner.tracker
        parameter_count = count_parameters(tracker.network) if tracker else None
        return _build_model_info(config, parameter_count, predictor.protocol["resize"])
    if reference.onnx_path:
        graph, config, _ = read_export(reference.onnx_path)
        parameter_count = sum(math.prod(tensor.dims) for tensor in graph.graph.initializer)
        return _build_model_info(config, parameter_count, config.resize.format_size(get_fixed_size(graph)))
    opened = reference.open_model()
    return _build_model_info(opened.config, count_parameters(opened.network), opened.config.resize.size)


def _build_model_info(config: ModelConfig, parameters: int | None, resize: str) -> ModelInfo:
    return {
        "encoder": config.architecture.encoder.name,
        "head": config.architecture.head.kind,
        "methods": list(config.architecture.methods),
        "parameters": parameters,
        "classes": list(config.classes),
        "colours": [list(colour) for colour in config.colours],
        "resize": resize,
        "window": config.resize.window or None,
        "bit_depth": config.bit_depth,
        "value_range": list(config.value_range) if config.value_range else None,
        "history": _build_history(config.provenance),
    }


def _build_history(provenance: Provenance) -> ModelHistory:
    return {
        "made_by": provenance.made_by,
        "dgseg_version": provenance.dgseg_version,
        "trainings": [
            {
                "steps": training.recipe.steps,
                "seed": training.recipe.seed,
                "hardware": training.trained_on,
                "fine_tuned_from": training.recipe.init or None,
                "teacher": training.recipe.teacher or None,
            }
            for training in provenance.trainings
        ],
        "sources": [
            {"name": source.name, "kind": source.kind, "split": source.split, "images": source.images}
            for source in provenance.sources
        ],
        "earlier_sources": len(provenance.earlier_sources),
        "reference_pictures": provenance.reference_pictures,
        "target": list(map(str, provenance.target)),
        "unknown_training": provenance.unknown_training,
    }


def _build_machine_info() -> MachineInfo:
    devices, default_device = list_devices(), get_default_device()
    gpus = [name for name in devices if name.startswith("cuda")] or ["cuda"]
    return {
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), **_get_installed_versions(_REQUIRED_PACKAGES)},
        "cuda": torch.version.cuda,
        "optional": _get_installed_versions(_OPTIONAL_PACKAGES),
        "devices": [_build_device_info(name) for name in devices],
        "device": str(default_device),
        "precision": get_default_precision(default_device),
        "cores": count_usable_cores(),
        "threads": torch.get_num_threads(),
        "unused_cards": list(dict.fromkeys(filter(None, map(diagnose_cuda_device, gpus)))),
    }


def _build_device_info(name: str) -> DeviceInfo:
    if name.startswith("cuda"):
        properties = torch.cuda.get_device_properties(name)
        return {
            "device": name,
            "name": properties.name,
            "gigabytes": round(properties.total_memory / 2**30, 1),
        }
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()  # also names Apple's GPU
    return {"device": name, "name": processor, "gigabytes": None}


def _get_installed_versions(packages: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
