"""A small per-pixel classifier on frozen features, which is refitted from scratch after each edit.

With a trained model it predicts a correction to that model's logits, and starts at zero. Corrections alone
are a biased sample of the pixels, so it also learns accepted pixels, and keeps the model's probabilities on
undecided ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.rle import compute_row_runs
from dgseg.labelling.features import FILTER_COUNT, ImageFeatures, PixelSamples
from dgseg.labelling.records import ImageLabels

_SAMPLES_PER_IMAGE, _MIN_SAMPLES_PER_GROUP = 3000, 8
_AREA_EXPONENT, _CORRECTION_AREA_EXPONENT = 0.6, 0.75
"""A class's weight in an image is its area to this power, so small corrections and rare classes count.
The second applies above a trained model, whose class balance is worth keeping."""
_ACCEPTED_WEIGHT, _UNDECIDED_WEIGHT = 0.7, 0.3
"""Relative to a pixel that a person has assigned."""
_HIDDEN_WIDTH = 32
_STEP_COUNT, _BATCH_SIZE = 150, 384
_LEARNING_RATE, _WEIGHT_DECAY = 0.02, 1.0
_TOKEN_SCALE = 0.15
"""Hundreds of token channels would otherwise outweigh a dozen filters."""
_BASE_STRENGTH, _STRENGTH_PER_IMAGE = 0.2, 0.15
"""A correction from a few images overfits them, so other images get only this fraction of it, up to 1."""
_NEW_CLASS_LOGIT, _ABSENT_CLASS_LOGIT = -4.0, -1e4
_ACCEPTED_FLAG = 256


@dataclass(frozen=True)
class LabelSamples:
    pixels: PixelSamples
    labels: Tensor
    """N class indices, with 255 for undecided pixels."""
    weights: Tensor


def sample_labels(features: ImageFeatures, labels: ImageLabels) -> LabelSamples:
    """Sample each class's assigned and accepted pixels separately, at full resolution, so none is missed."""
    height, width = labels.mask.shape
    values, starts, lengths = compute_row_runs(labels.mask + labels.is_accepted * np.uint16(_ACCEPTED_FLAG))
    areas = np.bincount(values, lengths)
    exponent = _CORRECTION_AREA_EXPONENT if features.has_logits else _AREA_EXPONENT
    generator, positions, indices, weights = np.random.default_rng(0), [], [], []
    for group in np.flatnonzero(areas).tolist():
        area, index = int(areas[group]), group % _ACCEPTED_FLAG
        count = max(_MIN_SAMPLES_PER_GROUP, int(_SAMPLES_PER_IMAGE * area**0.5 / np.sqrt(areas).sum()))
        offsets = generator.choice(area, min(count, area), replace=False)
        group_starts, group_lengths = starts[values == group], lengths[values == group]
        ends = group_lengths.cumsum()
        runs = np.searchsorted(ends, offsets, side="right")
        positions.append(group_starts[runs] + offsets - (ends - group_lengths)[runs])
        factor = _UNDECIDED_WEIGHT if index == IGNORE_INDEX else _ACCEPTED_WEIGHT if group > index else 1
        indices += [index] * len(offsets)
        weights += [factor * (area / labels.mask.size) ** exponent / len(offsets)] * len(offsets)
    rows, columns = np.divmod(np.concatenate(positions), width)
    points = torch.tensor(np.stack([(columns + 0.5) / width, (rows + 0.5) / height], 1), dtype=torch.float32)
    return LabelSamples(features.sample(points), torch.tensor(indices), torch.tensor(weights))


