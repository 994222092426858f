"""Predicting stacks and 16-bit images, and the pipeline's threads."""

import csv
import threading
from copy import copy

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import make_synthetic_pair, make_video, run_cli, snapshot_files, write_file

import dgseg
from dgseg.errors import DgsegError, DgsegWarning
from dgseg.media.value_range import ValueRange

IMAGES = [make_synthetic_pair(np.random.default_rng(seed))[0] for seed in range(3)]


@pytest.fixture(scope="module")
def model(revt_run):
    return dgseg.load(revt_run, "cpu")


def read_column(out, name):
    with (out / "summary.csv").open(encoding="utf-8", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_predict_writes_mask_for_every_page(tmp_path, model):
    out, pages = tmp_path / "out", [Image.fromarray(image) for image in IMAGES]
    pages[0].save(stack := tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    *masks, last = dgseg.predict(
        model, [stack, write_file(tmp_path / "b.png", IMAGES[0])], out, confidence=True
    )
    assert (masks, last.name) == ([out / f"masks/a.pages/00000{page}.png" for page in range(3)], "b.png")
    for mask, image in zip(masks, IMAGES, strict=True):
        assert np.array_equal(Image.open(mask), model.predict(image))
    assert read_column(out, "file") == ["a.tif#000000", "a.tif#000001", "a.tif#000002", "b.png"]
    assert len(list(out.glob("*/a.pages/*"))) == 9
    dgseg.predict(model, write_file(stack, IMAGES[0]), out)  # the file now holds a single image
    assert (read_column(out, "file"), list(out.glob("*/a.pages/*"))) == (["a.tif", "b.png"], [])


def test_predict_continues_after_corrupt_page_and_warns_of_dropped_band(tmp_path, model):
    with tifffile.TiffWriter(tmp_path / "a.tif") as stack:
        for page in (IMAGES[0], np.float32(IMAGES[1]), np.dstack([IMAGES[2], IMAGES[2][..., 0]])):
            stack.write(page, photometric="rgb")
    with pytest.warns(DgsegWarning, match=r"last band.*a\.tif"), pytest.raises(DgsegError, match="float32"):
        dgseg.predict(model, tmp_path / "a.tif", tmp_path / "out")
    assert read_column(tmp_path / "out", "file") == ["a.tif#000000", "a.tif#000002"]


def test_predict_resolves_bit_depth_per_input_directory(tmp_path, model, caplog):
    dark = IMAGES[1] // 8  # measured alone, it would have 10 bits
    write_file(tmp_path / "twelve/a.png", IMAGES[0] * np.uint16(16))
    write_file(tmp_path / "twelve/b.png", dark * np.uint16(16))
    write_file(tmp_path / "full/c.png", IMAGES[2] * np.uint16(257))
    write_file(tmp_path / "plain/d.png", IMAGES[0])
    inputs = [*sorted(tmp_path.glob("twelve/*")), tmp_path / "full", tmp_path / "plain"]
    with caplog.at_level("INFO", "dgseg"):
        dgseg.predict(model, inputs, tmp_path / "out")
    assert read_column(tmp_path / "out", "bit_depth") == ["12", "12", "16", ""]
    assert list(map(float, read_column(tmp_path / "out", "trust"))) == pytest.approx(
        [model.assess(image).trust for image in (IMAGES[0], dark, IMAGES[2], IMAGES[0])], abs=1e-5
    )
    assert "twelve are read as using 12 bits" in caplog.text


def test_predict_uses_requested_or_trained_bit_depth(tmp_path, revt_run, model):
    dark = write_file(tmp_path / "a.png", IMAGES[0] * np.uint16(4))
    assert run_cli("predict", revt_run, dark, "--out", tmp_path / "requested", "--bit-depth", 14) == 0
    trained = copy(model)
    trained.config = model.config.model_copy(update={"value_range": ValueRange(0, 4095)})
    dgseg.predict(trained, dark, tmp_path / "trained")
    assert [read_column(tmp_path / name, "bit_depth") for name in ("requested", "trained")] == [
        ["14"],
        ["12"],
    ]


def test_predict_output_is_independent_of_thread_count(tmp_path, model, monkeypatch):
    for index in range(12):
        write_file(tmp_path / f"in/{index}.png", IMAGES[index % 3][index:])
    make_video(tmp_path / "in/clip.mp4", range(0, 480, 40))
    threads, results = threading.active_count(), []
    for count in (1, 4):
        monkeypatch.setattr("dgseg.outputs.pipeline._get_thread_count", lambda _, count=count: count)
        dgseg.predict(model, tmp_path / "in", tmp_path / "out", frame_masks=True, confidence=True)
        results.append(snapshot_files(tmp_path / "out"))
    assert results[0] == results[1] and threading.active_count() == threads
