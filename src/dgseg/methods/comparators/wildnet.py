"""WildNet (Lee et al., CVPR 2022): train on crops whose features have the style of unlabelled images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX
from dgseg.methods.comparators.settings import WildNetSettings
from dgseg.methods.comparators.shallow import EPS, apply_affine, compute_moments, install_shallow_layers
from dgseg.methods.protocol import Batch, Losses, Method, Seen, TrainerContext
from dgseg.models.heads import Outputs
from dgseg.models.ops import downsample_labels
from dgseg.models.segmenter import Segmenter

StyleStream = Literal["clean", "wild", "stylised"]

_EMBEDDING_WIDTH = 256
_MAX_SCORES_PER_CHUNK = 2**26
_MASKED_SCORE = -1e4


class StyleSwap(nn.Module):
    """Records the wild stream's style and applies it to the stylised stream. The clean one is unchanged."""

    def __init__(self, _channels: int, _replaced: nn.BatchNorm2d | None) -> None:
        super().__init__()
        self.stream: StyleStream = "clean"
        self.wild_style = Seen()

    def forward(self, features: Tensor) -> Tensor:
        if self.stream == "clean":
            return features
        (mean, variance), area = compute_moments(features), features.shape[2] * features.shape[3]
        deviation = (variance * area / max(area - 1, 1) + EPS).sqrt()
        if self.stream == "wild":
            self.wild_style |= {"mean": mean, "deviation": deviation}
            return features
        return apply_affine(features, mean, self.wild_style["deviation"] / deviation, self.wild_style["mean"])


class WildNet(Method):
    def __init__(self, settings: WildNetSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.settings = settings
        stem_layers, stage_layers = install_shallow_layers(network.encoder, StyleSwap)
        self.sites = stem_layers + stage_layers
        self.projection = nn.Sequential(
            nn.Linear(network.head.width, _EMBEDDING_WIDTH),
            nn.ReLU(),
            nn.Linear(_EMBEDDING_WIDTH, _EMBEDDING_WIDTH),
        )
        self.state = Seen()
        self.pending_embeddings: list[Tensor] = []

    def training_state(self, trainer: TrainerContext) -> dict[str, Tensor]:
        queue = F.normalize(torch.randn(self.settings.queue, _EMBEDDING_WIDTH), dim=1)
        self.state |= {"queue": queue.to(trainer.network.mean.device), "oldest": torch.tensor(0)}
        return self.state

    @contextmanager
    def _use_stream(self, stream: StyleStream) -> Iterator[None]:
        try:
            for site in self.sites:
                site.stream = stream
            yield
        finally:
            for site in self.sites:
                site.stream = "clean"

    def _project_features(self, outputs: Outputs, grid: int) -> Tensor:
        """Project the pixel features on a `grid`×`grid` lattice to B×grid²×256 unit vectors."""
        sampled = F.interpolate(outputs.pixel_features, (grid, grid), mode="nearest-exact")
        return F.normalize(self.projection(sampled.flatten(2).mT.float()), dim=2)

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        settings, network = self.settings, trainer.network
        with self._use_stream("wild"), torch.no_grad():
            self.pending_embeddings.append(
                self._project_features(trainer.forward(batch.references[0]), settings.wild_grid)
            )
        with self._use_stream("stylised"):
            stylised = trainer.forward(batch.images)
        size = batch.labels.shape[-2:]
        consistency = compute_kl_divergence(
            *(network.upsample_logits(result.logits, size) for result in (outputs, stylised))
        )
        if outputs.auxiliary_logits is not None and stylised.auxiliary_logits is not None:
            consistency += 0.4 * compute_kl_divergence(
                outputs.auxiliary_logits.float(), stylised.auxiliary_logits.float()
            )
        content = compute_content_extension_loss(
            self._project_features(outputs, settings.grid),
            self._project_features(stylised, settings.grid),
            downsample_labels(batch.labels, (settings.grid, settings.grid)).flatten(1),
            self.state["queue"],
            settings.temperature,
        )
        style = torch.stack(list(trainer.segmentation_losses(stylised, batch.labels).values())).sum()
        return {
            "style extension": settings.style_weight * style,
            "consistency": settings.consistency_weight * consistency,
            "content extension": settings.content_weight * content,
        }

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        queue, oldest = self.state["queue"], self.state["oldest"]
        embeddings = processes.all_gather_rows(torch.cat(self.pending_embeddings).flatten(0, 1))[
            -len(queue) :
        ]
        self.pending_embeddings.clear()
        indices = (torch.arange(len(embeddings), device=queue.device) + int(oldest)) % len(queue)
        # An fp16 step that overflows is skipped, and must not leave NaN in the queue.
        queue[indices] = embeddings.nan_to_num(0, 0, 0)
        oldest.add_(len(embeddings)).remainder_(len(queue))


def compute_kl_divergence(clean: Tensor, stylised: Tensor) -> Tensor:
    """Return KL(clean ‖ stylised) of B×C×H×W logits, averaged over the classes too."""
    log_clean, log_stylised = (logits.contiguous().log_softmax(1) for logits in (clean, stylised))
    return (log_clean.exp() * (log_clean - log_stylised)).mean()


def compute_content_extension_loss(
    clean: Tensor, stylised: Tensor, labels: Tensor, queue: Tensor, temperature: float
) -> Tensor:
    """Return the two InfoNCE terms of B×N×D unit vectors with B×N `labels`, and the `queue` of wild ones."""
    labelled = labels != IGNORE_INDEX
    is_negative = (labels[:, :, None] != labels[:, None]) & labelled[:, None]
    negatives = (clean @ stylised.mT / temperature).masked_fill(~is_negative, _MASKED_SCORE).logsumexp(2)
    with torch.no_grad():
        chunks = stylised.flatten(0, 1).split(max(1, _MAX_SCORES_PER_CHUNK // len(queue)))
        keys = queue.half() if queue.is_cuda else queue
        nearest = queue[torch.cat([(chunk.to(keys.dtype) @ keys.T).argmax(1) for chunk in chunks])]
    positives = torch.stack([(clean * positive).sum(2) for positive in (stylised, nearest.view_as(clean))])
    terms = F.softplus(negatives - positives / temperature).sum(0)
    return ((terms * labelled).sum(1) / labelled.sum(1).clamp(min=1)).mean()
