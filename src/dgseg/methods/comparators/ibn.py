"""IBN-Net, variant b (Pan et al., ECCV 2018): instance normalisation in the shallow layers."""

import torch
from torch import Tensor, nn

from dgseg.methods.comparators.settings import IbnSettings
from dgseg.methods.comparators.shallow import EPS, apply_affine, compute_moments, install_shallow_layers
from dgseg.methods.protocol import Method
from dgseg.models.segmenter import Segmenter


class InstanceNorm(nn.Module):
    """Instance normalisation that inherits the weight and bias of the BatchNorm that it replaces, if any."""

    def __init__(self, channels: int, replaced: nn.BatchNorm2d | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels)) if replaced is None else replaced.weight
        self.bias = nn.Parameter(torch.zeros(channels)) if replaced is None else replaced.bias

    def forward(self, features: Tensor) -> Tensor:
        mean, variance = compute_moments(features)
        return apply_affine(
            features, mean, self.weight[:, None, None] * (variance + EPS).rsqrt(), self.bias[:, None, None]
        )


class Ibn(Method):
    part = "encoder"
    supports_cuda_graphs = True

    def __init__(self, settings: IbnSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(install_shallow_layers(network.encoder, InstanceNorm)[1])
