"""Style projection (Eq. 1-7): replace an image's channel statistics by a weighted sum of stored ones."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg.errors import DgsegError
from dgseg.methods.spcnet.bases import Bases
from dgseg.methods.spcnet.settings import StyleProjectionSettings
from dgseg.settings import validate_settings

_EPS = 1e-6
_STRIP_VALUES = 2**18


class StyleProjection(nn.Module):
    """Replaces each sample's style by a weighted sum of the training domains' styles. It has no parameters.

    A style is the D channel means followed by the D standard deviations. In a custom loop, `spcnet_losses`
    and `update_bases` estimate the domains' styles. Before the first update, the module is the identity.

    Args:
        channels: D, the number of channels of the B×D×H×W features.
        domains: The number of training domains, each of which gets one base.
        **options: The keys of `[methods.style_projection]`: `mode`, `distance`, `per_channel`,
            `temperature`, `detach`, `momentum`, `warm_start` and `mask_unused`.
    """

    def __init__(self, channels: int, domains: int = 1, **options: Any) -> None:
        super().__init__()
        if "sites" in options:
            raise DgsegError(
                "'sites' is for recipes. Insert one StyleProjection at each site in your network."
            )
        self.settings = validate_settings(StyleProjectionSettings, options)
        initial_values = torch.cat(
            [0.02 * torch.randn(domains, channels), torch.ones(domains, channels)], dim=1
        )
        self.bases = Bases(initial_values, self.settings)
        self.styles: Tensor | None = None
        """B×2D: the styles of the last training batch."""

    def forward(self, features: Tensor) -> Tensor:
        """Map B×D×... `features` to the same shape."""
        spatial_axes = tuple(range(2, features.ndim))
        float_features = features.to(self.bases.values.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.settings.detach):
            mean = float_features.mean(spatial_axes, keepdim=True)
            # A strip of centred features fits in the CPU cache.
            is_unsplit = (
                float_features.requires_grad or not float_features.is_cpu or torch.compiler.is_compiling()
            )
            strips = (
                [float_features]
                if is_unsplit
                else float_features.chunk(1 + float_features.numel() // _STRIP_VALUES, dim=2)
            )
            squares = torch.stack(
                [(strip - mean).square_().sum(spatial_axes, keepdim=True) for strip in strips]
            )
            deviation = torch.sqrt(squares.sum(0) / math.prod(float_features.shape[2:]) + _EPS)
        styles = torch.cat([mean, deviation], dim=1).flatten(1)
        if self.training:
            self.styles = styles.detach()
        if self.settings.mode == "normalisation":
            new_mean, new_deviation = torch.zeros_like(mean), torch.ones_like(mean)
        else:
            new_mean, new_deviation = (part.view_as(mean) for part in self.project(styles).chunk(2, dim=1))
        gain = new_deviation / deviation  # Eq. 2 and 6, in one pass over the features
        return torch.addcmul(new_mean - mean * gain, float_features, gain).to(features.dtype)

    def project(self, styles: Tensor) -> Tensor:
        """Project B×2D `styles` onto the bases (Eq. 5). Without a usable base, return them unchanged."""
        bases = self.bases.values.unflatten(1, (2, -1))
        blended = (self.compute_weights(styles)[:, :, None] * bases).sum(1).flatten(1)
        return torch.where(self.bases.usable.any(), blended, styles)

    def compute_weights(self, styles: Tensor) -> Tensor:
        """Return the B×M×1 weights of the bases (Eq. 3 and 4), or B×M×D with `per_channel`."""
        mean, deviation = styles[:, None].chunk(2, dim=-1)
        base_mean, base_deviation = self.bases.values.chunk(2, dim=-1)
        match self.settings.distance:
            case "wasserstein":
                distances = (mean - base_mean).square() + (deviation - base_deviation).square()
            case "ratio":
                distances = (mean / deviation - base_mean / base_deviation).abs()
            case "kl":
                spread = (deviation.square() + (mean - base_mean).square()) / (2 * base_deviation.square())
                distances = (base_deviation / deviation).log() + spread - 0.5
        if not self.settings.per_channel:
            distances = distances.mean(-1, keepdim=True)
        scores = 1 / (1 + distances) / self.settings.temperature
        scores = scores.masked_fill(~self.bases.usable[:, None], torch.finfo(scores.dtype).min)
        if self.settings.mode == "substitution":
            return torch.zeros_like(scores).scatter(1, scores.argmax(1, keepdim=True), 1)
        return scores.softmax(1)

    def observe(self, domains: Tensor) -> None:
        """Accumulate the last training batch's styles for the bases of their B `domains`."""
        assert self.styles is not None
        one_hot = F.one_hot(domains, len(self.bases.values)).to(self.styles.dtype)
        self.bases.accumulate(one_hot.T @ self.styles, one_hot.sum(0))

    def update_bases(self) -> None:
        """Update the bases (Eq. 7) from the styles observed since the last update."""
        self.bases.update(self.settings.momentum)
