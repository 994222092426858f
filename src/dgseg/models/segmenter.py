"""The segmentation network: an encoder and a head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dgseg.errors import DgsegError
from dgseg.models.deeplab import AuxiliaryHead, DeepLabHead, DeepLabV2Head, FcnHead
from dgseg.models.encoder import Encoder
from dgseg.models.heads import DetailHead, Head, LinearHead, Outputs, SegFormerHead
from dgseg.models.ops import resize_bilinear
from dgseg.models.settings import HeadSettings, Normalisation


class Segmenter(nn.Module):
    """Maps B×3×H×W RGB images in [0, 1] to B×classes×H×W logits. It normalises the images itself."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, encoder: Encoder, head: HeadSettings, class_names: Sequence[str], normalisation: Normalisation
    ) -> None:
        super().__init__()
        self.class_names = tuple(class_names)
        self.classes = class_count = len(class_names)
        self.encoder = encoder
        self.head = _build_head(head, encoder, class_count)
        wide = head.kind == "deeplab"
        self.auxiliary = AuxiliaryHead(encoder.channels, class_count, wide) if head.auxiliary else None
        self.methods = nn.ModuleDict()
        self.register_buffer("mean", torch.tensor(normalisation.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(normalisation.std).view(3, 1, 1), persistent=False)

    def encode(self, images: Tensor) -> list[Tensor]:
        return self.encoder(self._normalise_images(images).contiguous(memory_format=torch.channels_last))

    def _normalise_images(self, images: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not images.is_cpu or images.stride(1) != 1:
            return (images - self.mean) / self.std
        # Broadcasting over 3 channels is not vectorised on a CPU, so broadcast over rows of W×3 values.
        mean, std = (values.view(3).expand(images.shape[-1], 3).flatten() for values in (self.mean, self.std))
        rows = (images.permute(0, 2, 3, 1).flatten(2) - mean) / std
        return rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2)

    def decode(self, features: Sequence[Tensor], images: Tensor) -> Outputs:
        pixel_features = self.head.pixel_features(features, images)
        embeddings = self.head.embed(pixel_features)
        auxiliary_logits = None
        if self.auxiliary is not None and self.training:
            auxiliary_logits = self.auxiliary.classifier(self.auxiliary.embed(self.auxiliary(features)))
        return Outputs(
            features, pixel_features, embeddings, self.head.classifier(embeddings), auxiliary_logits
        )

    def outputs(self, images: Tensor) -> Outputs:
        return self.decode(self.encode(images), images)

    def upsample_logits(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        """Upsample `logits` to `size` with the head's `align_corners`, in at least single precision."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return resize_bilinear(logits, size, self.head.align_corners)

    def forward(self, images: Tensor) -> Tensor:
        return self.upsample_logits(self.outputs(images).logits, images.shape[-2:])


def _build_head(settings: HeadSettings, encoder: Encoder, class_count: int) -> Head:
    if settings.kind == "linear":
        return LinearHead(encoder.channels, class_count)
    if settings.kind == "detail":
        if len(set(encoder.strides)) > 1:
            raise DgsegError(
                f"The detail head needs a ViT, but the encoder has the strides {encoder.strides}. "
                "Set 'head.kind' to \"segformer\"."
            )
        return DetailHead(encoder.channels, settings.width, class_count, settings.cells, settings.bottleneck)
    if settings.kind == "deeplabv2":
        return DeepLabV2Head(encoder.channels, class_count)
    if settings.kind == "fcn":
        return FcnHead(encoder.channels, settings.width, class_count)
    if settings.kind == "segformer":
        return SegFormerHead(encoder.channels, settings.width, class_count)
    separable = settings.kind == "deeplab-separable"
    return DeepLabHead(encoder.channels, encoder.strides[-1], settings.width, class_count, separable)
