"""Resizing and cropping."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from PIL import Image

from dgseg.augment.geometry import resize_and_crop, sample_balanced_window


def test_sample_balanced_window_avoids_dominant_class():
    label = np.zeros((32, 128), np.uint8)
    label[:, 64:] = 1

    def measure_mixed_fraction(limit):
        means = [
            label[sample_balanced_window(label, 32, limit, default_rng(seed))].mean() for seed in range(300)
        ]
        return np.mean([0.25 < mean < 0.75 for mean in means])

    probability = 15 / 97
    assert measure_mixed_fraction(1) == pytest.approx(probability, abs=0.06)
    assert measure_mixed_fraction(0.75) == pytest.approx(1 - (1 - probability) ** 11, abs=0.06)


@given(st.integers(33, 200), st.integers(33, 200), st.integers(0, 30), st.integers(0, 30))
def test_resize_and_crop_matches_window_of_full_resize(height, width, top, left):
    image, window = (
        default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8),
        np.s_[top : top + 40, left : left + 40],
    )
    resized = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
    assert (
        np.abs(resize_and_crop(image, (height, width), window, "bicubic").astype(int) - resized[window]).max()
        <= 1
    )
