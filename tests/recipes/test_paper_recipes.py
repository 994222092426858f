"""The paper recipes follow the authors' scripts in source order, step counts and initial weights."""

from collections import Counter

import pytest
import torch
import torchvision
from support import (
    TINY_OVERRIDES,
    have_same_weights,
    make_dataset,
    make_model,
    perturb_weights,
    run_before_step,
    train_tiny,
)

from dgseg import DgsegError, Trainer
from dgseg.data.sampling import EpochSampler, RoundRobinSampler
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.shipped import BUILTIN_RECIPES
from dgseg.runs.resume import list_recipe_differences
from dgseg.training.step import NetworkTrainer


def test_round_robin_block_size_keeps_order_within_source():
    interleaved, blocked = (
        RoundRobinSampler([EpochSampler(5), EpochSampler(3)], 7, block_size) for block_size in (1, 4)
    )
    sampled = {position: blocked[position] for position in reversed(range(48))}
    assert [sampled[position][0] for position in range(48)] == ([0] * 4 + [1] * 4) * 6
    for source in (0, 1):
        samples = [sampled[position] for position in range(48) if sampled[position][0] == source]
        assert samples == [interleaved[position] for position in range(source, 48, 2)]
    assert Counter(index for source, index, _ in sampled.values() if source == 1) == {0: 8, 1: 8, 2: 8}


def test_round_robin_block_size_is_irrelevant_for_one_source():
    interleaved, blocked = (RoundRobinSampler([EpochSampler(5)], 7, block_size) for block_size in (1, 4))
    assert [blocked[position] for position in range(20)] == [interleaved[position] for position in range(20)]


def test_alternate_sources_uses_one_source_per_step(tmp_path, monkeypatch):
    sources, domains = [make_dataset(tmp_path / str(seed), seed=seed) for seed in range(3)], []

    def step(self, step, batch):
        domains.append(batch.domains.tolist())
        return {"cross_entropy": torch.zeros(())}

    monkeypatch.setattr(NetworkTrainer, "train_step", step)
    Trainer(
        resolve_recipe("baseline-b2", TINY_OVERRIDES | {"alternate_sources": True}), sources, device="cpu"
    ).fit(4)
    assert domains == [[0, 0], [1, 1], [2, 2], [0, 0]]


@pytest.mark.slow
def test_alternate_sources_resumes_within_round(tmp_path, monkeypatch):
    sources = [make_dataset(tmp_path / str(seed), seed=seed) for seed in range(2)]
    overrides = {"alternate_sources": True, "checkpoint_every": 1}
    train_tiny(sources, tmp_path / "uninterrupted", overrides)
    trained_steps = run_before_step(monkeypatch, 1, lambda: trained_steps.append("failed") or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_tiny(sources, tmp_path / "resumed", overrides)
    train_tiny(sources, tmp_path / "resumed", overrides)
    assert trained_steps == [0, "failed", 1, 2]
    assert have_same_weights(*(tmp_path / run / "model.safetensors" for run in ("uninterrupted", "resumed")))


@pytest.mark.parametrize(
    ("name", "steps", "batch_size", "alternate_sources", "stride"),
    [
        ("ibn-r50", 80_000, 16, True, 16),
        ("robustnet-r50", 80_000, 16, True, 16),
        ("robustnet-r50-3src", 120_000, 12, False, 16),
        ("robustnet-r101-1src", 40_000, 16, False, 8),
        ("wildnet-r50", 60_000, 8, False, 16),
        ("wildnet-r50-2src", 120_000, 8, True, 16),
        ("wildnet-star-r50-3src", 180_000, 8, True, 16),
    ],
)
def test_comparator_recipes_match_published_setups(name, steps, batch_size, alternate_sources, stride):
    recipe = resolve_recipe(name)
    assert (recipe.steps, recipe.batch_size) == (steps, batch_size)
    assert (recipe.alternate_sources, recipe.encoder.output_stride) == (alternate_sources, stride)


@pytest.mark.parametrize(
    ("name", "images_per_epoch"),
    [("r50", 2 * 6580), ("r50-3src", 3 * 6580), ("r50-1src", 12_388), ("r101-1src", 12_388)],
)
def test_robustnet_calibrates_on_500_images_after_six_epochs(name, images_per_epoch):
    recipe = resolve_recipe(f"robustnet-{name}")
    settings = recipe.methods["robustnet"]
    assert 499 < settings.calibration * recipe.steps <= 500
    assert settings.warmup * recipe.steps * recipe.batch_size / images_per_epoch == pytest.approx(6, 0.02)


@pytest.mark.parametrize("name", [name for name in BUILTIN_RECIPES if name.endswith("-mini")])
def test_mini_recipes_differ_from_baseline_only_by_method(name):
    method_keys = ("methods", "augment.effects.probability", "domains")
    method_keys = ("members.", "optimizer.lr") if name == "revt-mini" else method_keys
    differences = list_recipe_differences(resolve_recipe("baseline-mini"), resolve_recipe(name))
    assert [difference for difference in differences if not difference.key.startswith(method_keys)] == []


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["download", "file"])
def test_mobilenet_matches_torchvision(tmp_path, monkeypatch, origin):
    reference, requested_files = perturb_weights(torchvision.models.mobilenet_v2()).eval(), []
    torch.save(reference.state_dict(), file := tmp_path / "mobilenet.pth")
    monkeypatch.setattr(
        torchvision.models.MobileNet_V2_Weights,
        "get_state_dict",
        lambda weights, **_: requested_files.append(weights.url.rpartition("/")[2]) or reference.state_dict(),
    )
    overrides = {"encoder.weights": str(file)} if origin == "file" else {}
    settings = resolve_recipe("spcnet-mobilenet", overrides).encoder
    encoder = make_model("mobilenetv2_100").network.encoder.eval()
    encoder.load_state_dict(load_pretrained(settings, 0).tensors)
    images = torch.rand(2, 3, 64, 64)
    for stage, blocks in zip(encoder(images), (7, 11, 18, 19), strict=True):
        torch.testing.assert_close(stage, reference.features[:blocks](images))
    assert requested_files == (["mobilenet_v2-b0353104.pth"] if origin == "download" else [])


def test_mobilenet_rejects_weights_of_other_width(tmp_path):
    torch.save(torchvision.models.mobilenet_v2(width_mult=0.5).state_dict(), file := tmp_path / "half.pth")
    with pytest.raises(DgsegError, match="wrong shape"):
        load_pretrained(resolve_recipe("spcnet-mobilenet", {"encoder.weights": str(file)}).encoder, 0)
