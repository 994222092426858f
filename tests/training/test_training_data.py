"""Nodata and value ranges of the unlabelled images of a training."""

import numpy as np
import pytest
import tifffile
import torch
from support import TINY_CNN_OVERRIDES, make_dataset, make_model, make_synthetic_pair, write_file

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.training.collapse_detection import compute_collapse_metrics
from dgseg.training.member import MemberTrainer

pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")

RECIPE = dgseg.Recipe.named(
    "realtime",
    TINY_CNN_OVERRIDES
    | {"augment.scale": [1, 1], "augment.crop": 64, "methods.teaching": {"share": 1, "mix": 0, "paste": 0}},
)
NODATA = np.repeat([[True] * 16 + [False] * 48], 48, axis=0)
RGB = make_synthetic_pair(np.random.default_rng(0))[0] * ~NODATA[..., None]
RGBA = np.dstack([RGB, np.where(NODATA, 0, 255).astype(np.uint8)])


def build_plan(source, unlabelled):
    return dgseg.Trainer(RECIPE, source, unlabelled=unlabelled, device="cpu", precision="fp32").plan


def test_nodata_pixels_get_no_pseudo_label(source, tmp_path):
    def load_batch(pixels, name):
        trainer = MemberTrainer(build_plan(source, write_file(tmp_path / name, pixels))).network_trainer
        (batch,) = trainer.iter_batches(range(1))
        (teaching,) = trainer.methods
        return batch.unlabelled, teaching.gradients(trainer, batch, lambda mixed: mixed).labels

    (opaque, _), (crops, labels) = load_batch(RGB, "opaque.png"), load_batch(RGBA, "transparent.png")
    assert torch.equal(crops.weak, opaque.weak) and torch.equal(crops.strong, opaque.strong)
    assert torch.equal(crops.valid, opaque.valid & crops.weak.any(1))  # only nodata is black
    assert (labels != 255).sum((1, 2)).tolist() == [48 * 48] * len(labels)


def test_stack_pages_keep_their_nodata(source, tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", np.stack([RGBA, RGBA[:, ::-1]]), photometric="rgb")
    (pages,) = build_plan(source, path).data.unlabelled
    assert np.array_equal([pages.decode(index).nodata for index in (0, 1)], [NODATA, NODATA[:, ::-1]])


def test_collapse_metrics_exclude_nodata(source, tmp_path):
    predictor = dgseg.Predictor.from_model(make_model("test_resnet"), resolve_hardware("cpu", "fp32"))
    write_file(tmp_path / "partial.png", RGBA)
    write_file(tmp_path / "empty.png", np.zeros_like(RGBA))
    metrics = compute_collapse_metrics(predictor, build_plan(source, tmp_path).data)
    expected = np.bincount(predictor.predict(RGB)[~NODATA], minlength=3) / (48 * 48)
    assert metrics.class_frequencies == pytest.approx(expected)
    metrics = compute_collapse_metrics(predictor, build_plan(source, tmp_path / "empty.png").data)
    assert not metrics.class_frequencies.any()


def test_value_range_error_for_unlabelled_images_names_working_fixes(tmp_path):
    samples = RGB[..., 0].astype(np.uint16)
    source = make_dataset(tmp_path / "thermal")
    for index in range(2):
        write_file(source / f"images/{index}.png", samples + 20_000 + index)
    warmer = write_file(tmp_path / "warmer.png", samples + 21_000)
    with pytest.raises(
        DgsegError, match=r"warmer.png has the median.* to 8 bits, or set a value_range"
    ) as caught:
        build_plan(source, warmer)
    assert "--value-range" not in caught.value.args[0].cli_text
    assert build_plan(source, write_file(tmp_path / "converted.png", RGB)).data.unlabelled
    write_file(source / "dataset.toml", "value_range = [19900, 21400]")
    assert build_plan(source, warmer).data.unlabelled[0].value_range == (19_900, 21_400)
