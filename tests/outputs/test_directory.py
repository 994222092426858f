"""Sequential, concurrent and killed calls of `predict` that write to one directory.

`last_release/out` is what dgseg wrote before its summary had more than three columns: for `in` with `--frame-
masks`, and for `ids` with `--encoding cityscapes`.
"""

import csv
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_model, make_synthetic_pair, make_video, perturb_weights, snapshot_files, write_file

import dgseg
from dgseg.errors import DgsegWarning
from dgseg.modelfile.storage import save_model
from dgseg.outputs.naming import find_predicted_masks
from dgseg.progress import Progress

pytestmark = pytest.mark.filterwarnings(
    "error::dgseg.errors.DgsegWarning", "ignore:.*has rows of 2 models", "ignore:.*its score is inflated"
)


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for seed in range(2):
        torch.manual_seed(seed)
        model = make_model()
        perturb_weights(model.network)
        save_model(model, directory / str(seed) / "model.safetensors")
    return sorted(directory.glob("*/model.safetensors"))


@pytest.fixture(scope="module")
def model(model_paths):
    return dgseg.load(model_paths[0], "cpu")


@pytest.fixture(scope="module")
def other_model(model_paths):
    return dgseg.load(model_paths[1], "cpu")


def make_image(height):
    """An image whose `height` identifies its mask."""
    return make_synthetic_pair(np.random.default_rng(height))[0][:height]


def read_rows(out, *columns):
    with (out / "summary.csv").open(encoding="utf-8", newline="") as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def read_mask_heights(out):
    return {name: np.asarray(Image.open(out / "masks" / name)).shape[0] for name in list_files(out / "masks")}


def expect_renaming():
    return pytest.warns(DgsegWarning, match="other results of the same names")


def assert_rows_match_masks(out, inputs, *models):
    assert sorted(os.listdir(out)) == ["masks", "overlays", "summary.csv"]  # noqa: PTH208
    assert [output for (output,) in read_rows(out, "output")] == [
        f"masks/{name}" for name in list_files(out / "masks")
    ]
    for name, trust, output in read_rows(out, "file", "trust", "output"):
        mask = np.asarray(Image.open(out / output))
        results = [model.assess(inputs / name) for model in models]
        (matching_result,) = (result for result in results if np.array_equal(result.mask, mask))
        assert float(trust) == pytest.approx(matching_result.trust, abs=1e-5)


def test_predict_keeps_results_of_equally_named_inputs(tmp_path, model):
    out, days = tmp_path / "out", [tmp_path / day / "cam" for day in ("monday", "tuesday", "friday")]
    for day, height in zip(days, (30, 20, 10), strict=True):
        write_file(day / "0.png", make_image(height))
    dgseg.predict(model, days[0], out)
    for day in days[1:]:
        with expect_renaming():
            dgseg.predict(model, day, out, overwrite=True)
    assert read_mask_heights(out) == {"0.png": 30, "0_2.png": 20, "0_3.png": 10}
    assert read_rows(out, "file") == [("0.png",), ("cam/0.png",), ("friday/cam/0.png",)]
    before = snapshot_files(out)
    assert dgseg.predict(model, days[1] / "0.png", out) == [out / "masks/0_2.png"]
    assert [mask.name for mask in dgseg.predict(model, days[::-1], out)] == ["0_3.png", "0_2.png", "0.png"]
    assert snapshot_files(out) == before
    assert not any(tmp_path.name.encode() in content for content in before.values())
    (out / "masks/0_2.png").unlink()
    assert dgseg.predict(model, days[2], out) == [out / "masks/0_3.png"]
    assert find_predicted_masks(out / "masks", [day / "0.png" for day in days]) == {
        days[0] / "0.png": out / "masks/0.png",
        days[2] / "0.png": out / "masks/0_3.png",
    }


def test_predict_treats_other_case_or_suffix_as_name_collision(tmp_path, model):
    dgseg.predict(model, write_file(tmp_path / "a.png", make_image(30)), tmp_path / "out")
    for name, height in (("a.bmp", 20), ("A.png", 10)):
        with expect_renaming():
            dgseg.predict(model, write_file(tmp_path / "more" / name, make_image(height)), tmp_path / "out")
    assert read_mask_heights(tmp_path / "out") == {"a.png": 30, "a_2.png": 20, "A_3.png": 10}


