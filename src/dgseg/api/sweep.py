"""`dgseg sweep`."""

from typing import Any, NotRequired, TypedDict, cast

from dgseg.api.load import load
from dgseg.api.model_reference import ModelReference
from dgseg.data.discovery.loading import open_datasets
from dgseg.errors import DgsegError
from dgseg.evaluation.findings import CorruptionScores, Findings
from dgseg.evaluation.records import TrainingOverlap
from dgseg.evaluation.scoring import check_targets, warn_training_overlap
from dgseg.evaluation.sweep import sweep_dataset
from dgseg.files import PathLike
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_option
from dgseg.modelfile.leakage import find_unknown_training
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.runs.reports import refresh_report
from dgseg.training.trainer import DatasetsLike


class SweepResult(TypedDict):
    model: str
    dataset: str
    images: int
    protocol: dict[str, Any]
    corruptions: dict[str, CorruptionScores]
    training_overlap: NotRequired[TrainingOverlap]
    unknown_training: NotRequired[str]
    target_data: NotRequired[list[str]]


class SweepResults(TypedDict):
    results: list[SweepResult]


def sweep(
    model: PathLike | Predictor,
    data: DatasetsLike,
    *,
    images: int = 40,
    device: str = "auto",
    precision: str | None = None,
    runtime: str = "auto",
    progress: Progress = DEFAULT_PROGRESS,
) -> SweepResults:
    """Evaluate under six synthetic corruptions at four severity levels.

    If `model` is a run directory, the results on datasets without training overlap are added to its report.

    Args:
        model, device, precision, runtime: see `dgseg.load`.
        data: labelled datasets, as paths or `SegDataset`s.
        images: the maximum number of images per dataset.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    if images < 1:
        raise DgsegError(format_option("images"), f" must be at least 1, got {images}.")
    if not (datasets := open_datasets(data)):
        raise DgsegError("'data' is empty. Pass at least one dataset.")
    predictor = load(model, device, precision, runtime=runtime)
    reference = ModelReference(model)
    targets = check_targets(predictor.config, datasets, progress)
    results, report_records = [], []
    for target in targets:
        record = sweep_dataset(predictor, reference.name, target, images, progress)
        result = cast(SweepResult, record.model_dump(exclude={"fingerprint"}))
        results.append(result)
        if unknown := find_unknown_training(predictor.provenance, target.dataset):
            result["unknown_training"] = unknown
        if target_data := predictor.provenance.target:
            result["target_data"] = list(map(str, target_data))
        if overlap := warn_training_overlap(predictor, reference.name, target, progress):
            result["training_overlap"] = overlap
        else:
            report_records.append(record)
    if report_records and (run := reference.find_run()):
        refresh_report(run, Findings(format_version=1, sweeps=report_records), progress)
    return {"results": results}
