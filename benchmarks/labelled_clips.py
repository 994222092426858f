"""Clips with exact labels, animated from labelled images, and the measure of flicker."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from dgseg.data.classes import IGNORE_INDEX

FRAME_RATE = 25
FRAME_COUNT = 16
MOTIONS = ("still", "pan", "zoom", "objects")
_NOISE_LEVEL = 3


def iter_clip(scene, other_scene, motion: str, object_class: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield frames and labels of the (image, label) `scene`, with sensor noise and a drifting camera.

    For "objects", the `object_class` of `other_scene`, which has the same size, appears in the fifth frame
    and crosses the view.
    """
    rng, (height, width) = np.random.default_rng(0), scene[1].shape
    for index in range(FRAME_COUNT):
        progress = index / FRAME_COUNT
        image, label = scene
        if motion == "objects" and index >= 4:
            moved_image, moved_label = (np.roll(array, index * width // 60, 1) for array in other_scene)
            is_object = moved_label == object_class
            image, label = (
                np.where(is_object[..., None], moved_image, image),
                np.where(is_object, moved_label, label),
            )
        scale = 1.15 + 0.2 * progress * (motion == "zoom")
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 0, scale)
        matrix[:, 2] += 0.1 * index
        matrix[0, 2] += 0.14 * width * (progress - 0.5) * (motion == "pan")
        image = cv2.warpAffine(image, matrix, (width, height), flags=cv2.INTER_CUBIC)
        label = cv2.warpAffine(
            label, matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=IGNORE_INDEX
        )
        noise = _NOISE_LEVEL * rng.standard_normal(image.shape, np.float32)
        yield np.clip(image + noise + 0.5, 0, 255).astype(np.uint8), label


def count_flicker(masks: Sequence[np.ndarray]) -> int:
    """The number of pixels that change in one frame and change back in the next."""
    triples = zip(masks, masks[1:], masks[2:], strict=False)
    return sum(np.count_nonzero((first != second) & (first == third)) for first, second, third in triples)
