"""PixMix*: PixMix (Hendrycks et al., 2022) with PhotoAug as its only inner augmentation."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.augment.photometric import apply_photo_aug
from dgseg.augment.settings import PixMixSettings
from dgseg.media.images import Pixels

Operand = NDArray[Any]
"""An H×W×3 image on the 0-255 scale: uint8 until it has been mixed, float32 afterwards."""
MixFunction = Callable[[Operand, Operand, float, float, bool], Operand]

_EPSILON = np.float32(1e-37)
_INTENSITY_LEVELS = np.arange(256, dtype=np.uint8)


def mix_as_published(u: Operand, v: Operand, a: float, b: float, additive: bool) -> Operand:
    """One round as PixMix defines it, on operands scaled to [0, 1]."""
    if additive:
        return _clip_in_place(cv2.addWeighted(u, a, v, b, 127.5 * (1 - a - b), dtype=cv2.CV_32F))
    powers = (
        _compute_power(u, a, lambda x: x * np.float32(2 / 255)),
        _compute_power(v, b, lambda x: x * np.float32(2 / 255), _EPSILON),
    )
    return _clip_in_place(cv2.multiply(*powers, scale=127.5))


def mix_as_released(u: Operand, v: Operand, a: float, b: float, additive: bool) -> Operand:
    """One round as ReVT's release computes it: without rescaling, and 8-bit operands wrap around."""
    if additive:
        centred_u, centred_v = (operand + operand - 255 for operand in (u, v))
        return _clip_in_place(cv2.addWeighted(centred_u, a / 2, centred_v, b / 2, 127.5, dtype=cv2.CV_32F))
    return _clip_in_place(
        cv2.multiply(
            _compute_power(u, a, lambda x: x + x), _compute_power(v, b, lambda x: x + x, _EPSILON), scale=0.5
        )
    )


def _compute_power(
    operand: Operand, exponent: float, scale: Callable[[Operand], Operand], floor: Any = 0
) -> Operand:
    """`max(scale(operand), floor) ** exponent`, through a lookup table if `operand` is uint8."""
    if operand.dtype == np.uint8:
        return np.asarray(
            cv2.LUT(operand, np.maximum(scale(_INTENSITY_LEVELS).astype(np.float32), floor) ** exponent)
        )
    base = scale(operand)
    return np.asarray(cv2.pow(np.maximum(base, floor, out=base), exponent, base))


def _clip_in_place(mixed: Operand) -> Operand:
    return np.clip(mixed, 0, 255, out=mixed)


def sample_mixing_weights(beta: float, rng: np.random.Generator) -> tuple[float, float]:
    """Sample the weights (a, b), which interpolate towards the second operand or extrapolate from it."""
    if rng.random() < 0.5:
        return rng.beta(beta, 1), rng.beta(1, beta)
    return 1 + rng.beta(1, beta), -rng.beta(1, beta)


def apply_pixmix(
    image: Pixels,
    sample_mixing_image: Callable[[], Pixels],
    settings: PixMixSettings,
    rng: np.random.Generator,
) -> Pixels:
    """Mix `image` repeatedly with one mixing image, cropped to its size, and with its recoloured copies."""
    is_released = settings.arithmetic == "released"
    mix: MixFunction = mix_as_released if is_released else mix_as_published
    mixing_image: Operand | None = None
    mixed: Operand = apply_photo_aug(image, rng) if rng.random() < 0.5 else image
    for _ in range(rng.integers(settings.rounds + 1)):
        if rng.random() < 0.5:
            partner: Operand = apply_photo_aug(image, rng)
        else:
            if mixing_image is None:
                mixing_image = sample_mixing_image()[: image.shape[0], : image.shape[1]]
                if is_released:  # the release leaves this image in [0, 1], with red and blue swapped
                    mixing_image = np.asarray(cv2.cvtColor(mixing_image, cv2.COLOR_RGB2BGR)) / np.float32(255)
            partner = mixing_image
        mixed = mix(mixed, partner, *sample_mixing_weights(settings.beta, rng), rng.random() < 0.5)
    return mixed if mixed.dtype == np.uint8 else np.asarray(cv2.convertScaleAbs(mixed))
