"""Running `compare`: several seeds per recipe, evaluated under one protocol."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from typing import Any

from dgseg import processes
from dgseg.data.dataset import LabelledDataset
from dgseg.errors import DgsegError
from dgseg.evaluation.cost import count_flops, measure_latency
from dgseg.experiments.comparison import (
    COMMON_PROTOCOL_HINT,
    Comparison,
    ComparisonRow,
    SeedStatistics,
    compute_foreground_statistics,
    compute_miou_statistics,
    resolve_common_protocol,
)
from dgseg.experiments.comparison_tables import COMPARISON_TABLE_NAME, render_comparison_files
from dgseg.experiments.directory import ExperimentDirectory
from dgseg.experiments.plans import EvalCell, EvalColumn, ExperimentRun, ModelVariant, TrainedModel
from dgseg.experiments.table_files import list_table_filenames
from dgseg.inference.predictor import Predictor
from dgseg.inference.settings import InferenceOptions
from dgseg.modelfile.storage import load_model, read_config
from dgseg.models.ops import count_parameters
from dgseg.recipes.recipe import Recipe
from dgseg.report.titles import shorten_paths

MAX_SEED_COUNT = 100


def compare_recipes(
    directory: ExperimentDirectory,
    recipes: Mapping[str, Recipe],
    sources: Sequence[LabelledDataset],
    columns: Sequence[EvalColumn],
    seeds: int,
    overwrite: bool,
) -> Comparison:
    """Run the missing trainings and evaluations, and write the tables. All `columns` have one evaluator."""
    runs_by_recipe = {
        name: _list_seed_runs(directory, name, recipe, sources, seeds) for name, recipe in recipes.items()
    }
    # Ordered by seed, so that an interrupted comparison has equally many runs per recipe.
    all_runs = sorted(chain(*runs_by_recipe.values()), key=lambda run: run.recipe.seed)
    plan = {
        (run, column): EvalCell(ModelVariant((TrainedModel(run),)), column)
        for run in all_runs
        for column in columns
    }
    directory.validate_plan(list(plan.values()), list_table_filenames(COMPARISON_TABLE_NAME), overwrite)
    resolve_options = columns[0].evaluator.resolve_options
    _check_same_resize_rule(
        {name: resolve_options(directory.configs[runs[0]]) for name, runs in runs_by_recipe.items()}
    )
    if (scores := directory.run_plan(list(plan.values()), wait=True)) is None:
        raise DgsegError(f"Files were deleted from {directory.root} during the comparison. Run it again.")

    protocols: dict[str, dict[str, Any]] = {}
    miou: dict[str, dict[str, SeedStatistics]] = {name: {} for name in recipes}
    foreground: dict[str, dict[str, SeedStatistics]] = {name: {} for name in recipes}
    titles = shorten_paths([directory.targets[column].dataset.name for column in columns])
    for column, title in zip(columns, titles, strict=True):
        target = directory.targets[column]
        result_by_path = {str(run.directory.root): scores[plan[run, column]] for run in all_runs}
        present_classes = list(compress(target.dataset.classes, target.pixel_counts))
        protocol = resolve_common_protocol(result_by_path, present_classes)
        protocols[target.dataset.name] = protocol
        for name, runs in runs_by_recipe.items():
            results = [scores[plan[run, column]] for run in runs]
            miou[name][target.dataset.name] = compute_miou_statistics(results, protocol["classes"])
            foreground[name] |= compute_foreground_statistics(results, title)
    timing_target = directory.targets[columns[0]]
    height, width = timing_target.pair_stats[0].size
    image_name = timing_target.dataset.pairs[0].image_path.name
    comparison = Comparison(
        rows=[
            _build_row(directory, runs, miou[name], foreground[name], columns[0])
            for name, runs in runs_by_recipe.items()
        ],
        protocols=protocols,
        cost_measured_on=f"{image_name} ({width}×{height}) on {directory.hardware}",
    )
    directory.write_tables(render_comparison_files(comparison))
    return comparison


def _list_seed_runs(
    directory: ExperimentDirectory, name: str, recipe: Recipe, sources: Sequence[LabelledDataset], seeds: int
) -> list[ExperimentRun]:
    """Return the runs of the first `seeds` seeds, and any other finished runs of the recipe."""
    runs = (
        ExperimentRun(name, f"seed-{seed}", recipe.model_copy(update={"seed": seed}), sources, directory.root)
        for seed in range(MAX_SEED_COUNT)
    )
    return [
        run
        for run in runs
        if run.recipe.seed < seeds or processes.all_gather_int(run.directory.model_path.exists())[0]
    ]


def _build_row(
    directory: ExperimentDirectory,
    runs: Sequence[ExperimentRun],
    miou: dict[str, SeedStatistics],
    foreground: dict[str, SeedStatistics],
    column: EvalColumn,
) -> ComparisonRow:
    provenances = [read_config(run.directory.model_path).provenance for run in runs]
    members = [member for provenance in provenances for member in provenance.trainings]
    seconds: list[Any] = [member.training_seconds for member in members]
    dataset = directory.targets[column].dataset
    predictor = Predictor.from_model(load_model(runs[0].directory.model_path), directory.hardware)
    predictor = predictor.with_options(column.evaluator.get_overrides(dataset.kind))
    image = dataset.read(dataset.pairs[0])[0]
    return ComparisonRow(
        recipe=runs[0].recipe_name,
        seeds=[run.recipe.seed for run in runs],
        miou=miou,
        object=foreground,
        reference_pictures=provenances[0].reference_pictures,
        unknown_training=provenances[0].unknown_training,
        target_seen=provenances[0].target_seen,
        outside_pictures=provenances[0].outside_pictures,
        parameters=count_parameters(predictor.copy_eval_network()),
        flops=count_flops(predictor, image),
        training_seconds=None if None in seconds else sum(seconds) / len(runs),
        trained_on=list(dict.fromkeys(member.trained_on for member in members if member.trained_on)),
        inference_seconds=measure_latency(predictor, image),
    )


def _check_same_resize_rule(options: Mapping[str, InferenceOptions]) -> None:
    (first_name, expected), *others = options.items()
    for name, actual in others:
        if actual != expected:
            raise DgsegError(
                f"{first_name} would be scored at {_describe_resize_rule(expected)} and {name} at "
                f"{_describe_resize_rule(actual)}, which are different protocols. ",
                COMMON_PROTOCOL_HINT,
            )


def _describe_resize_rule(options: InferenceOptions) -> str:
    description = options.size if options.antialias else f"{options.size} without antialiasing"
    return f"{description} in tiles of {options.window}" if options.window else description
