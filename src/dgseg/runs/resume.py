"""Resume validation: a command continues a stored run only with the same recipe and inputs."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dgseg.errors import DgsegError, format_list
from dgseg.messages import Message, format_command, format_option
from dgseg.modelfile.config import Provenance
from dgseg.modelfile.records import TrainingRecord
from dgseg.modelfile.storage import read_config
from dgseg.recipes.auto_settings import AUTO_KEYS
from dgseg.recipes.recipe import Recipe
from dgseg.runs.directory import RunDirectory, RunRecord
from dgseg.runs.migrations import suggest_source_settings
from dgseg.settings import validate_settings
from dgseg.training.data import load_training_data
from dgseg.training.plan import TrainingPlan

# These do not change the weights, or a fingerprint covers their effect.
_SETTINGS_IGNORED_ON_RESUME = (
    *("description", "checkpoint_every", "dev_every", "workers", "compile", "frame_cache", "accumulate"),
    *("encoder.weights", "init", "teacher", "watch", "keep_pictures", "auto.size", "auto.crop", "auto.steps"),
)


class RunConflictError(DgsegError):
    """The directory holds something other than the requested run. `reason` is the message without `hint`."""

    def __init__(self, reason: str, *hint: object) -> None:
        super().__init__(reason, ". ", *hint)
        self.reason = reason


class RecipeDifference(NamedTuple):
    key: str
    stored: object
    requested: object

    @property
    def affects_training(self) -> bool:
        return self.key.partition(".")[0] not in ("average", "inference")

    def __str__(self) -> str:
        return f"{self.key} is {self.stored} (requested: {self.requested})"


def list_recipe_differences(stored: Recipe, requested: Recipe) -> list[RecipeDifference]:
    """List the differences that change the result. "auto" matches a value resolved from the same base."""
    stored_values, requested_values = stored.to_flat_dict(), requested.to_flat_dict()
    for key in requested.unresolved_keys:
        base_key = AUTO_KEYS[key]
        if not base_key or (getattr(stored.auto, base_key) or stored_values[key]) == getattr(
            requested.auto, base_key
        ):
            requested_values[key] = stored_values[key]
    return [
        RecipeDifference(key, stored_values.get(key, "unset"), requested_values.get(key, "unset"))
        for key in stored_values | requested_values
        if key not in _SETTINGS_IGNORED_ON_RESUME and stored_values.get(key) != requested_values.get(key)
    ]


def check_can_train(run: RunDirectory, recipe: Recipe) -> None:
    """Reject a directory that holds a run of another recipe, or other files that training would replace."""
    paths = run.list_files()  # before `exists`, since another member's job may be creating the run
    if not run.exists():
        if foreign_paths := [path.relative_to(run.root) for path in paths if not path.match("members/*/*")]:
            raise RunConflictError(
                f"{run.root} is not a dgseg run, but holds {format_list(foreign_paths)}, which training "
                "would replace",
                _format_overwrite_hint("replace them"),
            )
        return
    differences = list_recipe_differences(run.read_recipe(), recipe)
    summary = format_list(differences, 3)
    if any(difference.affects_training for difference in differences):
        raise _build_conflict_error(
            run, summary, ". To resume it, pass its values with ", format_option("set")
        )
    if differences:
        raise RunConflictError(
            f"{run.root} holds this run with other settings: {summary}",
            "They need no new training: use ",
            format_command("average"),
            " on the run, or pass ",
            format_option("size"),
            " and ",
            format_option("window"),
            " when you evaluate or predict.",
        )


def build_run_record(plan: TrainingPlan) -> RunRecord:
    return RunRecord(
        start=plan.initial_weights.fingerprint,
        sources=[source.to_record() for source in plan.data.sources],
        mixing=plan.data.unlabelled_fingerprint,
        teacher=plan.teacher.fingerprint if plan.teacher else None,
        own_methods=[type(method).__name__ for method in plan.custom_methods],
        recipe=plan.recipe.model_dump(mode="json"),
    )


def build_resumed_plan(run: RunDirectory, plan: TrainingPlan) -> TrainingPlan:
    """Check that `plan` has the inputs of `run`, and return it with the values that the run has resolved."""
    stored, stored_recipe = run.read_record(), run.read_recipe()
    if _may_have_other_value_ranges(stored, plan):
        bit_depths = [source.bit_depth for source in stored.sources]
        data = load_training_data(plan.requested_recipe, plan.data.inputs, plan.progress, bit_depths)
        plan = replace(plan, data=data)
    _check_same_inputs(run, stored, plan)
    sources = [
        replace(source, gap_classes=record.gap_classes)
        for source, record in zip(plan.data.sources, stored.sources, strict=True)
    ]
    recipe = plan.requested_recipe.resolve_auto_from(stored_recipe)
    if not stored_recipe.keep_pictures:  # a resume never adds images to a run that excluded them
        recipe = recipe.model_copy(update={"keep_pictures": False})
    return replace(plan, recipe=recipe, data=replace(plan.data, sources=sources))


def check_member_file(path: Path, index: int, plan: TrainingPlan) -> None:
    """Check that the model file `path`, which may have been copied in, is member `index` of `plan`."""
    actual, expected = read_config(path).provenance, plan.config.provenance
    differences: list[object] = []
    if not isinstance(actual.details, TrainingRecord) or actual.details.member != index:
        differences.append("it has another member index")
    else:
        differences += list_recipe_differences(_parse_recipe(actual), _parse_recipe(expected))
        if _list_fingerprints(actual) != _list_fingerprints(expected):
            differences.append("its sources or initial weights differ")
    if differences:
        raise DgsegError(
            f"{path} is not member {index} of this run: {format_list(differences, 3)}. Move it elsewhere."
        )


def _parse_recipe(provenance: Provenance) -> Recipe:
    return validate_settings(Recipe, provenance.trainings[0].recipe.model_dump())


def _list_fingerprints(provenance: Provenance) -> list[str | None]:
    return [provenance.start, *(source.fingerprint for source in provenance.trainings[0].sources)]


def _may_have_other_value_ranges(stored: RunRecord, plan: TrainingPlan) -> bool:
    """Whether the `stored` run may have decoded its 16-bit images with other ranges than `plan` measured."""
    pairs = zip(stored.sources, plan.data.sources, strict=False)
    if any(record.bit_depth not in (None, source.to_record().bit_depth) for record, source in pairs):
        return True
    has_16_bit_images = any(images.value_range for images in plan.data.unlabelled)
    return has_16_bit_images and stored.mixing != plan.data.unlabelled_fingerprint


def _check_same_inputs(run: RunDirectory, stored: RunRecord, plan: TrainingPlan) -> None:
    requested = build_run_record(plan)
    if [source.fingerprint for source in stored.sources] != [
        source.fingerprint for source in requested.sources
    ]:
        names = format_list(
            f"{source.name} ({source.images} images, split {source.split})" for source in stored.sources
        )
        hint = suggest_source_settings(stored.sources, [source.stats.dataset for source in plan.data.sources])
        raise _build_conflict_error(
            run,
            f"the sources or their files differ; it was trained on {names}",
            f". To resume it, {hint}" if hint else "",
        )
    if stored.mixing not in (None, requested.mixing):
        raise _build_conflict_error(
            run,
            "the files in 'augment.pixmix.pictures' or 'augment.references' or ",
            format_option("unlabelled"),
            " differ",
        )
    if stored.own_methods != requested.own_methods:
        raise _build_conflict_error(run, f"it was trained with the 'methods' {stored.own_methods}")
    if stored.teacher != requested.teacher:
        raise _build_conflict_error(run, "it has another ", format_option("teacher"))
    if stored.start != requested.start:
        raise _build_conflict_error(
            run, "it started from other weights than those of 'encoder.weights' or ", format_option("init")
        )


def _build_conflict_error(run: RunDirectory, *difference: object) -> RunConflictError:
    return RunConflictError(
        Message(f"{run.root} holds a different run: ", *difference), _format_overwrite_hint("delete that run")
    )


def _format_overwrite_hint(effect: str) -> Message:
    return Message(
        "Choose another ",
        format_option("out"),
        ", or pass ",
        format_option("overwrite", True),
        f" to {effect}.",
    )
