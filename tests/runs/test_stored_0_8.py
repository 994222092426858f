"""Adaptations, distillations, pick directories and hub exports of release 0.8.0 open and resume.

The archive was written by that release, and must never be regenerated. The interrupted runs have a checkpoint
after step 2 of 4. `expected.safetensors` has the logits of the same runs without interruption, and the labels
that 0.8.0 read from each pick directory. Most channels are zero, so that the archive compresses well.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import CLASSES, have_same_weights, read_labels, run_before_step

import dgseg
from dgseg.runs.directory import RunDirectory

ARCHIVE = Path(__file__).parents[1] / "stored/release-0.8.0.tar.xz"
CPU = {"device": "cpu", "precision": "fp32"}
RESUME_TOLERANCE = 0.04
"""The gradient of a bias before BatchNorm is only rounding error, which Adam turns into full-size updates.

That moves the logits by about 0.007. Losing the optimiser's state would move them by 0.28 or more.
"""
pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return load_file("expected.safetensors")


@torch.no_grad()
def assert_logits_match(model, expected, name, atol=2e-3):
    logits = dgseg.load(model, "cpu").network(expected["images"])
    torch.testing.assert_close(logits, expected[name], rtol=1e-3, atol=atol)


def run_adaptation(run_directory, **options):
    options |= {"source": "source", "unlabelled": "unlabelled", "steps": 4}
    return dgseg.adapt("initial.safetensors", run_directory, **options, **CPU)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


@pytest.mark.parametrize("model", ["adapted", "hub"])
def test_load_restores_weights_and_provenance(expected, model):
    assert_logits_match(model, expected, "adapted")
    predictor = dgseg.load(model, "cpu")
    assert predictor.classes == CLASSES
    assert [(data.name, data.pictures, data.labelled) for data in predictor.provenance.target] == [
        ("unlabelled", 3, False)
    ]
    (result,) = dgseg.evaluate(model, "source", device="cpu")["results"]
    assert result["training_overlap"]["labelled"] == 4


@pytest.mark.slow
def test_finished_adaptation_keeps_model_scores_and_findings(expected, monkeypatch):
    (stored,) = read_json("adapted/results.json")["results"]
    findings = RunDirectory(Path("adapted")).load_findings().model_dump(mode="json", exclude_unset=True)
    assert findings == read_json("adapted/findings.json")
    trained_steps = run_before_step(monkeypatch, 0, lambda: None)
    (result,) = run_adaptation("adapted", eval="target")["results"]
    assert trained_steps == []
    assert result["iou"] == pytest.approx(stored["iou"], abs=0.1)
    assert result["against"]["score"] == pytest.approx(stored["against"]["score"], abs=0.1)
    assert have_same_weights("adapted/model.safetensors", "hub/model.safetensors")
    assert 'id="change"' in Path("adapted/report.html").read_text("utf-8")


@pytest.mark.slow
def test_interrupted_adaptation_resumes(expected, monkeypatch):
    trained_steps = run_before_step(monkeypatch, 0, lambda: None)
    run_adaptation("adapted-interrupted")
    assert trained_steps == [2, 3]
    assert_logits_match("adapted-interrupted", expected, "adapted", RESUME_TOLERANCE)


@pytest.mark.slow
def test_interrupted_distillation_resumes(expected, monkeypatch):
    trained_steps = run_before_step(monkeypatch, 0, lambda: None)
    run_directory = "distilled-interrupted"
    dgseg.train(f"{run_directory}/recipe.toml", "source", run_directory, unlabelled="unlabelled", **CPU)
    assert trained_steps == [2, 3]
    assert_logits_match(run_directory, expected, "distilled", RESUME_TOLERANCE)


@pytest.mark.parametrize("directory", ["pick-labelme", "pick-cvat", "pick-coco"])
def test_pick_directory_keeps_prelabels_and_accepts_another_round(expected, directory):
    def count_unchanged_prelabels():
        return dgseg.evaluate("adapted", directory, device="cpu")["results"][0]["unchanged_prelabels"]

    labels = read_labels(directory, "train")
    assert np.array_equal(list(labels.values()), expected[directory])
    assert count_unchanged_prelabels() == 2

    (added,) = dgseg.pick("adapted", "unlabelled", directory, count=1, **CPU)
    assert added.file == "2.png"
    assert read_labels(directory, "train").items() >= labels.items()
    assert count_unchanged_prelabels() == 3
    with Path(directory, "picked.csv").open(newline="") as file:
        assert [row["file"] for row in csv.DictReader(file)] == ["1.png", "0.png", "2.png"]


def test_hub_export_is_replaced_without_overwrite():
    assert "| target | 2 | mIoU | 84.1 |" in Path("hub/README.md").read_text("utf-8")
    dgseg.export("initial.safetensors", "hub", format="hub")
    assert have_same_weights("hub/model.safetensors", "initial.safetensors")
    assert "84.1" not in Path("hub/README.md").read_text("utf-8")
