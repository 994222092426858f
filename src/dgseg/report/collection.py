"""Scoring a model and its members, and collecting the findings for its report."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from dgseg import processes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.discovery.public_datasets import PUBLIC_DATASETS
from dgseg.data.discovery.splits import ALL_SPLITS, select_split
from dgseg.data.stats import DatasetStats
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.errors import DgsegError
from dgseg.evaluation.findings import Findings
from dgseg.evaluation.records import EvalResult
from dgseg.evaluation.scoring import Evaluator, NamedPredictor, validate_dataset_classes
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.config import Provenance
from dgseg.models.segmenter import Segmenter
from dgseg.progress import Progress
from dgseg.report.details import build_dataset_details, find_low_trust_images
from dgseg.report.features import extract_bases, merge_probes, sample_features


def collect_findings(
    predictors: Iterable[NamedPredictor],
    final: str,
    targets: Sequence[DatasetStats],
    held_out: Sequence[str],
    sources: Sequence[LabelledDataset],
    progress: Progress,
    before: Predictor | None = None,
    unlabelled: Sequence[UnlabelledSet] = (),
) -> tuple[list[EvalResult], Findings]:
    """Score `predictors`, and collect the findings of the one named `final`, on the main process only.

    That one is also compared with the model `before` an adaptation, and run on the `unlabelled` images.
    """
    results, findings, evaluator = [], Findings(format_version=1), Evaluator(progress=progress)
    datasets = [target.dataset for target in targets]
    for name, predictor in predictors:
        validate_dataset_classes(predictor, datasets)
        evaluations = [evaluator.evaluate_with_leakage_check(predictor, name, target) for target in targets]
        if before and name == final:
            for evaluation, dataset in zip(evaluations, datasets, strict=True):
                evaluation.add_difference(evaluator.evaluate_dataset(before, "the initial model", dataset))
        results += [evaluation.result for evaluation in evaluations]
        with processes.synchronize_errors():
            if name != final or not processes.is_main_process():
                continue
            for target, evaluation in zip(targets, evaluations, strict=True):
                is_held_out = target.dataset.name in held_out or _is_held_out(
                    target.dataset, predictor.config.provenance
                )
                findings.details.append(
                    build_dataset_details(predictor, target, evaluation, is_held_out, before)
                )
            if unlabelled:
                findings.doubtful = find_low_trust_images(predictor, unlabelled, progress)
            _add_features(findings, predictor, sources, datasets, progress)
    return results, findings


def _is_held_out(dataset: LabelledDataset, provenance: Provenance) -> bool:
    """Whether `dataset` is a source's validation or test split.

    A model stores no paths, so this compares the source's kind, name and image count.
    """
    if not {"val", "test"} & set(re.findall("[a-z]+", dataset.split.lower())):
        return False
    for source in provenance.sources:
        is_same_dataset = (source.kind, source.name) == (dataset.kind, dataset.root.resolve().name)
        if not is_same_dataset or source.split in (dataset.split, ALL_SPLITS):
            continue
        if dataset.kind in PUBLIC_DATASETS:
            return True
        with suppress(DgsegError):
            _, training_pairs = select_split(list_dataset(dataset.name, "val")[1], "train", "train")
            if len(training_pairs) == source.images + len(source.skipped):
                return True
    return False


def _add_features(
    findings: Findings,
    predictor: Predictor,
    sources: Sequence[LabelledDataset],
    targets: Sequence[LabelledDataset],
    progress: Progress,
) -> None:
    if not predictor.config.architecture.methods:  # an export's config lists none
        return
    network = predictor.copy_eval_network()
    if not isinstance(network, Segmenter) or not (probe := merge_probes(network)):
        return
    findings.bases = extract_bases(probe)
    with progress.task("Sampling styles and embeddings", len(sources) + len(targets)) as advance:
        for index, dataset in enumerate([*sources, *targets]):
            findings.features.append(
                sample_features(probe, network, predictor, dataset, index < len(sources))
            )
            advance("")
