"""Per-image trust and per-pixel confidence."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_synthetic_pair
from torch.nn import functional as F

import dgseg
from dgseg.inference.trust import compute_trust
from dgseg.runs.members import get_member_paths


def test_compute_trust_matches_hand_calculation():
    probabilities = torch.tensor([[0.95, 0.03, 0.02], [0.2, 0.5, 0.3], [0.4, 0.2, 0.4]]).T[:, None]
    assert compute_trust(probabilities.log() + 7, summed=False).item() == pytest.approx((0.92 + 0.2 + 0) / 3)
    assert compute_trust(2 * probabilities, summed=True).item() == pytest.approx((0.92 + 0.2 + 0) / 3)


@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 1, 1e4]))
def test_compute_trust_is_bounded_and_independent_of_class_order(classes, height, width, scale):
    logits = scale * torch.randn(classes, height, width)
    assert 0 <= compute_trust(logits, False) <= 1
    torch.testing.assert_close(compute_trust(logits.flip(0), False), compute_trust(logits, False))


@torch.no_grad()
def test_confidence_is_max_probability_of_unfolded_network(revt_run):
    image, _ = make_synthetic_pair(np.random.default_rng(0), (70, 90))
    model = dgseg.load(revt_run, "cpu")
    mask, _, confidence = model.assess(image, confidence=True)
    logits = F.interpolate(model.network(model.preprocess(image)[0]), (70, 90), mode="bilinear")
    assert np.abs(confidence - 255 * logits[0].softmax(0).amax(0).numpy()).max() < 0.6
    assert np.array_equal(mask, model.predict(image))


def compute_reference_probabilities(run, images, option):
    """The class probabilities of 1×3×48×64 `images`, computed with the unfolded networks."""
    network = dgseg.load(run, "cpu").network
    if option == "flip":
        return (network(images).softmax(1) + network(images.flip(3)).flip(3).softmax(1)) / 2
    if option == "window":  # two squares, which share 32 columns
        left, right = network(images[..., :48]), network(images[..., 16:])
        return torch.cat(
            [left[..., :16], (left[..., 16:] + right[..., :32]) / 2, right[..., 32:]], 3
        ).softmax(1)
    if option == "ensemble":
        members = [dgseg.load(file, "cpu").network for file in get_member_paths([str(run)])]
        return sum(member(images).softmax(1) for member in members) / 3
    pixels = (images[0] * 255).round().byte().permute(1, 2, 0).numpy()
    large = torch.from_numpy(cv2.resize(pixels, (96, 72))).permute(2, 0, 1)[None] / 255
    return (
        network(large).softmax(1) + F.interpolate(network(images), (72, 96), mode="bilinear").softmax(1)
    ) / 2


@pytest.mark.parametrize(
    ("option", "value"), [("flip", True), ("scales", [1, 1.5]), ("window", 48), ("ensemble", "mean")]
)
@torch.no_grad()
def test_assess_matches_reference_probabilities_for_every_option(revt_run, option, value):
    image, _ = make_synthetic_pair(np.random.default_rng(0))
    model = dgseg.load(revt_run, "cpu", size="native", **{option: value, "stride": 16 * (option == "window")})
    model = model.with_options({"blend": False})
    probabilities = compute_reference_probabilities(
        revt_run, torch.from_numpy(image).permute(2, 0, 1)[None] / 255, option
    )
    first, second = probabilities[0].topk(2, dim=0).values
    expected = F.interpolate(probabilities, (48, 64), mode="bilinear")[0].numpy()
    _, trust, confidence = model.assess(image, confidence=True)
    assert trust == pytest.approx(float((first - second).mean()), abs=1e-5)
    assert np.abs(confidence - 255 * expected.max(0)).max() < 0.51
    np.testing.assert_allclose(model.probabilities(image), expected, atol=1e-4)
