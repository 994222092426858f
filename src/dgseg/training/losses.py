"""The segmentation losses."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX, normalise_class_name
from dgseg.methods.protocol import Losses
from dgseg.models.heads import Outputs
from dgseg.models.ops import downsample_labels
from dgseg.models.segmenter import Segmenter
from dgseg.recipes.training_settings import LossSettings

DenominatorFunction = Callable[[Callable[[Tensor], Tensor]], Tensor]
"""Maps a function that counts pixels in B×H×W labels to the nonzero divisor of a summed loss."""

_EXCLUDED_LOGIT = -1e4
"""Finite in fp16, since bilinear upsampling turns infinities into NaN."""
_MIN_CLASS_FREQUENCY = 0.01
"""Logit adjustment clamps class frequencies to this, because larger offsets dilate thin objects."""
THIN_WINDOW = 5
_THIN_RECALL_SMOOTHING = 20
"""Added to the number of thin pixels, so that a few specks do not dominate a batch."""


def compute_logit_offsets(frequencies: NDArray[np.float64], strength: float) -> Tensor:
    """Return `strength * log(frequencies)` as C×1×1, for logit adjustment (Menon et al., ICLR 2021).

    The network learns to compensate for the offsets, so its unadjusted logits favour rare classes.
    """
    clamped = torch.tensor(frequencies, dtype=torch.float32).clamp(min=_MIN_CLASS_FREQUENCY)
    return strength * clamped.log()[:, None, None]


def exclude_classes(outputs: Outputs, excluded: Tensor) -> Outputs:
    """Give the classes in the B×classes mask `excluded` zero probability, and therefore no gradient."""

    def mask(logits: Tensor) -> Tensor:
        return logits.masked_fill(excluded[:, :, None, None], _EXCLUDED_LOGIT)

    auxiliary_logits = None if outputs.auxiliary_logits is None else mask(outputs.auxiliary_logits)
    return replace(outputs, logits=mask(outputs.logits), auxiliary_logits=auxiliary_logits)


def scale_loss(loss: Tensor, weight: float) -> Tensor:
    """Return `weight * loss`, without a kernel in either pass if `weight` is 1."""
    return loss if weight == 1 else weight * loss


def compute_segmentation_losses(
    network: Segmenter,
    outputs: Outputs,
    labels: Tensor,
    settings: LossSettings,
    denominator: DenominatorFunction,
) -> Losses:
    weights = _build_class_weights(network.class_names, tuple(settings.class_weights.items()), labels.device)

    def compute_cross_entropy(logits: Tensor, downsample: bool) -> Tensor:
        def resize(full_labels: Tensor) -> Tensor:
            return downsample_labels(full_labels, logits.shape[-2:]) if downsample else full_labels

        targets = resize(labels)
        loss_sum = F.cross_entropy(
            network.upsample_logits(logits, targets.shape[-2:]),
            targets,
            None
            if weights is None
            else weights[: network.classes].to(torch.promote_types(logits.dtype, torch.float32)),
            ignore_index=IGNORE_INDEX,
            reduction="sum",
        )
        if settings.mean_over == "all":
            return loss_sum / targets.numel()
        return loss_sum / denominator(
            lambda full_labels: (
                resize(full_labels) != IGNORE_INDEX if weights is None else weights[resize(full_labels)]
            ).sum()
        )

    logits = network.upsample_logits(outputs.logits.contiguous(), labels.shape[-2:])
    losses = {"cross_entropy": compute_cross_entropy(logits, downsample=False)}
    if settings.dice:
        losses["dice"] = scale_loss(compute_dice_loss(logits, labels), settings.dice)
    if settings.thin_recall > 0:
        losses["thin_recall"] = scale_loss(compute_thin_recall_loss(logits, labels), settings.thin_recall)
    if outputs.auxiliary_logits is not None:
        loss = compute_cross_entropy(
            outputs.auxiliary_logits, downsample=settings.auxiliary_labels == "shrunk"
        )
        losses["auxiliary"] = settings.auxiliary_weight * loss
    return losses


@lru_cache(maxsize=4)
def _build_class_weights(
    classes: tuple[str, ...], named_weights: tuple[tuple[str, float], ...], device: torch.device
) -> Tensor | None:
    """Return a weight for all 256 label values. It is cached, since a copy to the GPU synchronises."""
    if not named_weights:
        return None
    weight_by_name = {normalise_class_name(name): weight for name, weight in named_weights}
    weights = [weight_by_name.get(normalise_class_name(name), 1.0) for name in classes]
    return torch.tensor(weights + [0.0] * (IGNORE_INDEX + 1 - len(classes)), device=device)


def compute_dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - soft Dice of the B×C×H×W logits of all ranks, averaged over the classes in `labels`."""
    class_count = logits.shape[1]
    probabilities = logits.softmax(1)
    labelled = (labels != IGNORE_INDEX).to(probabilities.dtype)[:, None]
    targets = labels.clamp(max=class_count - 1)
    target_probabilities = probabilities.gather(1, targets[:, None]) * labelled
    sums = [
        target_probabilities.new_zeros(class_count).index_add(0, targets.flatten(), values.flatten())
        for values in (target_probabilities, labelled)
    ]
    overlap, target_area, predicted_area = processes.total(
        torch.stack([*sums, (probabilities * labelled).sum((0, 2, 3))])
    )
    present, total_area = target_area.bool(), target_area + predicted_area
    # This equals 1 - (2 * overlap + 1) / (total_area + 1).
    class_losses = total_area.sub(overlap, alpha=2) / (total_area + 1)
    return (class_losses * present).sum() / present.sum().clamp(min=1)


def compute_thin_recall_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return 1 - soft recall of the B×C×H×W logits of all ranks on the thin pixels of `labels`.

    The other losses follow area, so they neglect the narrow parts that connect an object. This is the idea of
    the skeleton recall loss (Kirchhoff et al., 2024), with an opening instead of a skeleton.
    """
    is_thin = find_thin_pixels(labels)
    probabilities = logits.softmax(1).gather(1, labels.clamp(max=logits.shape[1] - 1)[:, None])[:, 0]
    missed, pixel_count = processes.total(torch.stack([((1 - probabilities) * is_thin).sum(), is_thin.sum()]))
    return missed / (pixel_count + _THIN_RECALL_SMOOTHING)


def find_thin_pixels(labels: Tensor) -> Tensor:
    """Return a mask of the labelled pixels of B×H×W `labels` that lie in no 5×5 window of a single class.

    Ignored pixels match every class, so a sparse label's strokes are not thin.
    """
    dilate = partial(F.max_pool2d, kernel_size=THIN_WINDOW, stride=1, padding=THIN_WINDOW // 2)
    is_labelled, values = labels != IGNORE_INDEX, labels.float()
    is_uniform = dilate(values * is_labelled) <= -dilate(-values)
    return is_labelled & (dilate(is_uniform.float()) == 0)
