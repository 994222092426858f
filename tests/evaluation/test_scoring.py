"""Scoring predictors on labelled datasets."""

import json

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, make_dataset, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.scoring import Evaluator


def test_evaluate_reproduces_training_scores(revt_run, target):
    (result,) = dgseg.evaluate(revt_run, target)["results"]
    stored = json.loads((revt_run / "results.json").read_text())
    assert result | {"model": "average"} in stored["results"]
    assert dgseg.evaluate(revt_run, target, every_decoder=True) == stored


def test_score_jointly_matches_separate_scoring(revt_run, target):
    dataset, evaluator = open_dataset(target), Evaluator()
    predictors = [(size, dgseg.load(revt_run, "cpu", size=size)) for size in ("native", "96x96")]
    results = evaluator.score_jointly(predictors, dataset)
    assert results[0]["miou"] != results[1]["miou"]
    for (name, predictor), result in zip(predictors, results, strict=True):
        expected = evaluator.score_dataset(predictor, name, dataset)
        assert (result["model"], result["protocol"]) == (name, expected["protocol"])
        assert result["iou"] == pytest.approx(expected["iou"], abs=0.05)


def test_evaluate_matches_classes_by_name(revt_run, target, tmp_path):
    reordered = make_dataset(tmp_path / "reordered", count=3, seed=1, classes=CLASSES[::-1])
    subset = make_dataset(tmp_path / "subset", count=3, seed=1, classes=("bar", "ground"))
    reference, reordered_result, subset_result = dgseg.evaluate(revt_run, [target, reordered, subset])[
        "results"
    ]
    assert reordered_result["iou"] == reference["iou"]
    assert list(subset_result["iou"]) == ["bar", "ground"]
    assert subset_result["iou"]["bar"] >= reference["iou"]["bar"]
    (subset / "classes.txt").write_text("bar\nfloor\n")
    with pytest.raises(DgsegError, match="'floor'"):
        dgseg.evaluate(revt_run, subset)


@pytest.mark.parametrize("kind", ["encoder", "mean", "product"])
def test_evaluate_ensemble_of_duplicates_matches_single_model(revt_run, target, kind):
    alone = dgseg.evaluate(revt_run, target)["results"][0]
    twice = dgseg.evaluate([revt_run, revt_run], target, ensemble=kind)["results"][0]
    assert twice["miou"] == pytest.approx(alone["miou"], abs=1)


def test_evaluate_summarises_encoder_ensemble_over_decoders(revt_run, target):
    report = dgseg.evaluate(revt_run, target, ensemble="encoder", every_decoder=True)
    scores = [result["miou"] for result in report["results"]]
    assert len(set(scores)) == 3
    assert report["summary"][0]["mean"] == pytest.approx(np.mean(scores))


def test_predicted_as_merges_model_classes(tmp_path, revt_run):
    data = make_dataset(tmp_path, seed=1)
    write_file(data / "dataset.toml", '[rename]\nbox = "object"\nbar = "object"')
    with pytest.raises(DgsegError, match=r"lacks: 'object'.*\[predicted_as\]"):
        dgseg.evaluate(revt_run, data)
    write_file(
        data / "dataset.toml",
        '[rename]\nbox = "object"\nbar = "object"\n[predicted_as]\nobject = ["box", "bar"]',
    )
    model = dgseg.load(revt_run)
    prediction = np.array([model.predict(file) for file in sorted(data.glob("images/*"))]) > 0
    truth = np.array([Image.open(file) for file in sorted(data.glob("labels/*"))]) > 0
    (result,) = dgseg.evaluate(revt_run, data)["results"]
    assert result["iou"]["object"] == pytest.approx(
        100 * (prediction & truth).sum() / (prediction | truth).sum()
    )


def test_predicted_as_rejects_unknown_class(tmp_path, revt_run):
    write_file(
        make_dataset(tmp_path) / "dataset.toml", '[rename]\nbar = "box"\n[predicted_as]\nbox = ["barr"]'
    )
    with pytest.raises(DgsegError, match="Did you mean 'bar'"):
        dgseg.evaluate(revt_run, tmp_path)
