"""`dgseg.pick`: the pre-labels in each format, and further rounds."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import (
    CLASSES,
    COLOURS,
    make_model,
    make_synthetic_pair,
    make_video,
    run_cli,
    snapshot_files,
    write_file,
)

import dgseg
from dgseg import DgsegError
from dgseg.data.classes import build_class_lut
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.hardware import resolve_hardware
from dgseg.inference.base_runner import Runner
from dgseg.media.images import read_image

FORMATS = ["labelme", "cvat", "coco"]


class ColourRunner(Runner):
    runtime = "colours"

    def __call__(self, images):
        return -8 * (images[:, None] - torch.tensor(COLOURS / 255).float()[:, :, None, None]).abs().sum(2)


def make_predictor(classes=CLASSES):
    return dgseg.Predictor(
        ColourRunner(resolve_hardware("cpu", "fp32")), make_model("test_resnet", classes=classes).config
    )


@pytest.fixture
def frames(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("a/0.png", "b/0.png", "=sum.jpg", "two words.v2.bmp"):
        write_file(tmp_path / "frames" / name, make_synthetic_pair(rng)[0])
    rotated = Image.fromarray(make_synthetic_pair(rng)[0])
    rotated.getexif()[0x0112] = 6
    rotated.save(tmp_path / "frames/rotated.jpg", exif=rotated.getexif())
    make_video(tmp_path / "frames/clip.mp4", [0, 40])
    return tmp_path / "frames"


def read_rows(directory):
    with (directory / "picked.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("classes", [CLASSES, ("Background", "box", "bar")])
@pytest.mark.parametrize("label_format", FORMATS)
def test_pick_twice_gives_dataset_with_predicted_masks(tmp_path, frames, label_format, classes):
    predictor, out = make_predictor(classes), tmp_path / "out"
    dgseg.pick(predictor, frames, out, count=3, format=label_format)
    first = snapshot_files(out)
    with pytest.warns(dgseg.DgsegWarning, match="Only 4 distinct"):
        dgseg.pick(predictor, frames, out, count=9)
    changed = {path.name for path, content in first.items() if path.read_bytes() != content}
    assert changed <= {"picked.csv", "annotations.xml", "instances_default.json", "prelabel_masks.txt"}
    dgseg.predict(predictor, frames, tmp_path / "predicted", frame_masks=True)
    with (tmp_path / "predicted/summary.csv").open(newline="") as file:
        summary = {
            row["file"]: float(row["trust"]) for row in csv.DictReader(file) if row["file"] != "clip.mp4"
        }
    assert {row["file"]: float(row["trust"]) for row in read_rows(out)} == pytest.approx(summary, abs=1e-4)
    for split in ("train", "val"):
        dataset = open_dataset(out, split)
        assert len(dataset.pairs) == 7 and len(dataset.classes) == 3
    for image, label in map(dataset.read, dataset.pairs):
        assert (build_class_lut(dataset.classes, classes)[label] == predictor.predict(image)).mean() >= 0.98
    assert len(compute_dataset_stats(dataset).unchanged_prelabels) == 7
    with pytest.raises(DgsegError, match="All of these frames"):
        dgseg.pick(predictor, frames, out, count=1)


def test_pick_keeps_correction_and_distinguishes_it_from_resaving(tmp_path, frames):
    out = tmp_path / "out"
    saved, corrected = (out / row.picture for row in dgseg.pick(make_predictor(), frames, out, count=2))
    write_file(
        saved.with_suffix(".json"), json.dumps(json.loads(saved.with_suffix(".json").read_text()), indent=2)
    )
    content = json.loads(corrected.with_suffix(".json").read_text())
    content["shapes"].append({"label": "__ignore__", "points": [[0, 0], [9, 0], [9, 9]]})
    write_file(corrected.with_suffix(".json"), content)
    table = out / "picked.csv"
    table.write_bytes(
        b"\xef\xbb\xbf" + table.read_bytes().replace(b",", b";").replace(b"\n", b"\r\n").strip()
    )
    (new,) = dgseg.pick(make_predictor(), frames, out, count=1)
    assert json.loads(corrected.with_suffix(".json").read_text()) == content
    assert set(compute_dataset_stats(open_dataset(out)).unchanged_prelabels) == {
        saved.stem,
        (out / new.picture).stem,
    }


def test_pick_rejects_invalid_arguments_before_writing(tmp_path, frames, source):
    dgseg.pick(make_predictor(), frames, tmp_path / "out", count=1)
    before = snapshot_files(tmp_path)
    for predictor, out, options, message in (
        (make_predictor(), frames.parent, {}, "neither empty nor from"),
        (make_predictor(), tmp_path / "out", {"format": "coco"}, "holds labels for labelme"),
        (make_predictor(("a", "b", "c")), tmp_path / "out", {}, "has classes that"),
        (make_predictor(("a:b", "b", "c")), tmp_path / "new", {"format": "cvat"}, "cannot hold the class"),
        (make_predictor(), tmp_path / "new", {"count": 0}, "Expected 1 <= 'count'"),
    ):
        with pytest.raises(DgsegError, match=message):
            dgseg.pick(predictor, frames, out, **{"count": 1} | options)
    with pytest.raises(DgsegError, match="All of these frames"):
        dgseg.pick(make_predictor(), source / "images", tmp_path / "new", count=1, skip=source)
    assert snapshot_files(tmp_path) == before
    assert "does not exist" in run_cli(
        "pick", "m", tmp_path / "none", "--count", 1, "--out", tmp_path / "new"
    )


@pytest.mark.slow
def test_pick_memory_is_independent_of_video_length(tmp_path):
    peaks = []
    for length in (40, 40, 800):
        make_video(clip := tmp_path / f"{length}.mp4", range(0, 40 * length, 40))
        tracemalloc.start()
        picked = dgseg.pick(
            make_predictor(), clip, out := tmp_path / f"out{len(peaks)}", count=2, candidates=20
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20  # the frames have 7 MB
    assert read_image(out / picked[0].picture).shape == (49, 65, 3)


def test_pick_reaches_other_frames_in_later_rounds_and_skips_masks(tmp_path, source):
    for _ in range(3):
        assert (
            len(dgseg.pick(make_predictor(), source, tmp_path / "out", count=2, candidates=2, format="coco"))
            == 2
        )
    assert len({row["file"] for row in read_rows(tmp_path / "out") if row["file"].startswith("images/")}) == 6


def test_pick_does_not_reuse_name_of_deleted_frame(tmp_path, frames):
    (first,) = dgseg.pick(make_predictor(), frames / "a", out := tmp_path / "out", count=1, format="coco")
    (out / first.picture).unlink()
    (second,) = dgseg.pick(make_predictor(), frames / "a", out, count=1)
    assert second.picture != first.picture


@pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")
def test_pick_recognises_16_bit_image_at_other_bit_depth(tmp_path):
    image, label = make_synthetic_pair(np.random.default_rng(0))
    for directory in ("test/images", "frames"):
        write_file(tmp_path / directory / "a.png", image.astype(np.uint16) * 16 + 3)
    write_file(tmp_path / "frames/hot.png", np.full_like(image, 60_001, np.uint16))
    write_file(tmp_path / "test/labels/a.png", label)
    write_file(tmp_path / "test/classes.txt", "\n".join(CLASSES))
    picked = dgseg.pick(
        make_predictor(), tmp_path / "frames", tmp_path / "out", count=2, skip=tmp_path / "test"
    )
    assert [row.file for row in picked] == ["hot.png"]
    initial_model = dgseg.Predictor.from_model(make_model(), resolve_hardware("cpu", "fp32"))
    with pytest.raises(DgsegError, match="shares 1 image"):
        dgseg.adapt(initial_model, tmp_path / "run", unlabelled=tmp_path / "frames", eval=tmp_path / "test")


@pytest.mark.parametrize("classes", [CLASSES, ("background", "box", "bar")])
@pytest.mark.parametrize("label_format", FORMATS)
def test_pick_gives_nodata_and_transparent_pixels_no_class(tmp_path, label_format, classes):
    rng, nodata = np.random.default_rng(0), np.ones((48, 64), bool)
    nodata[4:-4, 6:-6], nodata[20:24, 30:33] = False, True  # a border and an island
    images = [make_synthetic_pair(rng)[0] for _ in range(2)]
    write_file(tmp_path / "frames/alpha.png", np.dstack([images[0], ~nodata * np.uint8(255)]))
    images[1][nodata] = 0
    tifffile.imwrite(tmp_path / "frames/nodata.tif", images[1], extratags=[(42113, "s", 0, "0")])
    predictor, out = make_predictor(classes), tmp_path / "out"
    dgseg.pick(predictor, tmp_path / "frames", out, count=2, format=label_format)
    dataset = open_dataset(out)
    lut = build_class_lut(dataset.classes, classes)
    for pair, path in zip(dataset.pairs, sorted(tmp_path.glob("frames/*")), strict=True):
        label = lut[dataset.read(pair)[1]]
        assert (label[nodata] == 255).all() and (label == predictor.predict(path)).mean() >= 0.98
        # COCO has no ignored value: a pixel without an annotation is background, if there is such a class.
        expected = 0 if label_format == "coco" and "background" in classes else 255
        assert (lut[dataset.read_label(pair)][nodata] == expected).all()
    assert len(compute_dataset_stats(dataset).unchanged_prelabels) == 2
