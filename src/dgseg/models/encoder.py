"""The interface that encoders offer to heads and methods."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dgseg.errors import DgsegError, suggest_choice

FeatureTransform = Callable[[Tensor], Tensor]
"""Maps B×C×... features to the same shape. A ViT's patch tokens are passed as B×C×N."""


@dataclass(frozen=True)
class FeatureSite:
    """A hook point between two encoder modules, at which a method can read or transform the features."""

    module_path: str
    """The path of the submodule whose input (or output, if `is_output`) the features are."""
    channels: int
    prefix_tokens: int | None = None
    """For B×N×C tokens, the number of leading class and register tokens. None for B×C×H×W feature maps."""
    is_output: bool = False


class Encoder(nn.Module):
    """Maps B×3×H×W normalised images to four feature maps, each of which spans the full image."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    sites: dict[str, FeatureSite]
    supports_cuda_graphs: bool = True
    """False for timm's less common families, which may synchronise or draw random numbers on the host."""
    stem_norms: tuple[str, ...] = ()
    """The paths of the BatchNorms that IBN-Net replaces in a CNN."""
    stage_ends: tuple[FeatureSite, ...] = ()
    """The sites at which IBN-Net inserts a normalisation. A transform here also changes the head's input."""

    def site(self, name: str) -> FeatureSite:
        if name not in self.sites:
            hint = suggest_choice(name, self.sites) if self.sites else "Choose an encoder that has sites."
            raise DgsegError(f"The encoder has no site '{name}'. {hint}")
        return self.sites[name]

    def intercept(self, site: str | FeatureSite, transform: FeatureTransform) -> None:
        """Apply `transform` to the features at `site` in every forward pass.

        At a named site, only later encoder stages receive the result, and the head does not.
        """
        site = self.site(site) if isinstance(site, str) else site
        module = self.get_submodule(site.module_path)
        if site.is_output:
            module.register_forward_hook(partial(transform_output, transform))
        else:
            module.register_forward_pre_hook(partial(_transform_input, transform, site.prefix_tokens))


class LibraryEncoder(Encoder):
    """Wraps `network`, a timm or torchvision model without its classifier, and keeps its tensor names."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network


def _transform_input(
    transform: FeatureTransform, prefix_tokens: int | None, _module: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    features, *rest = inputs
    if prefix_tokens is None:
        return transform(features), *rest
    patches = transform(features[:, prefix_tokens:].transpose(1, 2)).transpose(1, 2)
    return torch.cat([features[:, :prefix_tokens], patches], dim=1), *rest


def transform_output(
    transform: FeatureTransform, _module: nn.Module, _inputs: object, features: Tensor
) -> Tensor:
    """A forward hook. Bind `transform` with `partial`, so that `deepcopy` copies it with the network."""
    return transform(features)
