"""Convolutional heads: DeepLabv3+, DeepLabv2, the FCN and the auxiliary head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg.models.heads import Head, LinearHead
from dgseg.models.ops import resize_bilinear

_SKIP_WIDTH = 48


def build_conv_bn_relu(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    dilation: int = 1,
    groups: int = 1,
    bias: bool = False,
) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, groups=groups, bias=bias
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def _build_spatial_conv(
    in_channels: int, out_channels: int, separable: bool, dilation: int = 1
) -> nn.Sequential:
    if separable:
        return nn.Sequential(
            build_conv_bn_relu(in_channels, in_channels, 3, dilation, groups=in_channels),
            build_conv_bn_relu(in_channels, out_channels),
        )
    return build_conv_bn_relu(in_channels, out_channels, 3, dilation)


def _init_weights(head: Head, separable: bool) -> None:
    """Initialise as ReVT (`separable`: Kaiming fan-out, classifier std 0.01) or as SPC-Net (fan-in)."""
    for conv in head.modules():
        if isinstance(conv, nn.Conv2d):
            if separable and conv is head.classifier:
                nn.init.normal_(conv.weight, std=0.01)
            else:
                # PyTorch's fan-out ignores groups, which would make depthwise filters far too small.
                by_fan_out = separable and conv.groups == 1
                nn.init.kaiming_normal_(conv.weight, mode="fan_out" if by_fan_out else "fan_in")
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)
            if conv.dilation != (1, 1):
                # On a small crop the outer taps read only padding and get no gradient. With random
                # values they would add noise on a full image, so they start at zero.
                conv.weight.data *= F.pad(torch.ones(1, 1), (1, 1, 1, 1))


class DeepLabHead(Head):
    """DeepLabv3+ (Chen et al., 2018), with `separable` convolutions as in ReVT or without as in SPC-Net."""

    def __init__(
        self, channels: Sequence[int], stride: int, width: int, classes: int, separable: bool
    ) -> None:
        super().__init__(width, classes, dropout=0.1 if separable else 0.0, align_corners=not separable)
        in_channels = channels[-1]
        dilations = [max(1, round(pixels / stride)) for pixels in (96, 192, 288)]  # 6, 12, 18 at stride 16
        self.pooled = build_conv_bn_relu(in_channels, width)
        self.branches = nn.ModuleList(
            [
                build_conv_bn_relu(in_channels, width),
                *(_build_spatial_conv(in_channels, width, separable, rate) for rate in dilations),
            ]
        )
        self.reduce = build_conv_bn_relu(5 * width, width, 3 if separable else 1)
        self.skip = build_conv_bn_relu(channels[0], _SKIP_WIDTH)
        self.refine = nn.Sequential(
            _build_spatial_conv(width + _SKIP_WIDTH, width, separable),
            _build_spatial_conv(width, width, separable),
        )
        _init_weights(self, separable)

    def forward_aspp(self, features: Tensor) -> Tensor:
        """Return the concatenated outputs of the ASPP's five branches, which are the input of `reduce`."""
        pooled = self.pooled(features.mean((2, 3), keepdim=True)).expand(-1, -1, *features.shape[-2:])
        pyramid = [pooled.contiguous(memory_format=torch.channels_last)]
        return torch.cat(pyramid + [branch(features) for branch in self.branches], dim=1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        low_level_features = features[0]
        context = resize_bilinear(
            self.reduce(self.forward_aspp(features[-1])), low_level_features.shape[-2:], self.align_corners
        )
        return self.refine(torch.cat([context, self.skip(low_level_features)], dim=1))


class AuxiliaryHead(Head):
    """A training-only head on the third feature map: 256 wide (ReVT), or 512 wide with a bias (SPC-Net)."""

    def __init__(self, channels: Sequence[int], classes: int, wide: bool) -> None:
        super().__init__(512 if wide else 256, classes, dropout=0.1, align_corners=wide)
        self.conv = build_conv_bn_relu(channels[-2], self.width, 3, bias=wide)
        _init_weights(self, separable=not wide)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.conv(features[-2])


class DilatedClassifier(nn.ModuleList):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(
            nn.Conv2d(channels, classes, 3, padding=rate, dilation=rate) for rate in (6, 12, 18, 24)
        )
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([conv(features) for conv in self]).sum(0)


class DeepLabV2Head(LinearHead):
    """The sum of four dilated 3×3 classifiers on the last feature map (Chen et al., 2017)."""

    def __init__(self, channels: Sequence[int], classes: int) -> None:
        super().__init__(channels, classes)
        self.align_corners = True
        self.classifier = DilatedClassifier(channels[-1], classes)


class FcnHead(Head):
    """Two 3×3 convolutions on the last feature map, and a third on their output concatenated with it."""

    def __init__(self, channels: Sequence[int], width: int, classes: int) -> None:
        super().__init__(width, classes, dropout=0.1)
        self.convs = nn.Sequential(
            build_conv_bn_relu(channels[-1], width, 3), build_conv_bn_relu(width, width, 3)
        )
        self.join = build_conv_bn_relu(channels[-1] + width, width, 3)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.join(torch.cat([features[-1], self.convs(features[-1])], dim=1))
