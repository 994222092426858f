"""Cross-entropy, Dice, class weights and logit adjustment."""

import math

import cv2
import numpy as np
import pytest
import torch
from support import TINY_OVERRIDES, make_black_image, make_model, train_tiny, write_file

import dgseg
from dgseg.models.heads import Outputs
from dgseg.recipes.training_settings import LossSettings
from dgseg.training.losses import (
    compute_dice_loss,
    compute_logit_offsets,
    compute_segmentation_losses,
    compute_thin_recall_loss,
    find_thin_pixels,
)


def compute_losses(network, outputs, labels, settings):
    return compute_segmentation_losses(
        network, outputs, labels, settings, lambda count: count(labels).clamp(min=1)
    )


@pytest.mark.parametrize(("mean_over", "fraction"), [("all", 0.25), ("labelled", 1)])
def test_loss_denominator_follows_mean_over(mean_over, fraction):
    outputs, labels = Outputs([], None, None, torch.zeros(1, 3, 2, 2), None), torch.full((1, 2, 2), 255)
    network, settings = make_model().network, LossSettings(mean_over=mean_over)
    assert compute_losses(network, outputs, labels, settings)["cross_entropy"] == 0
    labels[0, 0, 0] = 1
    assert compute_losses(network, outputs, labels, settings)["cross_entropy"].item() == pytest.approx(
        fraction * math.log(3)
    )


def test_loss_class_weights_match_pytorch(tmp_path, source):
    logits, labels = torch.randn(2, 3, 5, 5), torch.tensor([0, 1, 2, 255])[torch.randint(4, (2, 5, 5))]
    settings = LossSettings(mean_over="labelled", class_weights={"Bar": 5, "ground": 0.5})
    actual = compute_losses(make_model().network, Outputs([], None, None, logits, None), labels, settings)
    expected = torch.nn.CrossEntropyLoss(torch.tensor([0.5, 1, 5]), ignore_index=255)(logits, labels)
    torch.testing.assert_close(actual["cross_entropy"], expected)
    with pytest.raises(dgseg.DgsegError, match=r"names 'bars', which no source has.*bar"):
        train_tiny(source, tmp_path, {"loss.class_weights.bars": 2})
    with pytest.raises(dgseg.DgsegError, match="sets the class weights"):
        dgseg.Recipe.named("sansaw-small", {"loss.class_weights.road": 2})


def test_logit_offsets_match_hand_calculation():
    offsets = compute_logit_offsets(np.array([0.9, 0.1, 1e-6]), 0.5).flatten()
    assert offsets.exp().tolist() == pytest.approx([0.9**0.5, 0.1**0.5, 0.1])


@pytest.mark.parametrize(("strength", "expected"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_logit_adjustment_removes_class_prior(tmp_path, strength, expected):
    """On uninformative images, the prior odds 1/9 become `(1 / 9) ** (1 - strength)`."""
    label = np.zeros((32, 32), np.uint8)
    label.flat[np.random.default_rng(0).choice(label.size, 102, replace=False)] = 1
    write_file(tmp_path / "images/0.png", image := make_black_image(label))
    write_file(tmp_path / "labels/0.png", label)
    write_file(tmp_path / "classes.txt", "ground\nspeck")
    overrides = {"encoder.name": "test_resnet", "head.kind": "linear", "tuning.frozen": 1, "augment.crop": 32}
    overrides |= {"loss.logit_adjustment": strength, "members.presets": [3], "optimizer.head_lr": 0.2}
    recipe = dgseg.Recipe.named("baseline-b2", TINY_OVERRIDES | overrides | {"encoder.drop_path": 0})
    model = dgseg.Trainer(recipe, tmp_path, device="cpu", precision="fp32").fit(120)
    assert model.probabilities(image)[1].mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("labels", ["full", "shrunk"])
def test_loss_of_auxiliary_head_is_weighted(labels):
    network = make_model("resnet18", {"kind": "deeplab", "width": 8, "auxiliary": True}).network
    torch.nn.init.zeros_(network.auxiliary.classifier.weight)
    outputs = network.outputs(torch.rand(2, 3, 64, 64))
    losses = compute_losses(
        network, outputs, torch.ones(2, 64, 64).long(), LossSettings(auxiliary_labels=labels)
    )
    assert losses["auxiliary"].item() == pytest.approx(0.4 * math.log(3), rel=1e-4)


def test_dice_loss_matches_hand_calculation():
    probabilities = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.8, 0.1], [0.2, 0.6, 0.2], [0.9, 0.05, 0.05]])
    logits, labels = probabilities.log().T.reshape(1, 3, 2, 2), torch.tensor([[[0, 1], [1, 255]]])
    scores = (2 * 0.5 + 1) / (1 + 0.8 + 1), (2 * 1.4 + 1) / (2 + 1.65 + 1)  # the third class is absent
    assert compute_dice_loss(logits, labels).item() == pytest.approx(1 - sum(scores) / 2)
    assert compute_dice_loss(logits, torch.full_like(labels, 255)) == 0


@pytest.mark.parametrize("name", ["fast", "strong", "best"])
def test_builtin_recipe_has_no_logit_adjustment(name):
    """It inflates the predicted area of thin objects."""
    assert dgseg.Recipe.named(name).loss.logit_adjustment == 0


@pytest.mark.parametrize("seed", range(3))
def test_thin_pixels_are_those_that_opencv_opening_removes(seed):
    noise = np.random.default_rng(seed).standard_normal((40, 50, 3))
    label = cv2.GaussianBlur(noise, (0, 0), 3).argmax(2)
    opened = [
        cv2.morphologyEx(np.uint8(label == index), cv2.MORPH_OPEN, np.ones((5, 5))) for index in range(3)
    ]
    expected = ~np.any(opened, 0)
    assert 0 < expected.mean() < 0.5
    np.testing.assert_array_equal(find_thin_pixels(torch.from_numpy(label)[None])[0], expected)


def test_thin_pixels_exclude_strokes_of_sparse_label():
    labels = torch.full((1, 20, 20), 255)
    labels[0, 5], labels[0, 15] = 0, 1
    assert not find_thin_pixels(labels).any()


def test_thin_recall_loss_counts_only_thin_pixels():
    """A line of 30 pixels has the probability 3/4. The wide object and the background do not count."""
    labels, logits = torch.zeros(1, 30, 30, dtype=torch.long), torch.zeros(1, 2, 30, 30)
    labels[0, 8], labels[0, 20:], logits[0, 1, 8] = 1, 1, math.log(3)
    assert compute_thin_recall_loss(logits, labels).item() == pytest.approx(30 / 4 / (30 + 20))
    assert compute_thin_recall_loss(logits, torch.zeros_like(labels)) == 0
