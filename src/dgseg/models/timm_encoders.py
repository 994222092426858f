"""timm's models as encoders: feature pyramids such as ResNets, and plain ViTs such as DINOv2."""

import math
from typing import Any

import timm
import torch
from timm.models import EfficientNet, MobileNetV3, ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg.errors import DgsegError, suggest_choice
from dgseg.models.encoder import FeatureSite, LibraryEncoder
from dgseg.models.ops import FastLinear, resize_bilinear
from dgseg.models.pruning import resize_block
from dgseg.models.settings import MIT_SHAPES, EncoderLayout
from dgseg.models.vit_forward import can_flatten_tokens, compute_vit_features, is_standard_block

# The timm modules whose models are a sequence of blocks on one patch grid, for any image size.
_VIT_MODULES = ("vision_transformer", "deit", "eva")
_MAX_UNFUSED_TOKEN_COUNT = 1024
"""Up to this token count, an attention matrix is no larger than a few of the block's other activations."""


class TimmEncoder(LibraryEncoder):
    def __init__(self, network: Any, out_indices: list[int]) -> None:
        super().__init__(network)
        self.out_indices = out_indices
        self.channels = tuple(network.feature_info[index]["num_chs"] for index in out_indices)
        self.strides = tuple(network.feature_info[index]["reduction"] for index in out_indices)
        self.sites = {}
        self.supports_cuda_graphs = type(network) in (EfficientNet, MobileNetV3, ResNet, VisionTransformer)


class PyramidEncoder(TimmEncoder):
    def __init__(self, network: Any) -> None:
        stage_count, stem_width = len(network.feature_info), network.feature_info[0]["num_chs"]
        super().__init__(network, list(range(stage_count))[-4:])
        network.prune_intermediate_layers(self.out_indices, prune_norm=True)
        if isinstance(network, ResNet):
            in_channels = (stem_width, *self.channels)
            self.sites = {
                f"s{stage}": FeatureSite(f"network.layer{stage + 1}", in_channels[stage])
                for stage in range(4)
            }
            # For a stem of three convolutions, these are the first two BatchNorms.
            stem_norm_names = [
                name for name, module in network.conv1.named_children() if isinstance(module, nn.BatchNorm2d)
            ]
            self.stem_norms = tuple(f"network.conv1.{name}" for name in stem_norm_names) or ("network.bn1",)
            for stage in (1, 2):
                name, block = list(network.get_submodule(f"layer{stage}").named_children())[-1]
                last_relu = "act3" if hasattr(block, "act3") else "act2"
                self.stage_ends += (
                    FeatureSite(f"network.layer{stage}.{name}.{last_relu}", in_channels[stage]),
                )
        elif isinstance(network, MobileNetV3 | EfficientNet):  # timm's MobileNetV4 is a MobileNetV3
            self.sites = {"s0": FeatureSite("network.blocks.0", network.conv_stem.out_channels)}
            for stage, index in enumerate(self.out_indices[:3], 1):
                feature_info = network.feature_info[index]
                self.sites[f"s{stage}"] = FeatureSite(
                    f"network.blocks.{feature_info['stage']}", feature_info["num_chs"]
                )

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(images, indices=self.out_indices, intermediates_only=True)


class VitEncoder(TimmEncoder):
    """Returns the patch tokens after each quarter of the blocks."""

    def __init__(self, network: Any, block_count: int, downsample_factor: int) -> None:
        depth = block_count or len(network.blocks)
        if block_count and not 4 <= block_count <= len(network.blocks):
            raise DgsegError(
                f"'encoder.blocks' must be 4 to {len(network.blocks)} for this ViT, or 0 for all, "
                f"got {block_count}."
            )
        super().__init__(network, [math.ceil(depth * quarter / 4) - 1 for quarter in (1, 2, 3, 4)])
        network.prune_intermediate_layers(self.out_indices)
        self.downsample_factor = downsample_factor
        self.strides = tuple(downsample_factor * stride for stride in self.strides)
        if network.pos_embed is not None:
            # Frozen, because inference resamples it to image sizes that training does not cover.
            network.pos_embed.requires_grad_(False)
        self.sites = {
            f"block{block}": FeatureSite(
                f"network.blocks.{block + 1}", network.embed_dim, network.num_prefix_tokens
            )
            for block in range(depth - 1)
        }
        for name, module in list(network.named_modules()):
            if type(module) is nn.Linear:
                network.set_submodule(name, FastLinear.from_linear(module))
        self._fused_attentions = [
            module for module in network.modules() if getattr(module, "fused_attn", False)
        ]

    def forward(self, images: Tensor) -> list[Tensor]:
        if images.is_cpu and not torch.compiler.is_compiling():
            # In bf16 on a CPU, PyTorch's fused attention takes three times as long as two matrix products.
            is_small = images.shape[-2] * images.shape[-1] <= _MAX_UNFUSED_TOKEN_COUNT * self.strides[0] ** 2
            for attention in self._fused_attentions:
                attention.fused_attn = not (is_small and torch.is_autocast_enabled("cpu"))
        images = resize_to_patch_multiple(images, self.strides[0], self.downsample_factor)
        if not torch.compiler.is_compiling() and can_flatten_tokens(self.network):
            return compute_vit_features(self.network, images, self.out_indices)
        return self.network.forward_intermediates(
            images, indices=self.out_indices, norm=True, intermediates_only=True
        )


