"""The parts of `gpu_check.py` that train a recipe for a few steps, and compare the GPU with the CPU."""

import argparse
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import SkipTest, mock

import numpy as np
import torch
from gpu_files import get_tiny_overrides, list_small_sources
from gpu_runner import check_at_most, record_errors, record_measurement
from torch import Tensor
from training_speed import measure_peak_megabytes

import dgseg
from dgseg.data.synthetic_scenes import render_scene
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.modelfile.build import ConfiguredModel
from dgseg.training.checkpoint import load_checkpoint, save_checkpoint
from dgseg.training.member import MemberTrainer
from dgseg.training.step import NetworkTrainer

STEPS = 4
SMALL_OVERRIDES = {"augment.crop": 84, "augment.resize.size": "0.02MP"}
"""Small enough for the CPU."""
DETERMINISTIC_OVERRIDES = {"dropout": False, "optimizer.lr": 1e-5, "optimizer.head_lr": 2e-5}
"""Each device would draw its own dropout, and larger steps would multiply each rounding error."""
CHANGES = {
    # SoMA differs from LoRA only in its start, for which a core needs minutes here.
    **{name: {"tuning.adapter": "lora"} for name in ("strong", "best")},
    "revt-b2": {"encoder.name": "mit_b1"},  # B2's layers, in half the blocks to compile
    "ibn-small": {"optimizer.kind": "sgd"},
}
TOLERANCES = {
    "transformer": {"fp32": (2e-4, 0.003, 0.1), "fp16": (1e-3, 0.02, 0.2), "bf16": (3e-3, 0.06, 0.35)},
    "resnet": {"fp32": (5e-4, 0.03, 0.25), "fp16": (2e-3, 0.3, 0.55), "bf16": (5e-3, 0.6, 0.8)},
}
"""For each field of a `Trace`. In a ResNet, rounding flips ReLUs, and so moves the gradient far more."""
CPU = Hardware(torch.device("cpu"), "fp32")


class Trace(NamedTuple):
    loss: Tensor
    """Every term of every step."""
    gradient: Tensor
    """The first gradient that the optimiser received. SPC-Net has none until it has prototypes."""
    update: Tensor
    """The total change of the weights."""

    def errors(self, reference: "Trace") -> dict[str, float]:
        """Each is the norm of the difference, over that of the reference. A result of zeros has 1."""
        return {
            name: float((actual - expected).norm() / expected.norm())
            for name, actual, expected in zip(self._fields, self, reference, strict=True)
        }


