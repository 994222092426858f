"""`dgseg.train`: the files of a run, and the protection of existing ones."""

import json
import os
import shutil
import sys
import warnings
from statistics import fmean

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import load_file
from support import (
    CLASSES,
    COLOURS,
    SMALLEST_OVERRIDES,
    SPCNET_OVERRIDES,
    TINY_OVERRIDES,
    have_same_weights,
    make_dataset,
    run_cli,
    snapshot_files,
    to_set_options,
    train_tiny,
    write_file,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Method
from dgseg.modelfile.storage import read_config
from dgseg.training.loop import TrainingLoop

MODEL = "model.safetensors"


def test_revt_run_scores_members_and_average(revt_run):
    report = json.loads((revt_run / "results.json").read_text())
    scores = {result["model"]: result["miou"] for result in report["results"]}
    members = ["member 0 (preset 1)", "member 1 (preset 4)", "member 2 (preset 6)"]
    decoders = ["average", "average with decoder 1", "average with decoder 2"]
    assert list(scores) == members + decoders
    assert scores["member 0 (preset 1)"] > 60
    for summary, names in zip(report["summary"], (members, decoders), strict=True):
        values = [scores[name] for name in names]
        assert (summary["mean"], summary["deviation"]) == pytest.approx((fmean(values), np.std(values)))


def test_run_model_has_mean_encoder_and_first_head(revt_run):
    files = [revt_run / "members" / str(index) / MODEL for index in range(3)]
    members = list(map(load_file, files))
    for name, tensor in load_file(revt_run / MODEL).items():
        mean = sum(member[name] for member in members) / 3
        torch.testing.assert_close(tensor, mean if name.startswith("encoder") else members[0][name])
    provenances = [read_config(file).provenance for file in files]
    assert len({provenance.start for provenance in provenances}) == 1
    assert len({provenance.details.seed for provenance in provenances}) == 3


def test_train_writes_curves(revt_run):
    curves = EventAccumulator(str(revt_run / "logs" / "member-0")).Reload()
    losses = curves.Scalars("loss/total")
    assert [point.step for point in losses] == [10, 20, 30]
    assert losses[-1].value < losses[0].value


def test_model_file_contains_no_local_path(tmp_path, source):
    train_tiny(source, tmp_path / "run", {"augment.pixmix.pictures": str(source / "images")}, steps=1)
    assert str(source.parent) not in read_config(tmp_path / "run" / MODEL).model_dump_json()


@pytest.mark.slow
def test_seed_changes_weights(tmp_path, source):
    for seed in (0, 1):
        train_tiny(source, tmp_path / str(seed), seed=seed, steps=1)
    assert not have_same_weights(tmp_path / "0" / MODEL, tmp_path / "1" / MODEL)


@pytest.mark.slow
def test_class_order_of_second_source_does_not_change_weights(tmp_path, source):
    for name, classes in (("same", CLASSES), ("reversed", CLASSES[::-1])):
        second = make_dataset(tmp_path / f"{name}-data", seed=5, classes=classes)
        train_tiny([source, second], tmp_path / name)
    assert have_same_weights(tmp_path / "same" / MODEL, tmp_path / "reversed" / MODEL)


@pytest.mark.slow
def test_invalid_arguments_leave_existing_run_unchanged(tmp_path, source, target):
    run = tmp_path / "run"
    train_tiny(source, run, eval=target)
    before = snapshot_files(run)
    invalid_labels = shutil.copytree(source, tmp_path / "invalid_labels")
    Image.new("L", (64, 48), 9).save(invalid_labels / "labels" / "9.png")
    renamed = shutil.copytree(target, tmp_path / "renamed")
    (renamed / "classes.txt").write_text("ground\nbox\ncar\n")
    leaky = shutil.copytree(target, tmp_path / "leaky")
    Image.open(source / "images" / "7.png").save(leaky / "images" / "0.png", compress_level=1)
    for data, options, message in [
        (source, {"steps": 4}, r"steps is 3 \(requested: 4\)"),
        (target, {}, "the sources or their files differ"),
        (tmp_path / "nowhere", {"overwrite": True}, "not an existing directory"),
        (invalid_labels, {"overwrite": True}, r"9\.png contains the value"),
        (source, {"overwrite": True, "changes": {"stepz": 1}}, "Unknown setting"),
        (source, {"overwrite": True, "changes": {"encoder.weights": "./none"}}, "does not exist"),
        (source, {"overwrite": True, "eval": renamed}, "'car'"),
        (source, {"overwrite": True, "eval": leaky}, r"shares 1 image.*0\.png"),
        (source, {"overwrite": True, "device": "tpu"}, "no device 'tpu'"),
    ]:
        with pytest.raises(DgsegError, match=message):
            train_tiny(data, run, **options)
        assert snapshot_files(run) == before
    with FileLock(run / ".lock-member-0"), pytest.raises(DgsegError, match="Another command"):
        train_tiny(source, run, overwrite=True)
    train_tiny(source, run)  # without --eval, the scores stay
    assert snapshot_files(run) == before


@pytest.mark.slow
def test_foreign_files_are_replaced_only_with_overwrite(tmp_path, source):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(DgsegError, match=r"results\.json.*overwrite=True"):
        train_tiny(source, tmp_path)
    train_tiny(source, tmp_path, {"members.presets": [2, 3]}, steps=1, overwrite=True)
    train_tiny(source, tmp_path, steps=1, overwrite=True)
    assert not list(tmp_path.glob(f"members/*/{MODEL}"))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_train_rejects_masks_of_0_and_255(tmp_path):
    data = make_dataset(tmp_path / "data", classes=("ground", "object"))
    with pytest.raises(DgsegError, match="0/255"):
        train_tiny(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_resolve_hardware_uses_bf16_only_if_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": native})
    assert resolve_hardware("cpu").precision == expected
    if not native:
        with pytest.raises(DgsegError, match="precision='fp32'"):
            resolve_hardware("cpu", "bf16")


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(1, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_resolve_hardware_prefers_fastest_device(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert resolve_hardware("auto", "fp32").device.type == expected


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_train_learns_at_default_precision_and_scores_in_fp32(tmp_path, source, target, device):
    (result,) = train_tiny(source, tmp_path, eval=target, steps=30, device=device, precision="auto")[
        "results"
    ]
    assert result["miou"] > 60
    assert result["protocol"]["precision"] == "fp32"


def test_edited_recipe_file_does_not_change_stored_recipe(tmp_path, source):
    train_tiny(source, tmp_path)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("steps = 3", "steps = 5"))
    with pytest.raises(DgsegError, match=r"steps is 3 \(requested: 5\)"):
        dgseg.train(recipe, source, tmp_path)


def test_finished_run_is_not_retrained_and_keeps_scores(tmp_path, revt_run, source, target, monkeypatch):
    run = shutil.copytree(revt_run, tmp_path / "run")
    shutil.rmtree(run / "members")
    monkeypatch.delattr(TrainingLoop, "run")
    report = dgseg.train("revt-b2", source, run, eval=target, set=TINY_OVERRIDES, steps=30)
    assert report == json.loads((revt_run / "results.json").read_text())
    with pytest.raises(DgsegError, match="need no new training"):
        dgseg.train("revt-b2", source, run, set=TINY_OVERRIDES | {"average.decoder": 1}, steps=30)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_train_supports_non_utf8_names(tmp_path, source, target):
    name = os.fsdecode(b"caf\xe9")
    data, run = shutil.copytree(source, tmp_path / name), tmp_path / f"run-{name}"
    scored = shutil.copytree(target, tmp_path / f"real-{name}")
    for part in ("images", "labels"):
        (scored / part / "0.png").rename(scored / part / f"{name}.png")
    overrides = SMALLEST_OVERRIDES | SPCNET_OVERRIDES | {"augment.pixmix.pictures": str(data / "images")}
    with warnings.catch_warnings(action="error", category=dgseg.DgsegWarning):
        (result,) = train_tiny(data, run, overrides, dev=scored, steps=1)["results"]
        dgseg.sweep(run, scored, images=1)
        assert train_tiny(data, run, overrides, eval=scored, steps=1)["results"] == [result]
    assert read_config(run / MODEL).provenance.sources[0].name == r"caf\udce9"
    assert all(text in (run / "report.html").read_text("utf-8") for text in ("Chart: Fog", 'id="training"'))


def test_train_survives_closed_stderr_pipe(tmp_path, source, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
        status = run_cli(
            "train",
            "baseline-b2",
            "--source",
            source,
            "--out",
            tmp_path,
            "--steps",
            2,
            *to_set_options(SMALLEST_OVERRIDES),
        )
    assert status == 0 and read_config(tmp_path / MODEL).provenance.details.recipe.steps == 2


@pytest.mark.slow
@pytest.mark.parametrize("rendered", [True, False])
def test_gaps_are_closed_and_logged_only_for_rendered_labels(tmp_path, caplog, rendered):
    rng = np.random.default_rng(0)
    for index in range(2):
        label = np.zeros((96, 128), np.uint8)
        label[16:80, 16:60] = label[16:80, 62:110] = 1  # two crowns, with a narrow path between them
        label[rendered & (rng.random(label.shape) < 0.05)] = 0
        write_file(tmp_path / f"data/labels/{index}.png", label)
        write_file(tmp_path / f"data/images/{index}.png", COLOURS[label].astype(np.uint8))
    data, observed_labels = write_file(tmp_path / "data/classes.txt", "ground\ntree\n").parent, []

    class LabelRecorder(Method):
        def observe(self, batch):
            observed_labels.append(batch.labels[:, 30:60, 60:62])

    caplog.set_level("INFO", "dgseg")
    overrides = {"augment.close_gaps": 0.02, "augment.crop": 128, "members.presets": [3]}
    dgseg.Trainer(
        dgseg.Recipe.named("baseline-b2", SMALLEST_OVERRIDES | overrides), data, methods=[LabelRecorder()]
    ).fit(1)
    assert observed_labels[0].float().mean().round() == rendered
    assert ("rendering gaps in tree" in caplog.text) == rendered


@pytest.mark.slow
def test_train_on_12_bit_images_matches_8_bit_copies(tmp_path, source, target):
    def copy_as_12_bit(data, name):
        for file in shutil.copytree(data, tmp_path / name).glob("images/*.png"):
            values = np.asarray(Image.open(file)).astype(np.uint16)
            write_file(file, values * 16 + values // 16)
        return tmp_path / name

    deep = train_tiny(
        copy_as_12_bit(source, "source"),
        tmp_path / "deep",
        SMALLEST_OVERRIDES,
        eval=copy_as_12_bit(target, "target"),
    )
    expected = train_tiny(source, tmp_path / "expected", SMALLEST_OVERRIDES, eval=target)
    assert have_same_weights(tmp_path / "deep" / MODEL, tmp_path / "expected" / MODEL)
    assert deep["results"][0]["iou"] == expected["results"][0]["iou"]
    assert [read_config(tmp_path / run / MODEL).bit_depth for run in ("deep", "expected")] == [12, None]
