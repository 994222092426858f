"""Predictions of a network that its user trains, moves or restructures."""

from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from support import make_model, perturb_weights, train_tiny
from torch import nn
from tracking_support import (
    IMAGE,
    MODIFICATIONS,
    compute_reference_probabilities,
    get_stem,
    train_step,
)

import dgseg
from dgseg import DgsegError
from dgseg.hardware import Hardware
from dgseg.inference import runners
from dgseg.inference.predictor import Predictor


@pytest.mark.parametrize("change", MODIFICATIONS)
def test_predictor_tracks_modification_without_changing_network(predictor, change):
    network = predictor.network
    before = predictor.probabilities(IMAGE)
    MODIFICATIONS[change](network)
    expected, state = compute_reference_probabilities(network), deepcopy(network.state_dict())
    modes = [module.training for module in network.modules()]
    assert np.abs(expected - before).max() > 1e-3
    np.testing.assert_allclose(predictor.probabilities(IMAGE), expected, atol=1e-4)
    assert [module.training for module in network.modules()] == modes
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_predictor_refolds_only_after_weight_change(predictor, monkeypatch):
    monkeypatch.setattr(runners, "fold_network", fold := mock.Mock(wraps=runners.fold_network))
    monkeypatch.setattr(runners, "NetworkSnapshot", snapshot := mock.Mock(wraps=runners.NetworkSnapshot))
    predictor.predict(IMAGE)
    assert (predictor.provenance.unknown_training, fold.call_count, snapshot.call_count) == (None, 0, 0)
    weights = get_stem(predictor.network).weight.data
    for mode in (True, False, True):
        predictor.network.train(mode)
        predictor.predict(IMAGE)
    assert (predictor.provenance.unknown_training, fold.call_count) == (None, 1)
    weights[0, 0, 0, 0] = weights[0, 0, 0, 0].nextafter(torch.tensor(9.0))
    predictor.predict(IMAGE)
    assert fold.call_count == 2 and predictor.provenance.unknown_training


ARCHITECTURE_OVERRIDES = {"encoder.name": "resnet10t", "encoder.output_stride": 16, "head.kind": "fcn"}
READ_OPERATIONS = {
    "save": lambda predictor, directory, source: predictor.save(directory / "saved.safetensors"),
    "export": lambda predictor, directory, source: dgseg.export(predictor, directory / "hub", format="hub"),
    "average": lambda predictor, directory, source: dgseg.average(
        [predictor, predictor], directory / "average.safetensors"
    ),
    "fine-tune": lambda predictor, directory, source: train_tiny(
        source, directory, ARCHITECTURE_OVERRIDES, init=predictor, steps=1
    ),
}


def count_operator_calls(predictor):
    predictor.predict(IMAGE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        predictor.predict(IMAGE)
    return sum(event.name.startswith("aten::") for event in profiler.events())


@pytest.mark.parametrize("operation", READ_OPERATIONS)
def test_reading_model_does_not_start_weight_tracking(tmp_path, predictor, source, operation):
    call_count, probabilities = count_operator_calls(predictor), predictor.probabilities(IMAGE)
    READ_OPERATIONS[operation](predictor, tmp_path, source)
    assert not predictor.runner.tracker.is_exposed
    assert count_operator_calls(predictor) == call_count > 0
    assert np.array_equal(predictor.probabilities(IMAGE), probabilities)


def test_predictor_repeats_batch_after_change_on_device(predictor, monkeypatch):
    network = predictor.network
    predictor.predict(IMAGE)
    MODIFICATIONS["permuted weights"](network)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    probabilities = predictor.probabilities(IMAGE)
    monkeypatch.undo()
    np.testing.assert_allclose(probabilities, compute_reference_probabilities(network), atol=1e-4)


def test_predictor_ignores_caller_inference_mode_and_autocast(model_path):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        predictor = dgseg.load(model_path, "cpu")
        network, probabilities = predictor.network, predictor.probabilities(IMAGE)
    np.testing.assert_allclose(probabilities, compute_reference_probabilities(network), atol=1e-4)
    network.head.register_forward_hook(lambda head, _, features: setattr(head, "kept", [features]))
    for _ in range(2):
        train_step(network)
        predictor.predict(IMAGE)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["resnet10t", "test_vit"])
def test_predictor_tracks_training_of_network_with_methods(tmp_path, encoder):
    methods = {"style_projection": True, "semantic_clustering": True}
    model = make_model(encoder, {"kind": "linear"}, methods=methods, domains=2)
    perturb_weights(model.network)
    predictor = Predictor.from_model(model, Hardware(torch.device("cpu"), "fp32"))
    train_step(predictor.network.train())
    expected = compute_reference_probabilities(model.network)
    for candidate in (predictor, dgseg.load(predictor.save(tmp_path / "tuned.safetensors"), "cpu")):
        np.testing.assert_allclose(candidate.probabilities(IMAGE), expected, atol=1e-4)


def test_predictor_deepcopy_has_independent_weights(predictor):
    before, original = predictor.probabilities(IMAGE), deepcopy(predictor)
    train_step(predictor.network)
    assert np.array_equal(original.probabilities(IMAGE), before)


def test_predict_rejects_changed_class_count(predictor):
    predictor.network.head.classifier = nn.Conv2d(16, 5, 1)
    with pytest.raises(DgsegError, match="outputs 5 classes, but the model names 3"):
        predictor.predict(IMAGE)


def test_load_keeps_predictor_settings_unless_overridden(model_path, monkeypatch):
    monkeypatch.setattr("dgseg.hardware.supports_bf16", lambda _: True)
    predictor = dgseg.load(model_path, "cpu", "bf16", flip=True, window=40, bit_depth=12)
    same, other = (
        dgseg.load(predictor),
        dgseg.load(predictor, precision="fp32", flip=False, window=0, bit_depth=10),
    )
    assert (same.hardware.precision, same.options, same.config.bit_depth) == ("bf16", predictor.options, 12)
    assert (other.hardware, other.config.bit_depth) == (Hardware(torch.device("cpu"), "fp32"), 10)
    assert (predictor.options.flip, predictor.options.window) == (True, 40)
    train_step(predictor.network)
    np.testing.assert_allclose(
        other.probabilities(IMAGE), compute_reference_probabilities(predictor.network), atol=1e-4
    )
    assert other.provenance.unknown_training and dgseg.load(predictor).config.provenance.unknown_training


def test_load_rejects_invalid_options(model_path, predictor):
    for model, options, message in [
        (model_path, {"scale": [1]}, "keyword 'scale'. Did you mean 'scales'"),
        (model_path, {"bit_depth": 0}, "from 8 to 16"),
        (predictor, {"ensemble": "mean"}, "Pass the model's path"),
        ([predictor, predictor], {"ensemble": "mean"}, "Save every Predictor"),
    ]:
        with pytest.raises(DgsegError, match=message):
            dgseg.load(model, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "moved_to"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_predictor_tracks_network_on_another_device(tmp_path, model_path, device, moved_to):
    predictor = dgseg.load(model_path, device)
    network = predictor.network.to(moved_to)
    for change in (train_step, MODIFICATIONS["permuted weights"]):
        change(network)
        np.testing.assert_allclose(
            predictor.probabilities(IMAGE), compute_reference_probabilities(network), atol=5e-3
        )
    loaded = dgseg.load(predictor.save(tmp_path / "tuned.safetensors"), "cpu")
    np.testing.assert_allclose(
        loaded.probabilities(IMAGE), compute_reference_probabilities(network), atol=1e-4
    )
    assert next(network.parameters()).device.type == moved_to and network.training
