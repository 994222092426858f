"""Low-rank adapters, which exist only during training and are then merged into the weights.

LoRA is Hu et al., ICLR 2022. SoMA is Yun et al., CVPR 2025.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from dgseg.models.ops import (
    apply_linear,
    compute_linear_input_gradient,
    disable_autocast,
    is_autocast_enabled,
)
from dgseg.recipes.training_settings import AdapterType

_FUSED_PROJECTION_COUNTS = {"qkv": 3, "kv": 2}
"""Fused attention layers, by name. They get a separate adapter for every projection."""


class AdaptedLinear(nn.Module):
    """A linear layer with the weight `frozen.weight + up @ down`, initially equal to `layer.weight`."""

    first_up: Tensor
    first_down: Tensor

    def __init__(self, layer: nn.Linear, adapter_type: AdapterType, rank: int, projection_count: int) -> None:
        super().__init__()
        self.frozen = layer.requires_grad_(False)
        weights = layer.weight.detach().unflatten(0, (projection_count, -1))  # P×out×in
        rank = min(rank, *weights.shape[1:])
        if adapter_type == "soma":
            up, down = _factorize_minor_components(weights.double(), rank)
            weights -= up @ down
        else:
            bound = 1 / math.sqrt(layer.in_features)
            up = weights.new_zeros(projection_count, weights.shape[1], rank)
            down = weights.new_empty(projection_count, rank, layer.in_features).uniform_(-bound, bound)
        self.up, self.down = (nn.Parameter(factor.to(weights).contiguous()) for factor in (up, down))
        self.register_buffer("first_up", self.up.detach().clone(), persistent=False)
        self.register_buffer("first_down", self.down.detach().clone(), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The merged weight. Some timm blocks read it instead of calling the layer."""
        return _merge_factors(self.frozen.weight, self.up, self.down)

    @property
    def bias(self) -> Tensor | None:
        return self.frozen.bias

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.ndim != 2:
            return self.forward(tokens.reshape(-1, tokens.shape[-1])).view(*tokens.shape[:-1], -1)
        return _AdaptedProduct.apply(tokens, self.frozen.weight, self.frozen.bias, self.up, self.down)


def _merge_factors(frozen_weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Return `frozen_weight + up @ down`. Merging in bf16 would round a small update away."""
    with disable_autocast(up):
        merged = torch.baddbmm(frozen_weight.view(len(up), -1, frozen_weight.shape[1]), up, down)
    return merged.view(frozen_weight.shape)


class _AdaptedProduct(torch.autograd.Function):
    """`F.linear(rows, frozen_weight + up @ down, bias)` for M×in `rows`, with a frozen weight and bias.

    Merging first is cheaper than a low-rank branch, which passes over the activations twice more. Autograd
    would compute the merged weight's full gradient, so `backward` computes the factors' gradients directly.
    """

    @staticmethod
    def forward(
        context: Any, rows: Tensor, frozen_weight: Tensor, bias: Tensor | None, up: Tensor, down: Tensor
    ) -> Tensor:
        weight = _merge_factors(frozen_weight, up, down)
        if is_autocast_enabled(rows):  # cast here, so that `backward` has the same precision
            dtype = torch.get_autocast_dtype(rows.device.type)
            rows, weight, up, down = rows.to(dtype), weight.to(dtype), up.to(dtype), down.to(dtype)
        context.save_for_backward(rows, weight, up, down)
        return apply_linear(rows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, Tensor, Tensor]:
        rows, weight, up, down = context.saved_tensors
        repeated_rows = rows.expand(len(up), -1, -1)  # P×M×in
        split_gradient = gradient.view(len(rows), len(up), -1).permute(1, 2, 0)  # P×out×M
        if rows.is_cpu and rows.dtype == torch.bfloat16:
            # oneDNN takes a transposed batch only with dense strides, and would otherwise transpose it twice.
            split_gradient = split_gradient.mT.contiguous().view(len(up), len(rows), -1).mT
        up_gradient = split_gradient.bmm(repeated_rows.bmm(down.transpose(1, 2)))
        down_gradient = up.transpose(1, 2).bmm(split_gradient).bmm(repeated_rows)
        rows_gradient = None
        if context.needs_input_grad[0]:
            rows_gradient = compute_linear_input_gradient(gradient, rows, weight)
        return rows_gradient, None, None, up_gradient, down_gradient


def _factorize_minor_components(weights: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The `rank` smallest singular components of P×out×in weights, as P×out×rank and P×rank×in factors.

    The eigenvectors of the smaller Gram matrix are several times faster to compute than a full SVD.
    """
    if weights.shape[1] < weights.shape[2]:
        up, down = _factorize_minor_components(weights.mT, rank)
        return down.mT, up.mT
    right_vectors = torch.linalg.eigh(weights.mT @ weights).eigenvectors[..., :rank]
    scaled_left_vectors = weights @ right_vectors
    roots = scaled_left_vectors.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-12)
    return scaled_left_vectors / roots, (right_vectors * roots).mT


def add_adapters(block: nn.Module, adapter_type: AdapterType, rank: int) -> None:
    """Replace every `nn.Linear` in `block` with an `AdaptedLinear`."""
    for name, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear):
            projection_count = _FUSED_PROJECTION_COUNTS.get(name.rpartition(".")[2], 1)
            block.set_submodule(name, AdaptedLinear(layer, adapter_type, rank, projection_count))


@torch.no_grad()
def merge_adapters(network: nn.Module, keep: float = 1.0) -> None:
    """Restore the `nn.Linear` layers, with `weight = initial + keep * (trained - initial)`."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, AdaptedLinear):
            initial = _merge_factors(layer.frozen.weight, layer.first_up, layer.first_down)
            layer.frozen.weight.copy_(initial.lerp(layer.weight, keep))
            network.set_submodule(name, layer.frozen)
