"""The augmentation pipeline: presets, alignment of image and label, flips and large images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng
from support import COLOURS, make_synthetic_pair

from dgseg.augment import pipeline
from dgseg.augment.pipeline import Augmentation
from dgseg.augment.settings import PRESETS, AugmentSettings
from dgseg.data.sampling import compute_class_centroids


@pytest.mark.parametrize(
    ("preset", "steps"),
    [(1, "fp"), (2, "f"), (3, ""), (4, "fx"), (5, "bfp"), (6, "bfx")],
)
def test_preset_applies_its_steps(monkeypatch, preset, steps):
    applied_steps = set()
    for letter, name in (("b", "apply_bilateral_filter"), ("p", "apply_photo_aug"), ("x", "apply_pixmix")):
        monkeypatch.setattr(
            pipeline, name, lambda image, *rest, letter=letter: applied_steps.add(letter) or image
        )
    image, label = make_synthetic_pair(default_rng(0), (48, 48))
    for seed in range(20):
        _, cropped = Augmentation(AugmentSettings(crop=48), preset)(image, label, default_rng(seed))[:2]
        if not np.array_equal(cropped, label):
            applied_steps.add("f")
    assert applied_steps == set(steps)


@given(seed=st.integers(0, 10**6), crop=st.integers(32, 90))
def test_augmentation_aligns_image_and_label_and_ignores_padding(seed, crop):
    augmentation = Augmentation(AugmentSettings(crop=crop, scale=(0.7, 1.8)), 2, fill=(1, 2, 3))
    image, label = augmentation(*make_synthetic_pair(default_rng(seed)), default_rng(seed))[:2]
    assert (image[label == 255] == (1, 2, 3)).all()
    nearest = np.abs(image[..., None, :] - COLOURS).sum(-1).argmin(-1)
    assert (nearest == label)[label != 255].mean() > 0.97


@given(st.sampled_from(list(PRESETS)), st.sampled_from(["intended", "released"]), st.integers(0, 10**6))
@pytest.mark.filterwarnings("error")
def test_preset_is_deterministic_and_keeps_its_input(preset, arithmetic, seed):
    augmentation = Augmentation(AugmentSettings(crop=56, pixmix={"arithmetic": arithmetic}), preset)
    image, label = make_synthetic_pair(default_rng(seed))
    image[:4] = 0
    image.flags.writeable = label.flags.writeable = False
    first, second = (augmentation(image, label, default_rng(seed)) for _ in range(2))
    assert (first[0].dtype, first[0].shape) == (np.uint8, (56, 56, 3))
    assert np.array_equal(first[0], second[0])
    assert set(np.unique(first[1])) <= {0, 1, 2, 255}


def test_flips_and_rotations_give_all_eight_views():
    image, label = make_synthetic_pair(default_rng(0), (48, 48))

    def collect_views(**settings):
        augmentation = Augmentation(AugmentSettings(crop=48, **settings), 2)
        crops = [augmentation(image, label, default_rng(seed)) for seed in range(80)]
        assert all(np.abs(crop.image - COLOURS[crop.label]).max() <= 12 for crop in crops)
        return {crop.image.tobytes() for crop in crops}

    assert collect_views(flip=0, vertical_flip=1) == {image[::-1].tobytes()}
    assert collect_views(flip=0, quarter_turn=1) == {
        np.rot90(image, rotation_count).tobytes() for rotation_count in (1, 3)
    }
    assert (len(collect_views()), len(collect_views(vertical_flip=0.5, quarter_turn=0.5))) == (2, 8)


@pytest.mark.parametrize(("size", "scale"), [("native", 1), ("native", 2), ("50%", 1), ("50%", 0.5)])
def test_crop_of_large_image_has_scale_and_contains_anchor_class(monkeypatch, size, scale):
    for module in ("augment.pipeline", "data.sampling"):
        monkeypatch.setattr(f"dgseg.{module}.LARGE_IMAGE_PIXELS", 1000)
    label = np.zeros((800, 800), np.uint8)
    label[100:700, 100:108] = label[100:108, 100:700] = 1  # the centroid lies 150 pixels from both arms
    augmentation = Augmentation(AugmentSettings(resize={"size": size}, scale=(scale, scale), crop=32), 3)
    frame = augmentation.downsample(COLOURS[label].astype(np.uint8), label)
    anchor, widths = tuple(compute_class_centroids(label)[1, 1:]), []
    for seed in range(9):
        crop = augmentation(*frame, default_rng(seed), anchor, label.shape)
        assert crop.label.max() == 1 and ((crop.image[..., 0] > 130) == crop.label).mean() > 0.95
        widths.append(crop.label.sum() / 32)
    assert max(widths) == 8 * scale * (0.5 if size == "50%" else 1)


def test_robustnet_preset_pads_all_sides_before_cropping():
    crop = Augmentation(AugmentSettings(crop=64), "robustnet")(
        np.full((40, 40, 3), 200, np.uint8), np.ones((40, 40), np.uint8), default_rng(0)
    )
    assert (crop.label[12:52, 12:52] == 1).all()
    assert (crop.label == 1).sum() == 40 * 40
    assert crop.image[0, 0].max() < crop.image[32, 32].min()


@given(st.sampled_from([2, "robustnet"]), st.integers(2, 97), st.integers(2, 147), st.integers(0, 10**6))
def test_crop_contains_anchor(preset, row, column, seed):
    label = np.zeros((100, 150), np.uint8)
    label[row - 2 : row + 3, column - 2 : column + 3] = 1
    augmentation = Augmentation(AugmentSettings(crop=64, scale=(0.5, 2)), preset)
    assert 1 in augmentation(np.zeros((100, 150, 3), np.uint8), label, default_rng(seed), (row, column)).label
