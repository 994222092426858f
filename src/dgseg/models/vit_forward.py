"""The forward pass of timm's standard ViT, with the tokens of all images as the rows of one matrix.

It computes what `VisionTransformer.forward_intermediates` does. No linear layer reshapes its input or output,
and inactive dropout is not called, so it dispatches far fewer operators, as does its backward pass.
"""

from collections.abc import Sequence
from typing import Any

from timm.layers import Attention, DropPath, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg.models.ops import has_hooks


def can_flatten_tokens(network: Any) -> bool:
    """Whether `compute_vit_features` supports `network`. Hooks and stochastic depth expect B×N×C tokens."""
    return (
        type(network) is VisionTransformer
        and not network.grad_checkpointing
        and all(is_standard_block(block) for block in network.blocks)
        and not any(
            has_hooks(module) or isinstance(module, DropPath) or (isinstance(module, nn.Dropout) and module.p)
            for module in (*network.blocks.modules(), network.norm)
        )
    )


def is_standard_block(block: Any) -> bool:
    return (
        type(block) is Block
        and type(block.mlp) is Mlp
        and type(block.attn) is Attention
        and block.attn.gate is None
    )


def compute_vit_features(network: Any, images: Tensor, block_indices: Sequence[int]) -> list[Tensor]:
    """Return the normalised patch tokens after each of the blocks `block_indices`, as B×C×h×w."""
    patches = network.patch_embed(images)
    batch_size, _, _, width = patches.shape
    rows = network.norm_pre(network._pos_embed(patches)).reshape(-1, width)
    features = []
    for index, block in enumerate(network.blocks):
        heads = compute_attention_heads(block.attn, block.norm1(rows), batch_size)
        rows = rows + block.ls1(block.attn.proj(heads))
        mlp = block.mlp
        rows = rows + block.ls2(mlp.fc2(mlp.norm(mlp.act(mlp.fc1(block.norm2(rows))))))
        if index in block_indices:
            tokens = network.norm(rows).view(batch_size, -1, width)[:, network.num_prefix_tokens :]
            features.append(tokens.view(patches.shape).permute(0, 3, 1, 2))
    return features


def compute_attention_heads(attention: Attention, rows: Tensor, batch_size: int) -> Tensor:
    """Apply self-attention within each image of the (B·N)×C `rows`, up to the output projection."""
    projections = attention.qkv(rows).view(batch_size, -1, 3, attention.num_heads, attention.head_dim)
    # Transposing after `unbind` lets the backward pass stack the three gradients without a second copy.
    queries, keys, values = (projection.transpose(1, 2) for projection in projections.unbind(2))
    queries, keys = attention.q_norm(queries), attention.k_norm(keys)
    if attention.fused_attn:
        heads = F.scaled_dot_product_attention(queries, keys, values)
    else:
        heads = (queries * attention.scale @ keys.mT).softmax(-1) @ values
    return attention.norm(heads.transpose(1, 2).reshape(len(rows), -1))
