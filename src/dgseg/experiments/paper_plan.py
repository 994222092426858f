"""Building the plan of `reproduce` from the published tables and the user's overrides."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgseg.augment.settings import Preset
from dgseg.data.discovery.loading import DataLike
from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.evaluation.scoring import Evaluator
from dgseg.experiments.paper_data import REFERENCES_KEY, PaperData, format_data_hint, list_table_splits
from dgseg.experiments.plans import (
    EvalCell,
    EvalColumn,
    ExperimentRun,
    ModelVariant,
    TrainedModel,
    build_shared_evaluator,
)
from dgseg.experiments.published.registry import PAPER_TABLES
from dgseg.experiments.published.schema import MAX_MEMBER_COUNT, PaperRow, PaperSplit
from dgseg.experiments.reproduction import PlannedRun
from dgseg.files import PathLike
from dgseg.messages import Message
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.resolve import resolve_recipes
from dgseg.settings import flatten_table

_REFERENCES_SETTING = "augment.references"


@dataclass(frozen=True)
class PaperOverrides:
    """The user's deviations from the papers."""

    substitute_recipes: Mapping[str, PathLike | Recipe]
    """Keyed by the name of the paper's recipe. If not empty, the rows of other recipes are omitted."""
    settings: Mapping[str, Any]
    protocol: str | None
    size: str | None


class PaperPlan:
    """The runs and cells of `tables`. Building it lists dataset files, but decodes and writes nothing.

    A member is identified by its recipe, its preset and its index in the row, which determines its seed. So a
    row has the members that `train` would produce, and rows reuse them regardless of the order of the tables.
    """

    def __init__(
        self,
        tables: Sequence[str],
        data: Mapping[str, DataLike],
        root: Path,
        overrides: PaperOverrides,
        progress: Progress,
    ) -> None:
        self.overrides, self._root, self._progress = overrides, root, progress
        self.rows = _select_rows(tables, overrides.substitute_recipes)
        self.recipe_names, self.recipes = _resolve_paper_recipes(
            _list_recipes(*self.rows.values()), overrides
        )
        """Both are keyed by the name of the paper's recipe."""
        self.data = PaperData(data, tables)
        self._runs: dict[tuple[str, str], ExperimentRun] = {}
        self._columns: dict[tuple[PaperSplit, str], EvalColumn] = {}
        self._required_models: list[TrainedModel] = []
        """Includes models whose training data is missing."""
        self.cells: dict[tuple[PaperRow, PaperSplit], list[EvalCell]] = {}
        for name, rows in self.rows.items():
            for row in rows:
                if row.recipe and PAPER_TABLES[name].eval_splits:
                    self._add_row(row, PAPER_TABLES[name].eval_splits)

    @property
    def all_cells(self) -> list[EvalCell]:
        return list(dict.fromkeys(cell for cells in self.cells.values() for cell in cells))

    def build_evaluator(self, row: PaperRow) -> Evaluator:
        """A paper's protocol is tuned to its recipes, so a substitute keeps its resize rule by default."""
        protocol = self.overrides.protocol or ("model" if self.overrides.substitute_recipes else row.protocol)
        return build_shared_evaluator(protocol, self.overrides.size, self._progress)

    def list_missing_data(self, row: PaperRow) -> list[str]:
        """Return the keys of the missing data that training `row` requires."""
        keys = [split.name for split in row.sources if split not in self.data.datasets]
        if self._needs_references(row) and not self.data.reference_directory:
            keys.append(REFERENCES_KEY)
        return keys

    def list_planned_runs(self) -> list[PlannedRun]:
        finished: dict[ExperimentRun, list[bool]] = {}
        for model in dict.fromkeys(self._required_models):
            count = model.run.recipe.member_count if model.member is None else 1
            finished.setdefault(model.run, []).extend([model.path.exists()] * count)
        return [
            PlannedRun(
                folder=run.title,
                members=len(is_trained),
                trained=sum(is_trained),
                steps=run.recipe.resolve_auto_defaults().steps,
                batch_size=run.recipe.batch_size,
                crop=run.recipe.resolve_auto_defaults().augment.crop,
            )
            for run, is_trained in finished.items()
        ]

    def validate_data(self) -> None:
        """Raise if a data argument is invalid, or if all cells of a table lack their data."""
        if self.data.errors:
            raise DgsegError(self.data.errors[0])
        for name, rows in self.rows.items():
            splits = list_table_splits(name)
            if splits and not any((row, split) in self.cells for row in rows for split in splits):
                keys = [*(split.name for split in splits), REFERENCES_KEY]
                hints = dict.fromkeys(self.data.missing[key] for key in keys if key in self.data.missing)
                raise DgsegError(f"{name} lacks its data.", *(Message(" ", hint) for hint in hints))

    def format_overrides(self) -> str:
        """Format the overridden settings. Paths are reduced to their last component."""
        return ", ".join(
            f"{key}={Path(value).name if isinstance(value, str | Path) else json.dumps(value, default=str)}"
            for key, value in flatten_table(self.overrides.settings)
        )

    def _needs_references(self, row: PaperRow) -> bool:
        """Whether the recipe of `row` still has the placeholder path for ImageNet reference images."""
        is_overridden = self.overrides.substitute_recipes or _REFERENCES_SETTING in dict(
            flatten_table(self.overrides.settings)
        )
        return bool(self.recipes[row.recipe].augment.references) and not is_overridden

    def _add_row(self, row: PaperRow, splits: Sequence[PaperSplit]) -> None:
        variants = list(self._iter_variants(row))
        self._required_models += (member for variant in variants for member in variant.members)
        if missing_keys := self.list_missing_data(row):
            if REFERENCES_KEY in missing_keys:
                hint = Message(
                    "The recipe needs a directory of reference images. ", format_data_hint(REFERENCES_KEY)
                )
                self.data.missing.setdefault(REFERENCES_KEY, hint)
            return
        evaluator = self.build_evaluator(row)
        for split in splits:
            if dataset := self.data.datasets.get(split):
                column = self._columns.setdefault((split, evaluator.protocol), EvalColumn(dataset, evaluator))
                self.cells[row, split] = [EvalCell(variant, column) for variant in variants]

    def _iter_variants(self, row: PaperRow) -> Iterator[ModelVariant]:
        """Yield the variants whose scores `row` averages."""
        members = tuple(
            TrainedModel(self._get_run(row, preset), index) for index, preset in enumerate(row.presets)
        )
        if not (row.scope or row.ensemble):
            yield from (
                ModelVariant((member,)) for member in members or [TrainedModel(self._get_run(row, None))]
            )
        elif row.scope == "full" or row.ensemble in ("mean", "product"):  # these select no single decoder
            yield ModelVariant(members, row.scope, row.ensemble)
        else:
            yield from (
                ModelVariant(members, row.scope, row.ensemble, decoder) for decoder in range(len(members))
            )

    def _get_run(self, row: PaperRow, preset: Preset | None) -> ExperimentRun:
        name, recipe = self.recipe_names[row.recipe], self.recipes[row.recipe]
        run_name = "+".join(split.kind for split in row.sources) + (f"-preset-{preset}" if preset else "")
        if (name, run_name) not in self._runs:
            if preset:
                recipe = recipe.changed({"members.presets": (preset,) * MAX_MEMBER_COUNT})
            if self._needs_references(row) and self.data.reference_directory:
                recipe = recipe.changed({_REFERENCES_SETTING: str(self.data.reference_directory)})
            sources = [self.data.datasets[split] for split in row.sources if split in self.data.datasets]
            self._runs[name, run_name] = ExperimentRun(name, run_name, recipe, sources, self._root)
        return self._runs[name, run_name]


