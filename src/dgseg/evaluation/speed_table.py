"""The benchmark configurations of one model, each with its latency and accuracy."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

_SCORE_TOLERANCE = 0.1


class BenchmarkResult(TypedDict):
    runtime: str
    precision: str
    resize: str
    ms: float
    """The latency from an image in memory to its mask."""
    miou: float | None
    object_iou: NotRequired[float | None]
    """The foreground's IoU, in a binary task."""


class BenchmarkChoice(TypedDict):
    way: BenchmarkResult
    in_time: bool
    """Whether `way` reaches the frame rate. If no configuration does, `way` is the fastest."""
    commands: list[str]


class BenchResults(TypedDict):
    results: list[BenchmarkResult]
    timed_on: str
    fps: float
    scored_on: NotRequired[str]
    choice: NotRequired[BenchmarkChoice]
    chart: NotRequired[str]


def get_metric_name(results: Sequence[BenchmarkResult]) -> str:
    """The name of the metric that `get_benchmark_score` returns."""
    return "object IoU" if "object_iou" in results[0] else "mIoU"


def get_benchmark_score(result: BenchmarkResult) -> float:
    return result.get("object_iou", result["miou"]) or 0


def select_best_result(results: Sequence[BenchmarkResult], fps: float) -> tuple[BenchmarkResult, bool]:
    """The fastest of the most accurate results that reach `fps`, and whether there are any.

    If none reaches `fps`, it is the fastest result.
    """
    if fast_results := [result for result in results if result["ms"] <= 1000 / fps]:
        best_score = max(map(get_benchmark_score, fast_results))
        results = [
            result for result in fast_results if get_benchmark_score(result) >= best_score - _SCORE_TOLERANCE
        ]
    return min(results, key=lambda result: result["ms"]), bool(fast_results)
