"""Modules rewritten for inference. Each computes what its original does in evaluation mode."""

from itertools import product
from typing import Any

import torch
from timm.layers import Attention, LayerScale
from torch import Tensor, nn

from dgseg.models.heads import Head, SegFormerHead
from dgseg.models.ops import apply_linear, build_bicubic_matrix, disable_autocast, has_hooks, upsample_and_sum
from dgseg.models.timm_encoders import VitEncoder, resize_to_patch_multiple

_STRIP_ROWS = 16
_MAX_SCORES_PER_STRIP = 2**20
"""The number of attention scores in a strip. glibc would unmap larger ones, causing page faults."""
_MAX_FUSED_TOKEN_COUNT = 200
"""Up to this many tokens, per-head calls cost more than they save in fp32."""


class SparseDepthwise(nn.Conv2d):
    """A depthwise 3×3 convolution with a large dilation, as a sum of shifted inputs without padding.

    oneDNN has only a slow general kernel for these, which takes over ten times as long.
    """

    @staticmethod
    def can_replace(conv: nn.Conv2d) -> bool:
        is_depthwise = conv.groups == conv.in_channels == conv.out_channels and conv.padding_mode == "zeros"
        is_same_padded_3x3 = (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), conv.dilation)
        return is_depthwise and is_same_padded_3x3 and min(conv.dilation) > 6

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        taps = self.weight.permute(2, 3, 0, 1).contiguous()[..., None]  # 3×3×C×1×1
        total = (
            input * taps[1, 1] if self.bias is None else self.bias[:, None, None].addcmul(input, taps[1, 1])
        )
        for tap in product(range(3), repeat=2):
            shifts = [(tap_index - 1) * step for tap_index, step in zip(tap, self.dilation, strict=True)]
            spans = list(zip(shifts, input.shape[2:], strict=True))
            if any(shifts) and all(abs(shift) < side for shift, side in spans):
                source, target = (
                    [slice(max(sign * shift, 0), side + min(sign * shift, 0)) for shift, side in spans]
                    for sign in (1, -1)
                )
                total[..., target[0], target[1]].addcmul_(input[..., source[0], source[1]], taps[tap])
        return total


class FoldedSegFormerHead(Head):
    """One linear layer for each stage, with the fusion convolution and BatchNorm folded in.

    On a CPU, a 1×1 classifier runs on a few rows at a time, so that the wide features stay in the cache.
    """

    def __init__(self, head: SegFormerHead) -> None:
        with torch.device("meta"):  # its classifier is replaced, and must not advance the RNG
            super().__init__(head.width, 1)
        norm = head.norm
        assert norm.running_mean is not None and norm.running_var is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - gain * norm.running_mean
        weights, biases = zip(*head.iter_fused_projections(), strict=True)
        self.weights = nn.ParameterList(gain[:, None] * weight for weight in weights)
        self.bias = nn.Parameter(gain * sum(biases) + shift)  # upsampling preserves a constant
        self.embed, self.classifier, self.early_classifier = head.embed, head.classifier, None
        if (
            type(head.embed) is nn.Dropout2d
            and type(head.classifier) is nn.Conv2d
            and head.classifier.kernel_size == (1, 1)
        ):
            self.embed, self.classifier, self.early_classifier = nn.Identity(), nn.Identity(), head.classifier

    def forward(self, features: list[Tensor]) -> Tensor:
        finest, *coarser = (feature.permute(0, 2, 3, 1) for feature in features)
        stages = [
            apply_linear(tokens, weight, None)
            for tokens, weight in zip(coarser, list(self.weights)[1:], strict=True)
        ]
        height, classifier = finest.shape[1], self.early_classifier
        if classifier is None or not finest.is_cpu or torch.compiler.is_compiling():
            return self._activate_and_classify(
                upsample_and_sum(apply_linear(finest, self.weights[0], self.bias), stages)
            )
        strips = []
        for top in range(0, height, _STRIP_ROWS):
            fused = apply_linear(finest[:, top : top + _STRIP_ROWS], self.weights[0], self.bias)
            strips.append(self._activate_and_classify(upsample_and_sum(fused, stages, top, height)))
        return torch.cat(strips, dim=2)

    def _activate_and_classify(self, fused: Tensor) -> Tensor:
        tokens = fused.relu_()
        if isinstance(classifier := self.early_classifier, nn.Conv2d):
            tokens = apply_linear(tokens, classifier.weight.flatten(1), classifier.bias)
        return tokens.permute(0, 3, 1, 2)