class QuickModel:
    """`logits = prior + linear(x) + mlp(x)`, where `prior` is the trained model's log-probabilities or 0.

    Args:
        class_count: the number of the project's classes.
        model_indices: the project's index for each class of the trained model.
        background_index: the class of undecided pixels while nothing else describes it.
    """

    def __init__(
        self,
        samples: Sequence[LabelSamples],
        class_count: int,
        model_indices: Sequence[int],
        background_index: int | None,
    ) -> None:
        self._model_indices = list(model_indices)
        self._default_logits = torch.full((class_count,), _ABSENT_CLASS_LOGIT)
        self._parameters: list[Tensor] = []
        self.class_indices = set(model_indices)
        """The classes that it can predict."""
        self._transfer_strength = 1.0
        if not samples:
            return
        labels, weights = torch.cat([s.labels for s in samples]), torch.cat([s.weights for s in samples])
        if not model_indices and background_index is not None and background_index not in labels:
            labels = labels.masked_fill(labels == IGNORE_INDEX, background_index)
        if not model_indices:
            weights = weights * (labels != IGNORE_INDEX)
        labelled_indices = [index for index in labels.unique().tolist() if index != IGNORE_INDEX]
        if self.class_indices.issuperset(labelled_indices):  # a new class needs the whole correction
            self._transfer_strength = min(1.0, _BASE_STRENGTH + _STRENGTH_PER_IMAGE * len(samples))
        self.class_indices.update(labelled_indices)
        self._default_logits[labelled_indices] = _NEW_CLASS_LOGIT
        if len(self.class_indices) > 1:
            self._fit([s.pixels for s in samples], labels, weights)

    @torch.inference_mode()
    def _fit(self, samples: Sequence[PixelSamples], labels: Tensor, weights: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        inputs = torch.cat([s.inputs for s in samples])
        priors = self._build_prior(torch.cat([s.log_probabilities for s in samples]))
        targets = priors.softmax(1)
        is_labelled = labels != IGNORE_INDEX
        targets[is_labelled] = F.one_hot(labels[is_labelled], priors.shape[1]).float()
        batches = torch.multinomial(weights, _STEP_COUNT * _BATCH_SIZE, True, generator=generator)
        batches = batches.view(_STEP_COUNT, _BATCH_SIZE)

        reference = inputs[batches[:8].flatten()].float()
        mean, scale = reference.mean(0), 1 / (reference.std(0) + 1e-3)
        scale[:-FILTER_COUNT] = _TOKEN_SCALE / (reference[:, :-FILTER_COUNT].var(0).mean().sqrt() + 1e-3)
        first = torch.zeros(inputs.shape[1], _HIDDEN_WIDTH + priors.shape[1])
        first[:, :_HIDDEN_WIDTH].normal_(std=0.15, generator=generator)
        parameters = [first, torch.zeros(first.shape[1]), torch.zeros(_HIDDEN_WIDTH, priors.shape[1])]
        first, bias, last = parameters
        optimizer = torch.optim.AdamW(parameters, weight_decay=_WEIGHT_DECAY, fused=True)
        scale, offset = scale[:, None], mean * scale

        def fold_standardisation() -> list[Tensor]:
            return [first * scale, bias - offset @ first, last]

        # The gradients of the cross-entropy are written out, since autograd takes 1.5 times as long.
        for step, batch in enumerate(batches):
            batch_inputs = inputs.index_select(0, batch).float()
            self._parameters = fold_standardisation()
            projected = torch.addmm(self._parameters[1], batch_inputs, self._parameters[0])
            logits = self._compute_correction(projected).add_(priors.index_select(0, batch))
            errors = logits.softmax(1).sub_(targets.index_select(0, batch)).div_(_BATCH_SIZE)
            hidden = projected[:, :_HIDDEN_WIDTH].relu()
            projected_errors = torch.cat([(errors @ last.T).mul_(hidden.sign()), errors], 1)
            last.grad, bias.grad = hidden.T @ errors, projected_errors.sum(0)
            first.grad = (batch_inputs.T @ projected_errors).mul_(scale).addr_(offset, bias.grad, alpha=-1)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
            optimizer.step()
        self._parameters = fold_standardisation()

    def _build_prior(self, log_probabilities: Tensor) -> Tensor:
        prior = self._default_logits.repeat(len(log_probabilities), 1)
        prior[:, self._model_indices] = log_probabilities
        return prior

    def _compute_correction(self, projected: Tensor) -> Tensor:
        hidden, linear = projected[:, :_HIDDEN_WIDTH], projected[:, _HIDDEN_WIDTH:]
        return torch.addmm(linear, hidden.relu(), self._parameters[2])

    def predict_samples(self, samples: PixelSamples) -> Tensor:
        """N×classes logits."""
        logits = self._build_prior(samples.log_probabilities)
        if self._parameters:
            first, bias, _ = self._parameters
            logits += self._compute_correction(torch.addmm(bias, samples.inputs.float(), first))
        return logits

    def predict_grid(self, features: ImageFeatures, is_training_image: bool) -> Tensor:
        """grid height × grid width × classes logits. Tokens are projected before they are upsampled."""
        logits = self._build_prior(features.compute_log_probabilities())
        if self._parameters:
            first, bias, _ = self._parameters
            tokens = torch.tensordot(first[:-FILTER_COUNT].T, features.tokens, 1) + bias[:, None, None]
            projected = features.upsample(tokens).addmm_(
                features.filters.flatten(0, 1), first[-FILTER_COUNT:]
            )
            strength = 1.0 if is_training_image else self._transfer_strength
            logits.add_(self._compute_correction(projected), alpha=strength)
        return logits.unflatten(0, features.grid_size)
