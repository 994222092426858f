"""How the `teaching` method filters pseudo-labels and mixes unlabelled crops into a batch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from support import (
    make_model,
)

from dgseg.methods.protocol import Batch, PseudoLabels, Unlabelled
from dgseg.methods.teaching.method import Teaching, paste_classes
from dgseg.methods.teaching.settings import TeachingSettings


def build_student_batch(labels, confidence, seed=0, **settings):
    """Labelled crops are black with ignored labels, and unlabelled crops are white."""
    network = make_model("test_resnet").network
    trainer = SimpleNamespace(network=network, shared_rng=lambda: np.random.default_rng(seed))
    black = torch.zeros(len(labels), 3, *labels.shape[1:])
    batch = Batch(black, torch.full_like(labels, 255), torch.arange(len(labels)), {"view": black})
    crops = Unlabelled(black + 1, black + 1, torch.ones_like(labels, dtype=torch.bool))
    batch = replace(batch, unlabelled=crops, pseudo_labels=PseudoLabels(labels, confidence))
    return Teaching(TeachingSettings(**settings), network, 1).gradients(trainer, batch, lambda batch: batch)


def test_teaching_keeps_confident_half_of_low_confidence_class():
    labels = torch.tensor([[[0, 0, 0, 0, 1, 1, 255]]] * 2)
    confidence = torch.tensor([[[1, 1, 0.95, 0.85, 0.6, 0.4, 1]]] * 2)
    batch = build_student_batch(labels, confidence, threshold=0.9, share=0.5, mix=0)
    assert batch.labels.tolist() == [[[255] * 7], [[0, 0, 0, 255, 1, 255, 255]]]
    assert batch.images.mean((1, 2, 3)).tolist() == batch.views["view"].mean((1, 2, 3)).tolist() == [0, 1]


def test_teaching_replaces_every_source():
    labels = torch.zeros(2, 1, 1, dtype=torch.long)
    assert {
        int(build_student_batch(labels, labels + 1.0, seed, share=0.5).domains[0]) for seed in range(10)
    } == {
        0,
        1,
    }


def test_paste_classes_moves_labels_and_skips_largest_class():
    donor = torch.tensor([[[0, 0, 0, 1, 2, 255, 255, 255, 255]]] * 200)
    background = torch.full_like(donor, 7)
    images, labels = paste_classes(
        *(background[:, None].float(), background, donor[:, None].float(), donor), 1
    )
    assert torch.equal(images[:, 0].long(), labels)
    pasted = (labels != 7).float().mean(0)[0]
    assert pasted[[0, 1, 2, 5]].tolist() == [0] * 4 and all(
        0.35 < fraction < 0.65 for fraction in pasted[3:5]
    )