def test_predict_keeps_output_name_of_moved_or_edited_image(tmp_path, model):
    out = tmp_path / "out"
    write_file(tmp_path / "first/a.png", make_image(30))
    write_file(tmp_path / "second/a.png", make_image(20))
    dgseg.predict(model, tmp_path / "first", out)
    with expect_renaming():
        dgseg.predict(model, tmp_path / "second", out)
    moved, out = (tmp_path / "second").rename(tmp_path / "moved"), out.rename(tmp_path / "results")
    assert find_predicted_masks(out, [moved / "a.png"]) == {moved / "a.png": out / "masks/a_2.png"}
    dgseg.predict(model, moved, out)
    dgseg.predict(model, write_file(moved / "a.png", make_image(10)), out)
    assert read_mask_heights(out) == {"a.png": 30, "a_2.png": 10}
    (out / "summary.csv").unlink()  # the overlays identify their inputs too
    with expect_renaming():
        assert dgseg.predict(model, moved, out, overwrite=True) == [out / "masks/a_2.png"]


def test_predict_renames_colliding_videos_and_stacks(tmp_path, model):
    out = tmp_path / "out"
    for day, count in (("monday", 3), ("tuesday", 2)):
        make_video(tmp_path / day / "a.mp4", range(0, 40 * count, 40))
        pages = [Image.fromarray(make_image(20))] * count
        pages[0].save(tmp_path / day / "a.tif", save_all=True, append_images=pages[1:])
    write_file(tmp_path / "monday/a.frames/000000.png", make_image(10))
    dgseg.predict(model, tmp_path / "monday", out, frame_masks=True)
    with expect_renaming():
        dgseg.predict(model, tmp_path / "tuesday", out, frame_masks=True)
    dgseg.predict(model, [tmp_path / "tuesday", tmp_path / "monday"], out, frame_masks=True)
    file_counts = {path.name: len(list_files(path)) for path in (out / "masks").iterdir()}
    assert file_counts == {"a.frames": 3, "a.pages": 3, "a_2.frames": 2, "a_2.pages": 2, "a_frames": 1}
    assert len(set(read_rows(out, "file"))) == len(read_rows(out, "file")) == 13
    assert ("tuesday/a.mp4#000001", "masks/a_2.frames/000001.png") in read_rows(out, "file", "output")


def test_summary_records_weights_and_options(tmp_path, model_paths, model, other_model, recwarn):
    out = tmp_path / "out"
    for name, model_argument in zip("abcde", [*model_paths, model_paths[0], model, other_model], strict=True):
        options = {"size": "64x48", "flip": True} if name == "c" else {}
        dgseg.predict(
            model_argument,
            write_file(tmp_path / f"{name}.png", make_image(30)),
            out,
            precision="fp32",
            **options,
        )
    names, digests = zip(*(cell.split() for (cell,) in read_rows(out, "model")), strict=True)
    assert names == ("model.safetensors",) * 3 + ("Predictor",) * 2
    assert digests[0] == digests[2] == digests[3] != digests[1] == digests[4]
    assert read_rows(out, "options")[1:3] == [("native; fp32",), ("64x48; fp32; flip",)]
    warning_text = " ".join(str(warning.message) for warning in recwarn)
    assert "rows of 2 models" in warning_text and "rows of 3 models" not in warning_text


@pytest.mark.parametrize("input_type", ["image", "stack", "video"])
@pytest.mark.parametrize("change", ["model", "flip"])
def test_predict_keeps_results_of_other_origin(tmp_path, model_paths, model, other_model, input_type, change):
    path, out = tmp_path / ("a.mp4" if input_type == "video" else "a.tif"), tmp_path / "out"
    if input_type == "video":
        make_video(path, [0, 40])
    else:
        page = Image.fromarray(make_image(30))
        page.save(path, save_all=True, append_images=[page] if input_type == "stack" else [])
    dgseg.predict(model, path, out)
    dgseg.predict(
        model_paths[0], path, out, device="cpu", precision="fp32"
    )  # same weights under another name
    first_results = snapshot_files(out)
    second_model = other_model if change == "model" else dgseg.load(model, flip=True)
    with pytest.raises(dgseg.DgsegError, match=f"{change}.*overwrite=True"):
        dgseg.predict(second_model, path, out)
    assert snapshot_files(out) == first_results
    dgseg.predict(second_model, path, out, overwrite=True)
    dgseg.predict(second_model, path, tmp_path / "expected")
    assert read_rows(out, "trust", "model", "options") == read_rows(
        tmp_path / "expected", "trust", "model", "options"
    )


def test_predict_keeps_masks_of_other_bit_depth(tmp_path, model):
    path = write_file(tmp_path / "a.png", make_image(30)[..., 0].astype(np.uint16) * 16)
    dgseg.predict(model, path, tmp_path / "out", bit_depth=12)
    dgseg.predict(model, path, tmp_path / "out", bit_depth=12)
    with pytest.raises(dgseg.DgsegError, match="bit depth 12, not 16"):
        dgseg.predict(model, path, tmp_path / "out", bit_depth=16)


