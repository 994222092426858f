"""SAN-SAW against reference implementations and hand calculations."""

from copy import deepcopy
from itertools import combinations

import pytest
import torch
from comparator_support import build_trainer
from support import CLASSES, perturb_weights
from torch.nn import functional as F

from dgseg.methods.comparators import sansaw
from dgseg.methods.comparators.clusters import mask_above_lowest_cluster


@pytest.mark.parametrize("regions", [False, True])
def test_semantic_norm_and_whitening_match_reference(regions):
    site, features = perturb_weights(sansaw.SemanticNorm(13, 6, [4, 0, 2], regions)), torch.rand(2, 13, 9, 8)
    probabilities, total = site.classifier(features).softmax(1), 0
    for position, index in enumerate([4, 0, 2]):
        probability = probabilities[:, index : index + 1]
        masked = features * probability
        gate_inputs = torch.cat([masked.mean(1, keepdim=True), masked.amax(1, keepdim=True), probability], 1)
        gated = (
            masked * F.conv2d(gate_inputs, site.gates.weight[position : position + 1], padding=3).sigmoid()
        )
        if regions:
            gated = gated * mask_above_lowest_cluster(gated.mean(1).flatten(), 5).view(probability.shape)
        total = total + F.instance_norm(gated, weight=site.weight[:, 0], bias=site.bias[:, 0])
    torch.testing.assert_close(result := site(features), total.relu(), rtol=1e-3, atol=2e-3)

    weights, expected = site.classifier.weight[[4, 0, 2]].flatten(1).abs(), 0
    for group in range(13 // 3):
        channels = weights.argsort(1, descending=True)[:, group]
        for image in result:
            rows = [
                image[channel].flatten() * weights[n, channel].sigmoid() for n, channel in enumerate(channels)
            ]
            expected += max(0, (sum((a @ b / 71).abs() for a, b in combinations(rows, 2)) - 1) / 3) / 2
    assert site.compute_whitening_loss(result).item() == pytest.approx(expected.item()) and expected > 0


def test_sansaw_weights_classes_by_one_minus_frequency():
    trainer, batch = build_trainer({"sansaw": {"classes": CLASSES}})
    batch.labels[:3], batch.labels[3] = 0, 2
    expected = F.cross_entropy(
        deepcopy(trainer.network)(batch.images), batch.labels, torch.tensor([0.25, 1, 0.75])
    )
    losses = trainer.train_step(0, batch)
    assert losses["cross_entropy"].item() == pytest.approx(expected.item(), rel=1e-4)
    assert losses.keys() == {"cross_entropy", "site cross_entropy", "normalisation", "class whitening"}
