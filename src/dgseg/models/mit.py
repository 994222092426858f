"""The Mix Transformer, SegFormer's encoder (Xie et al., 2021).

Tokens are kept as B×H×W×C. That is the channels-last layout of a B×C×H×W map, so the convolutions
between the linear layers need no copy.
"""

import math

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from dgseg.models.encoder import Encoder, FeatureSite
from dgseg.models.ops import FastLinear
from dgseg.models.settings import MitShape


def _convolve_tokens(conv: nn.Module, tokens: Tensor) -> Tensor:
    return conv(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, width: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, width, kernel_size, stride, kernel_size // 2)
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        """Map B×C×H×W features to B×h×w×width tokens."""
        return self.norm(self.proj(features).permute(0, 2, 3, 1))


class SpatialReductionAttention(nn.Module):
    """Self-attention whose keys and values come from a grid `reduction` times coarser."""

    def __init__(self, width: int, heads: int, reduction: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = FastLinear(width, width)
        self.kv = FastLinear(width, 2 * width)
        self.proj = FastLinear(width, width)
        self.sr = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.norm = nn.LayerNorm(width) if reduction > 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        context = tokens if self.sr is None else self.norm(_convolve_tokens(self.sr, tokens))
        query = self.q(tokens).flatten(1, 2).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.kv(context).flatten(1, 2).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).reshape(tokens.shape))


class MixFfn(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.fc1 = FastLinear(width, hidden_width)
        self.dwconv = nn.Conv2d(hidden_width, hidden_width, 3, padding=1, groups=hidden_width)
        self.fc2 = FastLinear(hidden_width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(_convolve_tokens(self.dwconv, self.fc1(tokens))))


class MitBlock(nn.Module):
    def __init__(self, shape: MitShape, stage: int, drop_path: float) -> None:
        super().__init__()
        width = shape.widths[stage]
        self.norm1 = nn.LayerNorm(width, shape.norm_eps)
        self.attn = SpatialReductionAttention(width, shape.heads[stage], shape.reductions[stage])
        self.norm2 = nn.LayerNorm(width, shape.norm_eps)
        self.mlp = MixFfn(width, width * shape.ffn_ratios[stage])
        self.drop_path = DropPath(drop_path)
        self.uses_checkpointing = stage < 3
        """Recompute the Mix-FFN's wide activations in the backward pass, except at the lowest resolution."""

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens)))
        if self.uses_checkpointing and tokens.requires_grad:
            mlp_output = checkpoint(self._forward_mlp, tokens, use_reentrant=False, preserve_rng_state=False)
        else:
            mlp_output = self._forward_mlp(tokens)
        return tokens + self.drop_path(mlp_output)

    def _forward_mlp(self, tokens: Tensor) -> Tensor:
        return self.mlp(self.norm2(tokens))


class MitStage(nn.Module):
    def __init__(self, shape: MitShape, stage: int, drop_paths: list[float]) -> None:
        super().__init__()
        width = shape.widths[stage]
        in_channels, kernel_size, stride = (shape.widths[stage - 1], 3, 2) if stage else (3, 7, 4)
        self.patch_embed = PatchEmbedding(in_channels, width, kernel_size, stride)
        self.blocks = nn.Sequential(*(MitBlock(shape, stage, rate) for rate in drop_paths))
        self.norm = nn.LayerNorm(width, shape.norm_eps)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patch_embed(features))).permute(0, 3, 1, 2)


class MixTransformer(Encoder):
    def __init__(self, shape: MitShape, drop_path: float = 0.0) -> None:
        super().__init__()
        rates = torch.linspace(0, drop_path, sum(shape.depths)).split(list(shape.depths))
        self.stages = nn.ModuleList(MitStage(shape, stage, rates[stage].tolist()) for stage in range(4))
        self.channels = shape.widths
        self.strides = (4, 8, 16, 32)
        self.sites = {
            f"s{stage}": FeatureSite(f"stages.{stage}", shape.widths[stage - 1]) for stage in (1, 2, 3)
        }
        self.apply(_init_weights)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


def _init_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv2d):
        fan_out = math.prod(module.kernel_size) * module.out_channels / module.groups
        nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
    else:
        return
    assert module.bias is not None
    nn.init.zeros_(module.bias)
