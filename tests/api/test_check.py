import json
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, make_dataset, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset, open_datasets


@pytest.fixture
def dataset_root(tmp_path):
    return make_dataset(tmp_path / "set", count=8)


def test_check_counts_match_masks(dataset_root, capsys):
    write_file(dataset_root / "classes.txt", "\n".join([*CLASSES, "never"]))
    write_file(dataset_root / "images/__MACOSX/0.png", "")
    write_file(dataset_root / "labels/.DS_Store", "")
    counts = np.bincount(
        np.ravel([Image.open(file) for file in dataset_root.glob("labels/*.png")]), minlength=4
    )
    assert run_cli("check", dataset_root, "--json") == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result["pixels"].items()) == list(zip([*CLASSES, "never"], counts, strict=True))
    assert (result["kind"], result["images"], result["problems"]) == ("folder", 8, [])
    assert result["images_per_class"] == {"ground": 8, "box": 8, "bar": 8, "never": 0}
    assert result["notes"] == ["No pixel has the class(es) never."]
    assert run_cli("check", dataset_root) == 0
    assert f"{counts[0]:,}" in capsys.readouterr().out


@pytest.mark.parametrize(("row_count", "notes"), [(6, []), (24, ["50% of the pixels are ignored"])])
def test_check_notes_large_ignored_fraction(dataset_root, row_count, notes):
    for file in dataset_root.glob("labels/*.png"):
        label = np.tile(np.arange(64, dtype=np.uint8) % 3, (48, 1))
        label[:row_count] = 255
        write_file(file, label)
    (result,) = dgseg.check(dataset_root)["results"]
    assert [note.partition(".")[0] for note in result["notes"]] == notes


def test_check_reports_every_problem_by_file(dataset_root, tmp_path, capsys):
    (dataset_root / "labels/0.png").unlink()
    (dataset_root / "images/1.png").unlink()
    (dataset_root / "images/2.png").write_bytes((dataset_root / "images/2.png").read_bytes()[:200])
    write_file(dataset_root / "labels/2.png", np.full((48, 64), 9, np.uint8))
    write_file(dataset_root / "labels/3.png", np.zeros((4, 4), np.uint8))
    write_file(dataset_root / "images/4.jpg", np.zeros((48, 64), np.uint8))
    (dataset_root / "labels/5.png").unlink()
    (dataset_root / "labels/5.png").symlink_to("gone.png")
    assert "8 problem(s)" in run_cli("check", dataset_root, tmp_path / "nowhere", "--json")
    result, missing_result = json.loads(capsys.readouterr().out)["results"]
    assert sorted(
        Path(problem["file"]).relative_to(dataset_root).as_posix() for problem in result["problems"]
    ) == [
        *("images/0.png", "images/2.png", "images/4.png"),
        *("labels/1.png", "labels/2.png", "labels/3.png", "labels/5.png"),
    ]
    assert (result["images"], tuple(result["pixels"]), missing_result["kind"]) == (2, CLASSES, None)


def test_commands_reject_masks_of_0_and_255(tmp_path, revt_run):
    data = make_dataset(tmp_path, classes=("ground", "box"))
    for file in data.glob("labels/*.png"):
        write_file(file, np.where(np.asarray(Image.open(file)), 255, 0).astype(np.uint8))
    for command in (("check", data, "--json"), ("eval", revt_run, data), ("score", data / "labels", data)):
        assert "0/255" in run_cli(*command)


