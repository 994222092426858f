"""DRPC and histogram matching against reference implementations and hand calculations."""

from copy import deepcopy

import pytest
import torch
from comparator_support import build_trainer, compute_cross_entropy
from torch.nn import functional as F

from dgseg.methods.comparators import drpc
from dgseg.methods.comparators.histograms import match_histograms
from dgseg.methods.comparators.settings import DrpcSettings


def test_match_histograms_gives_ties_the_middle_rank():
    matched = match_histograms(torch.tensor([[5.0, 1, 3, 3, 3]]), torch.tensor([[50.0, 20, 10, 40, 30]]))
    assert matched.tolist() == [[50, 10, 30, 30, 30]]


def test_moments_styliser_matches_reference_statistics():
    images, references = 0.5 + 0.1 * torch.randn(2, 3, 9, 9), 0.3 + 0.05 * torch.randn(2, 3, 9, 9)
    styled = DrpcSettings(styliser="moments").attach(None, 1).transfer_colours(images, references)
    torch.testing.assert_close(
        *(torch.std_mean(tensor, (2, 3)) for tensor in (styled, references)), atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_drpc_losses_match_reference(monkeypatch):
    monkeypatch.setattr(drpc, "_sample_window", lambda _: [(0.25, 0.75), (0.5, 1)])
    trainer, batch = build_trainer({"drpc": {"copies": 1}})
    network, styled = (
        deepcopy(trainer.network),
        trainer.methods[0].transfer_colours(batch.images, batch.references[0]),
    )
    zoomed = F.interpolate(styled[..., 16:48, 32:], scale_factor=2, mode="bilinear")
    zoomed_labels = batch.labels[:, 16:48, 32:].repeat_interleave(2, 1).repeat_interleave(2, 2)
    views = [(batch.images, batch.labels), (styled, batch.labels), (zoomed, zoomed_labels)]
    expected = {"cross_entropy": sum(compute_cross_entropy(network, *view) for view in views) / 3}
    expected |= {"across styles": 0, "across scales": 0}
    for weight, clean, other, zoomed_features in zip(
        (0.5, 1), *(network.encode(images)[2:] for images, _ in views), strict=True
    ):
        expected["across styles"] += weight * F.l1_loss(drpc.pool_pyramid(clean), drpc.pool_pyramid(other))
        expected["across scales"] += weight * F.l1_loss(
            drpc.pool_pyramid(zoomed_features), drpc.pool_pyramid(other[..., 1:3, 2:])
        )
    torch.testing.assert_close(trainer.train_step(0, batch), expected, rtol=1e-4, atol=1e-5)
    pooled = drpc.pool_pyramid(torch.arange(64.0).view(1, 1, 8, 8))
    assert pooled[0, 0, :5].tolist() == [31.5, 13.5, 17.5, 45.5, 49.5]
