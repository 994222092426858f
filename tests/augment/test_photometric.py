"""The photometric transforms."""

import colorsys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from PIL import Image, ImageEnhance

from dgseg.augment import photometric
from dgseg.augment.photometric import (
    apply_bilateral_filter,
    apply_colour_jitter,
    apply_photo_aug,
    scale_intensity,
    scale_saturation,
    shift_hue,
)


def test_scale_intensity_clips_and_truncates():
    pixel = np.array([[[0, 101, 250]]], np.uint8)
    assert scale_intensity(pixel, offset=10.9).tolist() == [[[10, 111, 255]]]
    assert scale_intensity(pixel, gain=1.5).tolist() == [[[0, 151, 255]]]


def test_hue_and_saturation_match_colorsys():
    pixel = np.array([[[200, 80, 40]]], np.uint8)
    hue, saturation, value = colorsys.rgb_to_hsv(200, 80, 40)
    rotated = colorsys.hsv_to_rgb((hue - 36 / 360) % 1, saturation, value)
    assert shift_hue(pixel, -18)[0, 0] == pytest.approx(rotated, abs=4)
    assert scale_saturation(pixel, 0.5)[0, 0] == pytest.approx(
        colorsys.hsv_to_rgb(hue, saturation / 2, value), abs=3
    )


def test_photo_aug_applies_operations_with_half_probability_in_order(monkeypatch):
    monkeypatch.setattr(
        photometric, "scale_intensity", lambda trace, **change: trace + ("c" if "gain" in change else "b")
    )
    monkeypatch.setattr(photometric, "scale_saturation", lambda trace, gain: trace + "s")
    monkeypatch.setattr(photometric, "shift_hue", lambda trace, shift: trace + "h")
    traces = [apply_photo_aug("", default_rng(seed)) for seed in range(2000)]
    assert all(900 < count < 1100 for count in Counter("".join(traces)).values())
    assert {trace for trace in traces if len(trace) >= 4} == {"bcsh", "bshc"}


def test_bilateral_filter_matches_definition():
    image = default_rng(0).integers(90, 160, (9, 9, 3)).astype(np.uint8)
    radius, total, weights = 2, np.zeros(3), 0.0
    for row in range(-radius, radius + 1):
        for column in range(-radius, radius + 1):
            if (distance := row**2 + column**2) <= radius**2:
                neighbour = image[4 + row, 4 + column].astype(float)
                weight = np.exp(-(distance + np.abs(neighbour - image[4, 4]).sum() ** 2) / (2 * 75**2))
                total, weights = total + weight * neighbour, weights + weight
    assert apply_bilateral_filter(image, 5)[4, 4] == pytest.approx(total / weights, abs=1)


@given(st.integers(0, 10**6))
def test_colour_jitter_matches_pillow_enhancers(seed):
    image = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)
    rng, expected = np.random.default_rng(seed), image
    for index in rng.permutation(4):
        if index == 3:
            expected = shift_hue(expected, round(rng.uniform(0, 0)))
        else:
            enhancer = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[index]
            expected = np.asarray(enhancer(Image.fromarray(expected)).enhance(rng.uniform(0.6, 1.4)))
    assert (
        np.abs(apply_colour_jitter(image, np.random.default_rng(seed), hue=0) - expected.astype(int)).mean()
        < 1.5
    )


@pytest.mark.parametrize("seed", range(5))
def test_low_contrast_keeps_mean_colour_and_adds_grey_noise(seed):
    image = np.zeros((64, 64, 3), np.uint8) + np.uint8([60, 80, 100])
    image[:, 32:] += 100
    result = photometric.apply_low_contrast(image, default_rng(seed)).astype(float)
    assert result.mean((0, 1)) == pytest.approx([110, 130, 150], abs=1)
    assert 24 < result[:, 32:].mean() - result[:, :32].mean() < 81
    assert np.ptp(result[..., 2] - result[..., 0]) <= 1
    assert 0 < result[:, :32, 0].std() < 7
