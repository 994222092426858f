"""SAN-SAW (Peng et al., CVPR 2022): normalisation and whitening within each of a few large classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.errors import DgsegError, format_list
from dgseg.methods.comparators.clusters import mask_above_lowest_cluster
from dgseg.methods.comparators.settings import SanSawSettings
from dgseg.methods.comparators.shallow import EPS
from dgseg.methods.protocol import Batch, Losses, Method, Seen, TrainerContext
from dgseg.models.heads import Outputs
from dgseg.models.ops import disable_autocast, downsample_labels
from dgseg.models.segmenter import Segmenter

_SITES = ("s1", "s2")
_CLUSTER_COUNT = 5


class SemanticNorm(nn.Module):
    """Semantic-aware normalisation (SAN) at one site, from B×D×H×W features to the same shape."""

    selected: Tensor

    def __init__(self, channels: int, class_count: int, selected: list[int], regions: bool) -> None:
        super().__init__()
        self.uses_regions = regions
        self.register_buffer("selected", torch.tensor(selected), persistent=False)
        self.classifier = nn.Conv2d(channels, class_count, 1)
        self.gates = nn.Conv2d(
            3 * len(selected), len(selected), 7, padding=3, groups=len(selected), bias=False
        )
        self.weight = nn.Parameter(torch.ones(channels, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1))
        self.recorded = Seen()

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            float_features = features.to(self.weight.dtype)
            logits = self.classifier(float_features.detach())
            probabilities = logits.softmax(1).index_select(1, self.selected)
            means = float_features.mean(1, keepdim=True)
            gate_inputs = torch.stack(
                [means * probabilities, float_features.amax(1, keepdim=True) * probabilities, probabilities],
                dim=2,
            )
            masks = probabilities * self.gates(gate_inputs.flatten(1, 2)).sigmoid()
            if self.uses_regions:
                masks = masks * self._compute_region_masks((means * masks).detach())
            result = self.normalise(float_features, masks)
        if self.training:
            self.recorded |= {"input": float_features, "logits": logits, "output": result}
        return result.to(features.dtype)

    def _compute_region_masks(self, activations: Tensor) -> Tensor:
        """Cluster over the batch in training. In evaluation, cluster each image independently."""
        if not self.training:
            return mask_above_lowest_cluster(activations.flatten(2), _CLUSTER_COUNT).reshape(
                activations.shape
            )
        by_class = activations.transpose(0, 1)
        masks = mask_above_lowest_cluster(by_class.flatten(1), _CLUSTER_COUNT)
        return masks.view(by_class.shape).transpose(0, 1)

    def normalise(self, features: Tensor, masks: Tensor) -> Tensor:
        """Return ReLU(Σ IN(features·mask)) over B×n×H×W `masks`, without copying `features` for each mask."""
        pixels, weights = features.flatten(2).mT, masks.flatten(2)  # B×HW×D and B×n×HW
        mean_weights = weights / torch.ones_like(weights).sum(2, keepdim=True)
        means, squares = mean_weights @ pixels, (mean_weights * weights) @ pixels.square()
        gains = self.weight.T * ((squares - means.square()).relu() + EPS).rsqrt()
        shifts = (self.bias.T - means * gains).sum(1, keepdim=True)
        return torch.addcmul(shifts, pixels, weights.mT @ gains).relu().mT.reshape(features.shape)

    def compute_whitening_loss(self, features: Tensor) -> Tensor:
        """Return the SAW loss. Group g has each selected class's g-th most important channel."""
        count = len(self.selected)
        importance, channels = (
            self.classifier.weight.detach()[self.selected].flatten(1).abs().topk(features.shape[1] // count)
        )
        groups = features.flatten(2)[:, channels.T] * importance.T.sigmoid()[..., None]  # B×G×n×HW
        correlations = (groups @ groups.mT / max(groups.shape[3] - 1, 1)).triu(1).abs().sum((2, 3))
        pair_count = count * (count - 1) // 2
        return ((correlations - pair_count // 2) / pair_count).relu().mean(0).sum()


class SanSaw(Method):
    part = "encoder"

    def __init__(self, settings: SanSawSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.settings = settings
        selected = [int(build_class_lut([name], network.class_names)[0]) for name in settings.classes]
        if missing := [
            repr(name)
            for name, index in zip(settings.classes, selected, strict=True)
            if index == IGNORE_INDEX
        ]:
            raise DgsegError(
                f"SAN-SAW looks for the class(es) {format_list(missing)}, which the sources lack. Set "
                f"'methods.sansaw.classes' to the largest among {format_list(network.class_names, 30)}."
            )
        self.sites = [
            SemanticNorm(network.encoder.site(name).channels, network.classes, selected, settings.regions)
            for name in _SITES
        ]
        self.norms = nn.ModuleDict(dict(zip(_SITES, self.sites, strict=True)))
        for name, site in zip(_SITES, self.sites, strict=True):
            network.encoder.intercept(name, site)
        self.observed = Seen()

    def observe(self, batch: Batch) -> None:
        self.observed |= {
            f"{name} {index}": tensor
            for index, site in enumerate(self.sites)
            for name, tensor in site.recorded.items()
        }

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        for recorded in (self.observed, *(site.recorded for site in self.sites)):
            recorded.clear()

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        labels, network = batch.labels, trainer.network
        weights = compute_class_weights(labels, network.classes)
        total_weight = (
            weights[labels.clamp(max=network.classes - 1)].mul(labels != IGNORE_INDEX).sum().clamp(min=1e-6)
        )

        def compute_cross_entropy(logits: Tensor) -> Tensor:
            upsampled = network.upsample_logits(logits, labels.shape[-2:])
            return (
                F.cross_entropy(upsampled, labels, weights, ignore_index=IGNORE_INDEX, reduction="sum")
                / total_weight
            )

        terms: dict[str, list[Tensor]] = {}
        for index, site in enumerate(self.sites):
            features, logits, result = (
                self.observed[f"{name} {index}"] for name in ("input", "logits", "output")
            )
            masks = downsample_labels(labels, features.shape[-2:])[:, None] == site.selected[:, None, None]
            target = site.normalise(features, masks.to(features.dtype))
            terms.setdefault("site cross_entropy", []).append(compute_cross_entropy(logits))
            terms.setdefault("normalisation", []).append(F.smooth_l1_loss(result, target))
            if self.settings.whitening:
                terms.setdefault("class whitening", []).append(site.compute_whitening_loss(result))
        losses = {name: self.settings.weight * torch.stack(values).sum() for name, values in terms.items()}
        return losses | {"cross_entropy": compute_cross_entropy(outputs.logits)}


def compute_class_weights(labels: Tensor, class_count: int) -> Tensor:
    """Return one minus each class's pixel frequency over all processes."""
    flat_labels = labels.flatten()
    ones = torch.ones_like(flat_labels, dtype=torch.float32)
    counts = processes.total(ones.new_zeros(IGNORE_INDEX + 1).index_add(0, flat_labels, ones))
    return 1 - counts[:class_count] / counts.sum()
