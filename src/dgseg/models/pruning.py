"""Structured pruning of a ViT's attention heads and MLP channels, with least-squares reconstruction.

Each sublayer keeps the units that best reproduce the unpruned network's tokens, as in Optimal Brain Surgeon
(Hassibi and Stork, 1993). Refitting its output layer then also corrects the errors of earlier blocks.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import LayerScale
from torch import Tensor, nn

from dgseg.models.ops import FastLinear
from dgseg.models.vit_forward import compute_attention_heads

_RIDGE = 1e-3
"""Relative to the activations' mean variance."""
_REMOVAL_DIVISOR = 7
"""A round removes one in so many units, and then updates the others' saliencies."""


def resize_block(block: Any, attention_fraction: float, mlp_fraction: float) -> None:
    """Give a standard block narrower layers, which keep its leading heads and MLP channels."""
    attention = block.attn
    head_count = max(1, round(attention_fraction * attention.num_heads))
    _keep_attention_channels(attention, torch.arange(head_count * attention.head_dim))
    _keep_mlp_channels(block.mlp, torch.arange(max(1, round(mlp_fraction * block.mlp.fc1.out_features))))


@torch.no_grad()
def prune_vit(network: Any, pruned: Any, images: Tensor) -> None:
    """Set the weights of `pruned`, a narrower copy of `network`, from B×3×H×W normalised `images`.

    `network` is consumed. The sides of `images` must be multiples of the patch size.
    """
    expected = tokens = network.norm_pre(network._pos_embed(network.patch_embed(images))).flatten(0, 1)
    batch_size = len(images)
    for block, pruned_block in zip(network.blocks, pruned.blocks, strict=True):
        attention, mlp = block.attn, block.mlp

        heads = compute_attention_heads(attention, block.norm1(expected), batch_size)
        expected = expected + block.ls1(attention.proj(heads))
        heads = compute_attention_heads(attention, block.norm1(tokens), batch_size)
        channels, weight, bias = select_channels(
            heads, expected - tokens, pruned_block.attn.attn_dim, attention.head_dim
        )
        _keep_attention_channels(attention, channels)
        tokens = tokens + _refit_output(attention.proj, block.ls1, weight, bias)(heads[:, channels])

        expected = expected + block.ls2(mlp(block.norm2(expected)))
        hidden = mlp.act(mlp.fc1(block.norm2(tokens)))
        channels, weight, bias = select_channels(hidden, expected - tokens, pruned_block.mlp.fc2.in_features)
        _keep_mlp_channels(mlp, channels)
        tokens = tokens + _refit_output(mlp.fc2, block.ls2, weight, bias)(hidden[:, channels])
    pruned.load_state_dict(network.state_dict())


def select_channels(
    inputs: Tensor, targets: Tensor, channel_count: int, group_size: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose `channel_count` columns of the N×C `inputs`, in groups, to predict the N×D `targets` linearly.

    Returns their indices, and the D×`channel_count` weight and the bias of the ridge regression.
    """
    input_mean, target_mean = inputs.mean(0), targets.mean(0)
    centred = inputs - input_mean
    gram, moments = (centred.T @ centred).double(), (centred.T @ (targets - target_mean)).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    groups = torch.arange(len(gram)).view(-1, group_size)
    while True:
        channels, count = groups.flatten(), len(groups)
        inverse = torch.linalg.inv(gram[channels][:, channels])
        weight = inverse @ moments[channels]
        if len(channels) <= channel_count:
            return channels, weight.T.float(), target_mean - input_mean[channels] @ weight.float()
        # The increase of the squared error if a group is removed and the others are refitted.
        inverse_blocks = inverse.view(count, group_size, count, group_size).diagonal(0, 0, 2).permute(2, 0, 1)
        weight = weight.view(count, group_size, -1)
        saliency = (weight * torch.linalg.solve(inverse_blocks, weight)).sum((1, 2))
        kept_count = max(channel_count // group_size, count - max(1, count // _REMOVAL_DIVISOR))
        groups = groups[saliency.topk(kept_count).indices.sort().values]


def _refit_output(
    layer: nn.Linear, layer_scale: nn.Module, weight: Tensor, bias: Tensor
) -> Callable[[Tensor], Tensor]:
    """Make `layer_scale(layer(x))` equal `x @ weight.T + bias`, and return that function.

    The weights keep their magnitude, for which the learning rates are tuned.
    """
    scale = torch.ones(len(weight))
    if isinstance(layer_scale, LayerScale):
        scale = layer_scale.gamma.copy_(
            (weight.square().mean(1).sqrt() / layer.weight.std()).clamp(min=1e-12)
        )
    layer.weight.copy_(weight / scale[:, None])
    layer.bias.copy_(bias / scale)
    return nn.Sequential(layer, layer_scale)


def _keep_attention_channels(attention: Any, channels: Tensor) -> None:
    qkv_channels = torch.cat([channels + index * attention.attn_dim for index in range(3)])
    attention.qkv = _slice_linear(attention.qkv, qkv_channels, slice(None))
    attention.proj = _slice_linear(attention.proj, slice(None), channels)
    attention.attn_dim, attention.num_heads = len(channels), len(channels) // attention.head_dim


def _keep_mlp_channels(mlp: Any, channels: Tensor) -> None:
    mlp.fc1 = _slice_linear(mlp.fc1, channels, slice(None))
    mlp.fc2 = _slice_linear(mlp.fc2, slice(None), channels)


def _slice_linear(layer: nn.Linear, rows: Tensor | slice, columns: Tensor | slice) -> FastLinear:
    weight = layer.weight.detach()[rows][:, columns].clone()
    sliced = FastLinear(weight.shape[1], len(weight), bias=False, device="meta")
    sliced.weight = nn.Parameter(weight)
    if layer.bias is not None:
        sliced.bias = nn.Parameter(layer.bias.detach()[rows].clone())
    return sliced
