"""Folding: an inference-only copy of a network that computes the same logits in less time."""

import torch
from timm.layers import BatchNormAct2d
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from dgseg.errors import DgsegError, is_out_of_memory
from dgseg.inference.folded_parts import FoldedSegFormerHead, FoldedVit, SparseDepthwise
from dgseg.inference.weight_tracking import copy_for_evaluation
from dgseg.messages import format_option
from dgseg.models.heads import SegFormerHead
from dgseg.models.ops import FastLinear, disable_autocast, has_hooks
from dgseg.models.segmenter import Segmenter
from dgseg.models.timm_encoders import VitEncoder
from dgseg.progress import DEFAULT_PROGRESS


def make_probe_images() -> Tensor:
    """A deterministic 1×3×H×W input on which two networks are compared."""
    return torch.rand(1, 3, 61, 77, generator=torch.Generator().manual_seed(0), device="cpu")


@torch.no_grad()
def fold_network(network: Segmenter, device: torch.device) -> Segmenter:
    """A folded `copy_for_evaluation` on `device`, which shares the tensors that folding does not change.

    Encoders and methods may come from other packages, so the copy is verified on a small image. If its logits
    differ from those of `network`, this warns and returns an unfolded copy.
    """
    folded, probe = copy_for_evaluation(network, device), make_probe_images().to(device)
    with disable_autocast(probe):
        expected, pairs = _trace_conv_bn_pairs(folded, probe)
        if expected.shape[1] != network.classes:
            raise DgsegError(
                f"The network outputs {expected.shape[1]} classes, but the model names {network.classes}. "
                "To learn other classes, train with this model as ",
                format_option("init"),
                ".",
            )
        try:
            _fold_in_place(folded, pairs)
            error = compute_relative_error(folded.eval()(probe), expected)
            if error <= (1e-3 if probe.is_cpu else 2e-2):  # cuDNN rounds to TF32
                return folded
            reason = f"its logits would differ by {error:.2g}"
        except (AttributeError, RuntimeError, TypeError) as failure:
            if is_out_of_memory(failure):
                raise
            reason = str(failure).partition("\n")[0]
    if expected.isfinite().all():  # otherwise prediction reports the non-finite output
        DEFAULT_PROGRESS.warn(f"The network cannot be folded ({reason}). It runs unfolded, which is slower.")
    return copy_for_evaluation(network, device)


def cast_encoder_weights(folded: Segmenter, dtype: torch.dtype) -> None:
    """Convert a folded encoder's matrices once, which autocast would otherwise do in every pass."""
    for module in folded.encoder.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.detach().to(dtype), requires_grad=False))


def compute_relative_error(logits: Tensor, expected: Tensor) -> float:
    """The maximum error of B×classes×h×w `logits`, relative to the largest top-1 logit of `expected`.

    A class that is never predicted has a huge negative logit, which must not hide the others' errors.
    """
    scale = expected.amax(1).abs().max().clamp(min=1) + 0.1 * expected.abs()
    return float(((logits - expected).abs() / scale).max()) if logits.shape == expected.shape else 1.0


def _trace_conv_bn_pairs(
    network: Segmenter, probe: Tensor
) -> tuple[Tensor, list[tuple[nn.Conv2d, nn.BatchNorm2d]]]:
    """The logits, and each BatchNorm with the convolution whose output it receives."""
    producers: dict[int, tuple[nn.Conv2d, Tensor]] = {}  # holding the tensor keeps its id unique
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            producers[id(output)] = module, output
        elif isinstance(module, nn.BatchNorm2d) and id(inputs[0]) in producers and module.track_running_stats:
            pairs.append((producers[id(inputs[0])][0], module))

    layer_types = (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)  # subclasses may compute differently
    hooks = [
        module.register_forward_hook(record_call)
        for module in network.modules()
        if type(module) in layer_types
    ]
    logits = network(probe)
    for hook in hooks:
        hook.remove()
    return logits, pairs


def _fold_in_place(network: Segmenter, pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]]) -> None:
    names = {module: name for name, module in network.named_modules()}
    for conv, norm in pairs:
        assert norm.running_mean is not None and norm.running_var is not None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        network.set_submodule(names[norm], norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    if type(network.head) is SegFormerHead:
        network.head = FoldedSegFormerHead(network.head)
    if isinstance(encoder := network.encoder, VitEncoder):
        vit = encoder.network
        if type(vit) is VisionTransformer and vit.pos_embed is not None:
            network.encoder = FoldedVit(encoder)  # type: ignore[assignment]
    for name, module in list(network.named_modules()):
        if not has_hooks(module) and (faster := _build_faster_layer(module)):
            faster.weight, faster.bias = module.weight, module.bias
            network.set_submodule(name, faster)


def _build_faster_layer(layer: nn.Module) -> nn.Module | None:
    """An equivalent layer of the same shape without weights, or None if there is no faster one."""
    if type(layer) is nn.Linear:
        return FastLinear(layer.in_features, layer.out_features, device="meta")
    if type(layer) is nn.Conv2d and SparseDepthwise.can_replace(layer):
        width, dilation = layer.groups, (layer.dilation[0], layer.dilation[1])
        return SparseDepthwise(width, width, 3, 1, dilation, dilation, width, device="meta")
    return None
