"""The output directory of `compare` and `reproduce`, which runs a plan's missing trainings and evaluations.

Several jobs can use one directory concurrently. File locks divide the work among them.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from dgseg import processes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError, format_list
from dgseg.evaluation.records import EvalResult
from dgseg.experiments.plans import EvalCell, EvalColumn, ExperimentRun, TrainedModel, list_required_models
from dgseg.experiments.style_shift import subsample_for_shift
from dgseg.experiments.variants import get_group_key, score_variant_group
from dgseg.files import (
    check_overwrite,
    parse_json,
    read_text,
    remove_partial_files,
    replace_files,
    write_bytes,
    write_text,
)
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.messages import format_command, format_option
from dgseg.methods.averaging.settings import AverageScope, MemberSettings
from dgseg.methods.averaging.weights import list_tensors_in_scope
from dgseg.modelfile.build import build_empty_network
from dgseg.modelfile.config import ModelConfig
from dgseg.models.settings import RANDOM
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.resolve import prefix_errors
from dgseg.runs.directory import RunDirectory
from dgseg.runs.resume import RunConflictError, build_resumed_plan, check_can_train
from dgseg.runs.training import train_run
from dgseg.training.plan import TrainingPlan
from dgseg.training.trainer import Trainer

_SCORES_FILENAME = "scores.json"
"""The score cache. It is written before the tables, and identifies them as this command's output."""


