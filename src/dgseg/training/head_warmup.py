"""Fitting the head on cached encoder features before the fine-tuning, as in LP-FT (Kumar et al., 2022).

A step without the encoder costs a fiftieth of a full one, so a short training starts with a converged head.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX
from dgseg.progress import Progress
from dgseg.training.losses import compute_segmentation_losses, exclude_classes
from dgseg.training.optimizer import compute_learning_rate
from dgseg.training.seeds import derive_seed, seed_device
from dgseg.training.step import NetworkTrainer

_STEPS_PER_CROP, _MAX_CROP_COUNT = 12, 128
"""One crop is cached for every so many steps, up to the maximum."""
_WINDOW_COUNT, _WINDOW_SIDE = 4, 6
"""A step trains on so many windows of the cached crops. Their side is in cells of the last feature map."""
_LEARNING_RATE_FACTOR = 2.0
"""Relative to `optimizer.head_lr`."""
_FEATURE_DROPOUT = 0.3


class _CachedCrop(NamedTuple):
    maps: Sequence[Tensor]
    """The S×S labels, the 3×S×S image, and the encoder's feature maps."""
    unannotated_classes: Tensor | None


def warm_up_head(trainer: NetworkTrainer, progress: Progress) -> None:
    """Train the head for `tuning.head_steps` steps. Nothing else changes, not even the optimiser's state."""
    settings, step_count = trainer.settings.optimizer, trainer.settings.tuning.head_steps
    crops = _cache_crops(trainer, min(step_count // _STEPS_PER_CROP + 1, _MAX_CROP_COUNT), progress)
    seed_device(
        trainer.hardware.device, derive_seed(trainer.samples.seed, trainer.steps) + processes.get_rank()
    )
    labels = torch.stack([crop.maps[0] for crop in crops]).cpu()
    windows = _sample_windows(labels, crops[0].maps[-1].shape[-1], step_count)
    parameters = [parameter for parameter in trainer.network.head.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=settings.weight_decay, fused=True)
    peak_lr = _LEARNING_RATE_FACTOR * settings.head_lr
    with progress.task("Fitting the head", step_count) as advance:
        for step, step_windows in enumerate(windows.tolist()):
            loss = _compute_loss(
                trainer, [(crops[index], row, column) for index, row, column in step_windows]
            )
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(processes.total(gradient))
            optimizer.param_groups[0]["lr"] = compute_learning_rate(peak_lr, step, step_count, settings)
            optimizer.step()
            advance("")
    optimizer.zero_grad()


def _cache_crops(trainer: NetworkTrainer, crop_count: int, progress: Progress) -> list[_CachedCrop]:
    batch_count, crops = math.ceil(crop_count / trainer.settings.batch_size), []
    with (
        progress.task("Caching features", batch_count) as advance,
        closing(trainer.calibration_batches(batch_count)) as batches,
        trainer.evaluating(),
        trainer.autocast(),
    ):
        for batch in batches:
            features = [maps.half() for maps in trainer.network.encode(batch.images)]
            unannotated = batch.unannotated_classes
            for index, maps in enumerate(
                zip(batch.labels.byte(), batch.images.clone(), *features, strict=True)
            ):
                crops.append(_CachedCrop(maps, None if unannotated is None else unannotated[index]))
            advance("")
    return crops


def _compute_loss(trainer: NetworkTrainer, windows: Sequence[tuple[_CachedCrop, int, int]]) -> Tensor:
    """The recipe's loss on `windows`, each a crop with a top row and a left column."""
    samples = (
        [_slice_window(maps, row, column, crop.maps[-1].shape[-1]) for maps in crop.maps]
        for crop, row, column in windows
    )
    labels, images, *features = map(torch.stack, zip(*samples, strict=True))
    network, labels = trainer.network, labels.long()
    outputs = network.decode([F.dropout(maps.float(), _FEATURE_DROPOUT) for maps in features], images)
    if unannotated := [
        crop.unannotated_classes for crop, *_ in windows if crop.unannotated_classes is not None
    ]:
        outputs = exclude_classes(outputs, torch.stack(unannotated))
    losses = network.head.losses(outputs, labels) or compute_segmentation_losses(
        network, outputs, labels, trainer.settings.loss, lambda count: count(labels).clamp(min=1)
    )
    return torch.stack(list(losses.values())).sum()


def _sample_windows(labels: Tensor, grid_side: int, step_count: int) -> Tensor:
    """steps×`_WINDOW_COUNT`×(crop index, top row, left column) for the N×H×W `labels`.

    A window contains a cell of a class that is drawn in proportion to the square root of its cell count.
    """
    weights = torch.full((len(labels), grid_side, grid_side), 1e-9)
    for class_index in set(labels.unique().tolist()) - {IGNORE_INDEX}:
        has_class = F.adaptive_max_pool2d((labels == class_index).float(), grid_side)
        weights += has_class / has_class.sum().sqrt()
    cells = torch.multinomial(weights.flatten(), step_count * _WINDOW_COUNT, replacement=True)
    windows = torch.stack(torch.unravel_index(cells, weights.shape), 1)
    corners = windows[:, 1:] - torch.randint_like(windows[:, 1:], _WINDOW_SIDE)
    windows[:, 1:] = corners.clamp(0, max(0, grid_side - _WINDOW_SIDE))
    return windows.view(step_count, _WINDOW_COUNT, 3)


def _slice_window(maps: Tensor, row: int, column: int, grid_side: int) -> Tensor:
    """The part of the square …×S×S `maps` that covers a window of the grid."""
    side = maps.shape[-1]
    top, left, length = (cells * side // grid_side for cells in (row, column, _WINDOW_SIDE))
    return maps[..., top : top + length, left : left + length]
