"""Caching encoder outputs, so that variants with common encoders encode every image only once."""

import torch
from torch import Tensor, nn

from dgseg.hardware import Hardware
from dgseg.inference.base_runner import Runner
from dgseg.inference.ensembles import Ensemble
from dgseg.inference.folding import fold_network
from dgseg.models.segmenter import Segmenter


class _CachingEncoder(nn.Module):
    """Wraps an encoder, and caches the feature maps of its last B×3×H×W input."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self._cached: tuple[Tensor, list[Tensor]] | None = None

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._cached is None or not torch.equal(images, self._cached[0]):
            self._cached = images, self.encoder(images)
        return self._cached[1]


def fold_with_encoder_cache(network: Segmenter, hardware: Hardware) -> Segmenter:
    """Return a folded copy of `network` whose encoder is a `_CachingEncoder`."""
    folded = fold_network(hardware.move_to_device(network).eval(), hardware.device)
    folded.encoder = _CachingEncoder(folded.encoder)  # type: ignore[assignment]
    return folded


class SharedEncoderRunner(Runner):
    """Runs `fold_with_encoder_cache` networks in fp32 without copying them, which would split the cache."""

    runtime = "pytorch"

    def __init__(self, network: Segmenter | Ensemble, hardware: Hardware) -> None:
        super().__init__(hardware)
        self._network = network
        self.align_corners = isinstance(network, Segmenter) and network.head.align_corners

    def __call__(self, images: Tensor) -> Tensor:
        network = self._network
        return network(images) if isinstance(network, Ensemble) else network.outputs(images).logits
