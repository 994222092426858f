"""The trust scores in summary.csv, and the confidence maps that `predict` writes."""

import csv
import math
import shutil

import numpy as np
import pytest
from PIL import Image
from support import make_video, run_cli, snapshot_files, write_file

import dgseg
from dgseg import DgsegError


def read_summary(directory):
    with (directory / "summary.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_summary_trust_is_independent_of_batching(tmp_path, revt_run, target):
    images = target / "images"
    dgseg.predict(revt_run, images, tmp_path / "all", precision="fp32")
    for name in ("2.png", "0.png", "1.png", "0.png"):
        dgseg.predict(revt_run, images / name, tmp_path / "single", precision="fp32")
    assert read_summary(tmp_path / "all") == read_summary(tmp_path / "single")
    assert [(row["file"], float(row["trust"])) for row in read_summary(tmp_path / "all")] == [
        (file.name, pytest.approx(dgseg.load(revt_run).assess(file).trust, abs=1e-5))
        for file in sorted(images.iterdir())
    ]
    assert not (tmp_path / "all/confidence").exists()


def test_summary_drops_row_of_deleted_mask(tmp_path, revt_run, target):
    dgseg.predict(revt_run, target / "images", tmp_path)
    (tmp_path / "masks/1.png").unlink()
    dgseg.predict(revt_run, target / "images/0.png", tmp_path)
    assert [row["file"] for row in read_summary(tmp_path)] == ["0.png", "2.png"]


def test_summary_escapes_spreadsheet_formulas(tmp_path, revt_run, target):
    names = ["=1+1.png", "@SUM(A1).png", "-2.png", "+3.png", 'a,"b"\nc.png', "r\rs.png", "ü.png"]
    (tmp_path / "in").mkdir()
    for name in names:
        shutil.copy(target / "images/0.png", tmp_path / "in" / name)
    for inputs in (tmp_path / "in", target / "images/1.png"):  # the second call reads the file again
        dgseg.predict(revt_run, inputs, tmp_path / "out")
    expected = {*("'" + name for name in names[:4]), *names[4:], "1.png"}
    assert {row["file"] for row in read_summary(tmp_path / "out")} == expected


def test_summary_escapes_non_utf8_name(tmp_path, revt_run, target):
    path = shutil.copy(target / "images/0.png", tmp_path / "caf\udce9.png")
    for inputs in (path, path, target / "images/1.png"):
        dgseg.predict(revt_run, inputs, tmp_path / "out")
    assert [row["file"] for row in read_summary(tmp_path / "out")] == ["1.png", "caf\\udce9.png"]


def test_predict_keeps_foreign_summary(tmp_path, revt_run, target):
    write_file(tmp_path / "summary.csv", "file,trust,output,my notes\n")
    before = snapshot_files(tmp_path)
    with pytest.raises(DgsegError, match=r"summary\.csv.*overwrite=True"):
        dgseg.predict(revt_run, target / "images", tmp_path)
    assert snapshot_files(tmp_path) == before
    dgseg.predict(revt_run, target / "images", tmp_path, overwrite=True)
    assert len(read_summary(tmp_path)) == 3


def test_confidence_maps_are_written_and_excluded_from_inputs(tmp_path, revt_run, target):
    directory = shutil.copytree(target / "images", tmp_path / "in")
    for _ in range(2):
        assert (
            run_cli("predict", revt_run, directory, "--out", directory, "--confidence", "--precision", "fp32")
            == 0
        )
    assert len(read_summary(directory)) == 3
    expected = dgseg.load(revt_run).assess(directory / "1.png", confidence=True).confidence
    assert np.array_equal(Image.open(directory / "confidence/1.png"), expected)
    write_file(directory / "confidence/1.png", expected)
    with pytest.raises(DgsegError, match="overwrite=True"):
        dgseg.predict(revt_run, directory / "1.png", directory, confidence=True)


def test_summary_video_trust_is_mean_of_frames(tmp_path, revt_run):
    make_video(tmp_path / "clip.mp4", [0, 40, 80])
    dgseg.predict(revt_run, tmp_path / "clip.mp4", tmp_path / "out", frame_masks=True, confidence=True)
    *frames, video_row = read_summary(tmp_path / "out")
    assert (len(frames), video_row["file"], video_row["output"]) == (3, "clip.mp4", "overlays/clip.mp4")
    assert math.isclose(
        float(video_row["trust"]), np.mean([float(row["trust"]) for row in frames]), abs_tol=2e-5
    )
    assert len(list(tmp_path.glob("out/confidence/clip.frames/*.png"))) == 3


def test_predict_separates_equal_names_and_removes_stale_confidence_maps(tmp_path, revt_run, target):
    directories = [shutil.copytree(target / "images", tmp_path / name) for name in ("day", "night")]
    dgseg.predict(revt_run, directories, tmp_path / "out", confidence=True)
    expected = {f"{directory.name}/{index}.png" for directory in directories for index in range(3)}
    assert {row["file"] for row in read_summary(tmp_path / "out")} == expected
    user_file = write_file(tmp_path / "out/confidence/0_png.png", np.zeros((2, 2), np.uint8))
    dgseg.predict(revt_run, directories, tmp_path / "out")
    assert list(user_file.parent.iterdir()) == [user_file]
