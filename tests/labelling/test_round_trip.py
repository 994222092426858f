"""Round trips of pre-labels through the labelling tools, and interrupted rounds."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks
from support import make_model, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.hardware import resolve_hardware
from dgseg.inference.base_runner import Runner
from dgseg.labelling.formats import PRELABEL_WRITERS

CLASSES = ("background", "car", "truck")


class ChannelRunner(Runner):
    """Predicts the index of the brightest channel."""

    runtime = "channels"

    def __call__(self, images):
        return 8 * torch.as_tensor(images)


def draw_mask(index):
    """A car of 8×8 pixels, and a truck that is one pixel wide."""
    mask = np.zeros((48, 64), np.uint8)
    mask[10:18, 10:18], mask[30 + index, 5:60] = 1, 2
    return mask


@pytest.fixture
def root(tmp_path):
    return tmp_path / "picked"


@pytest.fixture
def pick(tmp_path, root):
    config = make_model("test_resnet", classes=CLASSES).config
    predictor = dgseg.Predictor(ChannelRunner(resolve_hardware("cpu", "fp32")), config)

    def pick_frames(label_format, indices):
        images = {index: 255 * np.eye(3, dtype=np.uint8)[draw_mask(index)] for index in indices}
        paths = [write_file(tmp_path / f"frames/{index}.png", image) for index, image in images.items()]
        return dgseg.pick(predictor, paths, root, count=len(paths), format=label_format)

    return pick_frames


def read_labels(root, split="train"):
    dataset = open_dataset(root, split)
    assert dataset.classes == CLASSES
    return {int(pair.name): dataset.read_label(pair) for pair in dataset.pairs}


def assert_labels(root, expected):
    np.testing.assert_equal(read_labels(root), expected)


def get_unchanged(root):
    return compute_dataset_stats(open_dataset(root, "train")).unchanged_prelabels


def unpack_cvat_export(root, subset, labels):
    """Write the files of Datumaro's `voc_segmentation` exporter. A frame without shapes has no mask."""
    colours = np.uint8([[0, 0, 0], [250, 50, 83], [51, 221, 255]])
    rows = (f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(CLASSES, colours, strict=True))
    write_file(root / "labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(rows))
    for index, label in labels.items():
        for directory in ("SegmentationClass", "SegmentationObject") if label.any() else ():
            write_file(root / directory / f"{index}.png", colours[label])
    write_file(root / f"ImageSets/Segmentation/{subset}.txt", "".join(f"{index}\n" for index in labels))


def read_cvat_upload(root):
    labels = {}
    for image in ElementTree.parse(root / "upload/annotations.xml").iter("image"):
        label = np.zeros((int(image.get("height")), int(image.get("width"))), np.uint8)
        for mask in image:
            left, top, width, height = (int(mask.get(key)) for key in ("left", "top", "width", "height"))
            run_lengths = list(map(int, mask.get("rle").split(",")))
            covered = np.repeat(np.arange(len(run_lengths)) % 2, run_lengths).reshape(height, width)
            label[top : top + height, left : left + width][covered > 0] = CLASSES.index(mask.get("label"))
        labels[int(Path(image.get("name")).stem)] = label
    return labels


EMPTY, CORRECTED = np.zeros((48, 64), np.uint8), draw_mask(9)


@pytest.mark.parametrize("subset", ["default", "Train", "batch 1"])
def test_cvat_export_changes_only_its_own_frames(pick, root, subset):
    pick("cvat", range(4))
    unpack_cvat_export(root, subset, {0: CORRECTED // 2, 1: EMPTY})
    expected = {0: CORRECTED // 2, 1: EMPTY, 2: draw_mask(2), 3: draw_mask(3)}
    assert_labels(root, expected)
    assert get_unchanged(root) == ["2", "3"]
    pick("cvat", [4])
    assert_labels(root, expected | {4: draw_mask(4)})
    np.testing.assert_equal(read_cvat_upload(root), expected | {4: draw_mask(4)})


def test_cvat_export_without_any_shapes_clears_prelabels(pick, root):
    pick("cvat", range(2))
    unpack_cvat_export(root, "default", {0: EMPTY, 1: EMPTY})
    assert_labels(root, {0: EMPTY, 1: EMPTY})


def test_cvat_validation_subset_is_held_out(pick, root):
    pick("cvat", range(3))
    unpack_cvat_export(root, "Train", {0: CORRECTED})
    unpack_cvat_export(root, "Validation", {1: CORRECTED})
    assert (list(read_labels(root)), list(read_labels(root, "val"))) == ([0, 2], [1])
    with (root / "dataset.toml").open("a") as settings:
        settings.write('[splits]\ntrain = "ImageSets/Segmentation/Train.txt"\n')
    assert list(read_labels(root)) == [0]


def test_cvat_list_without_export_keeps_prelabels(pick, root):
    pick("cvat", range(2))
    write_file(root / "ImageSets/Segmentation/train.txt", "0\n")
    assert_labels(root, {0: draw_mask(0), 1: draw_mask(1)})


def test_cvat_mask_of_earlier_export_is_rejected(pick, root):
    pick("cvat", range(2))
    unpack_cvat_export(root, "default", {0: CORRECTED, 1: CORRECTED})
    os.utime(root / "SegmentationObject/1.png", (1e9, 1e9))
    unpack_cvat_export(root, "default", {0: CORRECTED, 1: EMPTY})
    with pytest.raises(DgsegError, match=r"1\.png is older than the CVAT export"):
        read_labels(root)


def test_cvat_directory_of_release_0_8_keeps_frames_of_later_rounds(pick, root):
    pick("cvat", range(3))
    shutil.rmtree(root / "upload")
    unpack_cvat_export(root, "default", {0: EMPTY, 1: CORRECTED})
    write_file(root / "ImageSets/Segmentation/default.txt", "0\n1\n2\n")  # that release appended frame 2
    expected = {0: EMPTY, 1: CORRECTED, 2: draw_mask(2)}
    assert_labels(root, expected)
    pick("cvat", [3])
    assert_labels(root, expected | {3: draw_mask(3)})


def encode_mask(mask):
    counts = coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    return {"size": list(mask.shape), "counts": counts}


@pytest.mark.parametrize("has_mask_ids", [True, False])
@pytest.mark.parametrize("is_polygon", [True, False])
def test_coco_correction_covers_smaller_prelabel(pick, root, is_polygon, has_mask_ids):
    pick("coco", [0])
    if not has_mask_ids:
        (root / "annotations/prelabel_masks.txt").unlink()
    path, expected = root / "annotations/instances_default.json", draw_mask(0)
    content, region = json.loads(path.read_text()), np.zeros_like(expected, bool)
    region[5:25, 5:25], expected[5:25, 5:25], expected[6:8, 6:8] = True, 2, 1
    truck = [[5, 5, 25, 5, 25, 25, 5, 25]] if is_polygon else encode_mask(region)
    for category_id, segmentation in ((1, [[6, 6, 8, 6, 8, 8, 6, 8]]), (2, truck)):
        content["annotations"].append(
            {"image_id": 1, "category_id": category_id, "segmentation": segmentation}
        )
    write_file(path, content)
    assert_labels(root, {0: expected})


def test_coco_enlarged_prelabel_covers_unchanged_prelabel(pick, root):
    pick("coco", [0])
    path, expected = root / "annotations/instances_default.json", draw_mask(0)
    content, expected[10:40, 10:18] = json.loads(path.read_text()), 1
    content["annotations"][0]["segmentation"] = encode_mask(expected == 1)
    write_file(path, content)
    assert_labels(root, {0: expected})


def test_coco_subset_export_changes_only_its_own_frames(pick, root):
    pick("coco", range(2))
    content = json.loads((root / "annotations/instances_default.json").read_text())
    write_file(
        root / "annotations/instances_Train.json",
        content | {"images": content["images"][:1], "annotations": []},
    )
    assert_labels(root, {0: EMPTY, 1: draw_mask(1)})


@pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")
@pytest.mark.parametrize("label_format", PRELABEL_WRITERS)
def test_pick_killed_after_any_write_leaves_no_prelabel_without_id(pick, root, monkeypatch, label_format):
    snapshots, replace_file = [], Path.replace

    def replace_and_snapshot(path, target):
        replace_file(path, target)
        if root in target.parents:
            snapshots.append(shutil.copytree(root, root.with_name(f"killed-{len(snapshots)}")))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_snapshot)
        pick(label_format, range(2))
    assert len(snapshots) > 8
    for snapshot in snapshots:
        shutil.rmtree(root)
        snapshot.rename(root)
        pick(label_format, range(3))
        assert get_unchanged(root) == list(map(str, read_labels(root))) != []


@pytest.mark.parametrize("label_format", ["labelme", "cvat"])
def test_prelabel_without_row_counts_as_unchanged(pick, root, label_format):
    pick(label_format, range(2))
    write_file(root / "picked.csv", "file,trust,picture,model,prelabel\n")
    if label_format == "cvat":
        unpack_cvat_export(root, "default", {0: CORRECTED})
    else:
        write_file(
            root / "0.json", json.dumps(json.loads((root / "0.json").read_text()) | {"shapes": []}, indent=2)
        )
    assert get_unchanged(root) == ["1"]


def test_pick_command_does_not_recommend_adapting_an_export(monkeypatch, capsys):
    monkeypatch.setattr(dgseg, "pick", lambda *_, **__: [])
    for model, expected in (("fast.onnx", "MODEL"), ("fast.safetensors", "fast.safetensors")):
        assert run_cli("pick", model, "frames", "--count", 1, "--out", "picked") == 0
        assert f"Then: dgseg adapt {expected} --source" in capsys.readouterr().out
