"""Temporal smoothing, on synthetic clips with exact labels and a network whose errors flicker."""

import cv2
import numpy as np
import pytest
from support import make_model

from dgseg import DgsegError
from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, render_scene
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.inference.base_runner import NumpyHardware, Runner
from dgseg.inference.boundaries import compute_upsampled_argmax
from dgseg.inference.predictor import Predictor
from dgseg.inference.smoothing import TemporalSmoother
from dgseg.inference.video_predictor import VideoPredictor

SIZE, CLASS_COUNT, FRAME_COUNT = (192, 320), len(SCENE_CLASS_NAMES), 20
OBJECT_CLASS = CLASS_COUNT
"""No scene has this class."""
SCENES = [render_scene("day", seed, (192, 400)) for seed in (0, 1)]


def draw_frame(pan=0, object_left=None, scene=0):
    image, label = (array[:, pan : pan + SIZE[1]].copy() for array in SCENES[scene])
    if object_left is not None:
        window = slice(100, 140), slice(object_left, object_left + 30)
        image[window], label[window] = (200, 60, 160), OBJECT_CLASS
    return image, label


def simulate_logits(label, rng, margin=5, noise_level=1.5):
    """Logits at stride 4 in which the true class leads by `margin`, with spatially correlated noise."""
    size = SIZE[1] // 4, SIZE[0] // 4
    return np.stack(
        [
            margin * cv2.resize((label == index).astype(np.float32), size, interpolation=cv2.INTER_AREA)
            + noise_level * cv2.resize(rng.standard_normal((12, 20), np.float32), size)
            for index in range(CLASS_COUNT + 1)
        ]
    )


def predict_clip(frames, frame_seconds=0.04, **network):
    """The masks without and with smoothing."""
    rng, smoother, masks = np.random.default_rng(0), TemporalSmoother(), []
    for index, (image, label) in enumerate(frames):
        logits = simulate_logits(label, rng, **network)
        noisy_image = np.clip(image + 2 * rng.standard_normal(image.shape), 0, 255).astype(np.uint8)
        smoothed = smoother.smooth(logits, noisy_image, index * frame_seconds)
        masks.append([compute_upsampled_argmax(scores, SIZE, SIZE, False) for scores in (logits, smoothed)])
    return np.swapaxes(masks, 0, 1)


def count_flicker(masks):
    return ((masks[:-2] != masks[1:-1]) & (masks[:-2] == masks[2:])).sum()


def compute_ious(masks, frames):
    matrix = ConfusionMatrix(CLASS_COUNT + 1)
    for mask, (_, label) in zip(masks, frames, strict=True):
        matrix.add(label, mask)
    return np.array(matrix.compute_iou(), float)


@pytest.mark.parametrize(("pan_speed", "object_speed"), [(0, 0), (3, 0), (0, 5), (2, 13)])
def test_smoother_reduces_flicker_without_losing_iou(pan_speed, object_speed):
    frames = [draw_frame(index * pan_speed, 20 + index * object_speed) for index in range(FRAME_COUNT)]
    raw, smoothed = predict_clip(frames)
    assert count_flicker(smoothed) < 0.3 * count_flicker(raw)
    raw_ious, ious = compute_ious(raw, frames), compute_ious(smoothed, frames)
    assert np.nanmean(ious) > np.nanmean(raw_ious) and ious[OBJECT_CLASS] > raw_ious[OBJECT_CLASS]


@pytest.mark.parametrize("speed", [1, 5, 13, 40])
@pytest.mark.parametrize("margin", [1, 8])
def test_smoother_leaves_no_trail_behind_moving_object(speed, margin):
    frames = [draw_frame(0, 20 + index * speed) for index in range(7)]
    raw, smoothed = (
        compute_ious(masks, frames) for masks in predict_clip(frames, margin=margin, noise_level=0)
    )
    assert smoothed[OBJECT_CLASS] > raw[OBJECT_CLASS] - 3


@pytest.mark.parametrize(("margin", "contrast"), [(1, 1), (1, 0.2), (5, 0)])
def test_smoother_shows_new_and_removed_object_at_once(margin, contrast):
    """Either its colours or a confident network suffices."""
    frames = [draw_frame(0, 150 if 4 <= index < 8 else None) for index in range(9)]
    frames = [(100 + contrast * (image - 100.0), label) for image, label in frames]
    raw, smoothed = predict_clip(frames, margin=margin, noise_level=0) == OBJECT_CLASS
    assert smoothed[4].sum() > 0.85 * raw[4].sum() > 0 and smoothed[8].sum() < 0.1 * raw[4].sum()


def test_smoother_resets_at_cut():
    raw, smoothed = predict_clip([draw_frame(scene=index // 3) for index in range(6)])
    assert list(map(np.array_equal, raw, smoothed)) == [True, False, False] * 2


@pytest.mark.parametrize(("seconds", "weight"), [(0.001, 0.9), (0.3, 1 / np.e), (1.5, 0), (-0.04, 0)])
def test_smoother_weights_history_by_elapsed_time(seconds, weight):
    smoother, (image, _) = TemporalSmoother(), draw_frame()
    smoother.smooth(np.ones((2, 48, 80), np.float32), image, 7)
    np.testing.assert_allclose(
        smoother.smooth(np.zeros((2, 48, 80), np.float32), image, 7 + seconds), weight, atol=1e-3
    )


class PixelRunner(Runner):
    def __call__(self, images):
        return 9 * images[..., ::4, ::4] - 3


def build_predictor(**options):
    return Predictor(PixelRunner(NumpyHardware("fp32")), make_model().config).with_options(
        {"size": "native", **options}
    )


@pytest.mark.parametrize("options", [{}, {"window": 96}, {"flip": True}], ids=str)
def test_video_predictor_keeps_masks_and_trust_of_static_clip(options):
    predictor, (image, _) = build_predictor(**options), draw_frame()
    expected = predictor.assess(image, confidence=True)
    for _, actual in VideoPredictor(predictor, confidence=True).stream(
        range(3), lambda _: image, lambda index: index / 25
    ):
        assert actual.trust == expected.trust
        assert (actual.mask == expected.mask).mean() >= (0.98 if options else 0.999)
        assert cv2.absdiff(actual.confidence, expected.confidence).mean() < 2


def test_video_predictor_accepts_any_frame_size_and_size_changes():
    video, rng = VideoPredictor(build_predictor()), np.random.default_rng(0)
    for index, size in enumerate(np.repeat([(1, 1), (2, 900), (900, 33), (33, 47)], 2, axis=0)):
        mask = video.assess(rng.integers(0, 256, (*size, 3), np.uint8), index / 25).mask
        assert mask.shape == tuple(size) and mask.max() < 3


def test_video_predictor_rejects_non_finite_logits(monkeypatch):
    monkeypatch.setattr(PixelRunner, "__call__", lambda _, images: images / 0)
    with pytest.raises(DgsegError, match="not finite"):
        VideoPredictor(build_predictor()).assess(draw_frame()[0], 0)
