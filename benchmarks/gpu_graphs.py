"""The part of `gpu_check.py` that compares CUDA graphs with eager execution, in results and in speed."""

import argparse
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import cycle
from unittest import mock

import numpy as np
import torch
from gpu_files import list_small_sources
from gpu_runner import check_at_most, record_errors
from gpu_speed import Bench, Work
from random_models import build_random_model

import dgseg
from dgseg.cuda_graphs import ENVIRONMENT_VARIABLE
from dgseg.data.synthetic_scenes import render_scene
from dgseg.hardware import resolve_hardware
from dgseg.recipes.adaptation import build_adaptation_recipe
from dgseg.training.member import MemberTrainer

MODES = {"CUDA graphs": "1", "eager": "0"}
STEP_COUNT = 12
MAX_LOSS_ERROR = 0.01
"""Atomic additions are unordered, so two eager runs differ too."""
CHANGES = {"encoder.weights": "random", "tuning.adapter": "lora", "workers": 0, "watch": False}


def select_mode(mode: str) -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, {ENVIRONMENT_VARIABLE: MODES[mode]})


def compare_training(bench: Bench, title: str, trainer: dgseg.Trainer) -> None:
    losses = []

    def build_step(mode: str) -> Work:
        with select_mode(mode):
            network_trainer = MemberTrainer(trainer.plan.with_steps(100 * STEP_COUNT)).network_trainer
        with closing(network_trainer.iter_batches(range(STEP_COUNT if bench.on_gpu else 2))) as loader:
            steps = list(enumerate(loader))
        losses.append(torch.stack([sum(network_trainer.train_step(*step).values()) for step in steps]))
        repeated_steps = cycle(steps)
        return lambda: network_trainer.train_step(*next(repeated_steps))

    bench.compare(title, trainer.recipe.batch_size, {mode: partial(build_step, mode) for mode in MODES})
    actual, expected = losses
    check_at_most(
        f"{title}: error of the losses", float((actual - expected).norm() / expected.norm()), MAX_LOSS_ERROR
    )


def compare_prediction(bench: Bench, name: str) -> None:
    size = (512, 1024) if bench.on_gpu else (64, 128)
    images, masks = [render_scene("day", seed, size)[0] for seed in range(6)], []

    def build_prediction(mode: str) -> Work:
        torch.manual_seed(0)
        with select_mode(mode):
            predictor = dgseg.Predictor.from_model(build_random_model(bench.recipe(name)), bench.hardware)
        predictor = predictor.with_options({"size": "native"})
        masks.append(np.stack([predictor.predict(image) for image in images]))
        return partial(predictor.predict, images[0])

    title = f"{name}, prediction"
    bench.compare(title, 1, {mode: partial(build_prediction, mode) for mode in MODES})
    check_at_most(f"{title}: fraction of pixels that differ", float(np.not_equal(*masks).mean()), 1e-4)


def compare_graphs(options: argparse.Namespace) -> None:
    """`fast`, `adapt`, distillation and prediction."""
    bench, (source, target) = Bench(options), list_small_sources(options)
    build_trainer: Callable[..., dgseg.Trainer] = partial(
        dgseg.Trainer, sources=source, device=resolve_hardware(options.device).device.type
    )
    trainer = build_trainer(bench.recipe("fast").changed(CHANGES))
    compare_training(bench, "fast", trainer)
    model = trainer.fit(steps=1)
    with record_errors("adapt"):
        overrides = {"watch": False, "self_teacher": "average"}  # distillation covers the other teacher
        recipe = build_adaptation_recipe(model.config, "fast", [], unlabelled=True).changed(overrides)
        compare_training(bench, "adapt", build_trainer(recipe, unlabelled=target, init=model))
    with record_errors("distillation"):
        recipe = bench.recipe("realtime").changed(CHANGES)
        compare_training(bench, "distillation", build_trainer(recipe, unlabelled=target, teacher=model))
    for name in ("fast", "realtime"):
        with record_errors(name):
            compare_prediction(bench, name)
