"""Settings of encoders and heads. This module does not import torch."""

import re
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dgseg.settings import Settings

PRETRAINED = "pretrained"
RANDOM = "random"

_MAX_MIT_PARAMETER_COUNT, _MAX_MIT_BLOCK_COUNT = 400_000_000, 256
"""About five times the size of MiT-B5."""

PerStage = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


class MitShape(Settings):
    widths: PerStage = (64, 128, 320, 512)
    depths: PerStage = (2, 2, 2, 2)
    heads: PerStage = (1, 2, 5, 8)
    reductions: PerStage = (8, 4, 2, 1)
    ffn_ratios: PerStage = (4, 4, 4, 4)
    norm_eps: PositiveFloat = 1e-6
    """The epsilon of the LayerNorms in blocks and after stages. Those after a convolution always use 1e-5."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        """Limit the size of the network that a file's metadata can make dgseg allocate."""
        stages = zip(self.widths, self.depths, self.reductions, self.ffn_ratios, strict=True)
        parameter_count = sum(
            depth * width**2 * (4 + reduction**2 + 2 * ratio) for width, depth, reduction, ratio in stages
        )
        if parameter_count > _MAX_MIT_PARAMETER_COUNT or sum(self.depths) > _MAX_MIT_BLOCK_COUNT:
            raise ValueError(
                f"a MiT may have at most {_MAX_MIT_PARAMETER_COUNT:,} parameters and {_MAX_MIT_BLOCK_COUNT} "
                f"blocks, got {parameter_count:,} and {sum(self.depths)}"
            )
        if any(width % head_count for width, head_count in zip(self.widths, self.heads, strict=True)):
            raise ValueError(f"'widths' {self.widths} must be multiples of 'heads' {self.heads}")
        return self


MIT_SHAPES = {
    "mit_b0": MitShape(widths=(32, 64, 160, 256)),
    "mit_b1": MitShape(),
    "mit_b2": MitShape(depths=(3, 4, 6, 3)),
    "mit_b3": MitShape(depths=(3, 4, 18, 3)),
    "mit_b4": MitShape(depths=(3, 8, 27, 3)),
    "mit_b5": MitShape(depths=(3, 6, 40, 3)),
    "test_mit": MitShape(widths=(16, 32, 40, 64), depths=(1, 1, 1, 1)),  # like timm's "test_vit"
}


class EncoderLayout(Settings):
    """The encoder's architecture: all of its settings except the initial weights."""

    name: str = "mit_b2"
    """"mit_b0" to "mit_b5", "shufflenet_v2_x1_0", or a timm model, with or without the tag of its weights."""
    output_stride: Literal[8, 16, 32] = 32
    """For a CNN, the stride of the last feature map. Later stages are dilated instead of strided."""
    first_dilation: Literal["half", "full"] = "half"
    """The dilation of a dilated ResNet stage's first block: half (ReVT) or all (SPC-Net) of the stage's."""
    drop_path: float = Field(0.0, ge=0, lt=1)
    """The rate of stochastic depth in the last block."""
    blocks: int = Field(0, ge=0, le=1000)
    """For a ViT, the number of leading blocks to keep. 0 keeps all."""
    shrink: int = Field(1, ge=1, le=8)
    """For a ViT, the factor by which its input is downsampled. The head receives the full resolution."""
    attention_fraction: float = Field(1.0, gt=0, le=1)
    """For a ViT, the fraction of the attention heads that pruning keeps. Other encoders ignore it."""
    mlp_fraction: float = Field(1.0, gt=0, le=1)
    """The same for the hidden channels of its MLP."""

    @property
    def pruning(self) -> dict[str, float]:
        """The pruning settings that are not 1."""
        return self.model_dump(include={"attention_fraction", "mlp_fraction"}, exclude_defaults=True)

    @property
    def architecture(self) -> str:
        """`name` without the weights tag."""
        return self.name.partition(".")[0]

    @property
    def patch_size(self) -> int | None:
        """A plain ViT's patch size in input pixels, from its timm name. None otherwise, also for "patch4"."""
        match = re.search(r"patch(8|\d\d)", self.architecture)
        return int(match[1]) * self.shrink if match else None


class EncoderSettings(EncoderLayout):
    weights: str = PRETRAINED
    """"pretrained" for the default weights of `name`, "random", a Hub name, a directory or a file."""


class HeadSettings(Settings):
    kind: Literal["segformer", "deeplab-separable", "deeplab", "linear", "detail", "deeplabv2", "fcn"] = (
        "segformer"
    )
    width: int = Field(256, ge=1, le=8192)
    """The number of hidden channels. The linear and DeepLabv2 heads ignore it."""
    cells: int = Field(4, ge=1, le=16)
    """For the detail head, the number of logits along each side of a patch."""
    bottleneck: int = Field(0, ge=0, le=8192)
    """For the detail head, the rank of the projection from tokens to cells. 0 means full rank."""
    auxiliary: bool = False
    """Train a second, small head on the encoder's third feature map."""

    @property
    def has_pooled_norm(self) -> bool:
        """Whether a BatchNorm follows global pooling, as in DeepLabv3+, which needs a batch size of 2."""
        return self.kind in ("deeplab", "deeplab-separable")


class Normalisation(Settings):
    """The mean and standard deviation of RGB values in [0, 1]. The defaults are ImageNet's."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
