"""A reconstruction of DRPC (Yue et al., ICCV 2019): features must agree across styles and across scales.

The paper restyles with CycleGANs. Colour transfer from reference images only approximates that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg.methods.comparators.histograms import match_histograms
from dgseg.methods.comparators.settings import DrpcSettings
from dgseg.methods.protocol import Batch, Losses, Method, TrainerContext
from dgseg.models.heads import Outputs
from dgseg.models.ops import downsample_labels, resize_bilinear
from dgseg.models.segmenter import Segmenter

_POOLING_GRIDS = (1, 2, 4, 8)

RelativeSpan = tuple[float, float]
"""A start and a stop, as fractions of a side length."""


class Drpc(Method):
    def __init__(self, settings: DrpcSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.settings = settings

    def transfer_colours(self, images: Tensor, references: Tensor) -> Tensor:
        """Transfer the colours of B×3×H×W `references` to `images` of the same shape."""
        pixels, reference_pixels = images.flatten(2), references.flatten(2)
        if self.settings.styliser == "histogram":
            return match_histograms(pixels, reference_pixels).view(images.shape)
        (deviation, mean), (new_deviation, new_mean) = (
            torch.std_mean(values, 2, keepdim=True) for values in (pixels, reference_pixels)
        )
        return (
            ((pixels - mean) * new_deviation / (deviation + 1e-3) + new_mean).clamp(0, 1).view(images.shape)
        )

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        copies = [
            self.transfer_colours(batch.images, references)
            for references in batch.references[: self.settings.copies]
        ]
        views = [outputs, *map(trainer.forward, copies)]
        window, size = _sample_window(outputs.features[-1].shape[-2:]), batch.labels.shape[-2:]
        zoomed = trainer.forward(resize_bilinear(_crop_window(copies[0], window), size))
        terms = [trainer.segmentation_losses(view, batch.labels) for view in views]
        terms.append(
            trainer.segmentation_losses(zoomed, downsample_labels(_crop_window(batch.labels, window), size))
        )

        style_terms, scale_terms = [], []
        for stage, weight in zip((-2, -1), self.settings.weights, strict=True):
            pooled = torch.stack([pool_pyramid(view.features[stage]) for view in views])
            style_terms.append(weight * len(views) * (pooled - pooled.mean(0)).abs().mean())
            cropped = _crop_window(views[1].features[stage], window)
            scale_terms.append(
                weight * F.l1_loss(pool_pyramid(zoomed.features[stage]), pool_pyramid(cropped))
            )
        return {name: torch.stack([term[name] for term in terms]).mean() for name in terms[0]} | {
            "across styles": torch.stack(style_terms).sum(),
            "across scales": torch.stack(scale_terms).sum(),
        }


def pool_pyramid(features: Tensor) -> Tensor:
    """Average-pool B×C×H×W `features` on grids of 1, 2, 4 and 8 cells per side, to B×C×85."""
    # MPS pools only sizes that are multiples of the grid.
    float_features = (features.cpu() if features.is_mps else features).float()
    pooled = [F.adaptive_avg_pool2d(float_features, grid).flatten(2) for grid in _POOLING_GRIDS]
    return torch.cat(pooled, dim=2).to(features.device)


def _sample_window(cells: Sequence[int]) -> list[RelativeSpan]:
    """Sample a window of 50% to 75% of each side, aligned to the coarsest feature map of size `cells`."""
    fraction, spans = 0.5 + 0.25 * float(torch.rand(())), []
    for count in cells:
        length = max(1, round(fraction * count))
        start = int(torch.randint(count - length + 1, ()))
        spans.append((start / count, (start + length) / count))
    return spans


def _crop_window(features: Tensor, window: Sequence[RelativeSpan]) -> Tensor:
    rows, columns = (
        slice(round(start * side), round(stop * side))
        for (start, stop), side in zip(window, features.shape[-2:], strict=True)
    )
    return features[..., rows, columns]
