"""Logit offsets: the area calibration after training, and the teacher of an adaptation without labels."""

import numpy as np
import pytest
import torch
from support import TINY_CNN_OVERRIDES, TINY_OVERRIDES, make_dataset, write_file
from torch.nn.utils import parameters_to_vector

import dgseg
from dgseg.data.discovery.loading import open_dataset
from dgseg.media.images import read_image
from dgseg.recipes.adaptation import build_adaptation_recipe
from dgseg.training import self_teacher
from dgseg.training.calibration import (
    LogitSample,
    _select_tiles,
    compute_area_offsets,
    compute_contrast_offsets,
    find_thin_classes,
)

CPU = {"device": "cpu", "precision": "fp32"}
RECIPE = dgseg.Recipe.named("realtime", TINY_CNN_OVERRIDES | {"augment.scale": [1, 1], "steps": 25})


def make_logits(*groups):
    """N×classes logits from pairs of a pixel count and a row of logits."""
    return torch.cat([torch.tensor(row, dtype=torch.float32).expand(count, -1) for count, row in groups])


@pytest.mark.parametrize(("true_count", "expected"), [(3000, 1.0), (2000, 0.0), (1000, 0.0), (199, 0.0)])
def test_area_offset_raises_only_a_class_with_too_few_pixels(true_count, expected):
    """The margins fall evenly from 2 to -8, so 2,000 pixels are predicted, and 1,000 more for each unit."""
    logits = torch.stack([torch.zeros(10_001), torch.linspace(2, -8, 10_001)], 1)
    labels = (torch.arange(10_001) < true_count).long()
    assert compute_area_offsets(LogitSample(logits, labels)).tolist() == pytest.approx(
        [0, expected], abs=2e-3
    )


