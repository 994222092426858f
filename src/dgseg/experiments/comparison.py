"""The result of `compare`: scores of recipes, aggregated over seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, TypedDict

from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResult, get_foreground_scores
from dgseg.messages import Message, format_option

COMMON_PROTOCOL_HINT = Message(
    "Pass one ",
    format_option("protocol"),
    " or ",
    format_option("size"),
    " for all recipes, or compare them separately.",
)
_MODEL_SPECIFIC_KEYS = ("name", "classes", "classes_averaged")
"""Protocol keys that may differ between runs whose scores are comparable."""


class SeedStatistics(TypedDict):
    mean: float
    deviation: float | None
    """The sample standard deviation, or None for one seed."""
    by_seed: list[float]


class ComparisonRow(TypedDict):
    recipe: str
    seeds: list[int]
    miou: dict[str, SeedStatistics]
    """Keyed by dataset name."""
    object: dict[str, SeedStatistics]
    """Foreground IoU and Dice on two-class datasets, keyed by column title."""
    reference_pictures: str | None
    unknown_training: str | None
    target_seen: str
    outside_pictures: str | None
    """Describes all training images other than the sources."""
    parameters: int
    flops: int
    training_seconds: float | None
    """The mean duration of one run, summed over its members."""
    trained_on: list[str]
    inference_seconds: float


class Comparison(TypedDict):
    rows: list[ComparisonRow]
    protocols: dict[str, dict[str, Any]]
    """The protocol of all scores in a column, keyed by dataset name."""
    cost_measured_on: str


def compute_miou_statistics(results: Sequence[EvalResult], classes: Sequence[str]) -> SeedStatistics:
    """Aggregate the mean IoU over `classes` of every run's result."""
    return _compute_statistics([fmean(result["iou"][name] or 0 for name in classes) for result in results])


def compute_foreground_statistics(results: Sequence[EvalResult], title: str) -> dict[str, SeedStatistics]:
    """Aggregate the foreground scores of the runs' `results` on the dataset called `title`."""
    scores = list(filter(None, map(get_foreground_scores, results)))
    return {
        f"{title}, {metric_name}": _compute_statistics([run[metric_name] or 0 for run in scores])
        for metric_name in (scores[0] if scores else ())
    }


def _compute_statistics(scores: list[float]) -> SeedStatistics:
    return SeedStatistics(
        mean=fmean(scores), deviation=stdev(scores) if len(scores) > 1 else None, by_seed=scores
    )


def resolve_common_protocol(
    results: Mapping[str, EvalResult], present_classes: Sequence[str]
) -> dict[str, Any]:
    """Return the protocol of the `results` of several runs on one dataset. Raise if they differ.

    Its `classes`, over which all means are taken, are the `present_classes`. Its `stray_classes` do not occur
    in the labels, but are predicted by some run.
    """
    (first_run, first), *others = results.items()
    for run, other in others:
        for key in first["protocol"] | other["protocol"]:
            expected, actual = first["protocol"].get(key), other["protocol"].get(key)
            if expected != actual and key not in _MODEL_SPECIFIC_KEYS:
                raise DgsegError(
                    f"{first_run} and {run} were scored on {first['dataset']} under different protocols: "
                    f"{key} is {expected} against {actual}. ",
                    COMMON_PROTOCOL_HINT,
                )
    scored_classes = dict.fromkeys(
        name for result in results.values() for name in result["protocol"]["classes"]
    )
    classes = [name for name in scored_classes if name in present_classes]
    stray_classes = [name for name in scored_classes if name not in present_classes]
    return first["protocol"] | {
        "classes": classes,
        "classes_averaged": len(classes),
        "stray_classes": stray_classes,
    }
