"""The training step on a GPU: tests with meta tensors or mocks, and the `gpu` tests that need a device."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import (
    SMALLEST_OVERRIDES,
    SPCNET_OVERRIDES,
    TINY_OPTIONS,
    have_same_weights,
    make_model,
    run_before_step,
    train_tiny,
)

import dgseg
from dgseg import DgsegError
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.training import step as step_module

MODEL = "model.safetensors"
NETWORKS = [("mit_b0", "segformer"), ("resnet10t", "deeplab"), ("vit_tiny_patch16_224", "detail")]


def make_trainer_and_batch(device, precision, encoder, head, **settings):
    methods = {"style_projection": True, "semantic_clustering": True}
    network = make_model(
        encoder, {"kind": head, "width": 8, "auxiliary": True}, methods=methods, domains=2
    ).network
    settings = TrainingSettings(accumulate=2, loss={"mean_over": "labelled"}, **settings)
    trainer = step_module.NetworkTrainer(
        network, SimpleNamespace(seed=0), settings, Hardware(torch.device(device), precision)
    )
    tensors = torch.rand(4, 3, 48, 48), torch.randint(3, (4, 48, 48)), torch.tensor([0, 1, 0, 1])
    return trainer, Batch(*(tensor.to(device) for tensor in tensors), {})


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "head"), NETWORKS)
def test_train_step_reads_no_device_value(encoder, head):
    """Meta tensors have no values, so any operation that would synchronise raises."""
    trainer, batch = make_trainer_and_batch("meta", "fp32", encoder, head, optimizer={"kind": "sgd"})
    assert all(loss.is_meta for loss in trainer.train_step(0, batch).values())
    assert all(
        parameter.grad is not None for parameter in trainer.network.parameters() if parameter.requires_grad
    )


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "head"), NETWORKS)
def test_forward_compiles_to_one_graph(encoder, head):
    trainer, batch = make_trainer_and_batch("cpu", "fp32", encoder, head, dropout=False)
    compiled = torch.compile(trainer.network.outputs, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch.images).logits, trainer.forward(batch.images).logits)
    torch.compiler.reset()


def test_sync_batch_norm_keeps_outputs_and_tensor_names(monkeypatch):
    network = make_model("mobilenetv2_100", methods={"style_projection": True}).network.eval()
    images, names = torch.rand(1, 3, 40, 40), list(network.state_dict())
    expected = network(images)
    monkeypatch.setattr(step_module, "uses_sync_batch_norm", lambda _: True)
    synced = step_module.NetworkTrainer(
        network, None, TrainingSettings(), resolve_hardware("cpu", "fp32")
    ).network.eval()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in synced.modules())
    assert list(synced.state_dict()) == names
    torch.testing.assert_close(synced(images), expected)


@pytest.mark.slow
def test_fp16_loss_scale_is_restored_on_resume(tmp_path, source, monkeypatch):
    monkeypatch.setattr(
        "dgseg.training.trainer.resolve_hardware", lambda *_: Hardware(torch.device("cpu"), "fp16")
    )
    monkeypatch.setattr(Hardware, "autocast", lambda _: torch.autocast("cpu", enabled=False))
    scaler = torch.GradScaler
    monkeypatch.setattr(
        torch, "GradScaler", lambda *args, **kwargs: scaler(*args, 2.0**127, 2, 2**-30, **kwargs)
    )
    overrides = SMALLEST_OVERRIDES | {"checkpoint_every": 2}
    train_tiny(source, tmp_path / "uninterrupted", overrides, steps=4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        run_before_step(patch, 2, lambda: 1 / 0)
        train_tiny(source, tmp_path / "resumed", overrides, steps=4)
    train_tiny(source, tmp_path / "resumed", overrides, steps=4)
    assert have_same_weights(tmp_path / "uninterrupted" / MODEL, tmp_path / "resumed" / MODEL)


def test_resolve_hardware_assigns_gpu_by_local_rank(monkeypatch):
    for key, value in {
        "RANK": 5,
        "WORLD_SIZE": 8,
        "LOCAL_RANK": 1,
        "LOCAL_WORLD_SIZE": 4,
        "MASTER_ADDR": "",
    }.items():
        monkeypatch.setenv(key, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr("dgseg.hardware.diagnose_cuda_device", lambda _: None)
    assert resolve_hardware("auto", "fp16").device == torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(DgsegError, match="CUDA"):
        resolve_hardware("auto", "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize(("encoder", "head"), NETWORKS)
@pytest.mark.parametrize(("precision", "optimizer"), [("bf16", "adamw"), ("fp16", "sgd")])
def test_train_step_does_not_synchronize_cuda(encoder, head, precision, optimizer):
    trainer, batch = make_trainer_and_batch("cuda", precision, encoder, head, optimizer={"kind": optimizer})
    trainer.train_step(0, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.train_step(1, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "overrides"), [("fp16", {}), ("auto", {"compile": True}), ("auto", SPCNET_OVERRIDES)]
)
def test_train_on_gpu_learns_and_scores_like_cpu(tmp_path, source, target, precision, overrides):
    report = train_tiny(
        source, tmp_path, overrides, eval=target, steps=60, device="cuda", precision=precision
    )
    on_cpu = dgseg.evaluate(tmp_path, target, device="cpu")["results"][0]["miou"]
    assert 60 < report["results"][0]["miou"] == pytest.approx(on_cpu, abs=0.5)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_train_on_two_gpus_learns(tmp_path, source, target):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "dgseg",
    ]
    subprocess.run(
        [
            *command,
            "train",
            "baseline-b2",
            "--source",
            source,
            "--out",
            tmp_path,
            "--steps",
            "60",
            *TINY_OPTIONS,
        ],
        check=True,
    )
    assert dgseg.evaluate(tmp_path, target)["results"][0]["miou"] > 60
