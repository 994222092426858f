"""Importing a SegFormer checkpoint of NVIDIA's mmsegmentation fork or of ReVT, without mmcv."""

from pathlib import Path
from typing import Any

from torch import Tensor

from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.errors import DgsegError
from dgseg.modelfile.build import ConfiguredModel, build_model
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.segformer_names import convert_segmenter_tensors
from dgseg.modelfile.tensors import StateDict, read_pytorch_file

CHECKPOINT_SUFFIXES = (".pth", ".pt")

_HINT = "Pass a trained SegFormer from NVIDIA's or ReVT's code, or a dgseg model."


def import_checkpoint(path: Path) -> ConfiguredModel:
    content = read_pytorch_file(path)
    stored = content.get("state_dict", content)
    if not isinstance(stored, dict):
        raise DgsegError(f"{path} has no state dict. {_HINT}")
    original_tensors = {
        str(name).removeprefix("module."): value
        for name, value in stored.items()
        if isinstance(value, Tensor)
    }
    if "decode_head.fusion_conv.conv.weight" in original_tensors:
        raise DgsegError(
            f"{path} has OpenMMLab's SegFormer head, which normalises each stage and is thus a different "
            f"architecture. {_HINT}"
        )
    tensors = convert_segmenter_tensors(original_tensors)
    try:
        architecture, output_count = _infer_architecture(tensors), len(tensors["head.classifier.weight"])
    except (KeyError, IndexError, ZeroDivisionError) as error:
        raise DgsegError(f"{path} is not a trained SegFormer: it lacks {error}. {_HINT}") from None
    classes = _infer_classes(content.get("meta"), output_count)
    # Some heads keep ADE20K's 150 outputs.
    for name in tensors.keys() & {"head.classifier.weight", "head.classifier.bias"}:
        tensors[name] = tensors[name][: len(classes)]
    try:
        config = ModelConfig.from_import(architecture, classes)
    except DgsegError as error:
        raise DgsegError(f"{path} cannot be opened. ", error) from None
    return build_model(config, tensors, str(path), _HINT)


def _infer_architecture(tensors: StateDict) -> dict[str, Any]:
    """Infer the architecture from tensor shapes. The numbers of attention heads are the same in every MiT."""
    shape: dict[str, list[int]] = {"widths": [], "depths": [], "reductions": [], "ffn_ratios": []}
    for stage in range(4):
        blocks = f"encoder.stages.{stage}.blocks."
        hidden_width, width = tensors[f"{blocks}0.mlp.fc1.weight"].shape[:2]
        reduction = tensors.get(f"{blocks}0.attn.sr.weight")
        shape["widths"].append(width)
        shape["depths"].append(
            sum(name.startswith(blocks) and name.endswith("norm1.weight") for name in tensors)
        )
        shape["reductions"].append(1 if reduction is None else reduction.shape[-1])
        shape["ffn_ratios"].append(hidden_width // width)
    head = {"kind": "segformer", "width": len(tensors["head.fuse.weight"])}
    return {"encoder": {"name": "mit"}, "head": head, "mit": shape}


def _infer_classes(meta: Any, output_count: int) -> list[str]:
    names = meta.get("CLASSES") if isinstance(meta, dict) else None
    if isinstance(names, list | tuple) and 0 < len(names) <= output_count:
        return [str(name).strip() for name in names]
    return (
        list(CLASSES_19)
        if output_count == len(CLASSES_19)
        else [f"class {index}" for index in range(output_count)]
    )
