"""Per-class logit offsets that are added to a trained classifier's bias, so they cost nothing at inference.

The most frequent class keeps its bias, and the others are rarely lowered: in other domains, a model misses
rare objects far more often than it invents them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dgseg.augment.gaps import GapCloser
from dgseg.augment.geometry import CropWindow, resize_label
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.sampling import subsample_evenly
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.inference.predictor import Predictor
from dgseg.inference.transfers import to_image_batch
from dgseg.media.images import Pixels
from dgseg.models.ops import resize_bilinear
from dgseg.models.segmenter import Segmenter
from dgseg.progress import Progress
from dgseg.training.data import TrainingData

_MAX_TILE_COUNT, _MAX_LOGIT_COUNT = 32, 2**23
"""The limits on a sample's tiles, and on its pixels × classes. An image that is not tiled is one tile."""
_MIN_CLASS_PIXELS = 200
"""A class with fewer sampled pixels gets no offset."""
_MAX_OFFSET = 3.0
_AREA_PASS_COUNT = 4
_MAX_AREA_RATIO = 1.05
_DEFAULT_THIN_WIDTH = 16
"""The patch size that is assumed for an encoder without patches."""


class LogitSample(NamedTuple):
    logits: Tensor
    """N×classes, at pixels on a regular grid."""
    labels: Tensor
    """N class indices."""


def has_classifier_bias(network: Segmenter) -> bool:
    """False if a method has replaced the classifier, as SPC-Net's prototypes do."""
    return type(network.head.classifier) is nn.Conv2d and network.head.classifier.bias is not None


@torch.no_grad()
def add_logit_offsets(network: Segmenter, offsets: Tensor) -> None:
    bias = network.head.classifier.get_parameter("bias")
    bias.add_(offsets.to(bias))


def compute_area_offsets(sample: LogitSample, limit_area: bool = False) -> Tensor:
    """Return the smallest offsets with which no class is predicted on fewer pixels than it has.

    With `limit_area`, none is predicted on over 5% more either.
    """
    logits, labels = sample
    pixel_counts, offsets = labels.bincount(minlength=logits.shape[1]), logits.new_zeros(logits.shape[1])
    is_adjustable = pixel_counts >= _MIN_CLASS_PIXELS
    is_adjustable[pixel_counts.argmax()] = False
    for _ in range(_AREA_PASS_COUNT):  # raising one class takes pixels from the others
        margins = _compute_margins(logits + offsets)
        for index in is_adjustable.nonzero().flatten().tolist():
            min_count = int(pixel_counts[index])
            max_count = min(int(_MAX_AREA_RATIO * min_count), len(labels))
            required = offsets[index] - margins[:, index]  # the offset from which a pixel is predicted
            max_offset = float(required.kthvalue(max_count).values) if limit_area else math.inf
            offsets[index] = required.kthvalue(min_count).values.clamp(0, max_offset)
        offsets.clamp_(-_MAX_OFFSET, _MAX_OFFSET)
    return offsets


