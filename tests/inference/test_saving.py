"""`Predictor.save`."""

import shutil

import numpy as np
import pytest
import torch
from support import write_file
from torch import nn
from tracking_support import (
    IMAGE,
    MODIFICATIONS,
    get_stem,
    train_step,
)

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.storage import read_config


def test_save_preserves_predictions_and_records_external_training(tmp_path, model_path):
    predictor = dgseg.load(model_path, "cpu", size="96x96")
    assert read_config(predictor.save(tmp_path / "tuned.safetensors")).provenance.unknown_training is None
    train_step(predictor.network)
    predictor.network.double()
    rng_state = torch.get_rng_state()
    saved = predictor.save(tmp_path / "tuned.safetensors")
    assert torch.equal(torch.get_rng_state(), rng_state)
    loaded = dgseg.load(saved, "cpu")
    assert predictor.network.training and loaded.options.size == "96x96"
    assert (
        loaded.provenance.unknown_training == predictor.model.config.provenance.unknown_training is not None
    )
    np.testing.assert_allclose(loaded.probabilities(IMAGE), predictor.probabilities(IMAGE), atol=1e-5)


def test_saved_model_scores_like_predictor_and_marks_ensemble(tmp_path, model_path, predictor, target):
    train_step(predictor.network)
    saved = predictor.save(tmp_path / "tuned.safetensors")
    (tuned,), (loaded,) = (
        dgseg.evaluate(model, target, device="cpu")["results"] for model in (predictor, saved)
    )
    assert (tuned["miou"], tuned["unknown_training"]) == (loaded["miou"], loaded["unknown_training"])
    assert predictor.network.training
    assert (
        dgseg.load([model_path, saved], ensemble="mean").provenance.unknown_training
        == tuned["unknown_training"]
    )


def test_save_replaces_only_files_written_by_save(tmp_path, model_path, predictor):
    trained, foreign = (
        shutil.copy(model_path, tmp_path),
        write_file(tmp_path / "foreign.safetensors", "user data"),
    )
    for path in (trained, foreign):
        with pytest.raises(DgsegError, match=r"did not write.*overwrite"):
            predictor.save(path)
    assert (
        tmp_path / model_path.name
    ).read_bytes() == model_path.read_bytes() and foreign.read_text() == "user data"
    assert read_config(predictor.save(foreign, overwrite=True)).classes == predictor.classes
    for path in (tmp_path, tmp_path / "model.pt"):
        with pytest.raises(DgsegError, match=r"not a \.safetensors file"):
            predictor.save(path, overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (MODIFICATIONS["replaced layer"], "no changes to the layers"),
        (lambda network: setattr(network.head, "classifier", nn.Conv2d(16, 5, 1)), "wrong shape"),
        (lambda network: get_stem(network).weight.data.fill_(torch.nan), "diverged"),
    ],
)
def test_save_rejects_network_that_would_load_differently(tmp_path, predictor, change, message):
    change(predictor.network)
    with pytest.raises(DgsegError, match=message):
        predictor.save(tmp_path / "tuned.safetensors")
    assert not list(tmp_path.iterdir())
