"""Results, in the form that `--json` prints and `results.json` holds."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, pstdev
from typing import Any, NamedTuple, NotRequired, TypedDict


class ConditionScores(TypedDict):
    images: int
    miou: float | None
    iou: dict[str, float | None]


class TrainingOverlap(TypedDict):
    """How many of the scored images the model was trained on, with their labels and without."""

    labelled: int
    unlabelled: int


class ObjectScores(TypedDict):
    """The scores of the foreground class of a binary task."""

    name: str
    iou: float | None
    dice: float | None
    iou_interval: NotRequired[list[float] | None]


class ScoreDifference(TypedDict):
    """The difference from another model's score on the same images."""

    model: str
    measure: str
    """The `PrimaryScore.metric_name`."""
    score: float
    """The other model's score."""
    difference: float
    interval: list[float] | None
    """The 95% interval of the difference, over images."""


class EvalResult(TypedDict):
    model: str
    dataset: str
    images: int
    skipped: list[str]
    miou: float
    iou: dict[str, float | None]
    protocol: dict[str, Any]
    miou_interval: NotRequired[list[float] | None]
    """The 95% interval over images, if there are enough of them."""
    object: NotRequired[ObjectScores]
    against: NotRequired[ScoreDifference]
    used_for_selection: NotRequired[bool]
    """Whether `against` decided if an adaptation publishes its model."""
    rejected: NotRequired[bool]
    """This score is a regression, so the adaptation did not publish its model."""
    target_seen: NotRequired[str]
    """The target data that training used: "nothing", "unlabelled pictures" or "labels"."""
    target_data: NotRequired[list[str]]
    """A description of each set of target images that training used."""
    unchanged_prelabels: NotRequired[int]
    """The number of labels that are unedited pre-labels from `pick`."""
    too_large: NotRequired[int]
    """The number of images that were tiled without a window, because they exceed the encoder's limit."""
    pixel_accuracy: NotRequired[float]
    calibration_error: NotRequired[float]
    trust_correlation: NotRequired[float | None]
    """Spearman's correlation between the images' trust and their pixel accuracy."""
    reference_pictures: NotRequired[str]
    """A description of the images from outside the sources that training used."""
    training_overlap: NotRequired[TrainingOverlap]
    unknown_training: NotRequired[str]
    """A description of earlier training of the weights, on images that dgseg has no record of."""
    means: NotRequired[dict[str, float | None]]
    """The mean IoU over the papers' sets of 19, 16 and 13 classes."""
    conditions: NotRequired[dict[str, ConditionScores]]


class PrimaryScore(NamedTuple):
    """The score that ranks models: the foreground's IoU in a binary task, and otherwise the mIoU."""

    foreground: str | None
    """The name of the foreground class, or None for the mIoU."""
    value: float
    interval: list[float] | None

    @property
    def metric_name(self) -> str:
        return "mIoU" if self.foreground is None else f"{self.foreground} IoU"


def get_primary_score(result: EvalResult) -> PrimaryScore:
    if foreground := result.get("object"):
        return PrimaryScore(foreground["name"], foreground["iou"] or 0, foreground.get("iou_interval"))
    return PrimaryScore(None, result["miou"], result.get("miou_interval"))


def get_foreground_scores(result: EvalResult) -> dict[str, float | None]:
    """The foreground's IoU and Dice by metric name, such as "crack IoU". Empty unless the task is binary."""
    if foreground := result.get("object"):
        name = foreground["name"]
        return {f"{name} IoU": foreground["iou"], f"{name} Dice": foreground["dice"]}
    return {}


class DatasetAverage(TypedDict):
    """One of the papers' means over datasets."""

    name: str
    model: str
    datasets: list[str]
    miou: float


class GroupSummary(TypedDict):
    """The mean and population standard deviation of several models' mIoU, as in the ReVT paper."""

    group: str
    dataset: str
    """A dataset's name, or that of an average, whose deviation pools all its models and datasets."""
    models: list[str]
    mean: float
    deviation: float


class EvalResults(TypedDict):
    results: list[EvalResult]
    averages: NotRequired[list[DatasetAverage]]
    summary: NotRequired[list[GroupSummary]]


_TARGET_ROLES = ("cityscapes@val", "bdd100k@val", "mapillary@val")
_SOURCE_ROLES = ("gta5@val", "synthia@val")
_ROLES_BY_AVERAGE = {
    "OOD mean": ("synthia@val", "cityscapes@dev"),
    "Test* mean (Avg-T)": _TARGET_ROLES,
    "BM mean (Avg-A)": _SOURCE_ROLES + _TARGET_ROLES,
    "Avg-S": _SOURCE_ROLES,
    "Avg-S with IDD": (*_SOURCE_ROLES, "idd@val"),
    "Avg-A with IDD": (*_SOURCE_ROLES, "idd@val", *_TARGET_ROLES),
}


def build_eval_results(results: Iterable[EvalResult], groups: dict[str, list[str]]) -> EvalResults:
    """Add the papers' means where their datasets are complete, and summarise each named group of models."""
    report: EvalResults = {"results": list(results)}
    scores: defaultdict[str, dict[str, list[float]]] = defaultdict(dict)
    by_role: defaultdict[str, dict[str, EvalResult]] = defaultdict(dict)
    for result in report["results"]:
        scores[result["dataset"]][result["model"]] = [result["miou"]]
        if role := _get_dataset_role(result):
            by_role[result["model"]].setdefault(role, result)
    for model, result_by_role in by_role.items():
        for name, roles in _ROLES_BY_AVERAGE.items():
            if result_by_role.keys() >= set(roles):
                scores[name][model] = values = [result_by_role[role]["miou"] for role in roles]
                datasets = [result_by_role[role]["dataset"] for role in roles]
                average = DatasetAverage(name=name, model=model, datasets=datasets, miou=fmean(values))
                report.setdefault("averages", []).append(average)
    for group, models in groups.items():
        for dataset, by_model in scores.items():
            if len(models) > 1 and all(model in by_model for model in models):
                values = [value for model in models for value in by_model[model]]
                summary = GroupSummary(
                    group=group, dataset=dataset, models=models, mean=fmean(values), deviation=pstdev(values)
                )
                report.setdefault("summary", []).append(summary)
    return report


def _get_dataset_role(result: EvalResult) -> str | None:
    """The dataset's role in the papers' means, such as "gta5@val". None if the score is not comparable.

    The validation split of GTA5 or SYNTHIA may be a list file with "val" in its name.
    """
    from dgseg.data.label_map import is_remapped_title  # imports NumPy, which would slow down --help

    protocol = result["protocol"]
    if "training_overlap" in result or "target_data" in result:
        return None
    if is_remapped_title(protocol.get("label_mapping", "")):
        return None
    kind, split = str(protocol.get("kind")), str(protocol.get("split"))
    words = set(re.findall("[a-z]+", split.lower()))
    if kind in ("gta5", "synthia") and "val" in words and not words & {"train", "holdout"}:
        split = "val"
    return f"{kind.removesuffix('-b')}@{split}"
