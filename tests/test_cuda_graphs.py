"""Training and prediction from CUDA graphs give what eager execution gives."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from support import SMALLEST_OVERRIDES, SPCNET_OVERRIDES, TINY_OVERRIDES, make_model, perturb_weights

import dgseg
from dgseg.cuda_graphs import ENVIRONMENT_VARIABLE, GraphCache, can_capture
from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Method, is_capturable
from dgseg.training.member import MemberTrainer

TINY_VIT = {"encoder.name": "test_vit", "encoder.weights": "random", "head.width": 8, "tuning.rank": 2}
TINY_VIT |= {"augment.crop": 48, "augment.resize.size": "native"}
TINY_RESNET = {"encoder.name": "resnet10t", "encoder.weights": "random", "head.width": 8, "augment.crop": 48}
TRAININGS = {
    "adapters": ("fast", TINY_VIT),
    "accumulation": ("fast", TINY_VIT | {"accumulate": 2}),
    "self-training": ("fast", TINY_VIT | {"methods.teaching": {"share": 0.75, "mask": 0.5}}),
    "dropout": ("baseline-b2", TINY_OVERRIDES | SMALLEST_OVERRIDES | {"encoder.name": "mit_b0"}),
    "spcnet": ("baseline-b2", TINY_OVERRIDES | SPCNET_OVERRIDES),
    "ibn": ("ibn-small", TINY_RESNET),
}


def test_graphs_need_a_gpu_a_known_encoder_and_methods_that_opt_in():
    assert not can_capture(torch.device("cpu"))
    network = make_model("test_vit").network
    assert is_capturable(network)
    assert not is_capturable(network, [Method()])
    assert not is_capturable(make_model("test_convnext").network)


def test_capturable_paths_match_default_paths_on_a_cpu(source, target, monkeypatch):
    """The functions that a GPU would capture run eagerly here, on copies of their inputs."""
    recipe = dgseg.Recipe.named(*TRAININGS["self-training"])
    image_path, call_keys = target / "images/0.png", []

    def train_and_predict():
        trainer = dgseg.Trainer(recipe, source, unlabelled=target / "images", device="cpu", precision="fp32")
        predictor = trainer.fit(3)
        return predictor.probabilities(image_path), predictor.model.network.state_dict()

    def run_on_copies(_graphs, function, inputs, key=None):
        call_keys.append(key)
        return function(*(tensor.clone() for tensor in inputs))

    expected_probabilities, expected_weights = train_and_predict()
    for module in ("training.step", "inference.runners", "inference.strips"):
        monkeypatch.setattr(f"dgseg.{module}.can_capture", lambda _device: True)
    monkeypatch.setattr(GraphCache, "run", run_on_copies)
    probabilities, weights = train_and_predict()
    assert len(call_keys) == 3 + 3 + 1  # the student's steps, the teacher's passes and the prediction
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-5)


@pytest.mark.gpu
def test_graph_cache_replays_new_inputs_without_calling_the_function():
    graphs, call_count = GraphCache(), 0

    def double(values):
        nonlocal call_count
        call_count += 1
        return 2 * values

    for value in range(10):
        for length in (3, 5):
            inputs = torch.full((length,), value, device="cuda")
            assert graphs.run(double, [inputs]).tolist() == [2 * value] * length
    assert (call_count, len(graphs), len(deepcopy(graphs))) == (8, 2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", TRAININGS)
def test_captured_training_matches_eager_training(source, target, monkeypatch, name, precision):
    def train():
        recipe = dgseg.Recipe.named(*TRAININGS[name]).changed(
            {"workers": 0, "optimizer.kind": "sgd", "optimizer.lr": 1e-3, "optimizer.head_lr": 1e-3}
        )
        unlabelled = [target / "images"] if "teaching" in recipe.methods else []
        trainer = dgseg.Trainer(recipe, source, unlabelled=unlabelled, device="cuda", precision=precision)
        logs, member = [], MemberTrainer(trainer.plan.with_steps(20))
        weights = member.fit([logs.append]).network.state_dict()
        return weights, [log.metrics["loss/total"] for log in logs], len(member.network_trainer._graphs)

    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "1")
    weights, losses, graph_count = train()
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "0")
    expected_weights, expected_losses, eager_graph_count = train()
    assert graph_count > 0 == eager_graph_count
    tolerance = 2e-3 if precision == "fp32" else 3e-2
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    for key, expected in expected_weights.items():
        assert (weights[key] - expected).float().norm() <= tolerance * (1 + expected.float().norm()), key


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("encoder", "head"), [("test_vit", "detail"), ("mit_b0", "segformer"), ("resnet10t", "deeplab")]
)
def test_captured_prediction_matches_eager_prediction(monkeypatch, encoder, head, precision):
    model = make_model(encoder, {"kind": head, "width": 8})
    perturb_weights(model.network)
    rng, sizes = np.random.default_rng(0), [(48, 64), (70, 50), (48, 64)]
    batches = [[rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes] for _ in range(6)]
    predictions = []
    for mode in ("0", "1"):
        monkeypatch.setenv(ENVIRONMENT_VARIABLE, mode)
        predictor = dgseg.Predictor.from_model(deepcopy(model), resolve_hardware("cuda", precision))
        predictions.append([result for images in batches for result in predictor.assess_batch(images, True)])
    assert len(predictor.runner.graphs) == 2
    for expected, actual in zip(*predictions, strict=True):
        assert (actual.mask == expected.mask).mean() > 0.999
        np.testing.assert_allclose(actual.confidence.astype(int), expected.confidence, atol=1)
        assert actual.trust == pytest.approx(expected.trust, abs=1e-4)

    predictor.network.head.classifier.bias.data[1] += 1e4  # a graph of the old weights must not be replayed
    assert (predictor.predict_batch(batches[0])[0] == 1).all()
