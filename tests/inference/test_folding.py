import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_model, perturb_weights
from torch import nn
from torch.nn import functional as F

from dgseg.errors import DgsegWarning
from dgseg.inference import folded_parts
from dgseg.inference.folding import fold_network
from dgseg.models.ops import apply_linear, build_bicubic_matrix
from dgseg.models.timm_encoders import resize_to_patch_multiple

CPU = torch.device("cpu")
SPCNET_METHODS = {"style_projection": True, "semantic_clustering": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "head", "methods"),
    [
        ("mit_b0", "segformer", {}),
        ("mit_b0", "segformer", SPCNET_METHODS),
        ({"name": "resnet10t", "output_stride": 16}, "deeplab", SPCNET_METHODS),
        ({"name": "resnet10t", "output_stride": 8}, "deeplab-separable", {}),
        ("mobilenetv2_100", "deeplab", SPCNET_METHODS),
        ("shufflenet_v2_x1_0", "deeplab", {}),
        ("convnext_atto", "segformer", {}),
        ("vit_small_patch14_dinov2", "linear", SPCNET_METHODS),
        ("vit_small_patch14_reg4_dinov2", "segformer", {}),
        ("vit_tiny_patch16_224", "detail", {}),
        ({"name": "test_vit", "blocks": 4, "shrink": 2}, "detail", {}),
    ],
)
@torch.no_grad()
def test_fold_network_preserves_logits_and_source_network(monkeypatch, encoder, head, methods):
    monkeypatch.setattr(folded_parts, "_STRIP_ROWS", 5)
    monkeypatch.setattr(folded_parts, "_MAX_FUSED_TOKEN_COUNT", 0)
    monkeypatch.setattr(folded_parts, "_MAX_SCORES_PER_STRIP", 200)
    network = perturb_weights(
        make_model(encoder, {"kind": head, "width": 16}, methods=methods, domains=2).network
    ).eval()
    images = torch.rand(2, 3, 91, 50)
    expected, rng_state = network(images), torch.get_rng_state()
    folded = fold_network(network, CPU)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not any(type(module) is nn.Linear for module in folded.modules())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert torch.equal(network(images), expected)


class ConvWithSkip(nn.Module):
    """The convolution's output is also used without its BatchNorm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)

    def forward(self, features):
        return (features := self.conv(features)) + self.norm(features)


def test_fold_network_falls_back_to_unfolded_copy():
    network = make_model(methods={"semantic_clustering": True}).network
    network.head.embed[0] = ConvWithSkip()
    # The disabled class has a huge negative logit, which must not hide the folding error.
    perturb_weights(network).head.classifier.bases.live[0] = 0
    with pytest.warns(DgsegWarning, match="cannot be folded"):
        unfolded = fold_network(network, CPU)
    assert network.training and torch.equal(
        unfolded(images := torch.rand(1, 3, 40, 40)), network.eval()(images)
    )


@pytest.mark.parametrize("name", ["attn", "mlp.fc1"])
@torch.no_grad()
def test_fold_network_keeps_forward_hooks(name, recwarn):
    network = perturb_weights(make_model("test_vit", {"kind": "linear"}).network).eval()
    network.encoder.network.blocks[0].get_submodule(name).register_forward_hook(lambda _, __, out: out * -3)
    images = torch.rand(1, 3, 48, 48)
    torch.testing.assert_close(fold_network(network, CPU)(images), network(images), rtol=0, atol=1e-4)
    assert not recwarn


@given(st.integers(1, 90), st.integers(1, 40))
def test_bicubic_matrix_matches_antialiased_interpolate(new, old):
    values = torch.rand(old, 3, dtype=torch.float64)
    expected = F.interpolate(values[None, None], (new, 3), mode="bicubic", antialias=True)[0, 0]
    torch.testing.assert_close(build_bicubic_matrix(new, old, values) @ values, expected)


@pytest.mark.parametrize("patch", [7, 14, 16])
def test_resize_to_patch_multiple_rounds_to_nearest(patch):
    widths = [
        resize_to_patch_multiple(torch.zeros(1, 1, patch, side), patch).shape[3] for side in range(1, 100)
    ]
    assert widths == [max(1, round(side / patch)) * patch for side in range(1, 100)]


@pytest.mark.parametrize("shape", [(5, 8), (2, 70, 8), (2, 3, 9, 8)])
def test_apply_linear_matches_linear_values_and_gradients(monkeypatch, shape):
    monkeypatch.setattr("dgseg.models.ops._IS_CONVOLUTION_FASTER", True)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (6, 8), (6,))]
    actual, expected = apply_linear(*inputs), F.linear(*inputs)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(7, 18), st.booleans())
def test_sparse_depthwise_matches_dilated_convolution(height, width, dilation, bias):
    conv = folded_parts.SparseDepthwise(4, 4, 3, padding=dilation, dilation=dilation, groups=4, bias=bias)
    features = torch.rand(2, 4, height, width)
    torch.testing.assert_close(conv(features), nn.Conv2d.forward(conv, features))
