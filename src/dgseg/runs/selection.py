"""Model selection: an adaptation does not publish a model that scores worse than its initial model."""

from collections.abc import Sequence

from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResult, EvalResults, ScoreDifference
from dgseg.messages import format_option, format_overrides
from dgseg.report.titles import format_difference
from dgseg.runs.directory import RunDirectory

_MAX_INSIGNIFICANT_DROP = 1.0
"""In percentage points. A smaller drop counts as a regression only if its interval is entirely negative."""


def is_regression(against: ScoreDifference) -> bool:
    interval = against["interval"]
    return against["difference"] < -_MAX_INSIGNIFICANT_DROP or bool(interval and interval[1] < 0)


def mark_selection_results(
    new_results: Sequence[EvalResult], stored: Sequence[EvalResult], held_out: Sequence[str], enabled: bool
) -> None:
    """Set `used_for_selection` on the `new_results` that compare with the initial model.

    `held_out` names parts of a source, where an adaptation to another domain may legitimately lose accuracy.
    A comparison that is `stored` without the key was published without selection, and is not revised.
    """
    exempt = {
        result["dataset"] for result in stored if "against" in result and "used_for_selection" not in result
    }
    for result in new_results:
        if "against" in result and result["dataset"] not in exempt:
            result["used_for_selection"] = enabled and result["dataset"] not in held_out


def mark_rejections(scores: EvalResults, enabled: bool) -> list[EvalResult]:
    """Set `rejected` on exactly the regressions, including stored ones, and return them."""
    for result in scores["results"]:
        result.pop("rejected", None)
        if enabled and result.get("used_for_selection") and is_regression(result["against"]):
            result["rejected"] = True
    return [result for result in scores["results"] if result.get("rejected")]


def build_rejection_error(run: RunDirectory, rejections: Sequence[EvalResult]) -> DgsegError:
    details = " ".join(
        f"On {result['dataset']}: {format_difference(result['against'])}." for result in rejections
    )
    return DgsegError(
        f"The adapted model is worse than the initial model, so {run.model_path} is not published. {details} "
        f"The weights are in {run.rejected_model_path}, and {run.report_path} compares the masks. "
        "Check the sources' labels and class names, or lower ",
        format_option("steps"),
        " or 'optimizer.lr'. To accept this model without retraining, repeat the command with ",
        format_overrides({"watch": False}),
        ".",
    )