def _list_recipes(*tables: Sequence[PaperRow]) -> list[str]:
    """Return the distinct recipe names in the rows of `tables`."""
    return list(dict.fromkeys(row.recipe for rows in tables for row in rows if row.recipe))


def _select_rows(tables: Sequence[str], substitutes: Mapping[str, object]) -> dict[str, list[PaperRow]]:
    for name in tables or [""]:
        if name not in PAPER_TABLES:
            raise DgsegError(f"There is no table '{name}'. {suggest_choice(name, PAPER_TABLES)}")
    recipes_by_table = {name: _list_recipes(PAPER_TABLES[name].rows) for name in tables}
    all_recipes = _list_recipes(*(PAPER_TABLES[name].rows for name in tables))
    for recipe in substitutes:
        if recipe not in all_recipes:
            raise DgsegError(
                f"No row of {format_list(tables)} has the recipe '{recipe}'. ",
                suggest_choice(recipe, all_recipes),
            )
    for name, recipes in recipes_by_table.items():
        if substitutes and substitutes.keys().isdisjoint(recipes):
            raise DgsegError(
                f"No row of {name} has a substitute recipe. Pass one for any of {format_list(recipes, 20)}."
            )
    return {
        name: [row for row in PAPER_TABLES[name].rows if not substitutes or row.recipe in substitutes]
        for name in tables
    }


def _resolve_paper_recipes(
    paper_names: Sequence[str], overrides: PaperOverrides
) -> tuple[dict[str, str], dict[str, Recipe]]:
    """Return the directory names and the recipes, both keyed by `paper_names`."""
    for key, _ in flatten_table(overrides.settings):
        if key.startswith(("members", "average")):
            raise DgsegError(f"'{key}' cannot be changed, because the table's rows define it. Omit it.")
    requested = [overrides.substitute_recipes.get(name, name) for name in paper_names]
    resolved = resolve_recipes(requested, overrides.settings)
    names = (  # a directory name must not depend on which other tables are requested
        f"for-{paper_name}" if isinstance(recipe, Recipe) else name
        for paper_name, recipe, name in zip(paper_names, requested, resolved, strict=True)
    )
    return dict(zip(paper_names, names, strict=True)), dict(zip(paper_names, resolved.values(), strict=True))
