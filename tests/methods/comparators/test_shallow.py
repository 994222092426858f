"""IBN-Net's layer, and the sites at which shallow layers are installed."""

import pytest
import torch
from support import make_model, perturb_weights
from torch.nn import functional as F

from dgseg.methods.comparators import ibn

LIGHT_ENCODERS = ["mobilenetv2_100", "shufflenet_v2_x1_0"]


def test_instance_norm_matches_pytorch_with_replaced_affine():
    replaced, features = perturb_weights(torch.nn.BatchNorm2d(5)), torch.randn(2, 5, 7, 6)
    expected = F.instance_norm(features, weight=replaced.weight, bias=replaced.bias)
    torch.testing.assert_close(ibn.InstanceNorm(5, replaced)(features), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "channels"),
    [
        ("resnet18", [64, 64, 128]),
        ("resnet50", [64, 256, 512]),
        ("resnet101s", [64, 64, 256, 512]),
        ("mobilenetv2_100", [16, 32, 64]),
        ("shufflenet_v2_x1_0", [24, 116, 232]),
    ],
)
@torch.no_grad()
def test_shallow_layers_are_installed_at_published_sites(encoder, channels):
    first, second = (make_model(encoder, methods={name: True}).network for name in ("ibn", "robustnet"))
    assert [len(norm.weight) for norm in first.modules() if isinstance(norm, ibn.InstanceNorm)] == channels
    assert [len(site.mask) for site in second.methods["robustnet"].sites] == channels
    for network in (first, second):
        features = network.encode(torch.rand(2, 3, 96, 96))[0]
        if encoder in LIGHT_ENCODERS:
            torch.testing.assert_close(
                features.mean((2, 3)), torch.zeros(features.shape[:2]), atol=1e-4, rtol=0
            )
        else:  # the ReLU follows the normalisation, and zeroes about half of each channel
            assert features.min() == 0 and 0.3 < (features > 0).float().mean() < 0.6
