"""Accumulating a dataset's confusion matrices, and building a result from them."""

from statistics import fmean
from typing import Any

import numpy as np
import torch

from dgseg import processes
from dgseg.data.classes import normalise_class_name
from dgseg.data.dataset import LabelledDataset
from dgseg.data.formats.street_labels import CLASSES_13, CLASSES_16, CLASSES_19
from dgseg.data.preconditions import check_scorable
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.evaluation.intervals import compute_bootstrap_interval
from dgseg.evaluation.records import ConditionScores, EvalResult, ObjectScores
from dgseg.media.images import Pixels


class MetricAccumulator:
    def __init__(self, dataset: LabelledDataset) -> None:
        self.dataset = dataset
        conditions = sorted({pair.condition for pair in dataset.pairs})
        self.confusion_by_condition = {
            condition: ConfusionMatrix(len(dataset.classes)) for condition in conditions
        }
        self.pixel_count = 0
        self.image_counts = np.zeros((len(dataset.pairs), 2, len(dataset.classes)), np.int64)
        """images×2×classes: the intersection and union of each class in each image."""

    def add(self, index: int, label: Pixels, prediction: Pixels) -> None:
        """Count the pair at `index`. `label` and `prediction` are H×W indices into the dataset's classes."""
        confusion = self.confusion_by_condition[self.dataset.pairs[index].condition]
        self.image_counts[index] += confusion.add(label, prediction)
        self.pixel_count += label.size

    def all_reduce(self) -> None:
        """Sum the counts of all ranks."""
        self.pixel_count = sum(processes.all_gather_int(self.pixel_count))
        for counts in (
            self.image_counts,
            *(confusion.counts for confusion in self.confusion_by_condition.values()),
        ):
            processes.all_reduce_cpu(torch.from_numpy(counts))

    def sum_confusions(self) -> ConfusionMatrix:
        pooled = ConfusionMatrix(len(self.dataset.classes))
        for confusion in self.confusion_by_condition.values():
            pooled.counts += confusion.counts
        return pooled

    def build_result(self, model: str, protocol: dict[str, Any]) -> EvalResult:
        """`protocol` describes how the predictions were made. The dataset's keys are added to it."""
        dataset, pooled = self.dataset, self.sum_confusions()
        check_scorable(dataset, pooled.counts.sum(1), self.pixel_count - int(pooled.counts.sum()))
        iou = dict(zip(dataset.classes, pooled.compute_iou(), strict=True))
        defined_iou = {name: value for name, value in iou.items() if value is not None}
        result = EvalResult(
            model=model,
            dataset=dataset.name,
            images=len(dataset.pairs),
            skipped=list(dataset.skipped),
            miou=fmean(defined_iou.values()),
            iou=iou,
            protocol=protocol
            | {
                "kind": dataset.kind,
                "split": dataset.split,
                **({"edition": dataset.edition} if dataset.edition else {}),
                "label_mapping": dataset.reader.label_map.title,
                **(
                    {"predicted_as": {name: list(others) for name, others in dataset.predicted_as.items()}}
                    if dataset.predicted_as
                    else {}
                ),
                "classes": list(defined_iou),
                "classes_averaged": len(defined_iou),
            },
        )
        result["miou_interval"] = compute_bootstrap_interval(self.image_counts)
        if len(iou) == 2:
            result["object"] = foreground = _compute_foreground_scores(iou, pooled.counts.sum(1).tolist())
            foreground["iou_interval"] = compute_bootstrap_interval(
                self.image_counts[..., [dataset.classes.index(foreground["name"])]]
            )
        result["pixel_accuracy"] = float(100 * pooled.counts.trace() / pooled.counts.sum())
        if means := _compute_class_subset_means(iou):
            result["means"] = means
        if "" not in self.confusion_by_condition:
            result["conditions"] = {name: self._score_condition(name) for name in self.confusion_by_condition}
        return result

    def _score_condition(self, name: str) -> ConditionScores:
        iou = self.confusion_by_condition[name].compute_iou()
        return ConditionScores(
            images=sum(pair.condition == name for pair in self.dataset.pairs),
            miou=_average_defined(iou),
            iou=dict(zip(self.dataset.classes, iou, strict=True)),
        )


def _compute_foreground_scores(iou: dict[str, float | None], pixel_counts: list[int]) -> ObjectScores:
    """The foreground is the rarer of the two classes, unless that one is named background."""
    name = min(
        zip(iou, pixel_counts, strict=True),
        key=lambda item: (normalise_class_name(item[0]) == "background", item[1]),
    )[0]
    score = iou[name]
    return ObjectScores(name=name, iou=score, dice=score and 200 * score / (100 + score))


def _average_defined(values: list[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _compute_class_subset_means(iou: dict[str, float | None]) -> dict[str, float | None]:
    """The mean IoU over each of the papers' class sets that is a subset of the dataset's classes."""
    by_key = {normalise_class_name(name): value for name, value in iou.items()}
    return {
        f"{len(classes)} classes": _average_defined([by_key[name] for name in classes])
        for classes in (CLASSES_19, CLASSES_16, CLASSES_13)
        if by_key.keys() >= set(classes)
    }
