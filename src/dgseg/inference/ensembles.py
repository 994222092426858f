"""The three ensembles of ReVT's Figure 4. Each costs about as much as all its members together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dgseg.inference.settings import EnsembleKind
from dgseg.models.segmenter import Segmenter


class Ensemble(nn.Module):
    """Maps B×3×H×W images to B×classes×H×W logits.

    "encoder" averages the members' feature maps and applies the head of member `decoder`. "mean" averages
    the members' probabilities. "product" multiplies them, as a mean of logarithms.
    """

    def __init__(self, members: Sequence[Segmenter], kind: EnsembleKind, decoder: int = 0) -> None:
        super().__init__()
        self.members = tuple(members)
        self.networks = nn.ModuleList(members)
        self.kind = kind
        self.decoder = decoder

    def forward(self, images: Tensor) -> Tensor:
        if self.kind == "encoder":
            stages = zip(*(member.encode(images) for member in self.members), strict=True)
            decoder_member = self.members[self.decoder]
            logits = decoder_member.decode(
                [torch.stack(feature_maps).mean(0) for feature_maps in stages], images
            ).logits
            return decoder_member.upsample_logits(logits, images.shape[-2:])
        normalise = torch.softmax if self.kind == "mean" else torch.log_softmax
        total = normalise(self.members[0](images), 1)
        for member in self.members[1:]:
            total = total + normalise(member(images), 1)
        total = total / len(self.members)
        return total.clamp(min=1e-30).log() if self.kind == "mean" else total
