"""Scoring under a style shift: the sweep's fog and darkness corruptions, from severity level 2 up."""

from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean

from dgseg.augment.corruptions import SEVERITY_LEVEL_COUNT, corrupt_image
from dgseg.data.dataset import FilePair, LabelledDataset
from dgseg.data.stats import DatasetStats
from dgseg.evaluation.records import EvalResult
from dgseg.evaluation.scoring import Evaluator
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels
from dgseg.media.raster import DecodedImage

_CORRUPTION_CASES = tuple(product(("fog", "darkness"), range(2, SEVERITY_LEVEL_COUNT + 1)))
_MAX_IMAGE_COUNT = 40
"""Equal to the sweep's default, so that both score the same images."""


@dataclass(frozen=True)
class _CorruptedDataset(LabelledDataset):
    corruption: str = ""
    level: int = 0

    def read_decoded(self, pair: FilePair) -> tuple[DecodedImage, Pixels]:
        image, label = super().read_decoded(pair)
        rgb = corrupt_image(image.rgb, self.corruption, self.level, self.pairs.index(pair))
        return image._replace(rgb=rgb), label


def subsample_for_shift(target: DatasetStats) -> DatasetStats:
    """Return the subset of `target` that is scored under the shift."""
    subset = target.subsample(_MAX_IMAGE_COUNT)
    return DatasetStats(replace(subset.dataset, name=f"{target.dataset.name} shifted"), subset.pair_stats)


def score_under_shift(
    evaluator: Evaluator, predictor: Predictor, name: str, dataset: LabelledDataset
) -> EvalResult:
    """Return the mIoU and the per-class IoU, averaged over `_CORRUPTION_CASES`."""
    results = [
        evaluator.score_dataset(
            predictor, name, _CorruptedDataset(**vars(dataset), corruption=corruption, level=level)
        )
        for corruption, level in _CORRUPTION_CASES
    ]
    classes = [
        class_name
        for class_name in dataset.classes
        if any(result["iou"][class_name] is not None for result in results)
    ]
    shift = f"fog and darkness at levels 2 to {SEVERITY_LEVEL_COUNT}, on {len(dataset.pairs)} images"
    return EvalResult(
        model=name,
        dataset=dataset.name,
        images=len(dataset.pairs),
        skipped=list(dataset.skipped),
        miou=fmean(result["miou"] for result in results),
        iou={
            class_name: fmean(result["iou"][class_name] or 0 for result in results) for class_name in classes
        },
        protocol=results[0]["protocol"]
        | {"classes": classes, "classes_averaged": len(classes), "shift": shift},
    )