def resize_to_patch_multiple(images: Tensor, patch_size: int, downsample_factor: int = 1) -> Tensor:
    """Resize `images` to the nearest multiple of `patch_size`, and average-pool by `downsample_factor`.

    Unlike padding, resizing keeps the patch grid aligned with the image.
    """

    def count_patches(side: int) -> int:
        """Compute round(side / patch_size), halves to even, with integer operations that can be exported."""
        return (side + patch_size // 2) // (2 * patch_size) + (side + patch_size + (patch_size - 1) // 2) // (
            2 * patch_size
        )

    resized = resize_bilinear(
        images, [max(1, count_patches(side)) * patch_size for side in images.shape[-2:]]
    )
    return F.avg_pool2d(resized, downsample_factor) if downsample_factor > 1 else resized


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, which has the weights' Hub name and normalisation."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        names = [*MIT_SHAPES, *timm.list_models()]
        raise DgsegError(f"The setting 'encoder.name' cannot be '{name}'. {suggest_choice(name, names)}")
    tagged_names = timm.list_pretrained(f"{architecture}.*")
    if name != architecture and name not in tagged_names:
        raise DgsegError(
            f"The setting 'encoder.name' has an unknown tag: '{name}'. {suggest_choice(name, tagged_names)}"
        )
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()


def is_plain_vit(name: str) -> bool:
    return bool(timm.models.is_model_in_modules(name, _VIT_MODULES))


def build_timm_encoder(layout: EncoderLayout) -> TimmEncoder:
    get_pretrained_config(layout.name)
    is_vit = is_plain_vit(layout.name)
    options: dict[str, Any] = {"drop_path_rate": layout.drop_path} if layout.drop_path else {}
    if is_vit:
        options["dynamic_img_size"] = True
    elif layout.output_stride != 32:
        options["output_stride"] = layout.output_stride
    try:
        network = timm.create_model(layout.name, num_classes=0, **options)
        if is_vit and layout.pruning:
            _resize_blocks(network, layout)
        encoder = VitEncoder(network, layout.blocks, layout.shrink) if is_vit else PyramidEncoder(network)
        with torch.no_grad():
            features = encoder.eval()(torch.zeros(1, 3, 45, 70))
        assert len(features) == 4, "it has fewer than four stages"
        assert tuple(feature.shape[1] for feature in features) == encoder.channels, "its output is not NCHW"
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise DgsegError(
            f"timm's '{layout.name}' cannot serve as an encoder with the options {options}: {error}. "
            "Set 'encoder.output_stride' to 32, or choose an 'encoder.name' that takes any image size."
        ) from None
    if isinstance(network, ResNet) and layout.first_dilation == "full":
        _dilate_first_blocks(network, layout.output_stride)
    return encoder.train()


def _resize_blocks(network: Any, layout: EncoderLayout) -> None:
    for block in network.blocks:
        if not (is_standard_block(block) and type(block.attn.norm) is type(block.mlp.norm) is nn.Identity):
            raise DgsegError(
                f"The blocks of '{layout.name}' cannot be pruned. Set 'encoder.attention_fraction' and "
                "'encoder.mlp_fraction' to 1."
            )
        resize_block(block, layout.attention_fraction, layout.mlp_fraction)


def _dilate_first_blocks(network: ResNet, output_stride: int) -> None:
    for stage, stride in (("layer3", 16), ("layer4", 32)):
        dilation = max(1, stride // output_stride)
        for conv in network.get_submodule(f"{stage}.0").modules():
            if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
                conv.dilation = conv.padding = (dilation, dilation)
