"""A reconstruction of FSDR (Huang et al., CVPR 2021): randomise an image's lowest and highest frequencies.

This is FSDR-SA, with a fixed split of the spectrum. The paper does not specify the learned split fully.
"""

import math
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg.methods.comparators.histograms import match_histograms
from dgseg.methods.comparators.settings import FsdrSettings
from dgseg.methods.protocol import Batch, Losses, Method, TrainerContext
from dgseg.models.heads import Outputs
from dgseg.models.segmenter import Segmenter

_BLOCK_SIZE = 8


def build_zigzag_basis() -> Tensor:
    """Return the 64×64 orthonormal 8×8 DCT basis, with one pattern per row in JPEG's zigzag order."""
    steps = torch.arange(_BLOCK_SIZE)
    waves = F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / _BLOCK_SIZE), dim=1)
    order = sorted(
        product(range(_BLOCK_SIZE), repeat=2), key=lambda index: (sum(index), index[1 - sum(index) % 2])
    )
    return torch.stack([waves[row].outer(waves[column]).flatten() for row, column in order])


class Fsdr(Method):
    patterns: Tensor

    def __init__(self, settings: FsdrSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        variant_indices = [
            index for index in range(64) if not settings.lowest <= index < 64 - settings.highest
        ]
        self.register_buffer("patterns", build_zigzag_basis()[variant_indices], persistent=False)

    def randomise_spectrum(self, images: Tensor, references: Tensor) -> Tensor:
        """Match the histograms of the domain-variant DCT coefficients of B×3×H×W `images` to `references`."""
        height, width = images.shape[-2:]
        padding = (0, -width % _BLOCK_SIZE, 0, -height % _BLOCK_SIZE)

        def compute_dct(pixels: Tensor) -> Tensor:
            """Return the B×3×patterns×rows×columns DCT coefficients of `pixels`."""
            blocks = F.pixel_unshuffle(F.pad(pixels, padding, mode="replicate"), _BLOCK_SIZE)
            return torch.einsum("pk,bckyx->bcpyx", self.patterns, blocks.unflatten(1, (3, -1)))

        coefficients = compute_dct(images)
        matched = match_histograms(coefficients.flatten(3), compute_dct(references).flatten(3)).view(
            coefficients.shape
        )
        blocks = torch.einsum("pk,bcpyx->bckyx", self.patterns, matched - coefficients)
        residual = F.pixel_shuffle(blocks.flatten(1, 2), _BLOCK_SIZE)
        return (images + residual[..., :height, :width]).clamp(0, 1)

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        randomised = trainer.forward(self.randomise_spectrum(batch.images, batch.references[0]))
        losses = trainer.segmentation_losses(randomised, batch.labels)
        return {f"randomised {name}": loss for name, loss in losses.items()}