@pytest.mark.parametrize("summary_records_encoding", [True, False])
def test_predict_keeps_masks_of_other_encoding(tmp_path, summary_records_encoding):
    save_model(make_model(classes=["road", "car"]), model := tmp_path / "model.safetensors")
    path, out = write_file(tmp_path / "a.png", make_image(30)), tmp_path / "out"
    dgseg.predict(model, path, out, encoding="cityscapes")
    if not summary_records_encoding:  # as in release 0.8.0
        write_file(out / "summary.csv", (out / "summary.csv").read_text().replace("; cityscapes ids", ""))
    with pytest.raises(dgseg.DgsegError, match="cityscapes ids"):
        dgseg.predict(model, path, out)
    dgseg.predict(model, path, out, encoding="cityscapes")


def test_predict_checks_frame_masks_only_when_replacing_them(tmp_path, model, other_model):
    make_video(clip := tmp_path / "a.mp4", [0, 40])
    dgseg.predict(model, clip, out := tmp_path / "out", frame_masks=True)
    dgseg.predict(other_model, clip, out, overwrite=True)
    dgseg.predict(other_model, clip, out)
    with pytest.raises(dgseg.DgsegError, match=r"a\.frames/00000"):
        dgseg.predict(other_model, clip, out, frame_masks=True)


def test_predict_extends_directory_of_earlier_release(tmp_path, model):
    stored = shutil.copytree(Path(__file__).with_name("last_release"), tmp_path / "stored")
    out, columns = stored / "out", ("file", "trust", "output")
    earlier, before = read_rows(out, *columns), snapshot_files(out)
    del before[out / "summary.csv"]
    shutil.copy(stored / "in/=b.png", write_file(tmp_path / "new/a.png", make_image(30)))  # of the same size
    make_video(tmp_path / "new/clip.mp4", [0])
    with expect_renaming():
        dgseg.predict(model, tmp_path / "new", out, frame_masks=True)
    assert before.items() <= snapshot_files(out).items()
    assert len(earlier) == 7 and {(*row, "unknown") for row in earlier} < set(
        read_rows(out, *columns, "model")
    )
    assert len(read_rows(out, "file")) == 10

    inputs = [*sorted(stored.glob("in/*.png")), stored / "ids"]
    with pytest.raises(dgseg.DgsegError, match=r"4 input.*summary\.csv does not record"):
        dgseg.predict(model, inputs, out)
    masks = dgseg.predict(model, inputs, out, overwrite=True)
    assert [mask.name for mask in masks] == ["=b.png", "a.png", "deep.png", "c.png"]
    assert [name for name, model_name in read_rows(out, "file", "model") if model_name == "unknown"] == [
        "clip.mp4"
    ] * 3


class CallbackProgress(Progress):
    """Calls `action` once, after `frame_count` images or frames are predicted."""

    def __init__(self, frame_count, action):
        self.remaining_count, self.action = frame_count, action

    @contextmanager
    def task(self, title, total, done=0):
        def advance(status):
            if title.startswith("Predicting"):
                self.remaining_count -= 1
            if self.remaining_count == 0:
                self.action()

        yield advance


def test_concurrent_predict_keeps_reserved_names_and_staged_files(tmp_path, model, other_model):
    out = tmp_path / "out"
    make_video(tmp_path / "first/a.mp4", range(0, 400, 40))
    make_video(tmp_path / "second/a.mp4", [0])

    def run_second_process():
        with expect_renaming():
            dgseg.predict(other_model, tmp_path / "second", out, frame_masks=True)

    dgseg.predict(
        model, tmp_path / "first", out, frame_masks=True, progress=CallbackProgress(2, run_second_process)
    )
    masks = [*(f"masks/a.frames/{index:06}.png" for index in range(10)), "masks/a_2.frames/000000.png"]
    assert list_files(out) == [*masks, "overlays/a.mp4", "overlays/a_2.mp4", "summary.csv"]
    assert [output for (output,) in read_rows(out, "output")] == list_files(out)[:-1]


def test_concurrent_predict_on_same_inputs_keeps_rows_consistent(tmp_path, model, other_model):
    inputs, out = tmp_path / "in", tmp_path / "out"
    for height in range(30, 40):
        write_file(inputs / f"{height}.png", make_image(height))

    def run_second_process():
        with pytest.raises(dgseg.DgsegError, match="results of 10 input"):  # most are only reserved
            dgseg.predict(other_model, inputs, out)
        dgseg.predict(other_model, inputs, out, overwrite=True)

    dgseg.predict(model, inputs, out, progress=CallbackProgress(2, run_second_process))
    assert len(read_rows(out, "model")) == 10 and len(set(read_rows(out, "model"))) == 2
    assert_rows_match_masks(out, inputs, model, other_model)


