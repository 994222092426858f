"""Nodata and transparent pixels: in files, predictions, training labels and scores."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import CLASSES, make_model, perturb_weights, write_file

import dgseg
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.hardware import resolve_hardware
from dgseg.inference.trust import compute_trust
from dgseg.media.images import read_nodata
from dgseg.progress import DEFAULT_PROGRESS
from dgseg.report.details import find_low_trust_images
from dgseg.training.teacher import Teacher

pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")

NODATA = np.repeat([[True] * 16 + [False] * 32], 32, axis=0)
RGB = np.random.default_rng(0).integers(1, 256, (32, 48, 3), dtype=np.uint8) * ~NODATA[..., None]
RGBA = np.dstack([RGB, np.where(NODATA, 0, np.resize([255, 255, 1], NODATA.shape)).astype(np.uint8)])
LABEL = np.repeat(np.uint8([[1] * 24 + [0] * 24]), 32, axis=0)


def write_geotiff(path, samples=RGB, nodata_text="0"):
    tifffile.imwrite(path, samples, extratags=[(42113, "s", 0, nodata_text)])


def write_masked_tiff(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(RGB, compression="jpeg", metadata=None)
        writer.write(~NODATA, subfiletype=4, photometric="mask", metadata=None)


def write_palette_png(path, transparency):
    image = Image.fromarray(np.where(NODATA, 1, 2 * LABEL).astype(np.uint8))
    image.putpalette([9, 0, 0, 0, 9, 0, 0, 0, 9])
    image.save(path, transparency=transparency)


WRITERS = {
    "alpha.png": lambda path: write_file(path, RGBA),
    "grey-alpha.png": lambda path: write_file(path, RGBA[..., 2:]),
    "16-bit.png": lambda path: cv2.imwrite(path, RGBA * np.uint16(257)),
    "colour-key.png": lambda path: Image.fromarray(RGB).save(path, transparency=(0, 0, 0)),
    "grey-key.png": lambda path: Image.fromarray(RGB[..., 0]).save(path, transparency=0),
    "palette-index.png": lambda path: write_palette_png(path, 1),
    "palette-alpha.png": lambda path: write_palette_png(path, b"\x80\x00"),
    "alpha.webp": lambda path: write_file(path, RGBA),
    "alpha.tif": lambda path: write_file(path, RGBA),
    "nodata.tif": write_geotiff,
    "decimal-nodata.tif": lambda path: write_geotiff(path, ~RGB, "2.55e+02"),
    "mask.tif": write_masked_tiff,
}


@pytest.fixture(scope="module")
def predictor():
    torch.manual_seed(0)
    perturb_weights((model := make_model("test_resnet")).network)
    return dgseg.Predictor.from_model(model, resolve_hardware("cpu", "fp32"))


@pytest.mark.parametrize("name", WRITERS)
def test_read_nodata_finds_declared_pixels(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert np.array_equal(read_nodata(tmp_path / name), NODATA)


def test_read_nodata_keeps_valid_pixels(tmp_path):
    write_geotiff(tmp_path / "one-band.tif", np.dstack([RGB[..., :2], np.ones_like(LABEL)]))
    write_geotiff(tmp_path / "out-of-range.tif", nodata_text="-9999")
    tifffile.imwrite(tmp_path / "undeclared.tif", RGB)
    tifffile.imwrite(tmp_path / "infrared.tif", np.dstack([RGB, RGB[..., 0]]))
    write_file(tmp_path / "padding.png", np.dstack([RGB, np.zeros_like(LABEL)]))
    assert [path.name for path in tmp_path.iterdir() if read_nodata(path) is not None] == []


def test_predictor_gives_nodata_no_class(predictor):
    expected_mask = np.where(NODATA, 255, predictor.predict(RGB))
    for mask in predictor.predict_batch([RGBA, Image.fromarray(RGBA)]):
        assert np.array_equal(mask, expected_mask)
    assert np.array_equal(predictor.assess(RGBA, confidence=True).confidence == 0, NODATA)
    assert np.array_equal(predictor.probabilities(RGBA), predictor.probabilities(RGB) * ~NODATA)
    assert np.array_equal(predictor.overlay(RGBA), predictor.overlay(RGB) * ~NODATA[..., None])
    mask, trust, _ = predictor.assess(np.zeros_like(RGBA))
    assert (mask == 255).all() and trust == 1


def test_trust_excludes_nodata():
    probabilities = torch.tensor([[[0.5, 0.9, 0.6]], [[0.5, 0.1, 0.4]]])
    assert compute_trust(probabilities, True, NODATA).item() == pytest.approx((0.8 + 0.2) / 2)


@pytest.mark.parametrize("encoding", ["indices", "cityscapes"])
def test_predict_writes_255_for_nodata(tmp_path, encoding):
    model = make_model("test_resnet", classes=("road", "car"))
    predictor = dgseg.Predictor.from_model(model, resolve_hardware("cpu", "fp32"))
    write_geotiff(path := tmp_path / "a.tif")
    (mask_path,) = dgseg.predict(predictor, path, tmp_path / "output", encoding=encoding)
    (result,) = dgseg.stream(predictor, path)
    with Image.open(mask_path) as mask:
        assert np.array_equal(np.asarray(mask) == 255, NODATA) and np.array_equal(result.mask == 255, NODATA)
    assert f",{predictor.assess(RGBA).trust:.5f}," in (tmp_path / "output/summary.csv").read_text()


def test_training_and_scoring_ignore_nodata(tmp_path, predictor):
    root = write_file(tmp_path / "data/classes.txt", "\n".join(CLASSES)).parent
    write_file(root / "labels/0.png", LABEL)
    write_file(root / "images/0.png", RGB)
    opaque_fingerprint = compute_dataset_stats(open_dataset(root)).fingerprint
    write_file(root / "images/0.png", RGBA)
    stats = compute_dataset_stats(open_dataset(root))
    assert (stats.pixel_counts.tolist(), stats.fingerprint) == ([24 * 32, 8 * 32, 0], opaque_fingerprint)
    assert np.array_equal(dgseg.SegDataset(root)[0][1], np.where(NODATA, 255, LABEL))
    dgseg.predict(predictor, root / "images", tmp_path / "output")
    expected_accuracy = 100 * (predictor.predict(RGB) == LABEL)[~NODATA].mean()
    for scores in (dgseg.evaluate(predictor, root), dgseg.score(tmp_path / "output/masks", root)):
        assert scores["results"][0]["pixel_accuracy"] == pytest.approx(expected_accuracy)


def test_teacher_gives_nodata_no_pseudo_label(tmp_path, predictor):
    images = UnlabelledSet.open([write_file(tmp_path / "a.png", RGBA)], None, DEFAULT_PROGRESS)
    mask, _ = Teacher(predictor, "teacher").label_images(images, CLASSES, DEFAULT_PROGRESS).read(0)
    assert np.array_equal(mask == 255, NODATA)


def test_report_trust_excludes_nodata(tmp_path, predictor):
    images = UnlabelledSet.open([write_file(tmp_path / "a.png", np.zeros_like(RGBA))], None, DEFAULT_PROGRESS)
    (entry,) = find_low_trust_images(predictor, [images], DEFAULT_PROGRESS)
    assert predictor.assess(np.zeros_like(RGB)).trust < entry.trust == 1
