"""The optimiser's parameter groups and their schedule."""

import math
from collections.abc import Iterable
from itertools import chain

import torch
from torch import nn

from dgseg.models.segmenter import Segmenter
from dgseg.recipes.training_settings import OptimizerSettings
from dgseg.training.tuning import compute_parameter_depths

_WARMUP_START_FACTOR = 1e-6


def build_optimizer(
    network: Segmenter, settings: OptimizerSettings, extra_parameters: Iterable[nn.Parameter] = ()
) -> torch.optim.Optimizer:
    """Only the encoder's LayerNorms are exempt from weight decay; biases and BatchNorm are not.

    `extra_parameters` get the learning rate of the head.
    """
    norms = [module for module in network.encoder.modules() if isinstance(module, nn.LayerNorm)]
    exempt = {parameter for norm in norms for parameter in norm.parameters()}
    depths = compute_parameter_depths(network.encoder)
    max_depth = max(depths.values())
    parameters_by_group: dict[tuple[str, float, float], list[nn.Parameter]] = {}
    for parameter in (*network.parameters(), *extra_parameters):
        if not parameter.requires_grad:
            continue
        key = ("head", settings.head_lr, settings.weight_decay)
        if parameter in depths:
            lr = settings.lr * settings.layer_decay ** (max_depth - depths[parameter])
            key = (
                ("encoder norms", lr, 0.0) if parameter in exempt else ("encoder", lr, settings.weight_decay)
            )
        parameters_by_group.setdefault(key, []).append(parameter)
    groups = [
        {
            "name": name,
            "params": parameters,
            "lr": lr,
            "peak_lr": lr,
            "weight_decay": decay,
            "peak_decay": decay,
        }
        for (name, lr, decay), parameters in parameters_by_group.items()
    ]
    if settings.kind == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=network.mean.is_cuda)
        for parameter in chain.from_iterable(parameters_by_group.values()):
            # Zeros give the same first step, and keep the buffers defined if fp16 skips that step.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)


def apply_schedule(
    optimizer: torch.optim.Optimizer, step: int, steps: int, settings: OptimizerSettings
) -> None:
    """Set the learning rates and the weight decay for `step` of `steps`."""
    for group in optimizer.param_groups:
        group["lr"] = compute_learning_rate(group["peak_lr"], step, steps, settings)
        if settings.anneal_weight_decay:
            group["weight_decay"] = group["peak_decay"] * (1 + math.cos(math.pi * step / steps)) / 2


def compute_learning_rate(peak: float, step: int, steps: int, settings: OptimizerSettings) -> float:
    """Decay from `peak` to `settings.min_lr`, multiplied by a linear warm-up. `step` counts from 0."""
    min_lr = min(settings.min_lr, peak)
    elapsed = step / steps
    decay = (
        math.exp(-settings.exponential * elapsed) if settings.exponential else (1 - elapsed) ** settings.power
    )
    lr = (peak - min_lr) * decay + min_lr
    warmup = round(settings.warmup * steps)
    return lr * (1 - (1 - step / warmup) * (1 - _WARMUP_START_FACTOR)) if step < warmup else lr