@pytest.mark.parametrize(("true_count", "expected"), [(3000, 1.0), (1950, 0.0), (1000, -0.95)])
def test_area_offset_with_limit_lowers_class_to_five_percent_excess(true_count, expected):
    logits = torch.stack([torch.zeros(10_001), torch.linspace(2, -8, 10_001)], 1)
    sample = LogitSample(logits, (torch.arange(10_001) < true_count).long())
    assert compute_area_offsets(sample, limit_area=True).tolist() == pytest.approx([0, expected], abs=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_area_offsets_undo_a_shift_of_several_classes(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(20_000, 5, generator=generator) + torch.tensor([4.0, 0, 0, 0, 0])
    shift = torch.rand(5, generator=generator).index_fill(0, torch.tensor(0), 0)
    offsets = compute_area_offsets(LogitSample(logits - shift, logits.argmax(1)))
    torch.testing.assert_close(offsets, shift, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("margins", "expected"), [((-12, 4), 0), ((-6, 2), 0), ((-12, 2), 1.5), ((-12, 8), 0)]
)
def test_contrast_offset_keeps_relative_position_of_boundary(margins, expected):
    """On the source, the boundary is 3/4 of the way from -12 to 4. From -12 to 2, that is -1.5."""
    source = make_logits((3000, [0, -12]), (900, [0, 4]))
    target = make_logits((3000, [0, margins[0]]), (300, [0, margins[1]]))
    assert compute_contrast_offsets(source, target).tolist() == pytest.approx([0, expected], abs=1e-4)


def test_contrast_offset_is_zero_for_class_absent_from_target():
    source = make_logits((3000, [0, -12]), (900, [0, 4]))
    assert compute_contrast_offsets(source, make_logits((3000, [0, -2]))).tolist() == [0, 0]


def test_calibrate_area_restores_area_of_suppressed_class(tmp_path):
    dataset = open_dataset(source := make_dataset(tmp_path, 8))
    images, labels = zip(*map(dataset.read, dataset.pairs), strict=True)
    ratios = []
    for is_calibrated in (False, True):
        overrides = {
            "loss.dice": 0,
            "loss.class_weights": {"box": 0.3},
            "tuning.calibrate_area": is_calibrated,
        }
        masks = dgseg.Trainer(RECIPE.changed(overrides), source, **CPU).fit().predict_batch(images)
        ratios.append(np.sum(np.stack(masks) == 1) / np.sum(np.stack(labels) == 1))
    assert ratios[0] < 0.9
    assert ratios[1] == pytest.approx(1, abs=0.06), ratios


def test_adaptation_without_new_labels_learns_from_calibrated_initial_model(tmp_path, monkeypatch):
    source, target = make_dataset(tmp_path / "source", 4), make_dataset(tmp_path / "target", 6, seed=1)
    model = dgseg.Trainer(RECIPE, source, **CPU).fit()
    recipe = build_adaptation_recipe(model.config, "model", [], unlabelled=True).changed({"steps": 3})

    def build_plan(sources):
        return dgseg.Trainer(recipe, sources, init=model, unlabelled=target / "images", **CPU).plan

    data = build_plan(source).data
    # The box and the bar are 14 to 28 pixels wide, and the limit is 16.
    assert find_thin_classes(model.with_size("25%"), data)[1:].all()
    assert not find_thin_classes(model.with_size("300%"), data).any()

    monkeypatch.setattr(self_teacher, "find_thin_classes", lambda *_: torch.tensor([False, False, True]))
    monkeypatch.setattr(self_teacher, "compute_contrast_offsets", lambda *_: torch.tensor([0, 99.0, 0.5]))
    (labels,) = build_plan(source).teacher_labels
    assert len(labels.files) == 5  # ceil(3 steps * 4 * 48² / (2 * 48 * 64))
    expected = dgseg.load(model.save(tmp_path / "model.safetensors"), scales=(0.7, 1, 1.4), **CPU)
    expected.network.head.classifier.bias.data[2] += 0.5
    for index, file in enumerate(labels.images.files):
        mask, confidence = labels.read(index)
        prediction = expected.assess(file, confidence=True)
        assert np.mean(mask == prediction.mask) > 0.999
        assert np.abs(confidence.astype(int) - prediction.confidence).max() <= 8  # the cache's quantisation

    assert not build_plan([source, make_dataset(tmp_path / "new", seed=2)]).teacher_labels
    corrected = source / "labels/0.png"
    write_file(corrected, np.fliplr(read_image(corrected)[..., 0]).copy())
    assert not build_plan(source).teacher_labels


def test_self_taught_model_is_averaged_with_initial_model(source, monkeypatch):
    """The offsets of thin classes apply only to the teacher."""
    monkeypatch.setattr(self_teacher, "find_thin_classes", lambda *_: torch.ones(3, dtype=torch.bool))
    monkeypatch.setattr(self_teacher, "compute_contrast_offsets", lambda *_: torch.tensor([0, 1.0, 1]))
    model = dgseg.Trainer(RECIPE, source, **CPU).fit(2)
    recipe = build_adaptation_recipe(model.config, "model", [], unlabelled=True).changed({"watch": False})
    trainer = dgseg.Trainer(recipe, source, init=model, unlabelled=source / "images", **CPU)
    snapshots = []
    adapted = trainer.fit(2, [lambda _: snapshots.append(trainer.current())])
    initial, trained, saved = (
        parameters_to_vector(predictor.network.head.classifier.parameters())
        for predictor in (model, snapshots[0], adapted)
    )
    assert not torch.allclose(initial, trained)
    torch.testing.assert_close(saved, 0.7 * trained + 0.3 * initial)


def test_calibration_tiles_cover_the_image(source):
    model = dgseg.Trainer(RECIPE, source, **CPU).fit(1).with_options({"size": "native", "window": 32})
    image, rng = np.zeros((64, 64, 3), np.uint8), np.random.default_rng(0)
    windows = [_select_tiles(model, image, 1, rng)[1][0] for _ in range(32)]
    assert len({(rows.start, columns.start) for rows, columns in windows}) >= 7  # of nine


def test_last_dev_score_is_that_of_calibrated_model(source, tmp_path):
    overrides = TINY_OVERRIDES | {"encoder.name": "test_vit", "steps": 2}
    dev, logs = make_dataset(tmp_path / "dev", seed=1), []
    model = dgseg.Trainer(dgseg.Recipe.named("fast", overrides), source, dev=dev, **CPU).fit(
        callbacks=[logs.append]
    )
    expected = dgseg.evaluate(model, dev)["results"][0]["miou"]
    assert logs[-1].metrics[f"dev mIoU/{dev}"] == pytest.approx(expected)