class StripAttention(nn.Module):
    """timm's attention, on a CPU as two matrix products for a strip of one head's queries at a time.

    PyTorch's fused kernel takes up to three times as long there.
    """

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.plain = attention

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        attention = self.plain
        if not x.is_cpu or torch.compiler.is_compiling():
            return attention(x, *args, **kwargs)
        if x.shape[1] <= _MAX_FUSED_TOKEN_COUNT and not torch.is_autocast_enabled("cpu"):
            return attention(x, *args, **kwargs)
        batch_size, token_count, _ = x.shape
        qkv = (
            attention.qkv(x)
            .reshape(batch_size, token_count, 3, attention.num_heads, -1)
            .permute(2, 0, 3, 1, 4)
            .flatten(1, 2)
        )
        strip_rows, heads = max(1, _MAX_SCORES_PER_STRIP // token_count), []
        for queries, keys, values in zip(
            (attention.q_norm(qkv[0]) * attention.scale).contiguous(),
            attention.k_norm(qkv[1]).contiguous(),
            qkv[2].transpose(1, 2).contiguous(),
            strict=True,
        ):
            weights = (apply_linear(strip, keys, None).softmax(-1) for strip in queries.split(strip_rows))
            heads.append(torch.cat([apply_linear(strip_weights, values, None) for strip_weights in weights]))
        return attention.proj(torch.stack(heads).unflatten(0, (batch_size, -1)).transpose(1, 2).flatten(2))


class FoldedVit(nn.Module):
    """A timm VisionTransformer without LayerScale, whose position embedding exports at any size."""

    def __init__(self, encoder: VitEncoder) -> None:
        super().__init__()
        self.network = encoder.network
        self.out_indices, self.patch_size = encoder.out_indices, encoder.strides[0]
        self.downsample_factor = encoder.downsample_factor
        for block in self.network.blocks:
            for name, path in (("ls1", "attn.proj"), ("ls2", "mlp.fc2")):
                if isinstance(scale := getattr(block, name, None), LayerScale):
                    layer = block.get_submodule(path)
                    layer.weight = nn.Parameter(layer.weight * scale.gamma[:, None])
                    layer.bias = nn.Parameter(scale.gamma * (0 if layer.bias is None else layer.bias))
                    setattr(block, name, nn.Identity())
            if type(getattr(block, "attn", None)) is Attention and not has_hooks(block.attn):
                block.attn = StripAttention(block.attn)

    def forward(self, images: Tensor) -> list[Tensor]:
        network = self.network
        patches = network.patch_embed.proj(
            resize_to_patch_multiple(images, self.patch_size, self.downsample_factor)
        ).permute(0, 2, 3, 1)
        batch_size, rows, columns, width = patches.shape
        tokens = network.patch_embed.norm(patches).flatten(1, 2)
        prefix = [token for token in (network.cls_token, network.reg_token) if token is not None]
        prefix_position_count = 0 if network.no_embed_class else network.num_prefix_tokens
        tokens = tokens + self._resample_position_embedding(
            network.pos_embed[0, prefix_position_count:], rows, columns
        )
        if prefix:
            leading = torch.cat(prefix, dim=1) + (
                network.pos_embed[:, :prefix_position_count] if prefix_position_count else 0
            )
            tokens = torch.cat([leading.expand(batch_size, -1, -1), tokens], dim=1)
        tokens, features = network.norm_pre(tokens), []
        for index, block in enumerate(network.blocks):
            tokens = block(tokens)
            if index in self.out_indices:
                grid = network.norm(tokens[:, network.num_prefix_tokens :]).reshape(
                    batch_size, rows, columns, width
                )
                features.append(grid.permute(0, 3, 1, 2))
        return features

    def _resample_position_embedding(self, embedding: Tensor, rows: int, columns: int) -> Tensor:
        old_rows, old_columns = self.network.patch_embed.grid_size
        with disable_autocast(embedding):
            resized_rows = build_bicubic_matrix(rows, old_rows, embedding) @ embedding.reshape(old_rows, -1)
            return (
                build_bicubic_matrix(columns, old_columns, embedding)
                @ resized_rows.reshape(rows, old_columns, -1)
            ).flatten(0, 1)
