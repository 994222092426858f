"""The encoders, and their feature sites."""

import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import make_model
from torch import nn

from dgseg import DgsegError
from dgseg.modelfile.build import build_encoder
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.models.mit import MixTransformer
from dgseg.models.settings import MIT_SHAPES, EncoderLayout, EncoderSettings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stride", "first", "dilations"),
    [
        (8, "half", [1, 2, 2, 4]),
        (8, "full", [2, 2, 4, 4]),
        (16, "half", [1, 1, 1, 2]),
        (16, "full", [1, 1, 2, 2]),
    ],
)
def test_dilated_resnet_has_output_stride(stride, first, dilations):
    encoder = build_encoder(EncoderLayout(name="resnet18", output_stride=stride, first_dilation=first))
    assert encoder(torch.rand(1, 3, 64, 96))[-1].shape[-2:] == (64 // stride, 96 // stride)
    blocks = [*encoder.network.layer3, *encoder.network.layer4]
    assert [block.conv1.dilation[0] for block in blocks] == dilations


@pytest.mark.parametrize(
    ("name", "expected"),
    [("resnet10t", [3.13165, 2.94411, 2.96714]), ("resnet18d", [8.50097, 7.58917, 8.31614])],
)
def test_dilated_resnet_with_pooled_shortcuts_matches_stored_outputs(name, expected):
    """Values of timm 1.0.32. Earlier releases count the shortcut's padding, and so darken the corner."""
    encoder = build_encoder(EncoderLayout(name=name, output_stride=8)).eval()
    for module in encoder.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.constant_(module.weight, 1 / module.weight[0].numel())
        elif isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
    assert encoder(torch.ones(1, 3, 24, 24))[-1][0, 0].diagonal().tolist() == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
def test_dinov2_matches_timm_and_accepts_any_size():
    network = make_model("vit_small_patch14_dinov2", {"kind": "linear"}).network.eval()
    reference = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True).eval()
    reference.load_state_dict(network.encoder.network.state_dict())
    images = torch.rand(1, 3, 42, 70)
    tokens = network.encoder(images)[-1].flatten(2).transpose(1, 2)
    torch.testing.assert_close(tokens, reference.forward_features(images)[:, 1:])
    for size in [(5, 5), (33, 100)]:
        assert network(torch.rand(1, 3, *size)).shape[-2:] == size


def test_mit_drop_path_rate_increases_linearly():
    encoder = MixTransformer(MIT_SHAPES["mit_b0"], drop_path=0.14)
    rates = [block.drop_path.drop_prob for stage in encoder.stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.12, 0.14])


def test_mit_layer_norms_have_original_eps():
    for name, module in MixTransformer(MIT_SHAPES["mit_b0"]).named_modules():
        if isinstance(module, nn.LayerNorm):
            assert module.eps == (1e-5 if "patch_embed" in name or "attn" in name else 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "site", "unchanged"),
    [("mit_b0", "s1", 1), ("resnet18", "s1", 1), ("vit_tiny_patch16_224", "block5", 2)],
)
def test_intercept_changes_only_later_features_and_survives_deepcopy(name, site, unchanged):
    encoder = build_encoder(EncoderLayout(name=name)).eval()
    images = torch.rand(1, 3, 64, 64)
    before = encoder(images)
    encoder.intercept(site, nn.Softmax(dim=1))
    after = copy.deepcopy(encoder)(images)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [
        i < unchanged for i in range(4)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"name": "resnet_18"}, "Did you mean 'resnet18'"),
        ({"name": "resnet18.a1_in1kk"}, "resnet18.a1_in1k'"),
        ({"name": "hf-hub:timm/resnet18"}, "encoder.name"),
        ({"name": "swin_tiny_patch4_window7_224"}, "cannot serve as an encoder"),
        ({"name": "mit_b0", "output_stride": 8}, "cannot be dilated"),
    ],
)
def test_build_encoder_rejects_unsupported_layouts(layout, message):
    with pytest.raises(DgsegError, match=message):
        build_encoder(EncoderLayout(**layout))


@torch.no_grad()
def test_truncated_vit_matches_first_blocks_on_downsampled_image(tmp_path):
    reference = timm.create_model("test_vit", dynamic_img_size=True).eval()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    settings = EncoderSettings(
        name="test_vit", blocks=4, shrink=2, weights=str(tmp_path / "weights.safetensors")
    )
    pretrained = load_pretrained(settings, 0)
    encoder = build_encoder(pretrained.layout).eval()
    encoder.load_state_dict(pretrained.tensors)
    small = torch.rand(1, 3, 32, 48)
    expected = reference.forward_intermediates(
        small, indices=[0, 1, 2, 3], norm=True, intermediates_only=True
    )
    torch.testing.assert_close(encoder(small.repeat_interleave(2, 2).repeat_interleave(2, 3)), expected)
    for changes, message in (({"blocks": 7}, "must be 4 to 6"), ({"name": "test_resnet"}, "not a plain ViT")):
        with pytest.raises(DgsegError, match=message):
            build_encoder(pretrained.layout.model_copy(update=changes))


@pytest.mark.parametrize("name", ["mobilenetv4_conv_small", "test_efficientnet"])
def test_mobile_encoder_sites_declare_their_channels(name):
    encoder, shapes = build_encoder(EncoderSettings(name=name)).eval(), []
    for site in encoder.sites:
        encoder.intercept(site, lambda features: shapes.append(features.shape[1:3]) or features)
    encoder(torch.rand(1, 3, 64, 64))
    assert shapes == list(
        zip([site.channels for site in encoder.sites.values()], (32, 16, 8, 4), strict=True)
    )
