"""Detecting the collapse of self-training, which its loss does not show."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg import processes
from dgseg.data.rle import count_values
from dgseg.data.sampling import subsample_evenly
from dgseg.errors import DgsegError
from dgseg.evaluation.records import get_primary_score
from dgseg.evaluation.scoring import Evaluator
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_option, format_overrides
from dgseg.training.data import TrainingData

_PROBE_IMAGE_COUNT = 8
"""The number of unlabelled images on which class frequencies are measured."""
_MIN_SCORE_RATIO, _MIN_FREQUENCY_RATIO = 0.6, 0.2
"""A model has collapsed if a metric falls below this fraction of its initial value."""


class CollapseMetrics(NamedTuple):
    class_frequencies: NDArray[np.float64]
    """The predicted fraction of the unlabelled images' valid pixels, by class."""
    score: float | None
    """The primary score on the held-out source images, if there are any."""


class CollapseDetector:
    """Compares the model with the initial one. It raises if two consecutive checks fail, or the last."""

    def __init__(
        self, data: TrainingData, initial_predictor: Predictor, get_current_predictor: Callable[[], Predictor]
    ) -> None:
        self._data = data
        self._initial_predictor, self._get_current_predictor = initial_predictor, get_current_predictor
        self._new_label_entropies = [
            _compute_entropy(source.stats.pixel_counts / source.stats.pixel_counts.sum())
            for source in data.new_sources
        ]
        """The class entropy of every source with new labels, which may legitimately shift the frequencies."""
        self._previous_check_failed = False

    def __call__(self, step: int, is_last_step: bool) -> None:
        with processes.synchronize_errors():
            if processes.is_main_process():
                with processes.suspend_distributed():
                    self._check_collapse(step, is_last_step)

    @cached_property
    def _initial_metrics(self) -> CollapseMetrics:
        return compute_collapse_metrics(self._initial_predictor, self._data)

    def _check_collapse(self, step: int, is_last_step: bool) -> None:
        symptom = self._diagnose_collapse(
            self._initial_metrics, compute_collapse_metrics(self._get_current_predictor(), self._data)
        )
        if symptom and (self._previous_check_failed or is_last_step):
            raise DgsegError(
                f"The adaptation has collapsed by step {step}: {symptom}. No model is saved. Start again "
                "with fewer ",
                format_option("steps"),
                ", a lower 'optimizer.lr' and 'optimizer.head_lr', or some labelled frames as a ",
                format_option("source"),
                ". If the change is correct, resume with ",
                format_overrides({"watch": False}),
                ".",
            )
        self._previous_check_failed = bool(symptom)

    def _diagnose_collapse(self, initial: CollapseMetrics, current: CollapseMetrics) -> str | None:
        if initial.score and current.score is not None and current.score < _MIN_SCORE_RATIO * initial.score:
            return f"its score on held-out source images fell from {initial.score:.1f} to {current.score:.1f}"
        before, after = initial.class_frequencies, current.class_frequencies
        largest = before.argmax()
        lost_largest_class = (
            not self._new_label_entropies and after[largest] < _MIN_FREQUENCY_RATIO * before[largest]
        )
        min_entropy = _MIN_FREQUENCY_RATIO * min([_compute_entropy(before), *self._new_label_entropies])
        if not (lost_largest_class or _compute_entropy(after) < min_entropy):
            return None
        grown = (after - before).argmax()
        return (
            f"'{self._data.classes[grown]}' covers {after[grown]:.1%} of the unlabelled images, and "
            f"covered {before[grown]:.1%}"
        )


def compute_collapse_metrics(predictor: Predictor, data: TrainingData) -> CollapseMetrics:
    items = [(images, index) for images in data.unlabelled for index in range(len(images.files))]
    predictions = predictor.stream(
        subsample_evenly(items, _PROBE_IMAGE_COUNT), lambda item: item[0].decode(item[1])
    )
    # Nodata pixels are predicted as 255, which lies past the last class.
    counts = np.array([count_values(result.mask)[: len(data.classes)] for _, result in predictions])
    counts = counts[counts.any(1)]
    frequencies = (counts / counts.sum(1, keepdims=True)).sum(0) / max(1, len(counts))
    score = None
    for source in data.sources:
        if source.holdout_indices:
            holdout = source.stats.select(source.holdout_indices).dataset
            score = get_primary_score(Evaluator().score_dataset(predictor, "", holdout)).value
    return CollapseMetrics(frequencies, score)


def _compute_entropy(frequencies: NDArray[np.float64]) -> float:
    nonzero = frequencies[frequencies > 0]
    return float(-(nonzero * np.log(nonzero)).sum())
