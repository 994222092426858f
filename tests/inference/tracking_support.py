"""An image, and modifications of the `predictor` fixture's network."""

from copy import deepcopy

import numpy as np
import torch
from support import make_synthetic_pair
from torch import nn
from torch.nn import functional as F

IMAGE, LABEL = make_synthetic_pair(np.random.default_rng(0))
IMAGE_BATCH = torch.from_numpy(IMAGE).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def compute_reference_probabilities(network):
    return deepcopy(network).to("cpu", torch.float32).eval()(IMAGE_BATCH)[0].softmax(0).numpy()


def train_step(network):
    network.train()
    device = next(network.parameters()).device
    labels = torch.from_numpy(LABEL).long().expand(2, -1, -1)
    F.cross_entropy(network(IMAGE_BATCH.expand(2, -1, -1, -1).to(device)), labels.to(device)).backward()
    torch.optim.SGD(network.parameters(), 1e-2).step()


def get_stem(network):
    return network.encoder.network.conv1[0]


MODIFICATIONS = {
    "optimizer step": train_step,
    "running statistics": lambda network: network.train()(IMAGE_BATCH.expand(2, -1, -1, -1)),
    "permuted weights": lambda network: get_stem(network).weight.data.copy_(
        get_stem(network).weight.data.flip(0)
    ),
    "replaced storage": lambda network: setattr(
        get_stem(network).weight, "data", -get_stem(network).weight.data
    ),
    "replaced parameter": lambda network: setattr(
        network.head.classifier, "bias", nn.Parameter(torch.randn(3))
    ),
    "replaced layer": lambda network: setattr(network.encoder.network, "act1", nn.Tanh()),
    "attribute": lambda network: setattr(network.encoder.network.bn1, "eps", 1.0),
    "hook": lambda network: network.head.classifier.register_forward_hook(lambda _, __, logits: -logits),
    "dtype": lambda network: get_stem(network.double()).weight.data.neg_(),
}
