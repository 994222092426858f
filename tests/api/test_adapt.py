"""`dgseg.adapt`: from picked frames and corrected labels to the paired score difference."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    TINY_CNN_OVERRIDES,
    have_same_weights,
    make_model,
    run_before_step,
    run_cli,
    run_torchrun,
    snapshot_files,
    write_file,
)

import dgseg
from dgseg import DgsegError, Recipe
from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, render_scene
from dgseg.hardware import resolve_hardware
from dgseg.labelling.contours import polygonise_mask
from dgseg.methods.teaching.method import Teaching
from dgseg.modelfile.config import TargetData
from dgseg.recipes.adaptation import build_adaptation_recipe
from dgseg.training.frame_loader import FrameLoader

CPU = {"device": "cpu", "precision": "fp32"}
SMALL = TINY_CNN_OVERRIDES | {"optimizer.lr": 3e-3}
SIZE = (48, 96)
pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")


def write_scenes(root, style, seeds):
    for seed in seeds:
        for part, pixels in zip(("images", "labels"), render_scene(style, seed, SIZE), strict=True):
            write_file(root / part / f"{seed}.png", pixels)
    write_file(root / "classes.txt", "\n".join(SCENE_CLASS_NAMES))


@pytest.fixture(scope="module")
def workspace_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapt")
    for name, style, seeds in (
        ("sim", "day", range(20)),
        ("pool", "dusk", range(20, 28)),
        ("test", "dusk", range(30, 36)),
    ):
        write_scenes(root / name, style, seeds)
    recipe = Recipe.named("realtime", SMALL | {"steps": 100, "members.presets": [2]})
    dgseg.train(recipe, root / "sim", root / "start", **CPU)
    return root


@pytest.fixture
def workspace(workspace_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace_template, tmp_path / "workspace"))
    return tmp_path / "workspace"


def test_adapt_on_picked_and_corrected_frames_improves_paired_score(workspace, capsys):
    start = snapshot_files(workspace / "start")
    assert run_cli("pick", "start", "pool/images", "--count", 4, "--out", "to-label") == 0
    *corrected, untouched = sorted((workspace / "to-label").glob("*.json"))
    for file in corrected:
        polygons = polygonise_mask(render_scene("dusk", int(file.stem), SIZE)[1], None)
        shapes = [{"label": SCENE_CLASS_NAMES[index], "points": vertices} for index, vertices in polygons]
        write_file(file, json.loads(file.read_text()) | {"shapes": shapes})
    data = ["--source", "sim", "--source", "to-label", "--unlabelled", "pool/images", "--eval", "test"]
    capsys.readouterr()
    assert run_cli("adapt", "start", *data, "--out", "adapted", "--json") == 0
    out, err = capsys.readouterr()
    assert f"1 of 4 labels are unedited model predictions: {untouched.stem}." in " ".join(err.split())
    (stored,) = json.loads(out)["results"]
    assert stored["target_seen"] == "labels"
    assert stored["target_data"] == [
        "8 unlabelled image(s) from images",
        "4 labelled image(s) from to-label",
    ]
    assert dgseg.info("adapted")["history"]["trainings"][0]["steps"] == 40
    assert snapshot_files(workspace / "start") == start

    after, before = dgseg.evaluate("adapted", "test", against="start")["results"]
    assert after["against"] == stored["against"] | {"model": "start"}
    assert after["against"]["difference"] == pytest.approx(after["miou"] - before["miou"])
    assert (
        0 < after["against"]["interval"][0] < after["against"]["difference"] < after["against"]["interval"][1]
    )
    assert run_cli("eval", "adapted", "test", "--against", "start") == 0
    out = capsys.readouterr().out
    assert "mIoU against start (" in out and "does not measure generalization" in out
    page = (workspace / "adapted/report.html").read_text()
    assert 'id="change"' in page and 'id="low-trust"' in page and 'alt="before"' in page
    assert dgseg.evaluate("start", "to-label")["results"][0]["unchanged_prelabels"] == 1
    again = dgseg.pick("adapted", "pool/images", "second-round", count=8)
    assert sorted(row.file for row in again) == sorted(
        {f"{n}.png" for n in range(20, 28)} - {f"{path.stem}.png" for path in (*corrected, untouched)}
    )

    for flag in (["--no-pictures"], []):  # a resume does not add the images back
        assert run_cli("adapt", "start", *data, "--out", "adapted", *flag) == 0
        assert (
            "/9j/" not in (workspace / "adapted/report.html").read_text()
        )  # the JPEG magic number in base64
        assert '"picture"' not in (workspace / "adapted/findings.json").read_text()

    baseline = Recipe.named("realtime", SMALL | {"steps": 1})
    distilled = baseline.changed({"teacher": "adapted", "teacher_pictures": 2})
    table = dgseg.compare(
        {"baseline": baseline, "distilled": distilled}, "sim", "table", eval="test", seeds=1
    )
    assert [row["target_seen"] for row in table["rows"]] == ["nothing", "labels"]
    assert "4 labelled image(s) from to-label" in (workspace / "table/comparison.csv").read_text()


@pytest.mark.parametrize("teacher", ["initial", "average"])
def test_adapt_resumes_exactly_and_excludes_holdout_images(workspace, monkeypatch, teacher):
    def run(out):
        overrides = {"checkpoint_every": 2, "batch_size": 20, "optimizer": {"lr": 1e-4, "head_lr": 1e-3}}
        overrides["self_teacher"] = teacher
        dgseg.adapt("start", out, source="sim", unlabelled="pool/images", steps=4, set=overrides, **CPU)

    read, used = FrameLoader.read, set()
    monkeypatch.setattr(
        FrameLoader,
        "read",
        lambda self, stats, index: used.add(stats.dataset.pairs[index].name) or read(self, stats, index),
    )
    run("uninterrupted")
    assert len(used) == 19
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        run_before_step(patch, 3, lambda: 1 / 0)
        run("resumed")
    run("resumed")
    assert have_same_weights("uninterrupted/model.safetensors", "resumed/model.safetensors")
    assert not have_same_weights("uninterrupted/model.safetensors", "start/model.safetensors")


@pytest.mark.parametrize(
    ("source", "symptom"), [((), "'road' covers 100.0%"), ("sim", "held-out source images fell")]
)
def test_adapt_stops_on_collapse_without_model(workspace, monkeypatch, source, symptom):
    monkeypatch.setattr(
        Teaching, "_filter_by_confidence", lambda self, pseudo, valid: torch.full_like(pseudo.labels, 2)
    )
    overrides = {"optimizer.head_lr": 0.3, "methods.teaching": {"share": 1, "paste": 0}}
    start = dgseg.load("start")
    start.config = start.config.with_provenance(
        target=(TargetData(name="earlier", pictures=1, labelled=True),)
    )
    options = {"source": source, "unlabelled": "pool/images", "steps": 12, **CPU}
    with pytest.raises(DgsegError, match=f"has collapsed by step 12: .*{symptom}"):
        dgseg.adapt(start, "collapsed", set=overrides, **options)
    assert not (workspace / "collapsed/model.safetensors").exists()
    dgseg.adapt(start, "collapsed", set=overrides | {"watch": False}, **options)
    assert (workspace / "collapsed/model.safetensors").exists()


def test_adapt_with_labels_only_keeps_classes_and_resize_rule(workspace):
    write_file(workspace / "few/classes.txt", "road\nsky")
    image, label = render_scene("dusk", 40, (96, 192))
    write_file(workspace / "few/images/a.png", image)
    write_file(
        workspace / "few/labels/a.png", np.select([label == 2, label == 0], [0, 1], 255).astype(np.uint8)
    )
    dgseg.adapt(dgseg.load("start"), "adapted", source="few", steps=1, **CPU)
    new, old = (dgseg.load(run).config for run in ("adapted", "start"))
    assert (new.classes, new.resize) == (old.classes, old.resize)
    with pytest.raises(DgsegError, match="nothing to train on"):
        dgseg.adapt("start", "other")
    with pytest.raises(DgsegError, match="would replace the model start"):
        dgseg.adapt("start", "start", source="few", overwrite=True)
    with pytest.raises(DgsegError, match="shares 6 image"):
        dgseg.adapt("start", "other", unlabelled="test/images", eval="test")


def test_adaptation_recipe_resets_generalization_settings(source):
    recipe = Recipe.named("realtime", SMALL | {"loss.logit_adjustment": 0.4, "tuning.keep": 0.7})
    config = dgseg.Trainer(recipe, source, **CPU).fit(1).config
    adapted = build_adaptation_recipe(config, "model", [], unlabelled=False)
    assert (adapted.loss.logit_adjustment, adapted.tuning.keep) == (0, 1)


def test_adapt_supports_averaged_spcnet_and_imported_models(workspace):
    overrides = {
        "members.presets": [1, 2],
        "methods.style_projection": True,
        "methods.fsdr": True,
        "steps": 1,
    }
    both = dgseg.Trainer(Recipe.named("realtime", SMALL | overrides), "sim", **CPU).fit()
    model = make_model(classes=SCENE_CLASS_NAMES)
    imported = dgseg.Predictor.from_model(
        type(model)(model.network, model.config.with_provenance(made_by="import")),
        resolve_hardware("cpu", "fp32"),
    )
    for name, start in (("both", both), ("import", imported)):
        dgseg.adapt(
            start,
            name,
            unlabelled="pool/images/20.png",
            steps=1,
            set={"watch": False, "augment.crop": 48},
            **CPU,
        )
        assert dgseg.load(name).config.architecture.methods.keys() == start.config.architecture.methods.keys()


def test_adapt_and_distil_on_two_ranks(workspace):
    """Two steps may make the model worse, so the set is passed as --held-out, which selection ignores."""
    data = ["--source", "sim", "--unlabelled", "pool/images", "--held-out", "test", "--steps", 2, "--json"]
    commands = {
        "average": ["adapt", "start", *data, "--set", "self_teacher=average", "--out", "average"],
        "teacher": ["adapt", "start", *data, "--teacher", "start", "--out", "teacher"],
    }
    for name, outcomes in run_torchrun(workspace, 2, commands).items():
        assert [status for status, _ in outcomes] == [0, 0], outcomes
        first, second = (load_file(workspace / f"{name}-{rank}.state") for rank in (0, 1))
        assert all(torch.equal(first[key], second[key]) for key in first if key.startswith("teaching."))
        (stored,) = json.loads((workspace / name / "results.json").read_text())["results"]
        single_rank, _ = dgseg.evaluate(name, "test", against="start")["results"]
        assert stored["miou_interval"] == pytest.approx(single_rank["miou_interval"], abs=0.05)
        assert stored["against"]["interval"] == pytest.approx(single_rank["against"]["interval"], abs=0.05)
