"""WildNet against reference implementations and hand calculations."""

import math

import numpy as np
import pytest
import torch
from comparator_support import build_trainer
from torch.nn import functional as F

from dgseg.methods.comparators import wildnet


def test_style_swap_and_kl_divergence_match_formulas():
    swap, (clean, wild) = wildnet.StyleSwap(3, None), torch.randn(2, 2, 3, 4, 5)
    for swap.stream in ("clean", "wild"):
        assert swap(wild) is wild
    swap.stream = "stylised"
    (variance, mean), (new_variance, new_mean) = (
        torch.var_mean(tensor, (2, 3), keepdim=True) for tensor in (clean, wild)
    )
    expected = (new_variance + 1e-5).sqrt() * (clean - mean) / (variance + 1e-5).sqrt() + new_mean
    torch.testing.assert_close(swap(clean), expected)
    first, second = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log().view(2, 1, 2, 1, 1)
    assert wildnet.compute_kl_divergence(first, second).item() == pytest.approx(0.5 * math.log(25 / 9) / 2)


def test_content_extension_loss_matches_reference(monkeypatch):
    monkeypatch.setattr(wildnet, "_MAX_SCORES_PER_CHUNK", 30)
    clean, stylised, queue = (F.normalize(torch.randn(*shape, 4), dim=-1) for shape in ((2, 5), (2, 5), (9,)))
    labels, images = torch.tensor([[0, 1, 255, 1, 2], [2, 2, 0, 255, 255]]), []
    for z, other, image_labels in zip(clean, stylised, labels, strict=True):
        terms = []
        for i in np.flatnonzero(image_labels != 255):
            negatives = sum(
                (z[i] @ other[j] / 0.5).exp()
                for j in range(5)
                if image_labels[j] not in (255, image_labels[i])
            )
            positives = [(z[i] @ key / 0.5).exp() for key in (other[i], max(queue, key=other[i].dot))]
            terms.append(sum(-(score / (score + negatives)).log() for score in positives))
        images.append(np.mean(terms))
    assert wildnet.compute_content_extension_loss(
        clean, stylised, labels, queue, 0.5
    ).item() == pytest.approx(np.mean(images), rel=1e-5)


@pytest.mark.slow
def test_wildnet_queue_is_fifo():
    trainer, batch = build_trainer({"wildnet": {"queue": 10, "wild_grid": 1, "grid": 4}})
    queue, replaced = trainer.method_state["wildnet.queue"], []
    for step in range(3):
        before = queue.clone()
        trainer.train_step(step, batch)
        replaced.append(np.flatnonzero((queue != before).any(1)).tolist())
    assert replaced == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 8, 9]]
    torch.testing.assert_close(queue.norm(dim=1), torch.ones(10))
