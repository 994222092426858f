"""The optimiser's parameter groups and schedules."""

import pytest
from support import make_model

from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.training_settings import OptimizerSettings
from dgseg.training.optimizer import apply_schedule, build_optimizer, compute_learning_rate

ADAMW, SGD = (resolve_recipe(name).optimizer for name in ("revt-b5", "revt-b5-sgd"))


def get_lr_and_decay(network, settings):
    groups = build_optimizer(network, settings).param_groups
    actual = {
        parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]
    }
    return {name: actual[parameter] for name, parameter in network.named_parameters()}


def test_optimizer_exempts_only_encoder_layer_norms_from_decay():
    for name, actual in get_lr_and_decay(make_model().network, ADAMW).items():
        expected = (6e-4, 0.01) if name.startswith("head") else (6e-5, 0 if "norm" in name else 0.01)
        assert actual == expected, name


def test_optimizer_decays_batch_norm_and_uses_head_lr_for_auxiliary_head():
    network = make_model("resnet18", {"kind": "deeplab-separable", "width": 8, "auxiliary": True}).network
    for name, actual in get_lr_and_decay(network, SGD).items():
        assert actual == (1e-3 if name.startswith("encoder") else 1e-2, 5e-4), name
    assert build_optimizer(network, SGD).defaults["momentum"] == 0.9


def test_learning_rate_matches_hand_calculation():
    rates = [compute_learning_rate(6e-5, step, 40_000, ADAMW) for step in (0, 750, 1500, 39_999)]
    assert rates == pytest.approx([6e-11, 6e-5 * 0.98125 * 0.5000005, 6e-5 * 0.9625, 1.5e-9], rel=1e-6, abs=0)
    rates = [compute_learning_rate(1e-2, step, 60_000, SGD) for step in (0, 30_000, 60_000)]
    assert rates == pytest.approx([1e-2, 0.0099 * 0.5**0.9 + 1e-4, 1e-4])


def test_learning_rate_warmup_scales_with_steps():
    assert compute_learning_rate(1, 75, 4000, ADAMW) == pytest.approx(
        compute_learning_rate(1, 750, 40_000, ADAMW)
    )


def test_optimizer_applies_layer_decay():
    network = make_model("test_vit", {"kind": "linear"}).network  # six blocks
    network.requires_grad_(True)
    actual = get_lr_and_decay(network, OptimizerSettings(lr=64, head_lr=7, layer_decay=0.5))
    names = [
        "cls_token",
        "patch_embed.proj.bias",
        "blocks.0.norm1.bias",
        "blocks.4.mlp.fc1.bias",
        "norm.bias",
    ]
    assert [actual[f"encoder.network.{name}"][0] for name in names] == [1, 1, 2, 32, 64]
    assert actual["head.classifier.bias"][0] == 7


@pytest.mark.parametrize(("annealed", "expected"), [(False, [0.1, 0.1, 0.1]), (True, [0.1, 0.075, 0.025])])
def test_schedule_anneals_weight_decay(annealed, expected):
    settings = OptimizerSettings(weight_decay=0.1, anneal_weight_decay=annealed)
    optimizer, decays = build_optimizer(make_model().network, settings), []
    for step in range(3):
        apply_schedule(optimizer, step, 3, settings)
        decays.append({group["name"]: group["weight_decay"] for group in optimizer.param_groups})
    assert [decay["encoder"] for decay in decays] == pytest.approx(expected)
    assert {decay["encoder norms"] for decay in decays} == {0}
