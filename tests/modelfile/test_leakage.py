"""Detection and reporting of evaluation images that a model was trained on."""

import json
import shutil
from pathlib import Path

import pytest
from support import SMALLEST_OVERRIDES, make_dataset, run_cli, snapshot_files, train_tiny, write_file
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import dgseg
from dgseg import DgsegError, DgsegWarning
from dgseg.inference.runners import TorchRunner


@pytest.fixture
def leaky(tmp_path, source):
    """A dataset of three images, one of which is a source image under another name."""
    data = make_dataset(tmp_path / "leaky", count=3, seed=9)
    for part in ("images", "labels"):
        shutil.copy(source / part / "7.png", data / part / "1.png")
    return data


def test_evaluate_marks_training_overlap_in_table_and_json(revt_run, leaky, target, capsys):
    with pytest.warns(DgsegWarning, match="was trained on images of"):
        overlapping, held_out = dgseg.evaluate(revt_run, [leaky, target])["results"]
    assert (
        overlapping["training_overlap"] == {"labelled": 1, "unlabelled": 0}
        and "training_overlap" not in held_out
    )
    assert run_cli("eval", revt_run, leaky, target) == 0
    table = capsys.readouterr().out
    assert f"{overlapping['miou']:.1f}*" in table and f"{held_out['miou']:.1f}*" not in table
    assert "* leaky: the model was trained on 1 of this dataset's images, with their labels." in table


@pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")
def test_training_overlap_is_inherited_by_derived_models(tmp_path, revt_run, leaky):
    other = make_dataset(tmp_path / "other", seed=5)
    for options in (
        {"init": revt_run},
        {"changes": {"encoder.weights": str(revt_run / "model.safetensors")}},
    ):
        with pytest.raises(DgsegError, match=r"was trained on 1 image\(s\) of .*leaky.*1\.png"):
            train_tiny(other, tmp_path / "tuned", eval=leaky, **options)
    assert not (tmp_path / "tuned").exists()
    train_tiny(other, tmp_path / "tuned", init=revt_run, steps=1)
    results = dgseg.evaluate(tmp_path / "tuned", [leaky, other])["results"]
    assert [result["training_overlap"]["labelled"] for result in results] == [1, 2]
    (ensemble,) = dgseg.evaluate([revt_run, tmp_path / "tuned"], other, ensemble="mean")["results"]
    assert ensemble["training_overlap"]["labelled"] == 2
    with pytest.raises(DgsegError, match="was trained on 1 image"):
        dgseg.write_report(tmp_path / "tuned", tmp_path / "page.html", eval=leaky)


@pytest.mark.slow
def test_segmenter_as_encoder_weights_marks_unknown_training(tmp_path, source, target, capsys):
    SegformerForSemanticSegmentation(SegformerConfig()).save_pretrained(tmp_path / "streets")
    changes, run = {"encoder.name": "mit_b0", "encoder.weights": str(tmp_path / "streets")}, tmp_path / "run"
    with pytest.warns(DgsegWarning, match="the segmenter streets"):
        train_tiny(source, run, changes, eval=target, steps=1)
    (result,) = json.loads((run / "results.json").read_text())["results"]
    assert result["unknown_training"] == "the training of the segmenter streets"
    assert "the segmenter streets, which may have used" in (run / "report.html").read_text("utf-8")
    assert run_cli("eval", run, target) == 0
    assert "* target: the weights include the training of the segmenter streets" in capsys.readouterr().out


def test_evaluate_rejects_unreadable_label_before_inference(tmp_path, revt_run, target, monkeypatch):
    data = make_dataset(tmp_path / "data", count=3, seed=3)
    write_file(data / "labels/2.png", "not an image")
    monkeypatch.delattr(TorchRunner, "__call__")
    with pytest.raises(DgsegError, match=r"2\.png cannot be read"):
        dgseg.evaluate(revt_run, [target, data])


def test_dataset_warnings_point_at_the_caller(tmp_path, revt_run, capsys):
    data = make_dataset(tmp_path / "data", count=3, seed=3)
    (data / "labels/2.png").unlink()
    write_file(data / "dataset.toml", 'unlabelled = "skip"\n')
    for call in (
        lambda: train_tiny(data, tmp_path / "run", SMALLEST_OVERRIDES, steps=1),
        lambda: dgseg.evaluate(revt_run, data),
        lambda: dgseg.SegDataset(data),
    ):
        with pytest.warns(DgsegWarning, match=r"Skipped, since it has no label: images/2\.png") as caught:
            call()
        assert Path(caught[0].filename).name in ("support.py", Path(__file__).name)  # the caller's line


def test_sweep_with_training_overlap_is_marked_and_not_stored(tmp_path, revt_run, leaky):
    run = shutil.copytree(revt_run, tmp_path / "run")
    before = snapshot_files(run)
    with pytest.warns(DgsegWarning, match="its score is inflated"):
        (result,) = dgseg.sweep(run, leaky, images=1)["results"]
    assert result["training_overlap"]["labelled"] == 1 and snapshot_files(run) == before