def test_keyboard_interrupt_keeps_earlier_video_results(tmp_path, model, other_model):
    make_video(clip := tmp_path / "a.mp4", range(0, 400, 40))
    dgseg.predict(model, clip, out := tmp_path / "out", frame_masks=True, confidence=True)
    before = snapshot_files(out)
    with pytest.raises(KeyboardInterrupt):
        progress = CallbackProgress(3, lambda: signal.default_int_handler(signal.SIGINT, None))
        dgseg.predict(other_model, clip, out, frame_masks=True, overwrite=True, progress=progress)
    assert snapshot_files(out) == before


def test_predict_completes_commit_of_killed_process(tmp_path, model, other_model, monkeypatch):
    """A copy of the directory equals what a kill at that moment leaves: the same files, and no lock."""
    out, move, copies = tmp_path / "out", shutil.move, []
    make_video(clip := tmp_path / "a.mp4", [0, 40, 80])
    dgseg.predict(model, clip, out, frame_masks=True)
    earlier = snapshot_files(out)

    def snapshot_and_move(*arguments):
        copies.append(shutil.copytree(out, tmp_path / f"killed-{len(copies)}"))
        return arguments and move(*arguments)

    make_video(clip, [0, 40])
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", snapshot_and_move)
        dgseg.predict(
            other_model,
            clip,
            out,
            frame_masks=True,
            overwrite=True,
            progress=CallbackProgress(1, snapshot_and_move),
        )
    assert len(copies) == 4
    for copy, expected in zip(copies, [earlier] + [snapshot_files(out)] * 3, strict=True):
        dgseg.predict(model, write_file(tmp_path / "z.png", make_image(30)), copy)
        (copy / "masks/z.png").unlink()
        (copy / "overlays/z.jpg").unlink()
        lines = (copy / "summary.csv").read_bytes().splitlines(keepends=True)
        (copy / "summary.csv").write_bytes(b"".join(line for line in lines if not line.startswith(b"z.png")))
        assert {
            out / path.relative_to(copy): content for path, content in snapshot_files(copy).items()
        } == expected


def test_failed_commit_does_not_block_later_calls(tmp_path, model):
    write_file(tmp_path / "in/sub/a.png", make_image(30))
    write_file(tmp_path / "out/overlays/sub", "a file instead of a directory")
    with pytest.raises(OSError, match="sub"):
        dgseg.predict(model, tmp_path / "in", tmp_path / "out")
    dgseg.predict(model, tmp_path / "in/sub", tmp_path / "out")
    assert_rows_match_masks(tmp_path / "out", tmp_path / "in/sub", model)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows lacks these signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_leaves_rows_that_match_masks(tmp_path, model_paths, model, name):
    inputs, out, signal_number = tmp_path / "in", tmp_path / "out", getattr(signal, name)
    for index in range(400):
        write_file(inputs / f"{index:03}.png", make_image(20 + index % 20))
    command = [
        sys.executable,
        "-m",
        "dgseg",
        "predict",
        model_paths[0],
        inputs,
        "--out",
        out,
        "--device",
        "cpu",
    ]
    with subprocess.Popen(
        [*command, "--precision", "fp32"], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as child:
        while child.poll() is None and not (out / "masks/004.png").exists():
            time.sleep(0.01)
        child.send_signal(signal_number)
    assert child.returncode == (-signal_number if name == "SIGKILL" else 128 + signal_number)
    if name == "SIGKILL":
        dgseg.predict(model, inputs / "399.png", out)
    assert 5 <= len(read_rows(out, "file")) < 400
    assert_rows_match_masks(out, inputs, model)


def test_score_matches_masks_to_their_dataset(tmp_path, revt_run, source, target):
    dgseg.predict(revt_run, source / "images", tmp_path, precision="fp32")
    with expect_renaming():
        dgseg.predict(revt_run, target / "images", tmp_path, precision="fp32")
    for data in (source, target):
        (actual,), (expected,) = (
            dgseg.score(tmp_path, data)["results"],
            dgseg.evaluate(revt_run, data)["results"],
        )
        assert actual["iou"] == pytest.approx(expected["iou"], abs=0.01)


def test_predict_warns_of_two_models_in_one_summary(tmp_path, revt_run, target):
    dgseg.predict(revt_run, target / "images/0.png", tmp_path)
    with pytest.warns(dgseg.DgsegWarning, match="has rows of 2 models"):
        dgseg.predict(revt_run / "members/1", target / "images/1.png", tmp_path)
