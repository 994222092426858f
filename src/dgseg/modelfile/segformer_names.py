"""Conversion of SegFormer's tensor names between NVIDIA's release, `transformers` and dgseg."""

import re
from collections.abc import Callable

import torch

from dgseg.modelfile.tensors import StateDict

_RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]

_ENCODER_RULES: list[_RenameRule] = [
    (r"^backbone\.", ""),
    # The original mit_b*.pth files count stages from 1.
    (r"^patch_embed(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.patch_embed."),
    (r"^block(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.blocks."),
    (r"^norm(\d)\.", lambda match: f"stages.{int(match[1]) - 1}.norm."),
    # The names in transformers' files.
    (r"^(segformer\.)?(encoder\.)?", ""),
    (r"^patch_embeddings\.(\d)\.", r"stages.\1.patch_embed."),
    (r"^block\.(\d)\.", r"stages.\1.blocks."),
    (r"^layer_norm\.(\d)\.", r"stages.\1.norm."),
    (r"\.layer_norm_(\d)\.", r".norm\1."),
    (r"\.attention\.self\.(q|k|v)(uery|ey|alue)\.", r".attn.\1."),
    (r"\.attention\.self\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.mlp\.dense(\d)\.", r".mlp.fc\1."),
    # The module names of transformers 5.
    (r"\.patch_embeddings\.", ".patch_embed."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.o_proj\.", ".attn.proj."),
    (r"\.attention\.(q|k|v)_proj\.", r".attn.\1."),
    (r"\.attention\.sequence_reduction\.", ".attn."),
    (r"\.sequence_reduction\.", ".sr."),
    # All formats.
    (r"\.layer_norm\.", ".norm."),
    (r"\.dwconv\.dwconv\.", ".dwconv."),
]

_HEAD_RULES: list[_RenameRule] = [
    (r"^decode_head\.", ""),
    (r"^(linear_c|linear_projections)\.(\d)\.proj\.", r"projections.\2."),
    (r"^linear_c(\d)\.proj\.", lambda match: f"projections.{int(match[1]) - 1}."),
    (r"^linear_fuse\.bn\.", "norm."),
    (r"^linear_fuse\.(conv\.)?", "fuse."),
    (r"^linear_pred\.", "classifier."),
    (r"^batch_norm\.", "norm."),
]


_TRANSFORMERS_RULES: list[_RenameRule] = [
    (r"^encoder\.stages\.(\d)\.patch_embed\.", r"segformer.encoder.patch_embeddings.\1."),
    (r"^encoder\.stages\.(\d)\.blocks\.", r"segformer.encoder.block.\1."),
    (r"^encoder\.stages\.(\d)\.norm\.", r"segformer.encoder.layer_norm.\1."),
    (r"^head\.projections\.(\d)\.", r"decode_head.linear_c.\1.proj."),
    (r"^head\.fuse\.", "decode_head.linear_fuse."),
    (r"^head\.norm\.", "decode_head.batch_norm."),
    (r"^head\.", "decode_head."),
    (r"\.norm(\d)\.", r".layer_norm_\1."),
    (r"\.norm\.", ".layer_norm."),
    (r"\.attn\.proj\.", ".attention.output.dense."),
    (r"\.attn\.q\.", ".attn.query."),
    (r"\.attn\.", ".attention.self."),
    (r"\.mlp\.fc(\d)\.", r".mlp.dense\1."),
    (r"\.dwconv\.", ".dwconv.dwconv."),
]


def _apply_rules(name: str, rules: list[_RenameRule]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def convert_encoder_tensors(state_dict: StateDict) -> StateDict:
    """Convert a MiT's tensors to dgseg's names, dropping any ImageNet classifier or segmentation head."""
    tensors = {
        _apply_rules(name, _ENCODER_RULES): tensor
        for name, tensor in state_dict.items()
        if not name.startswith(("head.", "classifier.", "decode_head."))
    }
    for key in [name for name in tensors if ".attn.k." in name]:
        value = key.replace(".attn.k.", ".attn.v.")
        if value in tensors and tensors[value].shape == tensors[key].shape:
            tensors[key.replace(".attn.k.", ".attn.kv.")] = torch.cat([tensors.pop(key), tensors.pop(value)])
    return tensors


def convert_segmenter_tensors(state_dict: StateDict) -> StateDict:
    """Convert a SegFormer's tensors to dgseg's names, dropping the original head's unused `conv_seg`."""
    tensors = {f"encoder.{name}": tensor for name, tensor in convert_encoder_tensors(state_dict).items()}
    for name, tensor in state_dict.items():
        if name.startswith("decode_head.") and ".conv_seg." not in name:
            tensors[f"head.{_apply_rules(name, _HEAD_RULES)}"] = tensor
    return tensors


def convert_to_transformers(state_dict: StateDict) -> StateDict:
    """Convert a SegFormer's tensors to the names of `transformers`, dropping the auxiliary head."""
    tensors = {}
    for dgseg_name, tensor in state_dict.items():
        name = _apply_rules(dgseg_name, _TRANSFORMERS_RULES)
        if ".kv." in name:
            for part, half in zip((".key.", ".value."), tensor.chunk(2), strict=True):
                tensors[name.replace(".kv.", part)] = half.clone()
        elif not name.startswith("auxiliary."):
            tensors[name] = tensor
    return tensors
