"""The contract that every built-in method must meet."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    CLASSES,
    TINY_OVERRIDES,
    have_same_weights,
    make_dataset,
    make_synthetic_pair,
    run_before_step,
    run_torchrun,
    to_set_options,
)

import dgseg
from dgseg.hardware import Hardware
from dgseg.methods.protocol import Batch
from dgseg.methods.settings import _BUILTIN_ENTRY_POINTS
from dgseg.recipes.resolve import resolve_recipe
from dgseg.training import member as training
from dgseg.training.step import NetworkTrainer

MODEL = "model.safetensors"
SMALL_OVERRIDES = TINY_OVERRIDES | {
    "encoder.name": "test_resnet",
    "encoder.output_stride": 16,
    "batch_size": 4,
    "checkpoint_every": 2,
}
METHODS = {
    "revt-r18-small": {"members.presets": [1, 4]},
    "spcnet-small": {"methods.semantic_clustering.width": 8},
    "ibn-small": {},
    "robustnet-small": {"methods.robustnet.warmup": 0.3},
    "sansaw-small": {"methods.sansaw.classes": list(CLASSES)},
    "wildnet-small": {"methods.wildnet": {"grid": 8, "wild_grid": 2, "queue": 40}},
    "mldg-small": {},
    "pinthemem-small": {},
    "drpc-small": {},
    "fsdr-small": {},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory, source):
    return [source, make_dataset(tmp_path_factory.mktemp("data") / "second", count=4, seed=2)]


def train(name, sources, out, overrides=None, **options):
    options = {"steps": 4, "precision": "fp32", "device": "cpu"} | options
    return dgseg.train(name, sources, out, set=SMALL_OVERRIDES | METHODS[name] | (overrides or {}), **options)


@pytest.fixture(scope="module", params=METHODS)
def trained(request, tmp_path_factory, sources, target):
    """A recipe's name, its run directory and report, and the `NetworkTrainer` of its last member."""
    out, trainers = tmp_path_factory.mktemp("run"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            training, "NetworkTrainer", lambda *args: trainers.append(NetworkTrainer(*args)) or trainers[-1]
        )
        report = train(request.param, sources, out, {"checkpoint_every": 99}, steps=50, eval=target)
    return request.param, out, report, trainers[-1]


def test_contract_covers_every_builtin_method():
    used = {method for name in METHODS for method in resolve_recipe(name).methods}
    # Teaching needs unlabelled images, and is tested with the teacher.
    assert used == {point.name for point in _BUILTIN_ENTRY_POINTS} - {"teaching"}


def test_method_learns_tiny_dataset(trained):
    assert trained[2]["results"][-1]["miou"] > 70  # one class everywhere would score under 20


@torch.no_grad()
def test_method_saves_and_loads(trained):
    _, out, _, trainer = trained
    file, images = [out / MODEL, *sorted(out.glob(f"members/*/{MODEL}"))][-1], torch.rand(2, 3, 50, 70)
    network = dgseg.load(file).network
    torch.testing.assert_close(network(images), deepcopy(trainer.network).eval()(images))
    torch.testing.assert_close(network(images)[:1], network(images[:1]), rtol=1e-3, atol=1e-3)


def test_method_exports_to_onnx(trained, tmp_path):
    """A dynamic size takes longer to export, and matters only for methods that add layers."""
    (name, out, _, trainer), (image, _) = trained, make_synthetic_pair(np.random.default_rng(7))
    if not trainer.network.methods and name != "revt-r18-small":  # the same network as ReVT's
        assert not dgseg.load(out).config.architecture.methods
        return
    size = None if name.startswith(("ibn", "sansaw", "pinthemem")) else "64x48"
    assert dgseg.export(out, tmp_path / "model.onnx", size=size)["error"] < 1e-3
    assert (
        dgseg.load(tmp_path / "model.onnx").predict(image) == dgseg.load(out).predict(image)
    ).mean() > 0.999


@pytest.mark.parametrize(
    "precision", ["fp32", pytest.param("bf16", id="mixed"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_method_stays_finite_on_degenerate_batches(trained, precision):
    original = trained[3]
    device = torch.device("cuda" if precision == "cuda" else "cpu")
    if precision == "bf16" and not dgseg.hardware.supports_bf16(device):
        pytest.skip("no bf16 instructions")
    hardware = Hardware(device, "fp16" if precision == "cuda" else precision)
    trainer = NetworkTrainer(
        deepcopy(original.network),
        original.samples,
        original.settings,
        hardware,
        deepcopy(dict(original.training_methods)),
    )
    (batch,) = trainer.iter_batches(range(1))
    black, labels = torch.zeros_like(batch.images), batch.labels
    one_pixel = torch.full_like(labels, 255).index_put_(tuple(torch.zeros(3, 1).long()), labels.new_ones(()))
    for images, targets in ((batch.images, labels * 0 + 255), (black, labels * 0), (black + 1, one_pixel)):
        views, references = dict.fromkeys(batch.views, images), (black,) * len(batch.references)
        losses = trainer.train_step(30, Batch(images, targets, batch.domains * 0, views, references))
        tensors = losses | trainer.network.state_dict() | trainer.method_state
        assert [name for name, tensor in tensors.items() if not tensor.isfinite().all()] == []


@pytest.mark.parametrize("name", METHODS)
def test_method_resumes_exactly(name, tmp_path, sources, target, monkeypatch):
    train(name, sources, tmp_path / "uninterrupted", {"dev_every": 3}, dev=target)
    steps = run_before_step(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(name, sources, tmp_path / "resumed")
    steps.append("failed")
    train(name, sources, tmp_path / "resumed")
    assert steps[:6] == [0, 1, 2, "failed", 2, 3]
    assert have_same_weights(tmp_path / "uninterrupted" / MODEL, tmp_path / "resumed" / MODEL)


@pytest.fixture(scope="module")
def two_process_runs(tmp_path_factory, sources):
    """The processes get 9 and 8 samples, and split each meta-learning half into two micro-batches."""
    root, commands = tmp_path_factory.mktemp("two"), {}
    for name, overrides in METHODS.items():
        overrides = (
            SMALL_OVERRIDES | {"batch_size": 17, "accumulate": 2, "augment.crop": 32, "steps": 2} | overrides
        )
        flat = dict(dgseg.settings.flatten_table(overrides))
        commands[name] = ["train", name, "--source", sources[0], "--source", sources[1], "--out", root / name]
        commands[name] += ["--precision", "fp32", "--device", "cpu", *to_set_options(flat)]
    return root, run_torchrun(root, 2, commands)


@pytest.mark.parametrize("name", METHODS)
def test_method_state_is_identical_across_processes(name, two_process_runs):
    root, outcomes = two_process_runs
    assert [status for status, _ in outcomes[name]] == [0, 0]
    assert have_same_weights(root / f"{name}-0.state", root / f"{name}-1.state")
    if name in ("robustnet-small", "wildnet-small"):
        assert load_file(root / f"{name}-0.state").keys() > load_file(root / name / MODEL).keys()