def compute_contrast_offsets(source_logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return the offsets that compensate for lower margins on the target, from N×classes logits.

    A class's two prototypes are its mean margins where it is predicted and where it is not. On the target,
    the offset moves the decision boundary to the same relative position between them as on the source.
    """
    (source_inside, source_outside), (target_inside, target_outside) = map(
        _compute_margin_prototypes, (source_logits, target_logits)
    )
    position = source_outside / (source_outside - source_inside)
    offsets = (-target_outside.lerp(target_inside, position)).nan_to_num().clamp(0, _MAX_OFFSET)
    offsets[source_logits.argmax(1).bincount(minlength=1).argmax()] = 0
    return offsets


def _compute_margins(logits: Tensor) -> Tensor:
    """Return each of the N×classes `logits` minus the highest logit of the other classes."""
    values, indices = logits.topk(2, dim=1)
    return (logits - values[:, :1]).scatter_(1, indices[:, :1], values[:, :1] - values[:, 1:])


def _compute_margin_prototypes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each class's mean positive and mean negative margin, or NaN if it has too few pixels."""
    margins = _compute_margins(logits)
    pixel_counts = (margins > 0).sum(0)
    inside = margins.clamp(min=0).sum(0) / pixel_counts
    outside = margins.clamp(max=0).sum(0) / (len(margins) - pixel_counts)
    return inside.masked_fill(pixel_counts < _MIN_CLASS_PIXELS, math.nan), outside


def find_thin_classes(predictor: Predictor, data: TrainingData) -> Tensor:
    """Return a mask of the classes that are narrower than a patch in the network's input.

    Their margins follow the image's contrast, since a patch mixes them with their surroundings.
    """
    is_thin = np.zeros(IGNORE_INDEX + 1, bool)
    max_width = predictor.config.architecture.encoder.patch_size or _DEFAULT_THIN_WIDTH
    for source in data.sources:
        names = source.stats.dataset.classes
        indices = build_class_lut(names, data.classes)[: len(names)]
        is_thin[indices[source.find_thin_classes(predictor.options, max_width)]] = True
    return torch.from_numpy(is_thin[: len(data.classes)])


def sample_source_logits(
    predictor: Predictor, data: TrainingData, relative_gap: float, progress: Progress
) -> LogitSample:
    """Predict tiles of evenly spaced source images. `relative_gap` is `augment.close_gaps`."""

    def iter_tiles() -> Iterator[tuple[Pixels, Pixels]]:
        rng = np.random.default_rng(0)
        for source in data.sources:
            dataset, count = source.stats.dataset, max(1, _MAX_TILE_COUNT // len(data.sources))
            gaps = GapCloser.from_source(source.gap_classes, dataset.classes, source.stats.pixel_counts)
            lut = build_class_lut(dataset.classes, data.classes)
            for pair in (pairs := subsample_evenly(dataset.pairs, count)):
                image, label = dataset.read(pair)
                image, windows = _select_tiles(predictor, image, count // len(pairs), rng)
                label = resize_label(label, (len(image), image.shape[1]))
                gap = round(relative_gap * math.sqrt(label.size))
                yield from ((image[window], lut[gaps.close_gaps(label, window, gap)]) for window in windows)

    return _sample_logits(predictor, iter_tiles(), "Calibrating on the sources", progress)


def sample_image_logits(
    predictor: Predictor, image_sets: Sequence[UnlabelledSet], progress: Progress
) -> Tensor:
    """Return N×classes logits from tiles of evenly spaced images, at all pixels except nodata."""

    def iter_tiles() -> Iterator[tuple[Pixels, Pixels]]:
        rng = np.random.default_rng(0)
        items = [(images, index) for images in image_sets for index in range(len(images.files))]
        for images, index in (selected := subsample_evenly(items, _MAX_TILE_COUNT)):
            decoded = images.decode(index)
            image, windows = _select_tiles(predictor, decoded.rgb, _MAX_TILE_COUNT // len(selected), rng)
            label = np.zeros(image.shape[:2], np.uint8)
            if decoded.nodata is not None:
                label += resize_label(decoded.nodata * np.uint8(IGNORE_INDEX), (len(image), image.shape[1]))
            yield from ((image[window], label[window]) for window in windows)

    return _sample_logits(predictor, iter_tiles(), f"Calibrating on {image_sets[0].root}", progress).logits


def _select_tiles(
    predictor: Predictor, image: Pixels, count: int, rng: np.random.Generator
) -> tuple[Pixels, list[CropWindow]]:
    resized, windows = predictor.split_into_tiles(image)
    return resized, [windows[index] for index in rng.permutation(len(windows))[:count]]


def _sample_logits(
    predictor: Predictor, tiles: Iterable[tuple[Pixels, Pixels]], title: str, progress: Progress
) -> LogitSample:
    """Sample the labelled pixels of `tiles`, which are pairs of an h×w×3 image and its h×w label."""
    runner, max_pixel_count = predictor.runner, _MAX_LOGIT_COUNT / _MAX_TILE_COUNT / len(predictor.classes)

    def predict_logits(image: Pixels) -> Tensor:
        (logits,) = runner.run(lambda: [runner(to_image_batch([image], runner.device)).float()])
        return torch.from_numpy(logits.copy())

    all_logits, all_labels = [], []
    tiles = [(image.copy(), label.copy()) for image, label in tiles]  # a view would keep its image in memory
    with progress.task(title, len(tiles)) as advance:
        for image, label in tiles:
            stride = math.ceil(math.sqrt(label.size / max_pixel_count))
            size = (math.ceil(len(label) / stride), math.ceil(label.shape[1] / stride))
            labels = torch.from_numpy(resize_label(label, size).copy()).flatten().long()
            logits = resize_bilinear(predict_logits(image), size, runner.align_corners)[0].flatten(1).T
            all_logits.append(logits[labels != IGNORE_INDEX])
            all_labels.append(labels[labels != IGNORE_INDEX])
            advance("")
    return LogitSample(torch.cat(all_logits), torch.cat(all_labels))
