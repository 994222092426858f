"""Calibration of confidence, and correlation of trust with accuracy."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import spearmanr
from support import run_cli

import dgseg
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.calibration import CalibrationAccumulator
from dgseg.evaluation.scoring import Evaluator


def test_calibration_error_matches_hand_calculation():
    """Four pixels at 100% of which three are correct, and two at 40% of which one is. One has no label."""
    calibration = CalibrationAccumulator(1)
    truth, prediction = np.uint8([[0, 0, 1, 1, 0, 1, 255]]), np.uint8([[0, 0, 1, 0, 0, 0, 1]])
    calibration.add(0, truth, prediction, np.uint8([[255, 255, 255, 255, 102, 102, 9]]), 0.5)
    assert calibration.compute_ece() == pytest.approx(4 / 6 * 25 + 2 / 6 * 10)
    assert calibration.compute_rank_correlation() is None


def test_rank_correlation_skips_unlabelled_images():
    calibration, truth = CalibrationAccumulator(5), np.zeros((1, 4), np.uint8)
    for index, (error_count, trust) in enumerate([(3, 0.1), (2, 0.5), (1, 0.4), (0, 0.9)]):
        calibration.add(index, truth, np.uint8([np.arange(4) < error_count]), truth, trust)
    calibration.add(4, truth + 255, truth, truth, 0.0)
    assert calibration.compute_rank_correlation() == pytest.approx(1 - 6 * 2 / (4 * 15))


def test_rank_correlation_averages_tied_ranks():
    calibration, (correct, trust) = (
        CalibrationAccumulator(30),
        np.random.default_rng(0).integers(1, 5, (2, 30)),
    )
    calibration.image_stats[:] = np.column_stack([5 - correct, correct, trust])
    assert calibration.compute_rank_correlation() == pytest.approx(spearmanr(correct, trust).statistic)


def test_evaluate_reports_accuracy_calibration_and_rank_correlation(revt_run, source, capsys):
    model, dataset = dgseg.load(revt_run), open_dataset(source)
    pairs = [(model.assess(image, True), label) for image, label in map(dataset.read, dataset.pairs)]
    correct = np.array([prediction.mask == label for prediction, label in pairs])
    confidence = np.array([prediction.confidence for prediction, _ in pairs]) / 255
    bins = np.minimum(np.floor(confidence * 15 + 1e-9), 14)
    error = sum(abs((confidence - correct)[bins == index].sum()) for index in range(15)) / correct.size
    ranking = spearmanr([prediction.trust for prediction, _ in pairs], correct.mean((1, 2))).statistic
    (result,) = dgseg.evaluate(revt_run, source)["results"]
    assert result["pixel_accuracy"] == pytest.approx(100 * correct.mean())
    assert result["calibration_error"] == pytest.approx(100 * error, abs=1e-4)
    assert result["trust_correlation"] == pytest.approx(ranking)
    assert run_cli("eval", revt_run, source) == 0
    assert "calibration error" in capsys.readouterr().out


def test_labelled_image_trust_ignores_nodata(tmp_path, revt_run, target):
    data = shutil.copytree(target, tmp_path / "data")
    paths = sorted((data / "images").iterdir())
    for index, path in enumerate(paths):
        rgba = np.array(Image.open(path).convert("RGBA"))
        rgba[:, : 16 * (index + 1), 3] = 0
        Image.fromarray(rgba).save(path)
    predictor, dataset = dgseg.load(revt_run, "cpu"), open_dataset(data)
    expected = [predictor.assess(path).trust for path in paths]
    assert expected != pytest.approx(
        [predictor.assess(dataset.read(pair)[0]).trust for pair in dataset.pairs]
    )
    _, _, trust = Evaluator().evaluate_dataset(predictor, "", dataset).calibration.compute_image_scores()
    assert trust == pytest.approx(expected, abs=1e-5)
    (sweep,) = dgseg.sweep(predictor, data)["results"]
    assert sweep["corruptions"]["fog"]["trust"][0] == pytest.approx(np.mean(expected), abs=1e-5)
