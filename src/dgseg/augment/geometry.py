"""Resizing, cropping and padding images and their labels."""

from typing import Literal

import cv2
import numpy as np
from PIL import Image

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.rle import count_values
from dgseg.media.images import Pixels
from dgseg.media.sizing import Size

CropWindow = tuple[slice, slice]
Resampling = Literal["area", "linear", "bicubic"]

_MAX_CROP_ATTEMPTS = 10


def resize_image(image: Pixels, size: tuple[int, int], antialias: bool = True) -> Pixels:
    """Resize to (height, width)."""
    if image.shape[:2] == size:
        return image
    is_downsampling = size[0] < image.shape[0] and size[1] < image.shape[1]
    interpolation = cv2.INTER_AREA if antialias and is_downsampling else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(image, size[::-1], interpolation=interpolation))


def resize_and_crop(image: Pixels, size: Size, window: CropWindow, resampling: Resampling) -> Pixels:
    """Return the `window` of `image` after resizing it to `size`."""
    if resampling != "bicubic" or image.shape[:2] == size:
        return resize_image(image, size, resampling == "area")[window]
    # Pillow's bicubic filter is slow, so it gets only the window plus the filter's support.
    spans = [range(side)[axis_slice] for side, axis_slice in zip(size, window, strict=True)]
    source_window, edges = [], []
    for span, old_side, new_side in zip(spans, image.shape, size, strict=False):
        start = span.start * old_side / new_side
        stop = span.stop * old_side / new_side
        support = 2 * max(1, old_side / new_side) + 1
        first = max(0, int(start - support))
        source_window.append(slice(first, int(stop + support) + 1))
        edges.append((start - first, stop - first))
    (top, bottom), (left, right) = edges
    source = Image.fromarray(image[tuple(source_window)])
    return np.asarray(
        source.resize((len(spans[1]), len(spans[0])), Image.Resampling.BICUBIC, (left, top, right, bottom))
    )


def resize_label(label: Pixels, size: tuple[int, int]) -> Pixels:
    if label.shape == size:
        return label
    # Plain INTER_NEAREST would shift the label by half a pixel against its image.
    return np.asarray(cv2.resize(label, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT))


def sample_window(
    shape: tuple[int, ...], crop: int, rng: np.random.Generator, anchor: tuple[int, int] | None = None
) -> CropWindow:
    """Sample a crop×crop window uniformly among those that contain `anchor`. It may exceed `shape`."""
    starts = []
    for axis in (0, 1):
        low, high = 0, max(shape[axis] - crop, 0)
        if anchor is not None:
            low, high = max(low, anchor[axis] - crop + 1), min(high, anchor[axis])
        starts.append(int(rng.integers(low, high + 1)))
    return slice(starts[0], starts[0] + crop), slice(starts[1], starts[1] + crop)


def sample_balanced_window(
    label: Pixels, crop: int, max_class_fraction: float, rng: np.random.Generator
) -> CropWindow:
    """Sample a window in which no class reaches `max_class_fraction`, or any after ten failed attempts."""
    for _ in range(_MAX_CROP_ATTEMPTS if max_class_fraction < 1 else 0):
        window = sample_window(label.shape, crop, rng)
        counts = count_values(label[window])[:IGNORE_INDEX]
        if counts.max() < max_class_fraction * counts.sum():
            return window
    return sample_window(label.shape, crop, rng)


def pad_array(array: Pixels, crop: int, fill: tuple[int, ...] | int = IGNORE_INDEX) -> Pixels:
    """Return a copy of an image or label, padded with `fill` at the right and bottom to crop×crop."""
    height, width = array.shape[:2]
    if height == width == crop:
        return np.array(array)
    padded = np.full((crop, crop, *array.shape[2:]), fill, np.uint8)
    padded[:height, :width] = array
    return padded


def pad_label_symmetrically(label: Pixels, crop: int) -> tuple[Pixels, tuple[int, int]]:
    """Pad sides shorter than `crop` with ignored pixels at both ends. Also return both margins."""
    rows, columns = ((max(crop - side, 0) + 1) // 2 for side in label.shape)
    if rows or columns:
        label = np.pad(label, ((rows, rows), (columns, columns)), constant_values=IGNORE_INDEX)
    return label, (rows, columns)
