"""The strong weather and lighting effects."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from support import make_synthetic_pair

from dgseg.augment import effects
from dgseg.augment.pipeline import Augmentation
from dgseg.augment.settings import AugmentSettings
from dgseg.data.synthetic_scenes import render_scene


def make_grey_image(level, side=96):
    return np.full((side, side, 3), level, np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("name", effects.EFFECT_FUNCTIONS)
@given(height=st.integers(32, 90), width=st.integers(32, 90), seed=st.integers(0, 10**6))
def test_effect_is_deterministic_and_keeps_its_input(name, height, width, seed):
    image = default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    image.flags.writeable = False
    first, second = (effects.EFFECT_FUNCTIONS[name](image, default_rng(seed)) for _ in range(2))
    assert (first.shape, first.dtype) == (image.shape, np.uint8)
    assert np.array_equal(first, second)


@pytest.mark.parametrize("name", effects.EFFECT_FUNCTIONS)
def test_effect_changes_image(name):
    scene, _ = render_scene("day", 1)
    assert (
        np.abs(effects.EFFECT_FUNCTIONS[name](scene, default_rng(2)).astype(int) - scene) > 15
    ).mean() > 0.002


def test_effects_match_hand_calculation():
    assert effects.adjust_brightness(make_grey_image(100), default_rng(0))[0, 0, 0] == int(
        100 * default_rng(0).uniform(0, 2)
    )
    assert (effects.add_snow(make_grey_image(80), default_rng(0)) == 200).all()
    assert (effects.add_snow(make_grey_image(215), default_rng(0)) == 215).all()
    shaded = effects.add_shadow(make_grey_image(100), default_rng(0))
    assert (set(np.unique(shaded[:48])), set(np.unique(shaded[48:]))) == ({100}, {50, 100})
    rainy = effects.add_rain(make_grey_image(100, 768), default_rng(0))
    assert rainy.mean() == pytest.approx(0.7 * (100 + 100 / 30), abs=1)
    assert np.array_equal(
        effects.add_autumn_colours(make_grey_image(60), default_rng(0)), make_grey_image(60)
    )
    red, green, blue = effects.add_autumn_colours(
        np.full((32, 32, 3), (30, 90, 30), np.uint8), default_rng(0)
    )[0, 0]
    assert (red, blue) == (120, 0)
    assert green < 50


def test_speed_blur_changes_only_sides():
    noise = default_rng(0).integers(256, size=(32, 768, 3), dtype=np.uint8)
    blurred = effects.add_speed_blur(noise, default_rng(0))
    assert np.array_equal(blurred[:, 342:426], noise[:, 342:426])
    assert blurred[:, :30].std() < blurred[:, 175:190].std() < noise.std() / 2


def test_effects_are_independent_of_preset():
    image, label = make_synthetic_pair(default_rng(0))
    without_effects, with_effects = (
        Augmentation(AugmentSettings(crop=48, effects={"probability": p}), 2) for p in (0, 0.5)
    )
    counts = Counter()
    for seed in range(400):
        before, after = (
            without_effects(image, label, default_rng(seed)),
            with_effects(image, label, default_rng(seed)),
        )
        assert np.array_equal(before.label, after.label)
        assert after.effect or np.array_equal(before.image, after.image)
        counts[after.effect] += 1
    assert sorted(counts) == list(range(9))
    assert counts[0] == pytest.approx(200, abs=30)
