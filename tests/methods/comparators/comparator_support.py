"""Helpers for the comparators' tests."""

from types import SimpleNamespace

import numpy as np
import torch
from support import make_model, perturb_weights
from torch.nn import functional as F

from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.training.step import NetworkTrainer


def build_trainer(methods, encoder="resnet10t", **settings):
    """Return a trainer with SGD at learning rate 0.5 and no dropout, and a batch from two domains."""
    head = {"kind": "deeplab", "width": 8}
    network = perturb_weights(
        make_model({"name": encoder, "output_stride": 16}, head, methods=methods, domains=2).network
    )
    optimizer = {
        "kind": "sgd",
        "lr": 0.5,
        "head_lr": 0.5,
        "momentum": 0,
        "weight_decay": 0,
        "warmup": 0,
        "power": 0,
    }
    settings = TrainingSettings(steps=10, optimizer=optimizer, dropout=False, **settings)
    samples = SimpleNamespace(
        seed=0, sample_source_image=lambda rng: rng.integers(256, size=(40, 40, 3), dtype=np.uint8)
    )
    images, strong_images, references = torch.rand(3, 4, 3, 64, 64)
    labels = torch.randint(3, (4, 4, 4)).repeat_interleave(16, 1).repeat_interleave(16, 2)
    batch = Batch(images, labels, torch.tensor([0, 1, 0, 1]), {"meta-test": strong_images}, (references,))
    return NetworkTrainer(network, samples, settings, resolve_hardware("cpu", "fp32")), batch


def compute_cross_entropy(network, images, labels):
    return F.cross_entropy(network(images), labels)