class Subject:
    """One random initialisation of a recipe, to train in several configurations."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        overrides = {"steps": STEPS, "encoder.weights": "random", "workers": int(options.on_gpu)}
        recipe = dgseg.Recipe.named(name, overrides | CHANGES.get(name, {})).resolve_auto_defaults()
        self.full_size = recipe if options.on_gpu else recipe.changed(get_tiny_overrides(recipe))
        self.shrunk = self.full_size.changed(
            DETERMINISTIC_OVERRIDES | (SMALL_OVERRIDES if options.on_gpu else {})
        )
        self.plan = dgseg.Trainer(self.full_size, list_small_sources(options), device="cpu").plan
        self.checkpoint = options.temporary_directory / f"{name}.safetensors"

    def trainer(self, recipe: dgseg.Recipe, hardware: Hardware) -> NetworkTrainer:
        trainer = MemberTrainer(replace(self.plan, recipe=recipe, hardware=hardware)).network_trainer
        torch.manual_seed(0)
        for parameter in trainer.network.parameters():
            if parameter.abs().max() < 1e-4:  # a gain that starts at zero would hide its whole branch
                parameter.data.copy_(0.1 * torch.randn(parameter.shape))
        return trainer

    def trace(self, hardware: Hardware, resume: bool, compiled: bool = False) -> tuple[Trace, NetworkTrainer]:
        recipe = self.shrunk.changed({"compile": compiled})
        trainer = self.trainer(recipe, hardware)
        # At its default first scale, fp16 may skip steps that the CPU takes.
        trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": 512.0})
        start, losses, gradients = flatten_tensors(list_trained_parameters(trainer)), [], []
        for step in range(STEPS // 2):
            losses += run_steps(trainer, range(step, step + 1))
            gradients.append(get_first_moments(trainer))
        gradient = next(filter(torch.any, gradients), gradients[-1])
        if resume:
            save_checkpoint(self.checkpoint, trainer, STEPS // 2)
            saved, trainer = get_state(trainer), self.trainer(recipe, hardware)
            load_checkpoint(self.checkpoint, trainer)
            self.checkpoint.unlink()
            torch.testing.assert_close(get_state(trainer), saved, rtol=0, atol=0)
        losses += run_steps(trainer, range(STEPS // 2, STEPS))
        return Trace(
            flatten_tensors(losses), gradient, flatten_tensors(list_trained_parameters(trainer)) - start
        ), trainer


def run_steps(trainer: NetworkTrainer, steps: range) -> list[Tensor]:
    with closing(trainer.iter_batches(steps)) as batches:
        return [
            loss
            for step_and_batch in zip(steps, batches, strict=True)
            for loss in trainer.train_step(*step_and_batch).values()
        ]


def list_trained_parameters(trainer: NetworkTrainer) -> list[Tensor]:
    return [parameter for _, parameter in trainer.named_parameters() if parameter.requires_grad]


def get_first_moments(trainer: NetworkTrainer) -> Tensor:
    states = (trainer.optimizer.state.get(parameter, {}) for parameter in list_trained_parameters(trainer))
    return flatten_tensors(
        [state[key] for state in states for key in ("exp_avg", "momentum_buffer") if key in state]
    )


def flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def get_state(trainer: NetworkTrainer) -> list[Mapping[object, object]]:
    moments = trainer.optimizer.state_dict()["state"]
    return [trainer.network.state_dict(), moments, trainer.method_state, trainer.scaler.state_dict()]


def resolve_or_skip(device: str, precision: str) -> Hardware:
    resolve_hardware(device)  # a missing GPU is a failure
    try:
        return resolve_hardware(device, precision)
    except dgseg.DgsegError as error:
        raise SkipTest(str(error)) from None


def disable_gumbel_noise() -> AbstractContextManager[object]:
    """PinTheMem's noise comes from each device's own generator."""
    return mock.patch("torch.nn.functional.gumbel_softmax", lambda scores: scores.softmax(-1))


def check_recipe(options: argparse.Namespace, name: str) -> None:
    best, subject = resolve_hardware(options.device), Subject(name, options)
    tolerances = TOLERANCES["resnet" if "resnet" in subject.shrunk.encoder.name else "transformer"]
    if "fsdr" in subject.shrunk.methods:  # rounding decides the ranks of equal DCT coefficients
        tolerances = tolerances | {"fp32": (2e-3, 0.12, 0.5)}
    with disable_gumbel_noise():
        reference, _ = subject.trace(CPU, resume=False)

    def compare(title: str, hardware: Hardware, compiled: bool = False) -> NetworkTrainer:
        with disable_gumbel_noise():
            trace, trainer = subject.trace(hardware, resume=True, compiled=compiled)
        errors = trace.errors(reference)
        for key, tolerance in zip(errors, tolerances[hardware.precision], strict=True):
            check_at_most(f"{title}: error of the {key}", errors[key], tolerance)
        return trainer

    for precision in tolerances:
        with record_errors(precision):
            trainer = compare(precision, resolve_or_skip(options.device, precision))
            if precision == "fp32":
                check_prediction(
                    ConfiguredModel(trainer.get_trained_network(), subject.plan.config), trainer.hardware
                )

    with record_errors("full size"):
        losses = flatten_tensors(run_steps(subject.trainer(subject.full_size, best), range(STEPS)))
        check_at_most("full size: losses that are not finite", int((~losses.isfinite()).sum()), 0)
        record_measurement("full size: peak MB of the whole part", measure_peak_megabytes(best.device))

    is_compiled = options.on_gpu or name == "fast"  # a CPU run only traces the others
    backend = (
        nullcontext() if is_compiled else mock.patch("torch.compile", partial(torch.compile, backend="eager"))
    )
    with record_errors("compiled"), backend:
        start_time = time.monotonic()
        compare(f"compiled, {best.precision}", best, compiled=True)
        record_measurement("compiled: seconds", time.monotonic() - start_time)
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert graphs, "nothing was compiled"
        record_measurement("compiled: graphs", graphs)


def check_prediction(model: ConfiguredModel, hardware: Hardware) -> None:
    image, predictor = render_scene("fog", 0, (70, 112))[0], dgseg.Predictor.from_model(model, hardware)
    actual, expected = (
        dgseg.load(predictor, device, size="native").probabilities(image)
        for device in (hardware.device.type, "cpu")
    )
    check_at_most(
        "fp32: largest error of a predicted probability", float(np.abs(actual - expected).max()), 1e-3
    )
