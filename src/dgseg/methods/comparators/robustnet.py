"""RobustNet (Choi et al., CVPR 2021): whiten the channel covariances that react to photometric change."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from dgseg import processes
from dgseg.augment.photometric import apply_strong_augmentation
from dgseg.methods.comparators.clusters import find_lowest_cluster_max
from dgseg.methods.comparators.settings import RobustNetSettings
from dgseg.methods.comparators.shallow import EPS, apply_affine, compute_moments, install_shallow_layers
from dgseg.methods.protocol import Batch, Losses, Method, Seen, TrainerContext
from dgseg.models.heads import Outputs
from dgseg.models.ops import disable_autocast
from dgseg.models.segmenter import Segmenter

_CALIBRATION_ROUND_COUNT = 10


class WhiteningSite(nn.Module):
    """Non-affine instance normalisation. While `is_recording`, it records its B×D×D output covariances."""

    mask: Tensor

    def __init__(self, channels: int, _replaced: nn.BatchNorm2d | None) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones(channels, channels).triu(1), persistent=False)
        self.is_recording = False
        self.recorded = Seen()

    def forward(self, features: Tensor) -> Tensor:
        mean, variance = compute_moments(features)
        features = apply_affine(features, mean, (variance + EPS).rsqrt())
        if self.is_recording:
            rows = features.flatten(2).to(mean.dtype, copy=True)  # the ReLU that follows works in place
            with disable_autocast(rows):
                self.recorded["covariances"] = rows @ rows.mT / max(rows.shape[2] - 1, 1)
        return features


class RobustNet(Method):
    part = "encoder"

    def __init__(self, settings: RobustNetSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.settings = settings
        stem_layers, stage_layers = install_shallow_layers(network.encoder, WhiteningSite)
        self.sites = stem_layers + stage_layers
        self.own_sites = nn.ModuleList(stage_layers)

    def training_state(self, trainer: TrainerContext) -> dict[str, Tensor]:
        return {f"mask {index}": site.mask for index, site in enumerate(self.sites)}

    def before_step(self, trainer: TrainerContext) -> None:
        start_step = int(self.settings.warmup * trainer.steps) if self.settings.selective else 0
        self._set_recording(trainer.step >= start_step)
        if self.settings.selective and trainer.step == start_step:
            self.calibrate(trainer)

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        self._set_recording(False)

    def _set_recording(self, is_recording: bool) -> None:
        for site in self.sites:
            site.is_recording = is_recording
            site.recorded.clear()

    def calibrate(self, trainer: TrainerContext) -> None:
        """Keep in each mask the covariances whose variance is above the lowest cluster in every round."""
        image_count = math.ceil(self.settings.calibration * trainer.steps)
        for start in range(0, _CALIBRATION_ROUND_COUNT * image_count, image_count):
            changes = [torch.zeros_like(site.mask) for site in self.sites]
            with trainer.evaluating(), trainer.autocast():
                for image, rng in trainer.whole_pictures(range(start, start + image_count)):
                    pair = torch.from_numpy(np.stack([image, apply_strong_augmentation(image, rng)]))
                    trainer.network.encode(pair.to(changes[0].device).permute(0, 3, 1, 2) / 255)
                    for site, change in zip(self.sites, changes, strict=True):
                        change += site.recorded["covariances"].diff(dim=0)[0].square() / 2
            for site, change in zip(self.sites, changes, strict=True):
                variances = (processes.total(change) / image_count).triu(1)
                threshold = find_lowest_cluster_max(
                    variances.cpu().double().numpy().ravel(), self.settings.clusters
                )
                site.mask *= variances > threshold

    def observe(self, batch: Batch) -> None:
        for site in self.sites:
            if site.is_recording:
                site.recorded["observed"] = site.recorded["covariances"]

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        terms = [
            (site.recorded["observed"].abs() * site.mask).sum((1, 2)).mean() / site.mask.sum().clamp(min=1)
            for site in self.sites
            if site.is_recording
        ]
        return {"whitening": self.settings.weight * torch.stack(terms).mean()} if terms else {}
