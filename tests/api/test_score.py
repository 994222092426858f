"""`dgseg score`, the class sets and the papers' means."""

import json
import math

import numpy as np
import pytest
from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
from PIL import Image
from support import CLASSES, make_black_image, make_dataset, make_model, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.classes import assign_class_colours
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.modelfile.storage import save_model


def write_cityscapes(root, truths, rng=None):
    files = []
    for index, truth in enumerate(truths):
        image = rng.integers(256, size=(*truth.shape, 3), dtype=np.uint8) if rng else make_black_image(truth)
        write_file(root / f"leftImg8bit/val/ulm/ulm_{index:06}_000019_leftImg8bit.png", image)
        files.append(write_file(root / f"gtFine/val/ulm/ulm_{index:06}_000019_gtFine_labelIds.png", truth))
    return files


def assert_matches_cityscapes_scripts(result, predictions, truths, monkeypatch):
    for key, value in {"evalInstLevelScore": False, "quiet": True, "JSONOutput": False}.items():
        monkeypatch.setattr(official.args, key, value)
    monkeypatch.setattr(official, "writeJSONFile", lambda *_: None)
    scores = official.evaluateImgLists(list(map(str, predictions)), list(map(str, truths)), official.args)
    assert result["miou"] == pytest.approx(100 * scores["averageScoreClasses"], abs=1e-9)
    for name, iou in result["iou"].items():
        expected = scores["classScores"][name]
        assert iou == (None if math.isnan(expected) else pytest.approx(100 * expected, abs=1e-9))


@pytest.mark.parametrize("seed", range(8))
def test_score_matches_cityscapes_scripts(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    ids = rng.permutation([11, 12, 13, 17, *range(19, 29), 31, 32, 33])
    # ids[5:8] are predicted but absent, and the later ones are neither predicted nor present.
    truths = [rng.choice([0, 4, 7, 8, *ids[:5]], (9 + index, 12)).astype(np.uint8) for index in range(3)]
    predictions = [
        np.where(rng.random(truth.shape) < 0.6, truth, rng.choice([1, *ids[2:8]], truth.shape))
        for truth in truths
    ]
    masks = [
        write_file(
            tmp_path / f"masks/ulm_{index:06}_000019_leftImg8bit_pred.png", prediction.astype(np.uint8)
        )
        for index, prediction in enumerate(predictions)
    ]
    files = write_cityscapes(tmp_path / "data", truths)
    (result,) = dgseg.score(tmp_path / "masks", tmp_path / "data", encoding="cityscapes")["results"]
    assert {0, None} <= set(result["iou"].values())
    assert_matches_cityscapes_scripts(result, masks, files, monkeypatch)


def test_evaluate_matches_cityscapes_scripts_on_predicted_ids(tmp_path, monkeypatch, revt_run):
    rng, data, model = np.random.default_rng(0), tmp_path / "data", tmp_path / "model.safetensors"
    files = write_cityscapes(data, rng.integers(34, size=(2, 40, 48), dtype=np.uint8), rng)
    save_model(make_model(classes=CLASSES_19[::-1]), model)
    masks = dgseg.predict(
        model, data / "leftImg8bit/val", tmp_path / "out", encoding="cityscapes", precision="fp32"
    )
    (result,) = dgseg.evaluate(model, data)["results"]
    assert Image.open(masks[0]).mode == "L"
    assert_matches_cityscapes_scripts(result, masks, files, monkeypatch)
    assert dgseg.score(tmp_path / "out", data)["results"][0]["iou"] == result["iou"]
    with pytest.raises(DgsegError, match="no id for the model's 'ground'"):
        dgseg.predict(revt_run, data / "leftImg8bit/val", tmp_path / "other", encoding="cityscapes")


def test_score_reads_class_order_from_mask_metadata(tmp_path, revt_run):
    data = make_dataset(tmp_path / "data", seed=1, classes=CLASSES[::-1])
    dgseg.predict(revt_run, data / "images", tmp_path / "out", precision="fp32")
    assert (
        dgseg.score(tmp_path / "out/masks", data)["results"][0]["iou"]
        == dgseg.evaluate(revt_run, data)["results"][0]["iou"]
    )


def test_score_reads_reordered_and_colour_masks(tmp_path, target, capsys):
    for file in target.glob("labels/*.png"):
        label = np.asarray(Image.open(file))
        write_file(tmp_path / "reversed" / file.name, 2 - label)
        write_file(tmp_path / "colours" / file.name, np.uint8(assign_class_colours(CLASSES))[label])
    order = write_file(tmp_path / "order.txt", "\ufeffbar\r\nbox\r\nGround\r\n\r\n")

    def score_miou(*arguments):
        assert run_cli("score", *arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)["results"][0]["miou"]

    assert (
        score_miou(target / "labels", target)
        == score_miou(tmp_path / "reversed", target, "--classes", order)
        == 100
    )
    assert score_miou(tmp_path / "colours", target, "--encoding", "colours") == 100
    assert score_miou(tmp_path / "reversed", target) == pytest.approx(100 / 3)
    assert "--encoding colours" in run_cli("score", tmp_path / "colours", target)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"no mask for 1 image.*Add 0\.png"),
        ({"0.png": np.zeros((24, 32), np.uint8)}, r"0\.png is 32×24"),
        ({"0.png": np.full((48, 64), 26, np.uint8)}, r"value\(s\) 26.*'encoding'"),
        ({"0.jpg": np.zeros((48, 64), np.uint8)}, r"Add 0\.png"),
        ({"0_pred.png": "", "0_color.png": ""}, "match one image"),
    ],
)
def test_score_rejects_invalid_masks(tmp_path, files, message):
    data = make_dataset(tmp_path / "data", count=1)
    for name, content in {"other.png": "", **files}.items():
        write_file(tmp_path / "masks" / name, content)
    with pytest.raises(DgsegError, match=message):
        dgseg.score(tmp_path / "masks", data)


