"""SPC-Net's strong weather and lighting effects, on H×W×3 8-bit RGB images. None changes the label.

Lengths are stated for the paper's 768-pixel crop, and scale with the image.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.augment.settings import Effect
from dgseg.media.images import Pixels

Rng = np.random.Generator

_REFERENCE_SIDE = 768


def _scale_length(image: Pixels, length: float) -> int:
    return max(1, round(length * max(image.shape[:2]) / _REFERENCE_SIDE))


def _map_lightness(image: Pixels, function: Callable[[NDArray[np.float32]], NDArray[np.floating]]) -> Pixels:
    """Apply `function` to the HLS lightness, which is on a scale of 0 to 255."""
    hls = cv2.cvtColor(image, cv2.COLOR_RGB2HLS)
    hls[..., 1] = np.clip(function(hls[..., 1].astype(np.float32)), 0, 255)
    return np.asarray(cv2.cvtColor(hls, cv2.COLOR_HLS2RGB))


def _apply_box_blur(image: Pixels, width: int, height: int) -> Pixels:
    return np.asarray(cv2.blur(image, (width | 1, height | 1)))  # an even kernel would shift the image


def _blend_with_white(image: Pixels, transmittance: NDArray[np.floating]) -> Pixels:
    """`transmittance * image + (1 - transmittance) * 255`, for an H×W `transmittance`."""
    return np.rint(255 - (255 - image) * transmittance[..., None]).astype(np.uint8)


def _attenuate_disc(
    transmittance: NDArray[np.float32], centre: NDArray[np.floating], radius: float, opacity: float
) -> None:
    rows, columns = np.ogrid[: transmittance.shape[0], : transmittance.shape[1]]
    transmittance[(rows - centre[0]) ** 2 + (columns - centre[1]) ** 2 <= radius**2] *= 1 - opacity


def adjust_brightness(image: Pixels, rng: Rng) -> Pixels:
    gain = rng.uniform(0, 2)
    return _map_lightness(image, lambda lightness: lightness * gain)


def add_shadow(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    vertices = rng.uniform((0, height / 2), (width, height), (5, 2)).astype(np.int32)
    gain = cv2.fillPoly(np.ones((height, width), np.float32), [vertices], (0.5,))
    return _map_lightness(image, lambda lightness: lightness * gain.astype(np.float32))


def add_snow(image: Pixels, rng: Rng) -> Pixels:
    threshold = 85 + 127.5 * rng.random()
    return _map_lightness(
        image, lambda lightness: np.where(lightness < threshold, 2.5 * lightness, lightness)
    )


def add_rain(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    length = _scale_length(image, 20)
    # Streaks cannot be thinner than a pixel, so their count is chosen to cover 1/30 of the image.
    starts = rng.uniform((0, -length), (width, height), (height * width // (30 * length), 2))
    streaks = np.stack([starts, starts + np.array([rng.uniform(-0.5, 0.5) * length, length])], axis=1)
    rainy: Pixels = np.asarray(
        cv2.polylines(image.copy(), list(streaks.astype(np.int32)), False, (200, 200, 200))
    )
    return _map_lightness(
        _apply_box_blur(rainy, _scale_length(image, 7), _scale_length(image, 7)),
        lambda lightness: 0.7 * lightness,
    )


def add_fog(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    density = rng.uniform(0.3, 1)
    diameter = density * width / 3
    grid = np.ones((96, 96), np.float32)  # fog is smooth, so it is rendered at a low resolution
    for centre in rng.normal(48, 26, (round(130 / density), 2)):
        _attenuate_disc(grid, centre, density * 96 / 6, 0.08 * density)
    kernel_size = round(diameter / 10)
    return _apply_box_blur(
        _blend_with_white(image, np.asarray(cv2.resize(grid, (width, height)), np.float32)),
        kernel_size,
        kernel_size,
    )


def add_sun_flare(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    sun = rng.uniform((0, 0), (height / 2, width))
    rows, columns = np.ogrid[:height, :width]
    distance = np.hypot(rows - sun[0], columns - sun[1]) / _scale_length(image, 400)
    transmittance = (1 - (1 - distance.clip(max=1) ** 2) ** 3).astype(np.float32)
    angle = rng.uniform(0, np.pi)
    for _ in range(8):
        centre = sun + rng.uniform(-0.7, 0.7) * width * np.array([np.sin(angle), np.cos(angle)])
        _attenuate_disc(
            transmittance, centre, _scale_length(image, rng.uniform(10, 100)), rng.uniform(0.05, 0.2)
        )
    return _blend_with_white(image, transmittance)


def add_speed_blur(image: Pixels, rng: Rng) -> Pixels:
    width = image.shape[1]
    margin = min(width // 2, width // 4 + _scale_length(image, rng.uniform(0, 150)))
    kernel_width, blurred = max(3, _scale_length(image, 15)), image.copy()
    # Successive passes blur narrower strips, so the blur increases towards the left and right edges.
    for strip_width in np.linspace(margin, 0, 4, endpoint=False).astype(int):
        smeared = _apply_box_blur(blurred, kernel_width, 1)
        blurred[:, :strip_width] = smeared[:, :strip_width]
        blurred[:, width - strip_width :] = smeared[:, width - strip_width :]
    return blurred


def add_autumn_colours(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    hls, block = cv2.cvtColor(image, cv2.COLOR_RGB2HLS), _scale_length(image, 8)

    def compute_block_means(channel: NDArray[np.generic]) -> Pixels:
        grid = (max(1, width // block), max(1, height // block))
        means = cv2.resize(np.ascontiguousarray(channel, np.uint8), grid, interpolation=cv2.INTER_AREA)
        return np.asarray(cv2.resize(means, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))

    hue = compute_block_means(hls[..., 0])
    is_foliage = (hue > 20) & (hue < 100) & (compute_block_means(image[..., 1]) < 100)
    hls[is_foliage, 0], hls[is_foliage, 2] = rng.choice([1, 5, 9, 11]), 255
    return np.where(is_foliage[..., None], cv2.cvtColor(hls, cv2.COLOR_HLS2RGB), image)


def add_gravel(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    is_gravel = np.zeros((height, width), bool)
    for _ in range(8):
        top, left = int(rng.integers(3 * height // 4, height)), int(rng.integers(width))
        patch = is_gravel[
            top : top + _scale_length(image, rng.uniform(10, 30)),
            left : left + _scale_length(image, rng.uniform(50, 200)),
        ]
        patch |= rng.random(patch.shape) < 0.4
    stones = _map_lightness(image, lambda lightness: rng.uniform(0, 255, lightness.shape))
    return np.where(is_gravel[..., None], stones, image)


def add_manhole(image: Pixels, rng: Rng) -> Pixels:
    height, width = image.shape[:2]
    centre = (int(width * rng.uniform(0.25, 0.75)), int(height * rng.uniform(0.82, 0.92)))
    axes = (_scale_length(image, 92), _scale_length(image, 25))
    return np.asarray(cv2.ellipse(image.copy(), centre, axes, 0, 0, 360, (50, 50, 55), cv2.FILLED))


EFFECT_FUNCTIONS: dict[Effect, Callable[[Pixels, Rng], Pixels]] = {
    "brightness": adjust_brightness,
    "shadow": add_shadow,
    "snow": add_snow,
    "rain": add_rain,
    "fog": add_fog,
    "sun-flare": add_sun_flare,
    "speed": add_speed_blur,
    "autumn": add_autumn_colours,
    "gravel": add_gravel,
    "manhole": add_manhole,
}
