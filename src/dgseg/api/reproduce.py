"""`dgseg reproduce`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dgseg import processes
from dgseg.data.discovery.loading import DataLike
from dgseg.experiments.directory import ExperimentDirectory
from dgseg.experiments.paper_plan import PaperOverrides, PaperPlan
from dgseg.experiments.paper_results import build_published_table, build_reproduced_table
from dgseg.experiments.paper_tables import render_paper_files
from dgseg.experiments.reproduction import ReproducedTable, Reproduction
from dgseg.experiments.table_files import list_table_filenames
from dgseg.files import PathLike, ensure_list, expand_path
from dgseg.messages import Message
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.resolve import merge_keyword_overrides


def reproduce(
    tables: str | Sequence[str],
    data: Mapping[str, DataLike],
    out: PathLike,
    *,
    dry_run: bool = False,
    steps: int | None = None,
    set: Mapping[str, Any] | None = None,
    recipes: Mapping[str, PathLike | Recipe] | None = None,
    protocol: str | None = None,
    size: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> Reproduction:
    """Train and evaluate the models of published tables, or resume that, and write the reproduced tables.

    Several jobs can use one `out` concurrently. They divide the work, and the last one writes the tables.

    Args:
        tables: "revt-3" to "revt-7", "revt-fig4", "revt-7-comparators", and "spcnet-1" to "spcnet-8".
        data: datasets by kind, such as "gta5" or "cityscapes", or by split, such as "gta5@val". Any dataset
            can be a substitute. "lists" is RobustNet's directory of split lists, and "imagenet" a directory
            of images. Cells without data stay empty.
        out: the directory for the runs and the tables.
        dry_run: only list the runs, the missing data and the published values.
        steps, set: overrides for all recipes; see `dgseg.compare`.
        recipes: maps the papers' recipe names to substitutes, which keep their resize rules. The rows of
            other recipes are then omitted.
        protocol, size: override the papers' protocols; see `dgseg.evaluate`.
        device, precision, progress: see `Trainer`.
        overwrite: replace table files that `reproduce` did not write. Runs are never replaced.
    """
    overrides = PaperOverrides(recipes or {}, merge_keyword_overrides(set, steps=steps), protocol, size)
    root = expand_path(out)
    directory = None if dry_run else ExperimentDirectory(root, "reproduce", device, precision, progress)
    with processes.synchronize_errors():
        plan = PaperPlan(list(dict.fromkeys(ensure_list(tables))), data, root, overrides, progress)
        if directory:
            plan.validate_data()
    if directory:
        result_tables = _run_paper_plan(directory, plan, overwrite)
    else:
        result_tables = [build_published_table(plan, name) for name in plan.rows]
    return Reproduction(
        runs=plan.list_planned_runs(),
        missing=plan.data.missing,
        scores=len(plan.all_cells),
        scored_pictures=sum(len(cell.column.dataset.pairs) for cell in plan.all_cells),
        tables=result_tables,
    )


def _run_paper_plan(
    directory: ExperimentDirectory, plan: PaperPlan, overwrite: bool
) -> list[ReproducedTable]:
    for name, hint in plan.data.missing.items():
        directory.progress.warn(Message(f"Without {name}, some cells stay empty. ", hint))
    filenames = [
        filename
        for name, rows in plan.rows.items()
        for filename in list_table_filenames(name, bool(rows[0].curve))
    ]
    directory.validate_plan(plan.all_cells, filenames, overwrite)
    if (scores := directory.run_plan(plan.all_cells, wait=False)) is None:
        return []
    with processes.synchronize_errors():
        tables = [build_reproduced_table(plan, name, scores, directory.hardware) for name in plan.rows]
    for table in tables:
        directory.write_tables(render_paper_files(table))
    return tables
