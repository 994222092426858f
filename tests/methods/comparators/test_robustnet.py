"""RobustNet against reference implementations and hand calculations."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from comparator_support import build_trainer

from dgseg.augment.photometric import apply_strong_augmentation
from dgseg.methods.comparators.clusters import find_lowest_cluster_max


@pytest.mark.slow
def test_robustnet_calibrates_once_then_penalises_masked_covariances():
    trainer, batch = build_trainer({"robustnet": {"warmup": 0.2, "calibration": 0.2}})
    assert "whitening" not in trainer.train_step(1, batch)
    network = deepcopy(trainer.network)
    sites, outputs = network.methods["robustnet"].sites, {}
    for site in sites:
        site.register_forward_hook(
            lambda site, _, features: outputs.update({site: features.flatten(2).clone()})
        )

    def compute_covariances(images):
        network.encode(images)
        return [torch.stack([torch.cov(image) for image in outputs[site]]).detach() for site in sites]

    masks = [torch.ones_like(site.mask) for site in sites]
    network.eval()
    for first in range(0, 20, 2):
        pairs = [
            np.stack([image, apply_strong_augmentation(image, rng)])
            for image, rng in trainer.whole_pictures(range(first, first + 2))
        ]
        both = [compute_covariances(torch.tensor(pair).permute(0, 3, 1, 2) / 255) for pair in pairs]
        for mask, one, other in zip(masks, *both, strict=True):
            variance = ((one.var(0) + other.var(0)) / 2).triu(1)
            mask *= variance > find_lowest_cluster_max(variance.double().numpy().ravel(), 3)
    network.train()
    terms = [
        (covariances.abs() * mask).sum() / 4 / mask.sum().clamp(min=1)
        for covariances, mask in zip(compute_covariances(batch.images), masks, strict=True)
    ]
    assert trainer.train_step(2, batch)["whitening"].item() == pytest.approx(0.6 * np.mean(terms), rel=1e-3)
    trainer.train_step(3, batch)
    assert all(map(torch.equal, trainer.method_state.values(), masks)) and masks[0].any()
