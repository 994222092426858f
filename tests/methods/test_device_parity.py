"""Every built-in method on a mock GPU and under `torch.compile`, compared with eager steps on the CPU."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_accelerator import CPU, FakeAccelerator
from support import CLASSES, make_model
from torch.nn import functional as F

from dgseg.hardware import Hardware
from dgseg.methods.averaging.weights import average_modules
from dgseg.methods.comparators import drpc, sansaw
from dgseg.methods.protocol import Batch, Unlabelled
from dgseg.methods.settings import _BUILTIN_ENTRY_POINTS, find_method
from dgseg.methods.spcnet.custom_loop import spcnet_losses, update_bases
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.training.step import NetworkTrainer

METHODS = [point.name for point in _BUILTIN_ENTRY_POINTS]
OPTIONS = {
    "semantic_clustering": {"width": 8},
    "robustnet": {"warmup": 0.5},
    "sansaw": {"classes": CLASSES},
    "wildnet": {"grid": 4, "wild_grid": 2, "queue": 20},
    "drpc": {"copies": 1},
}
STEPS = 2


def build_network(*names):
    torch.manual_seed(0)
    head = {"kind": "deeplab", "width": 8, "auxiliary": True}
    network = make_model({"name": "test_resnet", "output_stride": 16}, head).network
    for name in names:
        network.methods[name] = find_method(name)(**OPTIONS.get(name, {})).attach(network, 2)
    return network


def build_batch(step, device):
    generator = torch.Generator().manual_seed(step)
    images, view, reference = torch.rand(3, 4, 3, 48, 48, generator=generator).to(device)
    labels = torch.tensor([0, 1, 2, 255])[torch.randint(4, (4, 48, 48), generator=generator)].to(device)
    domains, unlabelled = torch.tensor([0, 1, 0, 1], device=device), Unlabelled(view, reference, labels != 1)
    return Batch(images, labels, domains, {"meta-test": view}, (reference,), unlabelled)


class SyntheticBatchTrainer(NetworkTrainer):
    def iter_batches(self, steps):
        return (build_batch(step, self.hardware.device) for step in steps)


def train(name, device=CPU, **settings):
    """Return the losses, curves, state and a final prediction of a short training, as CPU tensors."""
    samples = SimpleNamespace(
        seed=0,
        has_teacher=False,
        sample_source_image=lambda rng: rng.integers(256, size=(32, 32, 3), dtype=np.uint8),
    )
    settings = TrainingSettings(steps=STEPS, accumulate=2, optimizer={"kind": "sgd"}, **settings)
    network = build_network(name)
    training_methods = {} if find_method(name).stored else {name: network.methods.pop(name)}
    trainer = SyntheticBatchTrainer(network, samples, settings, Hardware(device, "fp32"), training_methods)
    results = {}
    for step, batch in enumerate(trainer.iter_batches(range(STEPS))):
        results |= {f"{key} {step}": loss for key, loss in trainer.train_step(step, batch).items()}
    with torch.no_grad():
        results["logits"] = trainer.network.eval()(batch.images)
    results |= trainer.methods[0].curves() | trainer.method_state | trainer.network.state_dict()
    trainer.methods[0].probe(trainer.network)
    return {key: tensor.cpu() for key, tensor in results.items()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", METHODS)
def test_method_matches_cpu_on_mock_gpu(name, kind):
    with FakeAccelerator(kind) as accelerator:
        results = train(name, accelerator.device)
    torch.testing.assert_close(results, train(name), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "module", "function", "replacement", "message"),
    [
        ("cuda", sansaw, "compute_class_weights", lambda _, classes: torch.ones(classes), "one device"),
        (
            "cuda",
            sansaw,
            "compute_class_weights",
            lambda labels, _: np.bincount(labels.flatten()),
            "to numpy",
        ),
        ("cuda", drpc, "match_histograms", lambda values, _: values * torch.rand(values.shape), "one device"),
        ("mps", drpc, "match_histograms", lambda values, _: values.double(), "float64"),
        ("mps", drpc, "pool_pyramid", lambda features: F.adaptive_avg_pool2d(features, 2), "divisible"),
    ],
)
def test_mock_gpu_detects_injected_device_error(kind, module, function, replacement, message, monkeypatch):
    monkeypatch.setattr(module, function, replacement)
    with FakeAccelerator(kind) as accelerator, pytest.raises((RuntimeError, TypeError), match=message):
        train(module.__name__.rpartition(".")[2], accelerator.device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_custom_loop_and_average_modules_run_on_mock_gpu(kind):
    on_cpu, network = (build_network("semantic_clustering", "style_projection") for _ in range(2))
    with FakeAccelerator(kind) as accelerator:
        batch = build_batch(0, accelerator.device)
        network.to(accelerator.device)(batch.images)
        assert spcnet_losses(network, batch.labels, 1)["variance"].device == accelerator.device
        update_bases(network)
        mean = average_modules([on_cpu, network], "")
    assert mean.head.classifier.bases.live.tolist() == [[0, 0.5]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in METHODS if find_method(name).stored])
def test_method_matches_eager_when_compiled(name, monkeypatch):
    """Only the network is compiled, and training-only methods do not change it."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    torch.compiler.reset()
    torch.testing.assert_close(train(name, compile=True), train(name), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", METHODS)
def test_method_prediction_consumes_no_random_numbers(name):
    network, images = build_network(name).eval(), torch.rand(1, 3, 32, 32)
    before = torch.get_rng_state()
    network(images)
    assert torch.equal(torch.get_rng_state(), before)