class ExperimentDirectory:
    """Call `validate_plan`, `run_plan` and `write_tables` in this order; under torchrun, on every rank."""

    def __init__(self, root: Path, command: str, device: str, precision: str, progress: Progress) -> None:
        self.root, self.progress = root, progress
        self.hardware = Hardware(resolve_hardware(device, precision).device, "fp32")
        """The hardware for evaluation and cost measurement."""
        self.configs: dict[ExperimentRun, ModelConfig] = {}
        self.targets: dict[EvalColumn, DatasetStats] = {}
        """`validate_plan` fills `configs` and `targets`."""
        self._command, self._device, self._precision = command, device, precision
        self._scope_digests: dict[tuple[ExperimentRun, AverageScope], str] = {}
        self._model_digests: dict[TrainedModel, str] = {}
        self._score_keys: dict[EvalCell, str] = {}
        self._stored_recipes: dict[ExperimentRun, Recipe] = {}
        """Maps a run to the stored recipe of an equivalent run, whose resolved "auto" settings it reuses."""
        processes.init_distributed(self.hardware.device)

    def validate_plan(self, plan: Sequence[EvalCell], filenames: Iterable[str], overwrite: bool) -> None:
        """Raise the errors that would otherwise occur during the plan, before anything is written."""
        runs = list(dict.fromkeys(model.run for model in list_required_models(plan)))
        with _translate_conflict_errors():
            with processes.synchronize_errors():
                paths = (self.root / name for name in (_SCORES_FILENAME, *filenames))
                has_scores = self._read_scores() is not None
                check_overwrite(paths, lambda _: has_scores, format_command(self._command), overwrite)
                for run in runs:
                    check_can_train(run.directory, run.recipe)
            groups = defaultdict[Hashable, list[ExperimentRun]](list)
            for run in runs:
                base_recipe = run.recipe.model_copy(update={"seed": 0, "members": MemberSettings()})
                groups[run.recipe_name, base_recipe.to_toml(), *map(id, run.sources)].append(run)
            for group in groups.values():
                self._check_runs(group, [cell for cell in plan if cell.variant.members[0].run in group])

    def run_plan(self, plan: Sequence[EvalCell], wait: bool) -> dict[EvalCell, EvalResult] | None:
        """Return the cells' scores. Without `wait`, return None if other jobs have unfinished work."""
        groups = defaultdict[Hashable, list[EvalCell]](list)
        for cell in dict.fromkeys(plan):
            groups[get_group_key(cell.variant), cell.column].append(cell)
        with _translate_conflict_errors():
            pending = list(groups.values())
            for is_blocking in (False, True) if wait else (False,):
                for model in list_required_models(plan):
                    if self._train_model(model, is_blocking):
                        pending = [cells for cells in pending if not self._score_cells(cells, False)]
                pending = [cells for cells in pending if not self._score_cells(cells, is_blocking)]
            if not self._are_trained(list_required_models(plan)):
                return None
            with processes.synchronize_errors():
                keys = {cell: self._compute_score_key(cell) for cell in plan}
                stored = self._read_scores() or {}
        if not all(processes.all_gather_int(stored.keys() >= set(keys.values()))):
            return None
        return {cell: stored[key] for cell, key in keys.items()}

    def write_tables(self, tables: Mapping[str, str | bytes]) -> None:
        """Write `tables`, which maps file names to contents."""
        self._store_scores({})
        with processes.synchronize_errors():
            if processes.is_main_process():
                lock = FileLock(self.root / ".locks" / ".lock-tables")
                with lock, replace_files(self.root) as staging_directory:
                    for name, content in tables.items():
                        if isinstance(content, str):
                            write_text(staging_directory / name, content)
                        else:
                            write_bytes(staging_directory / name, content)

    def _build_training_plan(
        self, run: ExperimentRun, targets: Sequence[LabelledDataset] = ()
    ) -> TrainingPlan:
        training_plan = Trainer(
            run.recipe,
            run.sources,
            eval=targets,
            device=self._device,
            precision=self._precision,
            progress=self.progress,
        ).plan
        if run in self._stored_recipes:
            return replace(training_plan, recipe=run.recipe.resolve_auto_from(self._stored_recipes[run]))
        return training_plan

    def _check_runs(self, runs: Sequence[ExperimentRun], cells: Sequence[EvalCell]) -> None:
        """Validate `runs` through the first one, since they differ only in their seeds and presets."""
        first, columns = runs[0], dict.fromkeys(cell.column for cell in cells)
        with processes.synchronize_errors():
            stored_recipes = {run: run.directory.read_recipe() for run in runs if run.directory.exists()}
            for key in first.recipe.unresolved_keys:
                value_by_title = {
                    run.title: recipe.to_flat_dict()[key] for run, recipe in stored_recipes.items()
                }
                if len(set(value_by_title.values())) > 1:
                    values = format_list(f"{value} in {title}" for title, value in value_by_title.items())
                    raise DgsegError(
                        f"The runs resolved '{key}' differently: {values}. Delete the runs that differ."
                    )
        if stored_recipes:
            self._stored_recipes |= dict.fromkeys(runs, next(iter(stored_recipes.values())))
        with prefix_errors(first.recipe_name):
            training_plan = self._build_training_plan(first, [column.dataset for column in columns])
            config = training_plan.config
            if scopes := {cell.variant.scope for cell in cells if cell.variant.scope}:
                network = build_empty_network(config)
                digests = {scope: _hash_value(list_tensors_in_scope(network, scope)) for scope in scopes}
                self._scope_digests |= {(run, scope): digests[scope] for run in runs for scope in scopes}
        self.configs |= dict.fromkeys(runs, config)
        targets = {target.dataset.name: target for target in training_plan.data.targets}
        for column in columns:
            column.evaluator.resolve_options(config, column.dataset.kind)
            target = targets[column.dataset.name]
            self.targets.setdefault(column, subsample_for_shift(target) if column.shifted else target)
        with processes.synchronize_errors():
            for run in runs:
                has_same_initial_weights = (
                    run.recipe.seed == first.recipe.seed or run.recipe.encoder.weights != RANDOM
                )
                if has_same_initial_weights and run.directory.exists():
                    build_resumed_plan(run.directory, training_plan)

    def _are_trained(self, models: Iterable[TrainedModel]) -> bool:
        return _broadcast_from_rank_zero(all(model.path.exists() for model in models))

    def _train_model(self, model: TrainedModel, wait: bool) -> bool:
        """Train the model unless it exists or is locked. Return whether this call trained it."""
        if self._are_trained([model]):
            return False
        with self._acquire_lock(_hash_value(model.title), wait) as is_acquired:
            if not is_acquired or self._are_trained([model]):
                return False
            self.progress.note(model.title)
            train_run(model.run.directory, self._build_training_plan(model.run), model.member)
        return True

    def _score_cells(self, cells: Sequence[EvalCell], wait: bool) -> bool:
        """Score the uncached `cells` of one group. Return False if a model is missing or they are locked."""
        if not self._are_trained(list_required_models(cells)):
            return False
        with processes.synchronize_errors():
            variants = {self._compute_score_key(cell): cell.variant for cell in cells}
        with self._acquire_lock(next(iter(variants)), wait) as is_acquired:
            stored = self._read_scores() or {}
            missing = [
                key for key in variants if is_acquired and _broadcast_from_rank_zero(key not in stored)
            ]
            if missing:
                column, group = cells[0].column, [variants[key] for key in missing]
                results = score_variant_group(group, column, self.targets[column].dataset, self.hardware)
                self._store_scores(dict(zip(missing, results, strict=True)))
        return is_acquired

    def _compute_score_key(self, cell: EvalCell) -> str:
        """Hash what a cached score depends on: weights, dataset content, protocol and dgseg version."""
        if cell not in self._score_keys:
            (members, scope, ensemble, decoder), column = cell
            for member in set(members) - self._model_digests.keys():
                # Another job may have created the run since `validate_plan`.
                check_can_train(member.run.directory.refresh_listing(), member.run.recipe)
                with member.path.open("rb") as file:
                    self._model_digests[member] = hashlib.file_digest(file, "sha256").hexdigest()
            # Two scopes may contain the same tensors, and then give the same average.
            scope_digest = scope and self._scope_digests[members[0].run, scope]
            model = [self._model_digests[member] for member in members], scope_digest, ensemble, decoder
            target, evaluator = self.targets[column], column.evaluator
            data = target.dataset.name, target.dataset.kind, target.dataset.predicted_as, target.fingerprint
            settings = (
                evaluator.protocol,
                evaluator.option_overrides,
                column.shifted,
                self.hardware.device.type,
            )
            self._score_keys[cell] = _hash_value((model, data, settings, version("dgseg")))
        return self._score_keys[cell]

    @contextmanager
    def _acquire_lock(self, name: str, wait: bool) -> Iterator[bool]:
        """Yield whether the file lock `name` was acquired. The OS releases it if the job is killed."""
        with ExitStack() as locks:
            is_acquired = False
            with processes.synchronize_errors(), suppress(Timeout):
                if processes.is_main_process():
                    (self.root / ".locks").mkdir(parents=True, exist_ok=True)
                    lock = FileLock(self.root / ".locks" / f".lock-{name[:32]}")
                    locks.enter_context(lock.acquire(blocking=wait))
                    is_acquired = True
            yield _broadcast_from_rank_zero(is_acquired)

    def _read_scores(self) -> dict[str, EvalResult] | None:
        """Return None if the file is missing or was not written by this command."""
        RunDirectory(self.root).refresh_listing()
        with suppress(FileNotFoundError, DgsegError, KeyError, TypeError, ValueError):
            return dict(parse_json(read_text(self.root / _SCORES_FILENAME))[f"dgseg {self._command}"])
        return None

    def _store_scores(self, new_scores: Mapping[str, EvalResult]) -> None:
        with self._acquire_lock("scores", wait=True), processes.synchronize_errors():
            if processes.is_main_process():
                scores = {f"dgseg {self._command}": {**(self._read_scores() or {}), **new_scores}}
                remove_partial_files(self.root / _SCORES_FILENAME)
                write_text(self.root / _SCORES_FILENAME, json.dumps(scores, indent=2) + "\n")


def _broadcast_from_rank_zero(flag: bool) -> bool:
    """All ranks must take the same branch, even if other jobs change the directory between their checks."""
    return bool(processes.all_gather_int(flag)[0])


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@contextmanager
def _translate_conflict_errors() -> Iterator[None]:
    """Replace the hint of a `RunConflictError`: in an experiment, `overwrite` never deletes runs."""
    try:
        yield
    except RunConflictError as error:
        raise DgsegError(
            error.reason, ". Choose another ", format_option("out"), ", or delete that directory."
        ) from None
