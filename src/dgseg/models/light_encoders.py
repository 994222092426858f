"""MobileNetV2 and ShuffleNetV2, split into the five stages that SPC-Net and RobustNet use."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision.models import (
    MobileNet_V2_Weights,
    ShuffleNet_V2_X1_0_Weights,
    mobilenet_v2,
    shufflenet_v2_x1_0,
)

from dgseg.errors import DgsegError
from dgseg.models.encoder import FeatureSite, LibraryEncoder
from dgseg.models.settings import EncoderLayout

MOBILENET = "mobilenetv2_100"
SHUFFLENET = "shufflenet_v2_x1_0"
TORCHVISION_WEIGHTS = {
    f"{MOBILENET}.tv_in1k": MobileNet_V2_Weights.IMAGENET1K_V1,
    SHUFFLENET: ShuffleNet_V2_X1_0_Weights.IMAGENET1K_V1,
}
"""The weights that timm does not provide, by encoder name."""

LIGHT_STAGES: dict[str, tuple[tuple[str, ...], ...]] = {
    MOBILENET: (
        ("conv_stem", "bn1", "blocks.0"),
        ("blocks.1", "blocks.2"),
        ("blocks.3",),
        ("blocks.4", "blocks.5", "blocks.6"),
        ("conv_head", "bn2"),
    ),
    SHUFFLENET: (("conv1", "maxpool"), ("stage2",), ("stage3",), ("stage4",), ("conv5",)),
}


class LightEncoder(LibraryEncoder):
    """Returns the outputs of stages S1 to S4, at strides 8, 16, 32 and 32 unless they are dilated."""

    def __init__(self, layout: EncoderLayout) -> None:
        super().__init__(_build_backbone(layout))
        self.stages = LIGHT_STAGES[layout.architecture]
        self.strides = tuple(min(stride, layout.output_stride) for stride in (8, 16, 32, 32))
        for stage, stride in ((2, 16), (3, 32)):
            if stride > layout.output_stride:
                self._dilate_stage(stage, stride // layout.output_stride)
        with torch.no_grad():
            widths = [feature.shape[1] for feature in self.eval()._forward_stages(torch.zeros(1, 3, 32, 32))]
        self.train()
        self.channels = tuple(widths[1:])
        self.sites = {
            f"s{stage}": FeatureSite(f"network.{self.stages[stage + 1][0]}", widths[stage])
            for stage in range(4)
        }
        self.stem_norms = ("network.conv1.1",) if layout.name == SHUFFLENET else ()
        self.stage_ends = tuple(
            FeatureSite(f"network.{self.stages[stage][-1]}", widths[stage], is_output=True)
            for stage in range(len(self.stem_norms), 3)
        )

    def _dilate_stage(self, stage: int, dilation: int) -> None:
        """Replace the stride of the stage's strided convolutions by `dilation`."""
        for name in self.stages[stage]:
            for conv in self.network.get_submodule(name).modules():
                if isinstance(conv, nn.Conv2d) and conv.stride == (2, 2):
                    conv.stride = (1, 1)
                    conv.dilation = conv.padding = (dilation, dilation)

    def _forward_stages(self, hidden: Tensor) -> list[Tensor]:
        features = []
        for stage in self.stages:
            for name in stage:
                hidden = self.network.get_submodule(name)(hidden)
            features.append(hidden)
        return features

    def forward(self, images: Tensor) -> list[Tensor]:
        return self._forward_stages(images)[1:]


def rename_for_timm(tensors: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Rename torchvision's MobileNetV2 `tensors` for timm's `network`, whose layers have the same order."""
    with torch.device("meta"):
        torchvision_names = mobilenet_v2().features.state_dict(prefix="features.")
    names = dict(zip(torchvision_names, network.state_dict(), strict=True))
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def _build_backbone(layout: EncoderLayout) -> Any:
    if layout.name != SHUFFLENET:
        return timm.create_model(layout.architecture, num_classes=0, drop_path_rate=layout.drop_path)
    if layout.drop_path:
        raise DgsegError(
            f"'{SHUFFLENET}' has no stochastic depth. Set 'encoder.drop_path' to 0, not {layout.drop_path}."
        )
    network = shufflenet_v2_x1_0()
    del network.fc
    return network
