"""Semantic clustering (Eq. 8-14): classify a pixel by the nearest of one prototype per class and domain."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.methods.protocol import Losses, Seen
from dgseg.methods.spcnet.bases import Bases
from dgseg.methods.spcnet.settings import SemanticClusteringSettings
from dgseg.models.ops import apply_linear, disable_autocast, downsample_labels
from dgseg.settings import validate_settings

_MIN_CLASSES_FOR_LAYER_NORM = 8
_STRIP_PIXELS = 4096
_MASKED_SCORE = -1e4
"""A score below all others. It is finite, so that upsampling and sums produce no NaN."""


def _l2_normalise(vectors: Tensor) -> Tensor:
    """F.normalize along the last axis, in place where no gradient is needed."""
    scale = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=1e-6).reciprocal()
    return vectors * scale if vectors.requires_grad else vectors.mul_(scale)


class SemanticClustering(nn.Module):
    """A classifier from B×channels×h×w features to B×classes×h×w logits, by the nearest prototype.

    In a custom loop, `spcnet_losses` computes its two losses, and `update_bases` updates its prototypes.

    Args:
        channels: The number of input channels.
        classes: The number of classes, at most 255.
        domains: The number of training domains. Each class gets one prototype for each.
        **options: The keys of `[methods.semantic_clustering]`: `width`, `logits`, `temperature`,
            `variance_weight`, `discrimination_weight`, `positives`, `shared_start`, `momentum`,
            `momentum_ramp`, `warm_start` and `mask_unused`.
    """

    def __init__(self, channels: int, classes: int, domains: int = 1, **options: Any) -> None:
        super().__init__()
        if classes > IGNORE_INDEX:
            raise DgsegError(
                f"SemanticClustering takes up to {IGNORE_INDEX} classes, not {classes}. Merge some."
            )
        settings = validate_settings(SemanticClusteringSettings, options)
        self.embedding = PixelEmbedding(channels, settings.width)
        self.classifier = PrototypeClassifier(settings, classes, domains)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(self.embedding(features))


class PixelEmbedding(nn.Module):
    """Maps B×in_channels×h×w features to B×width×h×w unit vectors."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(in_channels, width, 1)
        self.fc2 = nn.Conv2d(width, width, 1)
        self.norm = nn.LayerNorm(width)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_normal_(layer.weight)
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad or not features.is_cpu or torch.compiler.is_compiling():
            return self._embed(features)
        # Pixels are independent, and a strip's intermediate results fit in the CPU cache.
        row_count = max(1, _STRIP_PIXELS // (features.shape[0] * features.shape[3]))
        return torch.cat([self._embed(strip) for strip in features.split(row_count, dim=2)], dim=2)

    def _embed(self, features: Tensor) -> Tensor:
        pixels = self.fc2(F.relu(self.fc1(features), inplace=True)).permute(0, 2, 3, 1)
        return _l2_normalise(self.norm(_l2_normalise(pixels.to(self.norm.weight.dtype)))).permute(0, 3, 1, 2)


class PrototypeClassifier(nn.Module):
    """Maps B×width×h×w embeddings to B×classes×h×w logits (Eq. 8)."""

    def __init__(self, settings: SemanticClusteringSettings, classes: int, domains: int) -> None:
        super().__init__()
        self.settings = settings
        initial_values = torch.randn(classes, 1 if settings.shared_start else domains, settings.width)
        self.bases = Bases(F.normalize(initial_values.expand(-1, domains, -1), dim=-1), settings)
        has_enough_classes = settings.logits == "auto" and classes >= _MIN_CLASSES_FOR_LAYER_NORM
        self.norm = nn.LayerNorm(classes) if has_enough_classes or settings.logits == "layer-norm" else None
        self.recorded = Seen()
        """The `embeddings` of the last training pass, until their losses are computed."""

    def compute_cosines(self, embeddings: Tensor) -> Tensor:
        """Return the ...×classes×domains cosine similarities of ...×width `embeddings` to the prototypes.

        Autocast is disabled, because half precision cannot distinguish nearby prototypes.
        """
        prototypes = F.normalize(self.bases.values, dim=-1)  # a weight average shortens unit vectors
        with disable_autocast(embeddings):
            cosines = apply_linear(embeddings, prototypes.flatten(0, 1), None)
        return cosines.unflatten(-1, prototypes.shape[:2])

    def forward(self, embeddings: Tensor) -> Tensor:
        usable = self.bases.usable
        has_prototype = usable.any(1)
        cosines = self.compute_cosines(embeddings.permute(0, 2, 3, 1))
        scores = cosines.masked_fill(~usable, _MASKED_SCORE).amax(-1)
        scores = scores.masked_fill(~has_prototype, 0)  # so that a class's first pixels have a finite loss
        logits = scores / self.settings.temperature if self.norm is None else self.norm(scores)
        if self.training:
            self.recorded["embeddings"] = embeddings
        else:
            logits = logits.masked_fill(~has_prototype, _MASKED_SCORE)
        return logits.permute(0, 3, 1, 2)

    def compute_losses(
        self, embeddings: Tensor, labels: Tensor, domains: Tensor, totals: Tensor | None = None
    ) -> Losses:
        """Return the two weighted losses, and accumulate the B×width×h×w `embeddings` for the next update.

        `labels` is B×H×W, and `domains` has B indices. For a micro-batch, `totals` is the
        `TrainerContext.denominator` of `count_embeddings`.
        """
        self.recorded.clear()
        cells = self._compute_cell_indices(labels, domains, embeddings.shape[-2:])
        pixels = embeddings.permute(0, 2, 3, 1).reshape(-1, embeddings.shape[1])
        sums, counts = self._sum_by_cell(cells, pixels), self._sum_by_cell(cells)
        self.bases.accumulate(sums, counts)
        usable = self.bases.usable
        totals = counts.clamp(min=1) if totals is None else totals

        cosines = self.compute_cosines(pixels).flatten(1)
        target_cosines = cosines.gather(1, cells.clamp(max=counts.numel() - 1)[:, None])[:, 0]
        variance = self._sum_by_cell(cells, (1 - target_cosines).square()) / totals * usable  # Eq. 11
        means = F.normalize(processes.total(sums), dim=-1)
        discrimination = self._compute_discrimination_loss(self.compute_cosines(means), usable)
        discrimination = discrimination * (counts / totals * usable.any(1, keepdim=True))
        return {
            "variance": self.settings.variance_weight * variance.mean(),
            "discrimination": self.settings.discrimination_weight * discrimination.mean(),
        }

    def count_embeddings(self, labels: Tensor, domains: Tensor, size: Sequence[int]) -> Tensor:
        """Return the classes×domains pixel counts of `labels` downsampled to `size`."""
        return self._sum_by_cell(self._compute_cell_indices(labels, domains, size))

    def update_bases(self, progress: float | None = None) -> None:
        """Update the prototypes (Eq. 13). `progress` is the completed fraction of training."""
        momentum = self.settings.momentum
        if self.settings.momentum_ramp:
            if progress is None:
                raise DgsegError(
                    "'momentum_ramp' is on, but 'progress' is None. Pass 'progress', from 0 to 1."
                )
            momentum = math.exp(-0.1 * (1 - progress) ** 2)
        self.bases.update(momentum, unit_length=True)
        self.recorded.clear()

    def _compute_cell_indices(self, labels: Tensor, domains: Tensor, size: Sequence[int]) -> Tensor:
        """Return each pixel's cell, `class * domain_count + domain`. Ignored pixels get one past the last."""
        grid, labels = self.bases.counts, downsample_labels(labels, size)
        cells = labels * grid.shape[1] + domains[:, None, None]
        return torch.where(labels == IGNORE_INDEX, grid.numel(), cells).flatten()

    def _sum_by_cell(self, cells: Tensor, values: Tensor | None = None) -> Tensor:
        """Sum N×... `values` by their N `cells` to classes×domains×.... Without `values`, count them."""
        grid = self.bases.counts
        values = grid.new_ones(len(cells)) if values is None else values
        sums = values.new_zeros(grid.numel() + 1, *values.shape[1:]).index_add(0, cells, values)
        return sums[:-1].unflatten(0, grid.shape)

    def _compute_discrimination_loss(self, cosines: Tensor, usable: Tensor) -> Tensor:
        """Return Eq. 12 for each cell, from the C×M×C×M `cosines` of the cell means to the prototypes."""
        scores = cosines / self.settings.temperature
        same_class = torch.eye(len(usable), dtype=torch.bool, device=usable.device)[:, None, :, None]
        negatives = scores.masked_fill(same_class | ~usable, _MASKED_SCORE).logsumexp((2, 3))
        positives = scores.diagonal(dim1=0, dim2=2).permute(2, 0, 1)  # C×M cells × their class's M bases
        weights = usable.to(scores.dtype)[:, None] / usable.sum(1).clamp(min=1)[:, None, None]
        if self.settings.positives == "mean":
            return F.softplus(negatives - (weights * positives).sum(-1))
        return (weights * F.softplus(negatives[..., None] - positives)).sum(-1)
