"""Freezing and adapters."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import have_same_weights, make_model, perturb_weights, run_before_step
from torch import nn

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.training_settings import TuningSettings
from dgseg.training.adapters import AdaptedLinear, merge_adapters
from dgseg.training.tuning import list_encoder_blocks, prepare_encoder

TINY_VIT_OVERRIDES = {
    **{"encoder.name": "test_vit", "encoder.weights": "random", "head.width": 8, "tuning.rank": 2},
    **{"augment.crop": 48, "augment.resize.size": "native", "batch_size": 2, "checkpoint_every": 2},
}
MODEL = "model.safetensors"


def train_fast(source, out, overrides=None, **options):
    options = {"steps": 4, "precision": "fp32", "device": "cpu"} | options
    return dgseg.train("fast", source, out, set=TINY_VIT_OVERRIDES | (overrides or {}), **options)


def list_changed_tensors(run):
    """The names of the encoder tensors that differ from the initial weights."""
    recipe, trained = resolve_recipe(run / "recipe.toml"), load_file(run / MODEL)
    initial = load_pretrained(recipe.encoder, recipe.seed).tensors
    assert {f"encoder.{name}" for name in initial} == {
        name for name in trained if name.startswith("encoder.")
    }
    return {name for name, tensor in initial.items() if not torch.equal(tensor, trained[f"encoder.{name}"])}


@pytest.mark.parametrize(
    ("encoder", "count"),
    [("test_vit", 6), ("mit_b0", 8), ("resnet18", 8), ("mobilenetv2_100", 17), ("shufflenet_v2_x1_0", 16)],
)
def test_list_encoder_blocks_finds_all_blocks(encoder, count):
    assert len(list_encoder_blocks(make_model(encoder).network.encoder)) == count


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["test_vit", "mit_b0", "eva02_tiny_patch14_224"])
@pytest.mark.parametrize("adapter", ["lora", "soma"])
@torch.no_grad()
def test_adapters_preserve_outputs_when_added_and_merged(encoder, adapter):
    network = perturb_weights(make_model(encoder).network).eval()
    adapted, images = deepcopy(network), torch.rand(2, 3, 64, 48)
    prepare_encoder(adapted.encoder, TuningSettings(adapter=adapter, rank=4, frozen=0.5))
    torch.testing.assert_close(adapted(images), network(images), rtol=1e-4, atol=1e-4)

    for parameter in adapted.encoder.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    unmerged = adapted(images)
    assert (unmerged - network(images)).abs().max() > 0.01
    merge_adapters(adapted)
    network.load_state_dict(adapted.state_dict())
    torch.testing.assert_close(network(images), unmerged, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["matrix product", "convolution", "bf16"])
@pytest.mark.parametrize(("shape", "projection_count"), [((9, 8), 1), ((2, 7, 8), 3)])
def test_adapted_linear_matches_autograd_of_merged_weight(monkeypatch, mode, shape, projection_count):
    monkeypatch.setattr("dgseg.models.ops._IS_CONVOLUTION_FASTER", mode == "convolution")
    layer = AdaptedLinear(nn.Linear(8, 12), "soma", 2, projection_count)
    inputs = [torch.randn(shape, requires_grad=True), layer.up, layer.down]
    with torch.autocast("cpu", enabled=mode == "bf16"):
        actual = layer(inputs[0]).float()
    expected = inputs[0] @ (layer.frozen.weight + (layer.up @ layer.down).flatten(0, 1)).T + layer.bias
    results = ([output, *torch.autograd.grad(output.sin().sum(), inputs)] for output in (actual, expected))
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert actual_tensor.shape == expected_tensor.shape
        error = (actual_tensor - expected_tensor).norm() / expected_tensor.norm()
        assert error < (0.03 if mode == "bf16" else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_adapted_linear_compiles_to_one_graph(uses_autocast):
    layer, tokens = AdaptedLinear(nn.Linear(8, 12), "soma", 2, 3), torch.randn(2, 7, 8, requires_grad=True)
    with torch.autocast("cpu", enabled=uses_autocast):
        outputs = torch.compile(layer, backend="aot_eager", fullgraph=True)(tokens), layer(tokens)
    inputs = tokens, layer.up, layer.down
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in outputs))
    torch.compiler.reset()


def test_soma_trains_smallest_singular_components():
    layer = nn.Linear(5, 15)
    weights = layer.weight.detach().numpy().reshape(3, 5, 5).copy()
    adapted = AdaptedLinear(layer, "soma", 2, 3)
    values = np.linalg.svd(weights, compute_uv=False)
    trained = (adapted.up @ adapted.down).detach().numpy()
    np.testing.assert_allclose(np.linalg.svd(trained, compute_uv=False)[:, :2], values[:, 3:], atol=1e-6)
    np.testing.assert_allclose(np.linalg.svd(weights - trained, compute_uv=False)[:, :3], values[:, :3], 1e-5)
    torch.testing.assert_close(adapted.up.norm(dim=1), adapted.down.norm(dim=2))


@pytest.mark.parametrize("adapter", ["lora", "soma"])
def test_keep_interpolates_adapters_but_not_head(source, adapter):
    def train_weights(keep):
        recipe = dgseg.Recipe.named(
            "fast", TINY_VIT_OVERRIDES | {"tuning.adapter": adapter, "tuning.keep": keep}
        )
        trainer = dgseg.Trainer(
            recipe.changed({"optimizer.lr": 0.05, "tuning.calibrate_area": False}),
            source,
            device="cpu",
            precision="fp32",
        )
        return trainer.fit(2).network.state_dict(), trainer.plan.initial_weights.tensors

    (full, initial), (interpolated, _) = train_weights(1), train_weights(0.25)
    expected = {
        f"encoder.{name}": 0.75 * tensor + 0.25 * full[f"encoder.{name}"] for name, tensor in initial.items()
    }
    torch.testing.assert_close(interpolated, full | expected)
    assert max((interpolated[name] - full[name]).abs().max() for name in expected) > 1e-3


def test_adapters_change_only_linear_weights_of_trainable_blocks(tmp_path, source):
    train_fast(source, tmp_path)
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    assert list_changed_tensors(tmp_path) == {
        f"network.blocks.{n}.{layer}.weight" for n in range(2, 6) for layer in layers
    }


@pytest.mark.slow
def test_frozen_blocks_keep_batch_norm_statistics(tmp_path, source):
    overrides = {
        "encoder.name": "resnet10t",
        "head.kind": "segformer",
        "tuning": {"adapter": "none", "frozen": 0.5},
    }
    train_fast(source, tmp_path, overrides)
    assert {name.split(".")[1] for name in list_changed_tensors(tmp_path)} == {"layer3", "layer4"}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "soma"])
def test_adapters_resume_exactly_and_ignore_dev_scoring(tmp_path, source, target, monkeypatch, adapter):
    overrides = {"tuning.adapter": adapter}
    train_fast(source, tmp_path / "uninterrupted", overrides, dev=target)
    trained_steps = run_before_step(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_fast(source, tmp_path / "resumed", overrides)
    trained_steps.append("failed")
    train_fast(source, tmp_path / "resumed", overrides)
    assert trained_steps == [0, 1, 2, "failed", 2, 3]
    assert have_same_weights(tmp_path / "uninterrupted" / MODEL, tmp_path / "resumed" / MODEL)


def test_average_uses_merged_weights(tmp_path, source):
    train_fast(source, tmp_path, {"members.presets": [1, 2], "tuning.adapter": "lora", "optimizer.lr": 0.05})
    name = "encoder.network.blocks.5.mlp.fc1.weight"
    first, second = (load_file(file)[name] for file in tmp_path.glob(f"members/*/{MODEL}"))
    assert torch.linalg.matrix_rank(first - second, atol=1e-5) == 4  # two updates of rank 2
    torch.testing.assert_close(load_file(tmp_path / MODEL)[name], (first + second) / 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"encoder.name": "resnet10t"}, "detail head needs a ViT"),
        ({"encoder.name": "resnet10t", "head.kind": "segformer"}, "Adapters need a transformer"),
        ({"tuning.frozen": 1}, "Lower 'tuning.frozen'"),
    ],
)
def test_train_rejects_incompatible_tuning_before_writing(tmp_path, source, overrides, message):
    with pytest.raises(DgsegError, match=message):
        train_fast(source, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_fast_recipe_learns_tiny_dataset(tmp_path, source, target):
    overrides = {"optimizer.head_lr": 0.02, "checkpoint_every": 100}
    assert train_fast(source, tmp_path, overrides, steps=150, eval=target)["results"][0]["miou"] > 85


@pytest.mark.parametrize("name", ["strong", "best"])
def test_large_recipes_crop_multiple_of_patch_size(name):
    recipe = resolve_recipe(name)
    assert (
        recipe.resolve_auto_defaults().augment.crop % 14 == 0
        and recipe.tuning == resolve_recipe("fast").tuning
    )
