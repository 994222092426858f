"""PixMix: its arithmetic, and its mixing images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from PIL import Image

from dgseg import DgsegError
from dgseg.augment import pixmix as pixmix_module
from dgseg.augment.fractals import render_fractal
from dgseg.augment.mixing_set import MixingSet
from dgseg.augment.pixmix import apply_pixmix, mix_as_published, mix_as_released, sample_mixing_weights
from dgseg.augment.settings import PixMixSettings


def test_mix_as_released_wraps_around():
    levels = np.array([[0, 50, 127, 128, 200, 255]], np.uint8)
    assert mix_as_released(levels, levels, 1, 0, additive=True)[0].tolist() == [128, 178, 255, 128, 200, 255]
    assert mix_as_released(levels, levels, 1, 0, additive=False)[0].tolist() == [0, 50, 127, 0, 72, 127]
    mixed_before = levels.astype(np.float32)
    assert mix_as_released(mixed_before, levels, 1, 0, additive=True).tolist() == levels.tolist()


def test_mix_as_published_matches_hand_calculation():
    u, v = np.full((1, 5), 51, np.uint8), np.full((1, 5), 204, np.uint8)  # 0.2 and 0.8
    assert mix_as_published(u, v, 0.75, 0.25, additive=True) / 255 == pytest.approx(0.35)
    assert mix_as_published(u, v, 0.5, 0.5, additive=False) / 255 == pytest.approx(0.4)
    assert (mix_as_published(v, u * 0, 1.9, -0.99, additive=False) == 255).all()


def test_mixing_weights_follow_distributions():
    rng = default_rng(0)
    a, b = np.array([sample_mixing_weights(3, rng) for _ in range(6000)]).T
    is_extrapolating = b < 0
    means = [
        is_extrapolating.mean(),
        a[~is_extrapolating].mean(),
        b[~is_extrapolating].mean(),
        a[is_extrapolating].mean(),
        b[is_extrapolating].mean(),
    ]
    assert means == pytest.approx([0.5, 0.75, 0.25, 1.25, -0.25], abs=0.02)


def test_released_pixmix_uses_unscaled_bgr_mixing_image(monkeypatch):
    partners = []
    monkeypatch.setattr(pixmix_module, "mix_as_released", lambda u, v, *rest: partners.append(v) or u)
    image, red = np.full((2, 2, 3), 100, np.uint8), np.full((2, 2, 3), (255, 0, 0), np.uint8)
    for seed in range(300):
        apply_pixmix(image, lambda: red, PixMixSettings(arithmetic="released"), default_rng(seed))
    assert len(partners) / 300 == pytest.approx(2, abs=0.25)
    assert {tuple(partner[0, 0]) for partner in partners if partner.dtype != np.uint8} == {(0, 0, 1)}


def test_render_fractal_is_deterministic_and_detailed():
    images = [render_fractal(64, default_rng(seed)) for seed in range(12)]
    assert np.array_equal(images[3], render_fractal(64, default_rng(3)))
    assert len({image.tobytes() for image in images}) == 12
    assert all(len(np.unique(image.reshape(-1, 3), axis=0)) > 40 for image in images)


def test_mixing_set_uses_directory_instead_of_fractals(tmp_path):
    with pytest.raises(DgsegError, match=r"augment\.pixmix\.pictures"):
        MixingSet(PixMixSettings(pictures=str(tmp_path)))
    Image.new("RGB", (300, 7), (1, 2, 3)).save(tmp_path / "strip.PNG")
    image = MixingSet(PixMixSettings(pictures=str(tmp_path))).sample_crop(40, default_rng(0))
    assert np.array_equal(image, np.full((40, 40, 3), (1, 2, 3)))


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([np.uint8, np.float32]))
def test_mix_as_published_matches_float64_formula(seed, additive, dtype):
    rng = default_rng(seed)
    u, v = rng.integers(256, size=(2, 9, 9, 3)).astype(dtype)
    u[0], v[:, 0] = 0, 0
    (a, b), x, y = sample_mixing_weights(3, rng), u.astype(float) * 2 / 255, v.astype(float) * 2 / 255
    doubled = a * (x - 1) + b * (y - 1) + 1 if additive else x**a * np.maximum(y, 1e-37) ** b
    assert mix_as_published(u, v, a, b, additive) == pytest.approx(np.clip(doubled, 0, 2) * 127.5, abs=0.01)
