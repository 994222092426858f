"""`dgseg train`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from dgseg import processes
from dgseg.data.discovery.loading import open_datasets
from dgseg.evaluation.records import EvalResults
from dgseg.files import PathLike, expand_path
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.methods.protocol import Method
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.resolve import merge_keyword_overrides, resolve_recipe
from dgseg.runs.directory import RunDirectory
from dgseg.runs.tracking import validate_tracker
from dgseg.runs.training import train_run, validate_run_arguments
from dgseg.training.loop import TrainingCallback
from dgseg.training.trainer import DatasetsLike, Trainer, UnlabelledLike, record_model_paths


class RunKeywords(TypedDict, total=False):
    """The keywords that `adapt` forwards to `train`."""

    teacher: PathLike | Predictor | None
    eval: DatasetsLike
    dev: DatasetsLike
    held_out: DatasetsLike
    steps: int | None
    seed: int | None
    set: Mapping[str, Any] | None
    callbacks: Sequence[TrainingCallback]
    tracker: str | None
    device: str
    precision: str
    overwrite: bool
    progress: Progress


def train(
    recipe: PathLike | Recipe,
    source: DatasetsLike,
    out: PathLike,
    *,
    eval: DatasetsLike = (),
    dev: DatasetsLike = (),
    held_out: DatasetsLike = (),
    unlabelled: UnlabelledLike = (),
    teacher: PathLike | Predictor | None = None,
    methods: Sequence[Method] = (),
    init: PathLike | Predictor | None = None,
    steps: int | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
    member: int | None = None,
    every_decoder: bool = False,
    callbacks: Sequence[TrainingCallback] = (),
    tracker: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> EvalResults:
    """Train a recipe in a run directory, or resume it, and return the content of its `results.json`.

    All inputs are validated before the directory is modified. A run with evaluation results gets a report.

    Args:
        recipe, source, dev, unlabelled, teacher, methods, init, device, precision, progress: see `Trainer`.
        out: the run directory.
        eval: datasets to evaluate after training.
        held_out: held-out splits of a source, from which the report measures the domain gap.
        steps, seed: override the recipe's values.
        set: maps dotted recipe keys to new values.
        member: the index of the only member to train. A later call without it averages the members.
        every_decoder: also evaluate the average with every member's decoder.
        callbacks: see `Trainer.fit`.
        tracker: "mlflow" or "wandb", which then receives the settings, curves and scores.
        overwrite: delete an existing run in `out` and train from the beginning.
    """
    overrides = merge_keyword_overrides(set, steps=steps, seed=seed)
    recipe = record_model_paths(resolve_recipe(recipe, overrides), init, teacher)
    run = RunDirectory(expand_path(out))
    processes.init_distributed(resolve_hardware(device, precision).device)
    with processes.synchronize_errors():
        validate_tracker(tracker)
        validate_run_arguments(recipe, run, member, overwrite)
        targets, held_out_datasets = open_datasets(eval), open_datasets(held_out)
    trainer = Trainer(
        recipe,
        source,
        dev=dev,
        eval=targets + held_out_datasets,
        unlabelled=unlabelled,
        teacher=teacher,
        methods=methods,
        init=init,
        device=device,
        precision=precision,
        progress=progress,
    )
    return train_run(
        run,
        trainer.plan,
        member,
        callbacks,
        overwrite,
        [dataset.name for dataset in held_out_datasets],
        every_decoder,
        tracker,
    )
