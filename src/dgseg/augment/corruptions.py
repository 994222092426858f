"""Six graded corruptions of an H×W×3 image, for evaluation. They are separate from training's effects.

Fog, rain and blur scale with the image size. Noise and JPEG blocks have a fixed size in pixels, as in a
camera.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.augment.photometric import apply_gaussian_blur, scale_intensity
from dgseg.media.images import Pixels, decode_image, encode_image

Rng = np.random.Generator

SEVERITY_LEVEL_COUNT = 4


def _compute_mean_side(image: Pixels) -> float:
    return math.sqrt(image.shape[0] * image.shape[1])


def _blend_with_grey(image: Pixels, grey: int, opacity: NDArray[np.float32]) -> Pixels:
    """`(1 - opacity) * image + opacity * grey`, for an H×W `opacity`."""
    return np.asarray(cv2.blendLinear(image, np.full_like(image, grey), 1 - opacity, opacity))


def corrupt_with_fog(image: Pixels, density: float, rng: Rng) -> Pixels:
    """Patchy fog. Without depth, the lower half of the image is assumed to be nearer, and gets less."""
    distance = np.interp(np.arange(8), (3, 7), (1, 0.35))[:, None] * rng.uniform(0.8, 1.2, (8, 8))
    opacity = (1 - np.exp(-density * distance)).astype(np.float32)
    return _blend_with_grey(image, 220, np.asarray(cv2.resize(opacity, image.shape[1::-1]), np.float32))


def corrupt_with_rain(image: Pixels, coverage: float, rng: Rng) -> Pixels:
    """Draw slanted streaks over about the fraction `coverage` of the image, then darken and blur it."""
    (height, width), side = image.shape[:2], _compute_mean_side(image)
    length, thickness, slant = side / 20, max(1, round(side / 600)), rng.uniform(-0.4, 0.4)
    streak_count = round(coverage * side**2 / (length * thickness))
    starts = rng.uniform((0, -length), (width, height), (streak_count, 2))
    lines = np.stack([starts, starts + np.array([slant * length, length])], axis=1).astype(np.int32)
    streaks = cv2.polylines(np.zeros((height, width), np.uint8), list(lines), False, (255,), thickness)
    rainy = _blend_with_grey(
        scale_intensity(image, 1 - coverage), 210, streaks.astype(np.float32) * np.float32(0.6 / 255)
    )
    return apply_gaussian_blur(rainy, side / 800)


def corrupt_with_darkness(image: Pixels, gain: float, rng: Rng) -> Pixels:
    return scale_intensity(image, gain)


def corrupt_with_blur(image: Pixels, sigma: float, rng: Rng) -> Pixels:
    return apply_gaussian_blur(image, sigma * _compute_mean_side(image))


def corrupt_with_noise(image: Pixels, sigma: float, rng: Rng) -> Pixels:
    noise = rng.standard_normal(image.shape, np.float32)
    return np.asarray(cv2.addWeighted(image, 1, noise, sigma, 0, dtype=cv2.CV_8U))


def corrupt_with_jpeg(image: Pixels, quality: float, rng: Rng) -> Pixels:
    return decode_image(encode_image(image, "JPEG", quality=int(quality)))


CORRUPTIONS: dict[str, tuple[Callable[[Pixels, float, Rng], Pixels], tuple[float, ...]]] = {
    "fog": (corrupt_with_fog, (0.6, 1.2, 2.0, 3.0)),
    "rain": (corrupt_with_rain, (0.05, 0.12, 0.25, 0.45)),
    "darkness": (corrupt_with_darkness, (0.5, 0.25, 0.12, 0.05)),
    "blur": (corrupt_with_blur, (0.002, 0.004, 0.008, 0.014)),
    "noise": (corrupt_with_noise, (8, 16, 32, 56)),
    "jpeg": (corrupt_with_jpeg, (30, 15, 8, 4)),
}
"""The function and its strength at each level. A change makes stored sweeps incomparable."""


def corrupt_image(image: Pixels, name: str, level: int, seed: int) -> Pixels:
    """`level` runs from 1 to `SEVERITY_LEVEL_COUNT`."""
    corrupt, strengths = CORRUPTIONS[name]
    return corrupt(image, strengths[level - 1], np.random.default_rng(seed))
