"""The `Head` interface, and the heads for transformer encoders: linear, SegFormer and detail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg.models.ops import apply_linear, disable_autocast, resize_bilinear, upsample_and_sum


@dataclass(frozen=True)
class Outputs:
    """The results of one forward pass, from which losses are computed. h×w is the head's resolution."""

    features: Sequence[Tensor]
    pixel_features: Tensor
    """B×width×h×w: the head's last feature map."""
    embeddings: Tensor
    """B×width×h×w: the classifier's input."""
    logits: Tensor
    """B×classes×h×w."""
    auxiliary_logits: Tensor | None
    """None outside training mode, or without an auxiliary head."""


class Head(nn.Module):
    """`forward` maps four feature maps to B×width×h×w pixel features, and `classifier` computes logits.

    A method can replace `classifier`, and `embed`, which is applied before it.
    """

    def __init__(self, width: int, classes: int, dropout: float = 0.0, align_corners: bool = False) -> None:
        super().__init__()
        self.width = width
        self.align_corners = align_corners
        self.embed: nn.Module = nn.Dropout2d(dropout)
        self.classifier: nn.Module = nn.Conv2d(width, classes, 1)

    def pixel_features(self, features: Sequence[Tensor], images: Tensor) -> Tensor:
        """Override this instead of `forward` if the head also reads the B×3×H×W `images`, in [0, 1]."""
        return self(features)

    def losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor] | None:
        """Override this to replace the recipe's loss terms. `labels` is B×H×W."""
        return None


class LinearHead(Head):
    """Applies the classifier directly to the last feature map, which is sufficient for a strong ViT."""

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        super().__init__(channels[-1], classes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return features[-1]


class SegFormerHead(Head):
    """SegFormer's head with the original parameters, computed in folded form.

    The original projects each stage, upsamples, concatenates and fuses with a 1×1 convolution. That
    convolution commutes with bilinear upsampling, so each stage's slice of it is multiplied into the stage's
    projection and applied at the stage's resolution. Outputs and gradients stay the same.
    """

    def __init__(self, channels: Sequence[int], width: int, classes: int) -> None:
        super().__init__(width, classes)
        # Dropout commutes with the ReLU, and can run in place before it.
        self.dropout = nn.Dropout2d(0.1, inplace=True)
        self.projections = nn.ModuleList(nn.Linear(in_channels, width) for in_channels in channels)
        self.fuse = nn.Conv2d(len(channels) * width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        nn.init.kaiming_normal_(self.fuse.weight, mode="fan_out")

    def iter_fused_projections(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each stage's projection weight and bias, multiplied by its slice of `fuse`."""
        # The original concatenates the stages from last to first.
        slices = self.fuse.weight.flatten(1).chunk(len(self.projections), dim=1)[::-1]
        for projection, fuse in zip(self.projections, slices, strict=True):
            assert isinstance(projection, nn.Linear)
            yield fuse @ projection.weight, fuse @ projection.bias

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        with disable_autocast(self.fuse.weight):
            projections = list(self.iter_fused_projections())
        finest, *stages = (
            apply_linear(stage.permute(0, 2, 3, 1), *projection)
            for stage, projection in zip(features, projections, strict=True)
        )
        return self.dropout(self.norm(upsample_and_sum(finest, stages).permute(0, 3, 1, 2))).relu_()


class DetailHead(Head):
    """A linear head plus a residual correction that recovers structures thinner than a ViT's patch.

    The correction has `cells`×`cells` values per patch. Its inputs are the linear head's features, a
    pixel-shuffled projection of the tokens at four depths, and convolutional features of the image. It is
    initialised to zero.
    """

    def __init__(self, channels: Sequence[int], width: int, classes: int, cells: int, rank: int = 0) -> None:
        super().__init__(width, classes)
        self.cells_per_side = cells
        hidden_width, stem_width = max(1, width // 2), max(1, width // 4)
        self.coarse = nn.Conv2d(channels[-1], width, 1)
        self.context = nn.Conv2d(width, hidden_width, 1)
        self.cells: nn.Module = nn.Conv2d(rank or sum(channels), cells**2 * hidden_width, 1)
        if rank:
            self.cells = nn.Sequential(nn.Conv2d(sum(channels), rank, 1), self.cells)
        self.edges = nn.Sequential(
            nn.Conv2d(3, stem_width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(stem_width),
            nn.ReLU(inplace=True),
            nn.Conv2d(stem_width, hidden_width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(hidden_width),
        )
        output_conv = nn.Conv2d(hidden_width, width, 1, bias=False)
        nn.init.zeros_(output_conv.weight)
        self.correction = nn.Sequential(
            nn.GELU(), nn.Conv2d(hidden_width, hidden_width, 3, padding=1), nn.GELU(), output_conv
        )

    def pixel_features(self, features: Sequence[Tensor], images: Tensor) -> Tensor:
        cells = F.pixel_shuffle(self.cells(torch.cat(list(features), dim=1)), self.cells_per_side)
        height, width = cells.shape[-2:]
        coarse = self.coarse(features[-1])
        edges = self.edges(resize_bilinear(images - 0.5, (4 * height, 4 * width)))
        fine = edges + cells + resize_bilinear(self.context(coarse), (height, width))
        return resize_bilinear(coarse, (height, width)) + self.correction(fine)
