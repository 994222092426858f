"""Turning a labelled image into a training crop: resize, crop, preset steps, strong effect, pad."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from dgseg.augment.effects import EFFECT_FUNCTIONS
from dgseg.augment.gaps import GapCloser
from dgseg.augment.geometry import (
    Resampling,
    pad_array,
    pad_label_symmetrically,
    resize_and_crop,
    resize_image,
    resize_label,
    sample_balanced_window,
    sample_window,
)
from dgseg.augment.mixing_set import MixingSet
from dgseg.augment.photometric import (
    apply_bilateral_filter,
    apply_colour_jitter,
    apply_gaussian_blur,
    apply_low_contrast,
    apply_photo_aug,
    apply_strong_augmentation,
)
from dgseg.augment.pixmix import apply_pixmix
from dgseg.augment.settings import PRESETS, AugmentSettings, Preset
from dgseg.data.sampling import Point
from dgseg.media.images import Pixels
from dgseg.media.sizing import LARGE_IMAGE_PIXELS, Size

_NO_GAP_CLOSING = GapCloser()


class AugmentedCrop(NamedTuple):
    image: Pixels
    label: Pixels
    effect: int
    """0 for none, or the one-based index of the strong effect in `effects.kinds`."""


class Augmentation:
    def __init__(self, settings: AugmentSettings, preset: Preset, fill: tuple[int, ...] = (0, 0, 0)) -> None:
        """`fill` is the colour with which ReVT's presets pad."""
        self.settings = settings
        self.preset = preset
        self.fill = fill
        self.mixing_set = MixingSet(settings.pixmix)

    @property
    def resampling(self) -> Resampling:
        if self.preset == "robustnet":
            return "bicubic"
        return "area" if self.settings.resize.antialias else "linear"

    def compute_max_size(self, original: Size) -> Size:
        """The largest size at which training uses an image, or its `original` size if that is smaller."""
        return min(
            original, self.settings.resize.compute_size(*original, self.settings.scale[1]), key=math.prod
        )

    def downsample(self, image: Pixels, label: Pixels) -> tuple[Pixels, Pixels]:
        """Resize to `compute_max_size`. This is deterministic, so the result can be cached."""
        size = self.compute_max_size((label.shape[0], label.shape[1]))
        return resize_and_crop(image, size, np.s_[:, :], self.resampling), resize_label(label, size)

    def __call__(
        self,
        image: Pixels,
        label: Pixels,
        rng: np.random.Generator,
        anchor: Point | None = None,
        original: Size | None = None,
        gaps: GapCloser = _NO_GAP_CLOSING,
    ) -> AugmentedCrop:
        """Map an H×W×3 image and its H×W label to crop×crop×3 and crop×crop. The crop contains `anchor`.

        `original` is the size before `downsample`, if that was applied. `anchor` is in its coordinates.
        """
        original = original or (label.shape[0], label.shape[1])
        is_large = (
            math.prod(self.settings.resize.compute_size(*original)) > LARGE_IMAGE_PIXELS
            and self.preset != "robustnet"
        )
        extract_crop = self._crop_then_resize if is_large else self._resize_then_crop
        return self._apply_preset(*extract_crop(image, label, anchor, original, gaps, rng), rng)

    def make_reference_crop(self, image: Pixels, rng: np.random.Generator) -> Pixels:
        """Sample a square of the image's short side, resize it to the crop size, and apply the preset."""
        size = (self.settings.crop, self.settings.crop)
        square = resize_image(image[sample_window(image.shape, min(image.shape[:2]), rng)], size)
        return self._apply_preset(square, np.zeros(size, np.uint8), rng).image

    def make_weak_and_strong_views(
        self,
        image: Pixels,
        rng: np.random.Generator,
        maps: Sequence[Pixels] = (),
        anchor: Point | None = None,
    ) -> list[np.ndarray]:
        """Return a weak and a strong view of one crop, and a mask that is false on padding.

        They are followed by the same crop of each H×W array in `maps`, padded with 255. The crop contains
        `anchor`.
        """
        settings = self.settings
        size = settings.resize.compute_size(len(image), image.shape[1], rng.uniform(*settings.scale))
        point = None if anchor is None else _rescale_point(anchor, image.shape, size)
        window = sample_window(size, settings.crop, rng, point)
        if math.prod(size) > LARGE_IMAGE_PIXELS:  # resize only the region under the window
            spans = [range(side)[axis_slice] for side, axis_slice in zip(size, window, strict=True)]
            source_window = tuple(
                slice(span.start * old_size // new_size, -(-span.stop * old_size // new_size))
                for span, old_size, new_size in zip(spans, image.shape, size, strict=False)
            )
            image, maps = image[source_window], [array[source_window] for array in maps]
            size, window = (len(spans[0]), len(spans[1])), np.s_[:, :]
        crops = [resize_and_crop(image, size, window, self.resampling)]
        crops += [resize_label(array, size)[window] for array in maps]
        is_flipped = rng.random() < settings.flip
        weak, *maps = self._flip_and_rotate([array[:, ::-1] if is_flipped else array for array in crops], rng)
        views = [
            pad_array(view, settings.crop, self.fill) for view in (weak, apply_strong_augmentation(weak, rng))
        ]
        is_valid = pad_array(np.zeros(weak.shape[:2], np.uint8), settings.crop) == 0
        return [*views, is_valid, *(pad_array(array, settings.crop) for array in maps)]

    def _flip_and_rotate(self, arrays: list[Pixels], rng: np.random.Generator) -> list[Pixels]:
        """Transform all `arrays` identically. A disabled transform consumes no random number."""
        settings = self.settings
        if settings.vertical_flip and rng.random() < settings.vertical_flip:
            arrays = [array[::-1] for array in arrays]
        if settings.quarter_turn and rng.random() < settings.quarter_turn:
            rotation_count = int(rng.choice((1, 3)))
            arrays = [np.rot90(array, rotation_count) for array in arrays]
        return [np.ascontiguousarray(array) for array in arrays]

    def _apply_preset(self, image: Pixels, label: Pixels, rng: np.random.Generator) -> AugmentedCrop:
        settings = self.settings
        image, label = self._flip_and_rotate([image, label], rng)
        if settings.low_contrast > 0 and rng.random() < settings.low_contrast:
            image = apply_low_contrast(image, rng)
        for step in PRESETS[self.preset]:
            match step:
                case "flip" if rng.random() < settings.flip:
                    image, label = np.asarray(cv2.flip(image, 1)), np.asarray(cv2.flip(label, 1))
                case "bilateral" if rng.random() < 0.5:
                    low, high = settings.bilateral_diameters
                    image = apply_bilateral_filter(image, int(rng.integers(low, high + 1)))
                case "photo":
                    image = apply_photo_aug(image, rng)
                case "pixmix":
                    sample_mixing_image = partial(self.mixing_set.sample_crop, settings.crop, rng)
                    image = apply_pixmix(image, sample_mixing_image, settings.pixmix, rng)
                case "jitter" if rng.random() < 0.5:
                    image = apply_colour_jitter(image, rng)
        effect = 0
        if settings.effects.probability and rng.random() < settings.effects.probability:
            effect = int(rng.integers(len(settings.effects.kinds))) + 1
            image = EFFECT_FUNCTIONS[settings.effects.kinds[effect - 1]](image, rng)
        if "blur" in PRESETS[self.preset]:  # RobustNet's last step, which follows the effect too
            image = apply_gaussian_blur(image, rng.uniform(0.15, 1.3))
        return AugmentedCrop(
            pad_array(image, settings.crop, self.fill), pad_array(label, settings.crop), effect
        )

    def _resize_then_crop(
        self,
        image: Pixels,
        label: Pixels,
        anchor: Point | None,
        original: Size,
        gaps: GapCloser,
        rng: np.random.Generator,
    ) -> tuple[Pixels, Pixels]:
        settings = self.settings
        size = settings.resize.compute_size(*original, rng.uniform(*settings.scale))
        label, margins = resize_label(label, size), (0, 0)
        if self.preset == "robustnet":  # RobustNet pads all sides before cropping
            label, margins = pad_label_symmetrically(label, settings.crop)
        if anchor is None:
            window = sample_balanced_window(label, settings.crop, settings.max_class_share, rng)
        else:
            row, column = _rescale_point(anchor, original, size)
            window = sample_window(label.shape, settings.crop, rng, (row + margins[0], column + margins[1]))
        label = gaps.close_gaps(label, window, round(settings.close_gaps * math.sqrt(math.prod(size))))
        # A side that has margins lies entirely within the window.
        rows, columns = (
            slice(None) if margin else axis_slice for axis_slice, margin in zip(window, margins, strict=True)
        )
        image = resize_and_crop(image, size, (rows, columns), self.resampling)
        if any(margins):
            top, left = (
                max(margin - axis_slice.start, 0) for axis_slice, margin in zip(window, margins, strict=True)
            )
            canvas = np.zeros((*label.shape, 3), np.uint8)
            canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
            image = canvas
        return image, label

    def _crop_then_resize(
        self,
        image: Pixels,
        label: Pixels,
        anchor: Point | None,
        original: Size,
        gaps: GapCloser,
        rng: np.random.Generator,
    ) -> tuple[Pixels, Pixels]:
        """Like `_resize_then_crop`, at a cost that is independent of the image size."""
        settings, cached_scale = self.settings, len(label) / original[0]
        factor = settings.resize.compute_scale_factor(*original) * rng.uniform(*settings.scale) / cached_scale
        side = max(1, round(settings.crop / factor))
        if anchor is None:
            window = sample_balanced_window(label, side, settings.max_class_share, rng)
        else:
            row, column = (
                min(int((anchor[axis] + 0.5) * cached_scale), label.shape[axis] - 1) for axis in (0, 1)
            )
            window = sample_window(label.shape, side, rng, (row, column))
        label = gaps.close_gaps(label, window, round(settings.close_gaps * math.sqrt(label.size)))
        height, width = (max(1, round(settings.crop * length / side)) for length in label.shape)
        size = height, width
        return resize_and_crop(image[window], size, np.s_[:, :], self.resampling), resize_label(label, size)


def _rescale_point(point: Point, old_size: tuple[int, ...], new_size: Size) -> tuple[int, int]:
    """Map a (row, column) `point` to its pixel in the resized image."""
    return int((point[0] + 0.5) * new_size[0] / old_size[0]), int(
        (point[1] + 0.5) * new_size[1] / old_size[1]
    )
