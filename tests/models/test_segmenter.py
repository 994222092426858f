"""Combinations of encoders and heads."""

import pytest
import torch
from support import make_model


@pytest.mark.slow
def test_vit_compiles_to_one_graph():
    network, images = make_model("test_vit", {"kind": "linear"}).network, torch.rand(2, 3, 40, 5)
    torch.testing.assert_close(
        torch.compile(network, backend="eager", fullgraph=True)(images), network(images)
    )


ENCODERS = [
    "mit_b0",
    {"name": "resnet18", "output_stride": 16},
    "vit_small_patch14_dinov2",
    "convnext_atto",
    "efficientnet_lite0",
    "pvt_v2_b0",
]


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ENCODERS, ids=str)
@pytest.mark.parametrize("head", ["segformer", "deeplab-separable", "deeplab"])
def test_segmenter_trains_any_encoder_and_head_at_odd_sizes(encoder, head):
    network = make_model(encoder, {"kind": head, "width": 8}).network
    logits = network(torch.rand(2, 3, 45, 67))
    assert logits.shape == (2, 3, 45, 67)
    logits.square().mean().backward()
    unused = [
        name
        for name, parameter in network.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ]
    assert unused == []
