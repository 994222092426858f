"""An adaptation without new labels: the initial model is the teacher, and is averaged into the result."""

import math

import torch

from dgseg.data.unlabelled import UnlabelledSet
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.build import ConfiguredModel, copy_to_cpu
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.training.calibration import (
    add_logit_offsets,
    compute_contrast_offsets,
    find_thin_classes,
    has_classifier_bias,
    sample_image_logits,
)
from dgseg.training.data import TrainingData
from dgseg.training.teacher import Teacher

_TEACHER_SCALES = (0.7, 1.0, 1.4)
_MIN_EPOCH_COUNT = 2
_INITIAL_MODEL_WEIGHT = 0.3
"""Averaging improves the target's score, and limits the loss in other domains."""


def build_initial_teacher(
    model: ConfiguredModel, data: TrainingData, hardware: Hardware, progress: Progress
) -> Teacher:
    """Take ownership of `model`, and return it as a calibrated multi-scale teacher."""
    if data.classes == model.config.classes:  # otherwise `validate_classes` raises
        _calibrate_thin_classes(model, data, hardware, progress)
    predictor = Predictor.from_model(model, hardware).with_options({"scales": _TEACHER_SCALES})
    teacher = Teacher(predictor, "The initial model")
    teacher.validate_classes(data.classes)
    return teacher


def _calibrate_thin_classes(
    model: ConfiguredModel, data: TrainingData, hardware: Hardware, progress: Progress
) -> None:
    """Raise each thin class whose margins are lower on the unlabelled images than on the sources.

    Only the teacher is calibrated. The student learns its areas, and a second offset would inflate them.
    """
    predictor = Predictor.from_model(copy_to_cpu(model), hardware)
    if has_classifier_bias(model.network) and (is_thin := find_thin_classes(predictor, data)).any():
        # Sparse labels favour confident pixels, so the sources are sampled without their labels too.
        sources = [UnlabelledSet.from_source(source.stats) for source in data.sources]
        offsets = compute_contrast_offsets(
            sample_image_logits(predictor, sources, progress),
            sample_image_logits(predictor, data.unlabelled, progress),
        )
        # Rounding keeps the cache key of the pseudo-labels when a run is resumed.
        add_logit_offsets(model.network, (offsets * is_thin).round(decimals=1))


@torch.no_grad()
def average_with_initial_model(model: ConfiguredModel, initial_model: ConfiguredModel) -> None:
    """Move the weights of `model` toward those of `initial_model` in place, as in WiSE-FT."""
    initial_tensors = initial_model.network.state_dict()
    for name, tensor in model.network.state_dict().items():
        initial = initial_tensors.get(name)
        if initial is not None and initial.shape == tensor.shape and tensor.is_floating_point():
            tensor.lerp_(initial.to(tensor), _INITIAL_MODEL_WEIGHT)


def choose_pseudo_label_count(recipe: Recipe, data: TrainingData) -> int:
    """Return the number of images that the run's crops cover twice, which bounds the teacher's time."""
    size = recipe.augment.resize.compute_size(*data.unlabelled[0].read(0).shape[:2])
    pixel_count = recipe.steps * recipe.batch_size * recipe.augment.crop**2
    return math.ceil(pixel_count / (_MIN_EPOCH_COUNT * math.prod(size)))
