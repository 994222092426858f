"""An experiment plan is a list of cells, which pair a model with a dataset. Equal cells are scored once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dgseg.data.dataset import LabelledDataset
from dgseg.evaluation.scoring import Evaluator
from dgseg.inference.settings import EnsembleKind, collect_option_overrides
from dgseg.media.sizing import TilingRule
from dgseg.methods.averaging.settings import AverageScope
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.runs.directory import RunDirectory


@dataclass(frozen=True, eq=False)
class ExperimentRun:
    recipe_name: str
    run_name: str
    """Distinguishes the runs of one recipe, such as "seed-0"."""
    recipe: Recipe
    sources: Sequence[LabelledDataset]
    root: Path

    @property
    def title(self) -> str:
        return f"{self.recipe_name}/{self.run_name}"

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.root / self.recipe_name / self.run_name)


class TrainedModel(NamedTuple):
    """One member of a run, or the run's final model if `member` is None."""

    run: ExperimentRun
    member: int | None = None

    @property
    def title(self) -> str:
        return self.run.title + ("" if self.member is None else f", member {self.member}")

    @property
    def path(self) -> Path:
        if self.member is None:
            return self.run.directory.model_path
        return self.run.directory.get_member_model_paths(self.run.recipe.member_count)[self.member]


class ModelVariant(NamedTuple):
    """One trained model, or an average or ensemble of several that is built in memory for scoring."""

    members: tuple[TrainedModel, ...]
    scope: AverageScope | None = None
    ensemble: EnsembleKind | None = None
    decoder: int = 0

    @property
    def title(self) -> str:
        if len(self.members) == 1:
            return self.members[0].title
        kind = f"{self.ensemble} ensemble" if self.ensemble else f"{self.scope} average"
        return f"{self.members[0].run.recipe_name} ({kind} of {len(self.members)}, decoder {self.decoder})"


@dataclass(frozen=True, eq=False)
class EvalColumn:
    dataset: LabelledDataset
    evaluator: Evaluator
    shifted: bool = False
    """Whether the dataset is scored under synthetic fog and darkness."""


class EvalCell(NamedTuple):
    variant: ModelVariant
    column: EvalColumn


def list_required_models(cells: Iterable[EvalCell]) -> list[TrainedModel]:
    """Return the distinct models of `cells`, in order of first use."""
    return list(dict.fromkeys(member for cell in cells for member in cell.variant.members))


def build_shared_evaluator(protocol: str, size: str | None, progress: Progress) -> Evaluator:
    """If `protocol` or `size` sets a size, also reset the other fields of every model's resize rule."""
    overrides = collect_option_overrides(size=size)
    if "size" in (protocol_overrides := Evaluator(protocol, overrides).get_overrides()):
        defaults = TilingRule().model_dump(exclude={"size"})
        overrides |= {key: protocol_overrides.get(key, value) for key, value in defaults.items()}
    return Evaluator(protocol, overrides, progress)
