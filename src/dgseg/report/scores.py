"""Computing the values in the report's tables."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from dgseg.data.classes import normalise_class_name
from dgseg.evaluation.findings import DatasetDetails
from dgseg.report.subjects import DomainEntry, ReportDomain, ReportSubject

MAX_CONFUSION_CLASS_COUNT = 30
OTHER_CLASS_NAME = "another class"
"""Stands for any predicted class that the dataset does not have."""


class MemberScoresRow(NamedTuple):
    domain: str
    scores: list[float | None]
    mean: float
    average: float


class ConfusionTable(NamedTuple):
    classes: list[int]
    """The indices of the classes that are shown."""
    percentages: list[list[float] | None]
    """For each true class, the percentage predicted as each shown class and as any other. None if absent."""
    has_other: bool
    top_confusions: list[tuple[str, str, float, float]]
    """The largest errors: true class, predicted class, and percentage of that class and of all pixels."""


def compute_domain_gap(entry: DomainEntry, domains: Sequence[ReportDomain]) -> float | None:
    """The mean IoU difference from the sources' held-out parts, over the classes that both sets have."""
    entries = filter(None, (domain.find_entry(entry.subject) for domain in domains))
    held_out = [other for other in entries if other.details and other.details.held_out]
    if any(other is entry for other in held_out):
        return None
    ious, gaps = _get_ious_by_class_key(entry), []
    for held_out_ious in map(_get_ious_by_class_key, held_out):
        if common_classes := ious.keys() & held_out_ious.keys():
            gaps.append(fmean(ious[name] - held_out_ious[name] for name in common_classes))
    return fmean(gaps) if gaps else None


def _get_present_class_ious(entry: DomainEntry) -> dict[str, float]:
    """The IoU of each class, except absent classes, which a single false positive would score as 0."""
    rows = zip(entry.details.classes, entry.details.confusion, strict=True) if entry.details else ()
    absent = {name for name, row in rows if not any(row)}
    return {name: iou for name, iou in entry.result["iou"].items() if iou is not None and name not in absent}


def _get_ious_by_class_key(entry: DomainEntry) -> dict[str, float]:
    return {normalise_class_name(name): iou for name, iou in _get_present_class_ious(entry).items()}


def find_protocol_differences(domain: ReportDomain) -> list[str]:
    """The keys in which the subjects' protocols differ."""
    first, *others = (entry.result["protocol"] for entry in domain.entries)
    keys = (key for key in first if key not in ("device", "classes_averaged"))
    return [key.replace("_", " ") for key in keys if any(other.get(key) != first[key] for other in others)]


def find_lowest_iou_classes(entry: DomainEntry) -> list[tuple[str, float]]:
    ious = sorted(_get_present_class_ious(entry).items(), key=lambda item: item[1])
    return ious[: max(1, min(3, len(ious) // 2))]


def build_member_score_table(
    subject: ReportSubject, domains: Sequence[ReportDomain]
) -> tuple[list[str], list[MemberScoresRow]]:
    """The members' names, and a row for each domain on which they were scored."""
    miou = {(result["model"], result["dataset"]): result["miou"] for result in subject.scores["results"]}
    scored_names = {name for name, _ in miou} - {subject.final_model_name}
    names = [name for name in subject.member_names if name in scored_names]
    rows = []
    for domain in domains:
        if entry := domain.find_entry(subject):
            scores = [miou.get((name, entry.result["dataset"])) for name in names]
            if known := [score for score in scores if score is not None]:
                rows.append(MemberScoresRow(domain.title, scores, fmean(known), entry.result["miou"]))
    return names, rows


def build_class_iou_table(domain: ReportDomain) -> list[tuple[str, float | None, list[float | None]]]:
    """Each class, with its percentage of the labelled pixels and each subject's IoU."""
    percentages: dict[str, float] = {}
    if details := next((entry.details for entry in domain.entries if entry.details), None):
        pixel_counts = np.sum(details.confusion, 1)
        percentages = dict(
            zip(details.classes, (100 * pixel_counts / pixel_counts.sum()).tolist(), strict=True)
        )
    names = dict.fromkeys(name for entry in domain.entries for name in entry.result["iou"])
    return [
        (name, percentages.get(name), [entry.result["iou"].get(name) for entry in domain.entries])
        for name in names
    ]


def build_confusion_table(details: DatasetDetails) -> ConfusionTable:
    """If there are too many classes, the table has those that are involved in the most errors."""
    counts = np.array(details.confusion)
    errors = counts.copy()
    np.fill_diagonal(errors, 0)
    error_counts = errors.sum(1) + errors.sum(0)[:-1]
    shown = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CONFUSION_CLASS_COUNT])
    rows = counts[shown]
    cells = np.column_stack([rows[:, shown], rows.sum(1) - rows[:, shown].sum(1)])
    names = [*details.classes, OTHER_CLASS_NAME]
    largest = (divmod(int(cell), errors.shape[1]) for cell in np.argsort(-errors, None, "stable")[:3])
    return ConfusionTable(
        shown.tolist(),
        [(100 * row / row.sum()).tolist() if row.any() else None for row in cells],
        bool(cells[:, -1].any()),
        [
            (
                names[true_index],
                names[predicted_index],
                100 * count / counts[true_index].sum(),
                100 * count / counts.sum(),
            )
            for true_index, predicted_index in largest
            if (count := errors[true_index, predicted_index])
        ],
    )