def test_score_reports_means_over_19_16_and_13_classes(tmp_path, capsys):
    """All 16 SYNTHIA classes are correct except wall, and a stray truck, train and terrain score 0."""
    ids = [7, 8, 11, 13, 17, 19, 20, 21, 23, 24, 25, 26, 28, 32, 33]
    write_cityscapes(tmp_path / "data", [np.uint8([[*ids, 12, 12, 12]])])
    write_file(tmp_path / "masks/ulm_000000_000019.png", np.uint8([[*ids, 22, 27, 31]]))
    arguments = ("score", tmp_path / "masks", tmp_path / "data", "--encoding", "cityscapes")
    assert run_cli(*arguments, "--json") == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["means"] == pytest.approx(
        {"19 classes": 1500 / 19, "16 classes": 1500 / 16, "13 classes": 100}
    )
    assert run_cli(*arguments) == 0
    assert "over 16 classes" in capsys.readouterr().out


def test_score_reports_acdc_conditions_and_pooled_miou(tmp_path):
    for condition, truth, prediction in (("fog", [0, 0, 0, 1], [0, 0, 0, 1]), ("night", [0, 1], [1, 1])):
        write_file(tmp_path / f"rgb_anon/{condition}/val/s/s_frame_1_rgb_anon.png", make_black_image([truth]))
        write_file(tmp_path / f"gt/{condition}/val/s/s_frame_1_gt_labelTrainIds.png", np.uint8([truth]))
        write_file(tmp_path / f"masks/{condition}/val/s/s_frame_1_rgb_anon.png", np.uint8([prediction]))
    (result,) = dgseg.score(tmp_path / "masks", tmp_path)["results"]
    assert {name: scores["miou"] for name, scores in result["conditions"].items()} == {
        "fog": 100,
        "night": 25,
    }
    assert result["miou"] == pytest.approx(100 * (3 / 4 + 2 / 3) / 2)


