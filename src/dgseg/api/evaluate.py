"""`dgseg eval`."""

from collections.abc import Iterator
from typing import Unpack

from dgseg import processes
from dgseg.api.load import load
from dgseg.api.model_reference import ModelLike, ModelReference
from dgseg.data.discovery.loading import open_datasets
from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResults, build_eval_results
from dgseg.evaluation.scoring import Evaluator, NamedPredictor, check_targets, validate_dataset_classes
from dgseg.files import PathLike
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.inference.settings import InferenceKeywords, collect_option_overrides
from dgseg.media.value_range import parse_value_range
from dgseg.messages import format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.runs.members import get_member_paths, iter_run_predictors
from dgseg.training.trainer import DatasetsLike


def evaluate(
    model: ModelLike,
    data: DatasetsLike,
    *,
    device: str = "auto",
    precision: str | None = None,
    protocol: str = "model",
    every_decoder: bool = False,
    against: PathLike | Predictor | None = None,
    progress: Progress = DEFAULT_PROGRESS,
    **options: Unpack[InferenceKeywords],
) -> EvalResults:
    """Evaluate a model on labelled datasets. A result on its training images has `training_overlap`.

    Args:
        model, device, precision, options: see `dgseg.load`. The options override those of the protocol.
        data: labelled datasets, as paths or `SegDataset`s. A path's split defaults to `val`.
        protocol: "model" for the model's resize rule, "revt", "spcnet", "robustnet" or "sliding".
        every_decoder: evaluate a run's members and its average with every member's decoder, or the encoder
            ensemble with every decoder, and add the means and standard deviations.
        against: a baseline model. Every result gets the paired difference to it with a confidence interval,
            and the baseline's results are appended. It uses the same protocol and options, except `ensemble`.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    reference = ModelReference(model)
    evaluator = Evaluator(protocol, collect_option_overrides(**options), progress)
    # If the protocol sets a size, an ensemble's members may have different resize rules.
    options["size"] = evaluator.get_overrides().get("size")
    hardware = reference.predictor.hardware if reference.predictor else resolve_hardware(device)
    processes.init_distributed(hardware.device)
    if not (datasets := open_datasets(data)):
        raise DgsegError("'data' is empty. Pass at least one dataset.")
    predictors, groups = _open_predictors(reference, device, precision, every_decoder, options)
    requested_range = parse_value_range(options.get("bit_depth"), options.get("value_range"))
    if against is not None:
        baseline = load(against, device, precision, value_range=requested_range)
        validate_dataset_classes(baseline, datasets)
    rows, targets = [], None
    for name, predictor in predictors:
        targets = targets or check_targets(
            predictor.config, datasets, progress, requested_range or predictor.requested_range
        )
        rows.append([evaluator.evaluate_with_leakage_check(predictor, name, target) for target in targets])
    if against is not None:
        name = ModelReference(against, "the other model").name
        targets = check_targets(baseline.config, datasets, progress, baseline.requested_range)
        baseline_row = [evaluator.evaluate_with_leakage_check(baseline, name, target) for target in targets]
        for row in rows:
            for evaluation, baseline_evaluation in zip(row, baseline_row, strict=True):
                evaluation.add_difference(baseline_evaluation)
        rows.append(baseline_row)
    return build_eval_results((evaluation.result for row in rows for evaluation in row), groups)


def _open_predictors(
    model: ModelReference, device: str, precision: str | None, every_decoder: bool, options: InferenceKeywords
) -> tuple[Iterator[NamedPredictor], dict[str, list[str]]]:
    """Return a lazy iterator over the predictors to evaluate, and the groups of their names to average."""
    ensemble, decoders = options.get("ensemble"), [options.get("decoder") or 0]
    if every_decoder:
        flag = format_option("every_decoder", True)
        if decoders != [0]:
            raise DgsegError(flag, " scores all decoders. Omit ", format_option("decoder", decoders[0]), ".")
        if ensemble not in (None, "encoder"):
            raise DgsegError(f"The {ensemble} ensemble already uses all decoders. Omit ", flag, ".")
        if not ensemble and (run := model.find_run()) and run.read_recipe().member_count > 1:
            hardware = resolve_hardware(device, precision or "fp32")
            return iter_run_predictors(run, hardware, True), run.get_score_groups()
        if model.predictor or not ensemble:
            raise DgsegError(
                flag,
                " needs a run of several members or ",
                format_option("ensemble", "encoder"),
                f", got {model.name}.",
            )
        decoders = list(range(len(get_member_paths(model.locations))))

    def format_name(decoder: int) -> str:
        if ensemble == "encoder":
            return f"{model.name} (encoder ensemble, decoder {decoder})"
        return f"{model.name} ({ensemble} ensemble)" if ensemble else model.name

    source = model.predictor or model.locations
    predictors = (
        (format_name(decoder), load(source, device, precision, **options | {"decoder": decoder}))
        for decoder in decoders
    )
    return predictors, {"decoders": list(map(format_name, decoders))}
