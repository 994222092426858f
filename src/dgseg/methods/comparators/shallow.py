"""Helpers for IBN-Net, RobustNet and WildNet, which insert a layer at three early sites of a CNN."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dgseg.errors import DgsegError
from dgseg.models.encoder import Encoder

EPS = 1e-5


def compute_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the B×C×1×1 means and biased variances of B×C×H×W `features`, in at least single precision."""
    float_features = features.to(torch.promote_types(features.dtype, torch.float32))
    mean = float_features.mean((2, 3), keepdim=True)
    return mean, (float_features - mean).square().mean((2, 3), keepdim=True)


def apply_affine(features: Tensor, mean: Tensor, gain: Tensor, shift: Tensor | float = 0.0) -> Tensor:
    """Return gain·(features − mean) + shift. Unlike `nn.InstanceNorm2d`, this keeps the memory format."""
    return torch.addcmul(shift - mean * gain, features, gain).to(features.dtype)


def install_shallow_layers[LayerT: nn.Module](
    encoder: Encoder, build_layer: Callable[[int, nn.BatchNorm2d | None], LayerT]
) -> tuple[list[LayerT], list[LayerT]]:
    """Insert `build_layer(channels, replaced_batch_norm)` at each shallow site of `encoder`.

    Returns the stem's layers, which are now submodules of `encoder`, and the layers at the stage ends, which
    are only hooks and which the caller must register as submodules.
    """
    if not encoder.stage_ends:
        raise DgsegError(
            "IBN-Net, RobustNet and WildNet need a ResNet, MobileNetV2 or ShuffleNetV2. Change "
            "'encoder.name'."
        )
    stem_layers, stage_layers = [], []
    for path in encoder.stem_norms:
        norm = encoder.get_submodule(path)
        if not isinstance(norm, nn.BatchNorm2d):
            raise DgsegError(
                "Only one of 'ibn', 'robustnet' and 'wildnet' can replace the stem's BatchNorm. Keep one."
            )
        stem_layers.append(build_layer(norm.num_features, norm))
        encoder.set_submodule(path, stem_layers[-1])
    for site in encoder.stage_ends:
        stage_layers.append(build_layer(site.channels, None))
        encoder.intercept(site, stage_layers[-1])
    return stem_layers, stage_layers