def test_score_never_uses_mask_of_another_sample(tmp_path):
    correct, incorrect = np.uint8([[0, 1]]), np.uint8([[1, 0]])
    write_file(
        tmp_path / "data/dataset.toml", 'images = "{split}/x"\nlabels = "{split}/y"\nclasses = ["a", "b"]'
    )
    for name in ("valid/x/1.png", "valid/y/1.png", "valid/x/2.png", "valid/y/2.png"):
        write_file(tmp_path / "data" / name, correct)
    for name, mask in {
        "val/1.png": correct,
        "val/1.jpg": incorrect,
        "train/2.png": incorrect,
        "2_night.png": incorrect,
    }.items():
        write_file(tmp_path / "masks" / name, mask)
    with pytest.raises(DgsegError, match=r"Add 2\.png"):
        dgseg.score(tmp_path / "masks", tmp_path / "data")
    write_file(tmp_path / "masks/val/2.png", correct)
    assert dgseg.score(tmp_path / "masks", tmp_path / "data")["results"][0]["miou"] == 100


def test_score_reads_masks_with_label_encoding(tmp_path):
    write_file(tmp_path / "images/a.png", make_black_image([[0, 0]]))
    write_file(tmp_path / "labels/a.png", np.uint8([[0, 255]]))
    write_file(tmp_path / "dataset.toml", "[classes]\nwall = 0\ncrack = 255")
    with pytest.raises(DgsegError, match="encoding='labels'"):
        dgseg.score(tmp_path / "labels", tmp_path)
    assert dgseg.score(tmp_path / "labels", tmp_path, encoding="labels")["results"][0]["miou"] == 100


def test_score_rejects_train_ids_as_cityscapes_ids(tmp_path):
    write_cityscapes(tmp_path, [np.uint8([[7, 11, 23]])])
    write_file(tmp_path / "masks/ulm_000000_000019.png", np.uint8([[0, 2, 10]]))
    with pytest.raises(DgsegError, match="holds train ids"):
        dgseg.score(tmp_path / "masks", tmp_path, encoding="cityscapes")
    assert dgseg.score(tmp_path / "masks", tmp_path)["results"][0]["miou"] == 100


@pytest.mark.parametrize("reordered", ["labels", "masks"])
def test_score_rejects_inconsistent_palettes(tmp_path, reordered):
    truth, colours = np.uint8([[0, 1, 2, 2]]), np.uint8([[0, 0, 0], [250, 0, 0], [0, 0, 250]])
    write_file(tmp_path / "classes.txt", "ground\nred\nblue\n")
    for name in "ab":
        write_file(tmp_path / f"images/{name}.png", np.zeros((1, 4, 3), np.uint8))
        for directory in ("labels", "masks"):
            order = [2, 0, 1] if (name, directory) == ("b", reordered) else [0, 1, 2]
            mask = Image.fromarray(np.argsort(order).astype(np.uint8)[truth])
            mask.putpalette(colours[order].tobytes())
            write_file(tmp_path / f"{directory}/{name}.png", mask)
    with pytest.raises(DgsegError, match=rf"palettes of .*{reordered}.a\.png and .*b\.png disagree"):
        dgseg.score(tmp_path / "masks", tmp_path)


def test_score_reports_foreground_iou_and_dice(tmp_path, capsys):
    truth, mask = np.zeros((2, 10, 10), np.uint8)
    truth[:4], mask[1:6] = 1, 1  # 30 shared pixels, of 40 and 50
    for classes, values in (("intact\ncrack", np.uint8([0, 1])), ("crack\nother", np.uint8([1, 0]))):
        write_file(tmp_path / "data/images/a.png", make_black_image(truth))
        write_file(tmp_path / "data/labels/a.png", values[truth])
        write_file(tmp_path / "data/classes.txt", classes)
        write_file(tmp_path / "masks/a.png", values[mask])
        (result,) = dgseg.score(tmp_path / "masks", tmp_path / "data")["results"]
        assert result["object"] == {
            "name": "crack",
            "iou": 50,
            "dice": pytest.approx(200 * 30 / 90),
            "iou_interval": None,
        }
        assert run_cli("score", tmp_path / "masks", tmp_path / "data") == 0
        assert capsys.readouterr().out.startswith("data: crack IoU 50.0, Dice 66.7\n")
