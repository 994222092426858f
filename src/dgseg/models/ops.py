"""Tensor operations used by heads, methods and inference.

Resizing along one axis is also available as a matrix, which can be composed, sliced into strips and exported
for any input size.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

_IS_CONVOLUTION_FASTER = torch.backends.mkldnn.is_available() and not (
    torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
)
"""Whether a 1×1 convolution beats an fp32 matrix product on this CPU.

PyTorch dispatches convolutions to oneDNN, and matrix products to MKL, which does not use AVX-512 on AMD
processors. Where AVX2 is the widest instruction set, MKL reaches the peak throughput.
"""


def resize_bilinear(features: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Resize B×C×H×W feature maps to `size` bilinearly."""
    if all(
        statically_known_true(actual == expected)
        for actual, expected in zip(features.shape[-2:], size, strict=True)
    ):
        return features
    return F.interpolate(features, tuple(size), mode="bilinear", align_corners=align_corners)


def upsample_and_sum(
    finest: Tensor, stages: Sequence[Tensor], top: int = 0, height: int | None = None
) -> Tensor:
    """Add the bilinearly upsampled `stages` to `finest`. All are B×H×W×C tokens.

    If `height` is set, `finest` is a strip that starts at row `top` of a map with `height` rows. One matrix
    product does the vertical upsampling and the sum, so only one full-size tensor is allocated.
    """
    batch_size, row_count, width, _ = finest.shape
    float_like = finest.new_empty(0, dtype=torch.promote_types(finest.dtype, torch.float32))
    weights, resized_stages = [], []
    for stage in stages:
        centres = compute_bilinear_positions(height or row_count, stage.shape[1], float_like)
        source_rows = slice(0, stage.shape[1])
        if height:
            source_rows = compute_source_slice(range(top, top + row_count), height, stage.shape[1])
            centres, stage = centres[top : top + row_count], stage[:, source_rows]
        weights.append(
            compute_bilinear_weights(centres, source_rows.start, source_rows.stop).to(finest.dtype)
        )
        stage_features = resize_bilinear(stage.permute(0, 3, 1, 2), (stage.shape[1], width))
        resized_stages.append(stage_features.permute(0, 2, 3, 1).flatten(2).to(finest.dtype))
    matrix = torch.cat(weights, dim=1).expand(batch_size, -1, -1)
    return torch.baddbmm(finest.flatten(2), matrix, torch.cat(resized_stages, dim=1)).view_as(finest)


def is_autocast_enabled(tensor: Tensor) -> bool:
    """Whether autocast is enabled on the device of `tensor`."""
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context that disables autocast on the device of `tensor`."""
    return torch.autocast(tensor.device.type, enabled=False) if is_autocast_enabled(tensor) else nullcontext()


def downsample_labels(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize B×H×W `labels` to `size` by nearest neighbour, sampling at pixel centres."""
    return F.interpolate(labels[:, None].float(), tuple(size), mode="nearest-exact")[:, 0].long()


def apply_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, computed as a 1×1 convolution where that is faster."""
    if torch.compiler.is_exporting():  # ONNX's Gemm, which the runtimes quantise best, takes only matrices
        return F.linear(tokens.flatten(0, -2), weight, bias).unflatten(0, tokens.shape[:-1])
    if not _should_convolve(tokens):
        if tokens.ndim == 2 and bias is not None:  # what `F.linear` reaches after two more dispatches
            return torch.addmm(bias, tokens, weight.transpose(0, 1))
        return F.linear(tokens, weight, bias)
    output = F.conv2d(_reshape_to_image(tokens), weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*tokens.shape[:-1], -1)


def compute_linear_input_gradient(output_gradient: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of the M×in `rows` in `apply_linear`, which is `output_gradient @ weight`."""
    if not _should_convolve(rows):
        return output_gradient.mm(weight)
    gradient, _, _ = torch.ops.aten.convolution_backward(
        _reshape_to_image(output_gradient),
        _reshape_to_image(rows),
        weight[:, :, None, None],
        bias_sizes=None,
        stride=[1, 1],
        padding=[0, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        output_mask=[True, False, False],
    )
    return gradient.permute(0, 2, 3, 1).reshape(rows.shape)


def _should_convolve(tokens: Tensor) -> bool:
    return (
        _IS_CONVOLUTION_FASTER
        and tokens.is_cpu
        and tokens.dtype == torch.float32
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    )


def _reshape_to_image(tokens: Tensor) -> Tensor:
    """Reshape ...×C `tokens` to a channels-last 1×C×1×M feature map."""
    return tokens.reshape(1, 1, -1, tokens.shape[-1]).permute(0, 3, 1, 2)


class FastLinear(nn.Linear):
    """An `nn.Linear` that uses `apply_linear`."""

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Self:
        """Build a layer that shares the parameters of `layer`, without consuming random numbers."""
        replacement = cls(layer.in_features, layer.out_features, device="meta")
        replacement.weight, replacement.bias = layer.weight, layer.bias
        return replacement

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


def compute_bilinear_positions(
    output_size: int, input_size: int, like: Tensor, align_corners: bool = False
) -> Tensor:
    """Return the input coordinate of each output pixel, with the device and dtype of `like`."""
    targets, sources = (
        torch.arange(count, device=like.device).to(like.dtype) for count in (output_size, input_size)
    )
    last = sources[-1:]
    if align_corners:
        return torch.minimum(targets * (last / targets[-1:].clamp(min=1)), last)
    return torch.minimum(((targets + 0.5) * ((last + 1) / (targets[-1:] + 1)) - 0.5).relu(), last)


def compute_bilinear_weights(centres: Tensor, start: int, stop: int) -> Tensor:
    """Return the len(centres)×(stop − start) interpolation weights of the inputs in [start, stop)."""
    sources = torch.arange(start, stop, device=centres.device).to(centres.dtype)
    return (1 - (centres[:, None] - sources).abs()).relu()


def build_bicubic_matrix(output_size: int, input_size: int, like: Tensor) -> Tensor:
    """Return the output_size×input_size matrix of antialiased bicubic interpolation along one axis."""
    targets, sources = (
        torch.arange(count, device=like.device).to(like.dtype) for count in (output_size, input_size)
    )
    scale = input_size / (targets[-1:] + 1)
    x = ((sources + 0.5 - ((targets + 0.5) * scale)[:, None]) / scale.clamp(min=1)).abs().clamp(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True)


def compute_source_slice(targets: range, output_size: int, input_size: int) -> slice:
    """Return the inputs that the outputs `targets` of bilinear interpolation read (unaligned corners)."""
    first, last = (
        ((2 * index + 1) * input_size - output_size) // (2 * output_size)
        for index in (targets[0], targets[-1])
    )
    return slice(max(first, 0), min(last + 2, input_size))


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has forward hooks, which a faster replacement would not run."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
