"""Scoring predictors on a labelled dataset under an evaluation protocol."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from dgseg import processes
from dgseg.data.classes import validate_known_classes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.preconditions import check_scorable
from dgseg.data.stats import DatasetStats, compute_dataset_stats
from dgseg.evaluation.calibration import CalibrationAccumulator
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.evaluation.intervals import IntersectionUnions, compute_bootstrap_interval
from dgseg.evaluation.loop import ScoringCase, run_scoring_loop
from dgseg.evaluation.protocols import get_protocol
from dgseg.evaluation.records import EvalResult, ScoreDifference, TrainingOverlap, get_primary_score
from dgseg.inference.predictor import Predictor
from dgseg.inference.settings import InferenceOptions
from dgseg.media.value_range import ValueRange
from dgseg.messages import Message
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.leakage import find_training_overlap, find_unknown_training
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.settings import validate_settings

NamedPredictor = tuple[str, Predictor]


class Evaluation(NamedTuple):
    """A result, with the counts from which it was computed."""

    result: EvalResult
    confusion: ConfusionMatrix
    calibration: CalibrationAccumulator
    image_counts: IntersectionUnions

    def add_difference(self, baseline: Self) -> None:
        """Record in `result` the difference from the primary score of `baseline`, on the same dataset."""
        score, baseline_score = get_primary_score(self.result), get_primary_score(baseline.result)
        class_indices = [
            index for index, name in enumerate(self.result["iou"]) if score.foreground in (None, name)
        ]
        self.result["against"] = ScoreDifference(
            model=baseline.result["model"],
            measure=score.metric_name,
            score=baseline_score.value,
            difference=score.value - baseline_score.value,
            interval=compute_bootstrap_interval(
                self.image_counts[..., class_indices], baseline.image_counts[..., class_indices]
            ),
        )


@dataclass(frozen=True)
class Evaluator:
    """Scores datasets that have passed `check_targets` or an equivalent check."""

    protocol: str = "model"
    option_overrides: Mapping[str, Any] = field(default_factory=dict)
    """The user's overrides of the protocol's `InferenceOptions`."""
    progress: Progress = DEFAULT_PROGRESS

    def get_overrides(self, kind: str = "") -> dict[str, Any]:
        """The overrides of a model's options on a dataset of this `kind`. The user's take precedence."""
        return {**get_protocol(self.protocol).get_options(kind), **self.option_overrides}

    def resolve_options(self, config: ModelConfig, kind: str = "") -> InferenceOptions:
        return validate_settings(InferenceOptions, config.resize.model_dump() | self.get_overrides(kind))

    def score_dataset(self, predictor: Predictor, name: str, dataset: LabelledDataset) -> EvalResult:
        return self.evaluate_dataset(predictor, name, dataset).result

    def score_jointly(
        self, predictors: Sequence[NamedPredictor], dataset: LabelledDataset
    ) -> list[EvalResult]:
        """Run each image through all `predictors` before the next one. The results omit calibration."""
        title = f"Scoring {predictors[0][0]} and {len(predictors) - 1} more on {dataset.name}"
        cases = self._run_cases([predictor for _, predictor in predictors], dataset, title, confidence=False)
        return [self._build_result(case, name) for (name, _), case in zip(predictors, cases, strict=True)]

    def evaluate_with_leakage_check(
        self, predictor: Predictor, name: str, target: DatasetStats
    ) -> Evaluation:
        """`evaluate_dataset`, which also records training overlap and unedited pre-labels."""
        evaluation = self.evaluate_dataset(predictor, name, target.dataset)
        if overlap := warn_training_overlap(predictor, name, target, self.progress):
            evaluation.result["training_overlap"] = overlap
        if target.unchanged_prelabels:
            evaluation.result["unchanged_prelabels"] = len(target.unchanged_prelabels)
        return evaluation

    def evaluate_dataset(self, predictor: Predictor, name: str, dataset: LabelledDataset) -> Evaluation:
        (case,) = self._run_cases([predictor], dataset, f"Scoring {name} on {dataset.name}", confidence=True)
        result = self._build_result(case, name)
        result["calibration_error"] = case.calibration.compute_ece()
        result["trust_correlation"] = case.calibration.compute_rank_correlation()
        return Evaluation(result, case.metrics.sum_confusions(), case.calibration, case.metrics.image_counts)

    def _run_cases(
        self, predictors: Sequence[Predictor], dataset: LabelledDataset, title: str, confidence: bool
    ) -> list[ScoringCase]:
        overrides = self.get_overrides(dataset.kind)
        cases = [ScoringCase(predictor.with_options(overrides), dataset) for predictor in predictors]
        region = get_protocol(self.protocol).get_scored_region(dataset.kind)
        run_scoring_loop(cases, dataset, self.progress, title, region, confidence)
        return cases

    def _build_result(self, case: ScoringCase, name: str) -> EvalResult:
        predictor, dataset, protocol = case.predictor, case.metrics.dataset, get_protocol(self.protocol)
        is_changed = predictor.options != Evaluator(self.protocol).resolve_options(
            predictor.config, dataset.kind
        )
        if protocol.options and (predictor.runner.fixed_size or case.forced_tiling_count):
            is_changed = True  # the network did not receive the input sizes that the protocol prescribes
        result = case.metrics.build_result(
            name,
            {
                "name": f"{self.protocol}, changed" if is_changed else self.protocol,
                **predictor.protocol,
                "scored_at": protocol.get_scored_region(dataset.kind).title,
            },
        )
        if case.forced_tiling_count:
            result["too_large"] = case.forced_tiling_count
        provenance = predictor.provenance
        result["target_seen"] = provenance.target_seen
        if provenance.target:
            result["target_data"] = list(map(str, provenance.target))
        if provenance.reference_pictures:
            result["reference_pictures"] = provenance.reference_pictures
        if unknown_training := find_unknown_training(provenance, dataset):
            result["unknown_training"] = unknown_training
        return result


def check_targets(
    config: ModelConfig,
    datasets: Sequence[LabelledDataset],
    progress: Progress,
    requested_range: ValueRange | None = None,
) -> list[DatasetStats]:
    """Decode and check all `datasets`, so that an invalid file is reported before any scoring."""
    validate_dataset_classes(config, datasets)
    with processes.run_main_process_first():
        targets = [
            compute_dataset_stats(
                replace(dataset, value_range=requested_range or dataset.value_range),
                progress,
                config.value_range,
            )
            for dataset in datasets
        ]
        for target in targets:
            check_scorable(target.dataset, target.pixel_counts, target.ignored_pixel_count)
            warn_dataset_notes(target, progress)
    return targets


def warn_dataset_notes(stats: DatasetStats, progress: Progress) -> None:
    for note in stats.notes:
        progress.warn(Message(f"{stats.dataset.name}: ", note))


def validate_dataset_classes(model: Predictor | ModelConfig, datasets: Iterable[LabelledDataset]) -> None:
    for dataset in datasets:
        validate_known_classes(
            dataset.classes, model.classes, dataset.name, "the model", dataset.predicted_as
        )


def warn_training_overlap(
    predictor: Predictor, name: str, target: DatasetStats, progress: Progress
) -> TrainingOverlap | None:
    """Warn if the model was trained on images of `target`, and return their counts."""
    overlap = find_training_overlap(predictor.config.provenance, target)
    if not any(overlap):
        return None
    progress.warn(f"{name} was trained on images of {target.dataset.name}, so its score is inflated.")
    return TrainingOverlap(labelled=len(overlap.labelled), unlabelled=len(overlap.unlabelled))