@pytest.mark.parametrize(("first", "second"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_check_reports_duplicate_across_splits(tmp_path, first, second):
    write_file(tmp_path / "classes.txt", "low\nhigh")
    for value, name in enumerate(["train/a", "val/a", "test/a", f"{second}/copy"]):
        write_file(tmp_path / f"images/{name}.bmp", np.full((1, 2), value, np.uint8))
        write_file(tmp_path / f"labels/{name}.png", np.uint8([[0, 1]]))
    assert dgseg.check(tmp_path)["results"][0]["problems"] == []
    original, duplicate = tmp_path / f"images/{first}/a.bmp", tmp_path / f"images/{second}/copy.bmp"
    write_file(duplicate, Image.open(original).convert("RGB"))
    (problem,) = dgseg.check(tmp_path)["results"][0]["problems"]
    assert f"{duplicate} equals {original}" in problem["message"]


def write_negatives(root, ignored_row_count=0):
    make_dataset(root, seed=5)
    for file in root.glob("labels/*.png"):
        label = np.zeros((48, 64), np.uint8)
        label[:ignored_row_count] = 255
        write_file(file, label)
    return root


def get_messages(*datasets):
    return [
        problem["message"] for result in dgseg.check(datasets)["results"] for problem in result["problems"]
    ]


def test_check_accepts_negatives_only_with_another_dataset(dataset_root, tmp_path):
    negatives = write_negatives(tmp_path / "negatives")
    assert get_messages(dataset_root, negatives) == []
    (message,) = get_messages(negatives)
    assert "only the class 'ground'" in message and "255" not in message


def test_check_accepts_negatives_with_255_only_if_declared(dataset_root, tmp_path):
    negatives = write_negatives(tmp_path / "negatives", ignored_row_count=4)
    (message,) = get_messages(dataset_root, negatives)
    assert "0/255" in message and "ignore = 255" in message
    write_file(negatives / "dataset.toml", "ignore = 255")
    assert get_messages(dataset_root, negatives) == []


@pytest.mark.slow
def test_trainer_accepts_source_of_negatives(dataset_root, tmp_path):
    negatives = write_negatives(tmp_path / "negatives")
    overrides = {"encoder.name": "test_vit", "encoder.weights": "random", "head.width": 16, "tuning.rank": 2}
    recipe = dgseg.Recipe.named("fast", overrides | {"augment.crop": 48, "batch_size": 2, "workers": 0})
    trainer = dgseg.Trainer(recipe, [negatives, dataset_root], device="cpu", precision="fp32")
    assert [np.count_nonzero(source.stats.pixel_counts) for source in trainer.plan.data.sources] == [1, 3]
    assert all(parameter.isfinite().all() for parameter in trainer.fit(steps=2).network.parameters())
    with pytest.raises(DgsegError, match="only the class 'ground'"):
        dgseg.Trainer(recipe, [negatives], device="cpu")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize(("subdirectory", "bit_depth"), [("images", 8), ("labels", 16)])
def test_check_rejects_huge_image_from_header(dataset_root, subdirectory, bit_depth):
    file = dataset_root / subdirectory / "0.png"
    content = file.read_bytes()
    header = b"IHDR" + struct.pack(">IIBBBBB", 15_000, 14_000, bit_depth, 2, 0, 0, 0)
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    script = (
        "import resource, dgseg.api.check, dgseg.cli, PIL.Image; PIL.Image.MAX_IMAGE_PIXELS = None;"
        "used = int(open('/proc/self/statm').read().split()[5]) * resource.getpagesize();"
        "resource.setrlimit(resource.RLIMIT_DATA, (used + 400 * 2**20,) * 2); dgseg.cli.main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, "check", dataset_root], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert f"{file} is too large: the limit is 202 megapixels" in process.stdout


def test_check_accepts_opened_dataset(dataset_root):
    dataset = open_dataset(dataset_root)
    holder = SimpleNamespace(dataset=dataset)
    assert open_dataset(holder) is dataset
    assert open_datasets([holder, dataset]) == [dataset]
    assert dgseg.check(holder) == dgseg.check(dataset_root)


def test_check_reports_bit_depth(dataset_root, capsys):
    assert dgseg.check(dataset_root)["results"][0]["bit_depth"] is None
    write_file(dataset_root / "images/0.png", np.full((48, 64), 4000, np.uint16))
    assert run_cli("check", dataset_root) == 0
    assert "split all, 12 bits)" in capsys.readouterr().out
