"""Style projection against an unvectorised float64 reference, including gradients."""

from types import SimpleNamespace

import pytest
import torch
from spcnet_support import assert_same_value_and_gradients

from dgseg.methods.protocol import Batch
from dgseg.methods.spcnet.methods import ProjectionMethod
from dgseg.methods.spcnet.projection import StyleProjection
from dgseg.methods.spcnet.settings import StyleProjectionSettings
from dgseg.models.encoder import Encoder, FeatureSite

AS_PUBLISHED = {"warm_start": False, "mask_unused": False}


def compute_reference_style(image, detach=True):
    """Eq. 1."""
    source = image.detach() if detach else image
    mean = torch.stack([channel.sum() / channel.numel() for channel in source])
    variance = torch.stack(
        [((channel - m) ** 2).sum() / channel.numel() for channel, m in zip(source, mean, strict=True)]
    )
    return mean, torch.sqrt(variance + 1e-6)


def compute_reference_projection(image, bases, settings):
    """Eq. 2-6 for one D×H×W image."""
    mean, deviation = compute_reference_style(image, settings.detach)
    normalised = (image - mean[:, None, None]) / deviation[:, None, None]
    if settings.mode == "normalisation":
        return normalised
    distances = []
    for base_mean, base_deviation in bases:
        normal = torch.distributions.Normal
        distance = {
            "wasserstein": (mean - base_mean) ** 2 + (deviation - base_deviation) ** 2,
            "ratio": (mean / deviation - base_mean / base_deviation).abs(),
            "kl": torch.distributions.kl_divergence(
                normal(mean, deviation), normal(base_mean, base_deviation)
            ),
        }[settings.distance]
        distances.append(distance if settings.per_channel else distance.sum() / len(image))
    if settings.mode == "substitution":
        weights = [float(distance == min(distances)) for distance in distances]
    else:
        powers = [torch.exp(1 / (1 + distance) / settings.temperature) for distance in distances]
        weights = [power / sum(powers) for power in powers]
    new_mean, new_deviation = (
        sum(w * base[part] for w, base in zip(weights, bases, strict=True)) for part in (0, 1)
    )
    return new_deviation[:, None, None] * normalised + new_mean[:, None, None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "substitution"},
        {"mode": "normalisation"},
        {"detach": True, "temperature": 1.0},
        {"per_channel": True},
        {"distance": "ratio"},
        {"distance": "kl", "detach": True},
        {"temperature": 0.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("live", [[0, 1, 2], [0, 2]])
def test_style_projection_matches_reference(options, live):
    settings = StyleProjectionSettings(**options)
    site = StyleProjection(channels=4, domains=3, **options).double()
    site.bases.values.uniform_(0.5, 2)
    site.bases.live[live] = 1
    features = (torch.randn(3, 4, 5, 6).double() * torch.rand(3, 4, 1, 1) * 2 + 1).requires_grad_()
    bases = [site.bases.values[index].chunk(2) for index in live]
    expected = torch.stack([compute_reference_projection(image, bases, settings) for image in features])
    assert_same_value_and_gradients(site(features), expected, [features])


def test_style_projection_is_identity_before_first_update():
    features = torch.randn(2, 4, 5, 6)
    torch.testing.assert_close(StyleProjection(4, 2)(features), features)


def build_projection_method(**options):
    encoder = Encoder()
    encoder.stage, encoder.sites = torch.nn.Identity(), {"s0": FeatureSite("stage", 4)}
    method = ProjectionMethod(
        StyleProjectionSettings(**options), SimpleNamespace(encoder=encoder), domains=3
    ).double()

    def step(features, domains):
        batch = Batch(features, None, torch.tensor(domains), {})
        encoder.stage(features)
        method.observe(batch)
        encoder.stage(features + 9)  # another method's second pass
        method.after_step(None, batch)

    return method.sites["s0"].bases, step


def test_style_bases_follow_domain_means():
    """Eq. 7. Domain 1 is absent."""
    bases, step = build_projection_method(**AS_PUBLISHED)
    expected, features = bases.values.clone(), torch.randn(3, 4, 5, 6).double()
    styles = [torch.cat(compute_reference_style(image)) for image in features]
    expected[0] = 0.9 * expected[0] + 0.1 * styles[1]
    expected[2] = 0.9 * expected[2] + 0.1 * (styles[0] + styles[2]) / 2
    step(features, [2, 0, 2])
    torch.testing.assert_close(bases.values, expected)
    assert bases.live.tolist() == [1, 0, 1]


def test_warm_start_uses_cumulative_mean_then_momentum():
    bases, step = build_projection_method(momentum=0.7)
    means = []
    for level in (3.0, 6.0, 12.0, 17.0):
        step(torch.full((1, 4, 2, 2), level).double(), [0])
        means.append(bases.values[0, 0].item())
    assert means == pytest.approx([3, 4.5, 7, 0.7 * 7 + 0.3 * 17])
