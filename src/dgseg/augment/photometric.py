"""Photometric augmentations of H×W×3 8-bit RGB images, including ReVT's PhotoAug and RobustNet's jitter."""

import cv2
import numpy as np

from dgseg.media.images import Pixels

_INTENSITY_LEVELS = np.arange(256, dtype=np.float32)
_BILATERAL_SIGMA = 75
_LOW_CONTRAST_GAINS, _MAX_NOISE_DEVIATION, _NOISE_BLUR_SIGMA = (0.25, 0.8), 14, 0.7


def _build_lut(gain: float = 1, offset: float = 0) -> Pixels:
    return np.clip(_INTENSITY_LEVELS * gain + offset, 0, 255).astype(np.uint8)


def scale_intensity(image: Pixels, gain: float = 1, offset: float = 0) -> Pixels:
    """gain·image + offset, clipped and truncated to 8 bits."""
    return np.asarray(cv2.LUT(image, _build_lut(gain, offset)))


def _map_hsv(image: Pixels, channel: int, lut: Pixels) -> Pixels:
    luts = np.repeat(_build_lut()[:, None], 3, axis=1)
    luts[:, channel] = lut
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), luts[None])
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def scale_saturation(image: Pixels, gain: float) -> Pixels:
    return _map_hsv(image, 1, _build_lut(gain))


def shift_hue(image: Pixels, shift: int) -> Pixels:
    """Rotate the hue by `shift` units of two degrees."""
    return _map_hsv(image, 0, ((_INTENSITY_LEVELS + shift) % 180).astype(np.uint8))


def apply_photo_aug(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Brightness, contrast, saturation and hue, each with probability 0.5. Contrast is second or last."""
    brightness, contrast, contrast_early, saturation, hue = rng.random(5) < 0.5
    if brightness:
        image = scale_intensity(image, offset=rng.uniform(-32, 32))
    if contrast and contrast_early:
        image = scale_intensity(image, gain=rng.uniform(0.5, 1.5))
    if saturation:
        image = scale_saturation(image, rng.uniform(0.5, 1.5))
    if hue:
        image = shift_hue(image, int(rng.integers(-18, 18)))
    if contrast and not contrast_early:
        image = scale_intensity(image, gain=rng.uniform(0.5, 1.5))
    return image


def apply_low_contrast(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Blend with the mean colour and add grey noise, so that objects stand out less from the texture."""
    gain, deviation = rng.uniform(*_LOW_CONTRAST_GAINS), rng.uniform(0, _MAX_NOISE_DEVIATION)
    noise = cv2.GaussianBlur(rng.standard_normal(image.shape[:2], np.float32), (0, 0), _NOISE_BLUR_SIGMA)
    offsets = (1 - gain) * np.array(cv2.mean(image)[:3], np.float32) + deviation * noise[..., None]
    return np.asarray(cv2.addWeighted(image, gain, offsets, 1, 0, dtype=cv2.CV_8U))


def apply_bilateral_filter(image: Pixels, diameter: int) -> Pixels:
    """Remove texture while preserving edges."""
    return np.asarray(cv2.bilateralFilter(image, diameter, _BILATERAL_SIGMA, _BILATERAL_SIGMA))


def apply_colour_jitter(
    image: Pixels, rng: np.random.Generator, strength: float = 0.4, hue: float = 0.1
) -> Pixels:
    """Scale brightness, contrast and saturation by 1 ± `strength` and shift the hue, in random order."""
    for index in rng.permutation(4):
        if index == 3:
            image = shift_hue(image, round(180 * rng.uniform(-hue, hue)))
            continue
        factor = rng.uniform(1 - strength, 1 + strength)
        if index == 0:
            image = scale_intensity(image, factor)
            continue
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        if index == 1:
            image = scale_intensity(image, factor, (1 - factor) * round(cv2.mean(grey)[0]))
        else:
            image = np.asarray(
                cv2.addWeighted(image, factor, cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), 1 - factor, 0)
            )
    return image


def apply_gaussian_blur(image: Pixels, sigma: float) -> Pixels:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def apply_strong_augmentation(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Strong colour jitter and blur: RobustNet's calibration transform, and MLDG's meta-test domain."""
    return apply_gaussian_blur(apply_colour_jitter(image, rng, 0.8, 0.3), rng.uniform(0.15, 1.3))
