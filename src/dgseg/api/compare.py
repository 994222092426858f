"""`dgseg compare`."""

from collections.abc import Mapping
from typing import Any

from dgseg.data.discovery.loading import open_datasets
from dgseg.errors import DgsegError
from dgseg.experiments.comparison import Comparison
from dgseg.experiments.comparison_plan import MAX_SEED_COUNT, compare_recipes
from dgseg.experiments.directory import ExperimentDirectory
from dgseg.experiments.plans import EvalColumn, build_shared_evaluator
from dgseg.files import PathLike, expand_path
from dgseg.messages import format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.resolve import RecipesLike, merge_keyword_overrides, resolve_recipes
from dgseg.training.trainer import DatasetsLike, open_sources


def compare(
    recipes: RecipesLike,
    source: DatasetsLike,
    out: PathLike,
    *,
    eval: DatasetsLike,
    shifted: DatasetsLike = (),
    seeds: int = 3,
    steps: int | None = None,
    set: Mapping[str, Any] | None = None,
    protocol: str = "model",
    size: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> Comparison:
    """Train every recipe with several seeds in `out`/RECIPE/seed-N, or resume that, and write result tables.

    Args:
        recipes: built-in names, TOML files or `Recipe`s, or a mapping from row names to them.
        source, device, precision, progress: see `Trainer`.
        out: the directory for the runs and the tables.
        eval: the datasets to evaluate, one per column.
        shifted: datasets to evaluate under a style shift: the mean over `sweep`'s fog and darkness at
            levels 2 to 4, on at most 40 images.
        seeds: the number of runs per recipe, with seeds from 0. Other finished runs in `out` are included.
        steps, set: overrides for all recipes. A method's setting applies only to recipes with that method.
        protocol, size: see `dgseg.evaluate`.
        overwrite: replace table files that `compare` did not write. Runs are never replaced.
    """
    if not 1 <= seeds <= MAX_SEED_COUNT:
        raise DgsegError(format_option("seeds"), f" must be from 1 to {MAX_SEED_COUNT}, got {seeds}.")
    if "seed" in (set or {}):
        raise DgsegError(
            "'seed' cannot be overridden here. Set the number of seeds with ", format_option("seeds"), "."
        )
    recipe_by_name = resolve_recipes(recipes, merge_keyword_overrides(set, steps=steps))
    evaluator = build_shared_evaluator(protocol, size, progress)
    columns = [EvalColumn(dataset, evaluator) for dataset in open_datasets(eval)]
    columns += [EvalColumn(dataset, evaluator, shifted=True) for dataset in open_datasets(shifted)]
    if not columns:
        raise DgsegError(format_option("eval"), " is empty. Pass at least one dataset to compare on.")
    directory = ExperimentDirectory(expand_path(out), "compare", device, precision, progress)
    return compare_recipes(directory, recipe_by_name, open_sources(source), columns, seeds, overwrite)
