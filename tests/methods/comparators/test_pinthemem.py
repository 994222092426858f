"""PinTheMem against reference implementations and hand calculations."""

import math

import pytest
import torch
from comparator_support import build_trainer
from support import perturb_weights
from torch.nn import functional as F

from dgseg.methods.comparators import pinthemem
from dgseg.recipes.resolve import resolve_recipe
from dgseg.training.optimizer import compute_learning_rate


def test_pinthemem_learning_rate_decays_exponentially():
    settings = resolve_recipe("pinthemem-r50").optimizer
    assert compute_learning_rate(0.01, 40_000, 120_000, settings) == pytest.approx(0.01 * math.exp(-3))


@torch.no_grad()
def test_class_memory_read_and_write_match_formulas():
    memory, features = perturb_weights(pinthemem.ClassMemory(4, 3, 0.8)).eval(), torch.randn(2, 4, 2, 2)
    unit, rows = F.normalize(features, dim=1), memory.rows
    read = torch.einsum("bchw,cd->bdhw", torch.einsum("bdhw,cd->bchw", unit, rows).softmax(1), rows)
    torch.testing.assert_close(memory(features), memory.fuse(torch.cat([unit, read], 1)))

    labels = torch.tensor([[[0, 0], [255, 2]], [[2, 0], [2, 2]]])
    pixels = F.normalize(F.relu(features + memory.writer(features)), dim=1).permute(0, 2, 3, 1)
    updated = [F.normalize(0.8 * rows[n] + 0.2 * pixels[labels == n].mean(0), dim=0) for n in (0, 2)]
    torch.testing.assert_close(
        memory.compute_updated_rows(features, labels), torch.stack([updated[0], rows[1], updated[1]])
    )


def test_pinthemem_step_trains_writer_and_updates_rows():
    """With no loss on the written rows, only the meta-test's read can train the writer."""
    trainer, batch = build_trainer({"pinthemem": {"diversity_weight": 0, "recognition_weight": 0}})
    head, memory = trainer.network.head, trainer.network.head.memory
    start = memory.rows.clone()
    losses = trainer.train_step(1, batch)
    assert "meta-test read" in losses and "meta-test diversity" not in losses
    assert memory.writer[0].weight.grad.abs().max() > 0
    (train, _), updated_rows = trainer.methods[0].split_batch(trainer, batch), memory.rows.clone()
    memory.rows.copy_(start)
    features = head.eval().reduce.forward(head.forward_aspp(trainer.network.eval().encode(train.images)[-1]))
    torch.testing.assert_close(updated_rows, memory.compute_updated_rows(features, train.labels))


def test_pinthemem_diversity_and_recognition_losses():
    trainer, batch = build_trainer({"pinthemem": {"momentum": 1}})
    rows = trainer.network.head.memory.rows.copy_(F.pad(torch.tensor([[1, 0], [0.6, 0.8], [-1, 0]]), (0, 6)))
    recognition = F.cross_entropy(trainer.methods[0].classifier(rows), torch.arange(3)).item()
    losses = trainer.train_step(1, batch)
    assert losses["diversity"].item() == pytest.approx(0.4 * 0.6 / 3)
    assert losses["recognition"].item() == pytest.approx(0.2 * recognition)
