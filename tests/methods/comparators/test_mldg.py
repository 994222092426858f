"""MLDG against reference implementations and hand calculations."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from comparator_support import build_trainer, compute_cross_entropy


@pytest.mark.slow
def test_mldg_adds_gradient_after_inner_step():
    trainer, batch = build_trainer({"mldg": {"inner_rate": 0.1}})
    trainer.network.double()  # BatchNorm on two pooled values magnifies rounding errors
    batch = replace(
        batch, images=batch.images.double(), views={"meta-test": batch.views["meta-test"].double()}
    )
    start, trainer.step = deepcopy(trainer.network), 1
    train, test = trainer.methods[0].split_batch(trainer, batch)
    assert {*train.domains.tolist()} | {*test.domains.tolist()} == {0, 1} and len(test.domains.unique()) == 1
    assert torch.equal(test.images, batch.views["meta-test"][batch.domains == test.domains[0]])

    compute_cross_entropy(start, train.images, train.labels).backward()
    updated = deepcopy(start)
    for old, new in zip(start.parameters(), updated.parameters(), strict=True):
        new.data -= 0.1 * old.grad
    compute_cross_entropy(updated, test.images, test.labels).backward()
    trainer.train_step(1, batch)
    for old, new, actual in zip(
        start.parameters(), updated.parameters(), trainer.network.parameters(), strict=True
    ):
        torch.testing.assert_close(actual, old - 0.5 * (old.grad + new.grad), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(trainer.network.head.skip[1].running_mean, start.head.skip[1].running_mean)


@pytest.mark.parametrize(("domains", "settings"), [([0, 1], {"freeze_batch_norm": True}), ([0, 1, 1, 1], {})])
def test_split_batch_alternates_halves_of_small_batches(domains, settings):
    trainer, batch = build_trainer({"mldg": True}, **settings)
    batch, test_domains = replace(batch.select(slice(len(domains))), domains=torch.tensor(domains)), set()
    for trainer.step in range(20):
        _, test = trainer.methods[0].split_batch(trainer, batch)
        assert len(test.images) == len(domains) // 2
        test_domains.add(tuple(test.domains.tolist()))
    assert len(test_domains) == 2


def test_mldg_keeps_min_batch_size_under_accumulation():
    trainer, batch = build_trainer({"mldg": True}, accumulate=2)
    assert trainer.train_step(0, batch)["meta-test cross_entropy"].isfinite()
