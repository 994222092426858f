"""Semantic clustering against an unvectorised float64 reference, including gradients."""

import math
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from spcnet_support import assert_same_value_and_gradients
from torch.nn import functional as F

from dgseg.methods.protocol import Batch
from dgseg.methods.spcnet.methods import ClusteringMethod
from dgseg.methods.spcnet.settings import SemanticClusteringSettings
from dgseg.models.heads import LinearHead, Outputs

CLASSES, DOMAINS, WIDTH, TAU = 4, 3, 6, 0.1


def normalise(vector):
    return vector / torch.sqrt((vector**2).sum())


def compute_reference_layer_norm(vector, layer):
    centred = vector - vector.mean()
    return centred / torch.sqrt((centred**2).mean() + 1e-5) * layer.weight + layer.bias


def build_clustering(masked=False, **options):
    """Return the method, its head, and the (class, domain) pairs of the usable prototypes."""
    settings = SemanticClusteringSettings(
        width=WIDTH,
        variance_weight=0.3,
        discrimination_weight=0.7,
        shared_start=False,
        mask_unused=masked,
        **options,
    )
    head = LinearHead([5], CLASSES)
    method = ClusteringMethod(settings, SimpleNamespace(head=head, classes=CLASSES), DOMAINS)
    head.double()
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    head.classifier.bases.values.copy_(F.normalize(head.classifier.bases.values, dim=-1))
    pairs = set(product(range(CLASSES), range(DOMAINS)))
    if masked:
        pairs -= {(0, 0), (1, 2), (2, 0), (2, 1), (2, 2)}
        for pair in pairs:
            head.classifier.bases.live[pair] = 1
    return method, head, pairs


@pytest.mark.parametrize("logits", ["layer-norm", "temperature"])
@pytest.mark.parametrize("masked", [False, True])
def test_embeddings_and_logits_match_reference(logits, masked, monkeypatch):
    """Section 3's projection head, and Eq. 8."""
    _, head, pairs = build_clustering(masked, logits=logits)
    embedding, prototypes = head.embed[1], head.classifier.bases.values
    features = torch.randn(2, 5, 2, 3).double().requires_grad_()
    rows = []
    for pixel in features.permute(0, 2, 3, 1).reshape(-1, 5):
        hidden = (embedding.fc1.weight.flatten(1) @ pixel + embedding.fc1.bias).clamp(min=0)
        e = normalise(
            compute_reference_layer_norm(
                normalise(embedding.fc2.weight.flatten(1) @ hidden + embedding.fc2.bias), embedding.norm
            )
        )
        scores = torch.stack(
            [
                max((e @ prototypes[k, m] for k, m in pairs if k == c), default=e[0] * 0)
                for c in range(CLASSES)
            ]
        )
        rows.append(
            scores / TAU
            if logits == "temperature"
            else compute_reference_layer_norm(scores, head.classifier.norm)
        )
    actual = head.classifier(head.embed(features)).permute(0, 2, 3, 1).reshape(-1, CLASSES)
    assert_same_value_and_gradients(actual, torch.stack(rows), [features, *head.parameters()])
    monkeypatch.setattr("dgseg.methods.spcnet.clustering._STRIP_PIXELS", 6)
    features = features.detach()
    with torch.no_grad():  # which computes in place, and in strips
        torch.testing.assert_close(
            head.classifier(head.embed(features)).permute(0, 2, 3, 1).flatten(0, 2), actual
        )


@pytest.mark.parametrize("positives", ["mean", "each"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("ramp", [False, True])
def test_losses_and_prototype_update_match_reference(positives, masked, ramp):
    """Eq. 11-14. Class 3 and domain 1 are absent, and some pixels are ignored."""
    method, head, pairs = build_clustering(masked, positives=positives, momentum=0.8, momentum_ramp=ramp)
    prototypes = head.classifier.bases.values.clone()
    raw = torch.randn(3, WIDTH, 4, 4).double().requires_grad_()
    embeddings, domains = F.normalize(raw, dim=1), [2, 0, 2]
    labels = torch.tensor([0, 1, 2, 255])[torch.randint(4, (3, 16, 16))]

    momentum = math.exp(-0.1 * 0.75**2) if ramp else 0.8
    variance, discrimination, updated = 0, 0, prototypes.clone()
    for c, m in product(range(CLASSES), range(DOMAINS)):
        pixels = product(range(3), range(4), range(4))
        members = [
            embeddings[b, :, y, x]
            for b, y, x in pixels
            if labels[b, 4 * y + 2, 4 * x + 2] == c and domains[b] == m
        ]
        if not members:
            continue
        centre = normalise(sum(members) / len(members))
        updated[c, m] = normalise(momentum * prototypes[c, m] + (1 - momentum) * centre.detach())
        if (c, m) in pairs:
            variance += sum((1 - e @ prototypes[c, m]) ** 2 for e in members) / len(members)
        positive_cosines = [centre @ prototypes[k, j] for k, j in pairs if k == c]
        others = sum(torch.exp(centre @ prototypes[k, j] / TAU) for k, j in pairs if k != c)
        for a in (
            [sum(positive_cosines) / len(positive_cosines) for _ in positive_cosines]
            if positive_cosines and positives == "mean"
            else positive_cosines
        ):
            discrimination += -torch.log(torch.exp(a / TAU) / (torch.exp(a / TAU) + others)) / len(
                positive_cosines
            )

    trainer = SimpleNamespace(network=SimpleNamespace(head=head), step=1, steps=4)
    batch = Batch(None, labels, torch.tensor(domains), {})
    trainer.denominator = lambda count: count(batch).clamp(min=1)
    losses = method.losses(trainer, batch, Outputs([], None, embeddings, None, None))
    cells = CLASSES * DOMAINS
    assert_same_value_and_gradients(losses["variance"], 0.3 * variance / cells, [raw])
    assert_same_value_and_gradients(losses["discrimination"], 0.7 * discrimination / cells, [raw])
    method.after_step(trainer, batch)
    torch.testing.assert_close(head.classifier.bases.values, updated)


@pytest.mark.parametrize("logits", ["layer-norm", "temperature"])
def test_classifier_ignores_prototypes_without_updates(logits):
    _, head, _ = build_clustering(masked=True, logits=logits)
    classifier, embeddings = (
        head.classifier.eval(),
        F.normalize(torch.randn(1, WIDTH, 30, 30).double(), dim=1),
    )
    before = classifier(embeddings)
    classifier.bases.values[classifier.bases.live == 0] = embeddings[0, :, 0, 0]
    assert torch.equal(classifier(embeddings), before)
    assert 2 not in before.argmax(1)
