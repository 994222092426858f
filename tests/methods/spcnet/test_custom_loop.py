"""SPC-Net's modules in a custom network and training loop."""

import math
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from support import make_model
from torch import nn
from torch.nn import functional as F

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.methods.spcnet.clustering import SemanticClustering
from dgseg.methods.spcnet.custom_loop import spcnet_losses, update_bases
from dgseg.methods.spcnet.projection import StyleProjection
from dgseg.modelfile.storage import save_model
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.training.step import NetworkTrainer


def build_custom_network(domains=2, **options):
    clustering = SemanticClustering(8, classes=2, domains=domains, width=8, **options)
    return nn.Sequential(nn.Conv2d(3, 8, 1), StyleProjection(8, domains), nn.ReLU(), clustering)


def make_two_pixel_features(*pairs):
    """Return B×1×1×2 features."""
    return torch.tensor(pairs, dtype=torch.float32)[:, None, None]


def test_style_projection_accumulates_micro_batches_then_blends():
    projection, labels = StyleProjection(channels=1, domains=2, temperature=1.0), torch.zeros(2, 1, 2).long()
    for features, domains in (
        (make_two_pixel_features((0, 2), (3, 7)), [0, 1]),
        (make_two_pixel_features((1, 3), (2, 4)), 0),
    ):
        torch.testing.assert_close(projection(features), features)
        assert spcnet_losses(projection, labels, domains) == {}
    update_bases(projection)
    torch.testing.assert_close(projection.bases.values, torch.tensor([[2.0, 1], [5, 2]]))

    # The style (2, 1) lies at the distances 0 and 3² + 1² from the bases.
    far_weight = math.exp(1 / 11) / (math.exp(1) + math.exp(1 / 11))
    mean, deviation = 2 + 3 * far_weight, 1 + far_weight
    torch.testing.assert_close(
        projection.eval()(make_two_pixel_features((1, 3))),
        make_two_pixel_features((mean - deviation, mean + deviation)),
    )


@pytest.mark.parametrize("ignored", [255, -100])
def test_semantic_clustering_matches_hand_calculation(ignored):
    clustering = SemanticClustering(
        2,
        classes=2,
        width=2,
        momentum=0.5,
        temperature=0.5,
        mask_unused=False,
        variance_weight=0.1,
        discrimination_weight=0.1,
    )
    clustering.embedding = nn.Identity()
    prototypes = clustering.classifier.bases.values.copy_(torch.eye(2)[:, None])
    embeddings = torch.tensor([[0.6, 0.8], [0, 1], [-1, 0]]).T[None, :, None]
    torch.testing.assert_close(clustering(embeddings), 2 * embeddings)
    losses = spcnet_losses(clustering, torch.tensor([[[0, 1, ignored]]]), ignore_index=ignored)
    assert losses["variance"].item() == pytest.approx(0.1 * (0.4**2 + 0) / 2)
    terms = math.log(1 + math.exp(1.6 - 1.2)) + math.log(1 + math.exp(0 - 2))
    assert losses["discrimination"].item() == pytest.approx(0.1 * terms / 2)
    update_bases(clustering)
    torch.testing.assert_close(prototypes[:, 0], torch.tensor([[2 / 5**0.5, 1 / 5**0.5], [0, 1]]))


def test_custom_network_learns_and_state_dict_includes_bases():
    network, labels = build_custom_network(), torch.randint(2, (4, 6, 6))
    domains = torch.tensor([0, 1, 0, 1])
    images = 3 * labels[:, None] + domains.view(4, 1, 1, 1) + 0.1 * torch.randn(4, 3, 6, 6)
    optimizer = torch.optim.AdamW(network.parameters(), 0.02)
    for _ in range(40):
        loss = F.cross_entropy(network(images), labels)
        deepcopy(network)  # as for a moving average, while the network holds a tensor of the graph
        optimizer.zero_grad()
        (loss + sum(spcnet_losses(network, labels, domains).values())).backward()
        optimizer.step()
        update_bases(network)
    reloaded = build_custom_network().eval()
    reloaded.load_state_dict(network.state_dict())
    assert torch.equal(reloaded(images).argmax(1), labels)


def test_custom_loop_matches_trainer(tmp_path):
    methods = {"style_projection": True, "semantic_clustering": {"width": 8, "momentum_ramp": True}}
    model = make_model("test_resnet", {"kind": "linear"}, methods=methods, domains=2)
    save_model(model, tmp_path / "model.safetensors")
    network = dgseg.load(tmp_path / "model.safetensors", device="cpu").network.train()
    sgd = {"kind": "sgd", "lr": 0.01, "head_lr": 0.01, "momentum": 0, "weight_decay": 0, "warmup": 0}
    settings = TrainingSettings(steps=3, optimizer=sgd | {"power": 0})
    trainer = NetworkTrainer(
        model.network, SimpleNamespace(seed=0), settings, resolve_hardware("cpu", "fp32")
    )
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for step in range(3):
        batch = Batch(torch.rand(3, 3, 64, 64), torch.randint(3, (3, 64, 64)), torch.tensor([0, 1, 0]), {})
        losses = {"cross_entropy": F.cross_entropy(network(batch.images), batch.labels)}
        losses |= spcnet_losses(network, batch.labels, batch.domains)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        update_bases(network, progress=step / 3)
        torch.testing.assert_close(losses, trainer.train_step(step, batch), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(network.state_dict(), trainer.network.state_dict(), rtol=1e-3, atol=1e-4)
    assert network.head.classifier.bases.updates.max() == 3


LABELS = torch.zeros(2, 4, 4).long()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda network: spcnet_losses(network, LABELS), "has 2 domain"),
        (lambda network: spcnet_losses(network, LABELS, 2), "from 0 to 1"),
        (lambda network: spcnet_losses(network, LABELS, torch.tensor([0, 1, 0])), "each of the 2 sample"),
        (lambda network: spcnet_losses(network, LABELS + 2, 0), "contains 2, but the classes are 0 to 1"),
        (lambda network: spcnet_losses(network, LABELS[:, None], 0), "B×H×W"),
        (lambda network: spcnet_losses(network, LABELS[:1], 0), "No new forward pass of 1 sample"),
        (lambda network: [spcnet_losses(network, LABELS, 0) for _ in range(2)], "No new forward pass"),
        (lambda network: spcnet_losses(network.eval(), LABELS, 0), r"network\.train\(\)"),
        (lambda network: spcnet_losses(network[0], LABELS, 0), "Conv2d holds no StyleProjection"),
        (update_bases, "Call spcnet_losses"),
        (lambda network: (spcnet_losses(network, LABELS, 0), update_bases(network)), "Pass 'progress'"),
        (lambda _: StyleProjection(4, momentun=0.5), "Did you mean 'momentum'"),
        (lambda _: StyleProjection(4, sites=["s1"]), "for recipes"),
        (lambda _: SemanticClustering(4, 300), "up to 255 classes"),
    ],
)
def test_custom_loop_rejects_invalid_calls(call, message):
    network = build_custom_network(momentum_ramp=True)
    network(torch.rand(2, 3, 4, 4))
    with pytest.raises(DgsegError, match=message):
        call(network)
