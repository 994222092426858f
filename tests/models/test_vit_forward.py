"""The flattened ViT forward pass, against timm's."""

import pytest
import torch
from support import perturb_weights
from timm.models import VisionTransformer

from dgseg.models.vit_forward import can_flatten_tokens, compute_vit_features


def build_vit(**options):
    shape = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2, "num_classes": 0}
    return VisionTransformer(**shape, dynamic_img_size=True, **options)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"init_values": 0.5},
        {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True},
        {"class_token": False, "global_pool": "avg", "qkv_bias": False},
        {"qk_norm": True, "scale_attn_norm": True, "scale_mlp_norm": True},
    ],
)
def test_compute_vit_features_matches_timm_values_and_gradients(options, is_fused):
    network, images = perturb_weights(build_vit(**options)).double(), torch.rand(2, 3, 24, 40).double()
    for block in network.blocks:
        block.attn.fused_attn = is_fused
    assert can_flatten_tokens(network)
    actual = compute_vit_features(network, images, [0, 2])
    expected = network.forward_intermediates(images, [0, 2], norm=True, intermediates_only=True)
    torch.testing.assert_close(actual, expected)
    parameters = [*network.blocks.parameters(), *network.patch_embed.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(torch.cat(features).sin().sum(), parameters) for features in (actual, expected))
    )


@pytest.mark.parametrize("option", ["drop_path_rate", "attn_drop_rate", "proj_drop_rate"])
def test_can_flatten_tokens_rejects_dropout(option):
    assert not can_flatten_tokens(build_vit(**{option: 0.1}))


@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.mlp.fc1", "norm"])
def test_can_flatten_tokens_rejects_hooks(path):
    network = build_vit()
    network.get_submodule(path).register_forward_hook(lambda *_: None)
    assert not can_flatten_tokens(network)
