"""The recipe of an adaptation, derived from the recipe of its initial model."""

from collections.abc import Sequence
from typing import Any

from dgseg.augment.settings import FRACTALS
from dgseg.data.dataset import LabelledDataset
from dgseg.data.prelabels import is_pick_directory
from dgseg.modelfile.config import ModelConfig
from dgseg.recipes.recipe import TEACHING_METHOD, Recipe
from dgseg.recipes.tables import SettingsTable, merge_tables
from dgseg.settings import AUTO, validate_settings

_SELF_TRAINING: SettingsTable = {"strong": 0.8, "mix": 0.0, "paste": 0.8, "mask": 0.6, "threshold": 0.9}
_STEP_FRACTION = 0.4
_IMPORTED_MODEL_STEPS = 1000


def build_adaptation_recipe(
    config: ModelConfig, name: str, sources: Sequence[LabelledDataset], unlabelled: bool
) -> Recipe:
    """Return the recipe that adapts the model at the path `name`.

    It is the model's recipe with fewer steps and one member. Path settings are reset, since a model file
    does not record them.
    """
    recipe = _get_model_recipe(config)
    overrides: dict[str, Any] = {
        "description": "An adaptation",
        "init": name,
        "adapt": True,
        "watch": True,
        "teacher": "",
        "steps": recipe.steps if recipe.adapt else max(1, round(_STEP_FRACTION * recipe.steps)),
        "members.presets": [recipe.members.presets[recipe.average.decoder]],
        "inference": config.resize.model_dump(exclude={"stride"}),
        "loss.logit_adjustment": 0.0,  # this and the next two help only on an unknown target
        "loss.thin_recall": 0.0,
        "tuning.keep": 1.0,
        "tuning.head_steps": 0,
        "tuning.calibrate_area": False,
        "self_teacher": AUTO,
        "augment.references": "",
        "augment.pixmix.pictures": FRACTALS,
    }
    table = recipe.model_dump(exclude={"average": True, "methods": {TEACHING_METHOD}})
    if unlabelled:
        table["methods"][TEACHING_METHOD] = _SELF_TRAINING | {
            "share": _choose_unlabelled_fraction(config, sources)
        }
    return validate_settings(Recipe, table).changed(overrides)


def _choose_unlabelled_fraction(config: ModelConfig, sources: Sequence[LabelledDataset]) -> float:
    """Labelled target images get more of a batch than the sources that the model was trained on."""
    trained_names = {source.name for source in config.provenance.sources}
    if any(
        is_pick_directory(source.root) or source.root.resolve().name not in trained_names
        for source in sources
    ):
        return 0.5
    return 0.75 if sources else 1.0


def _get_model_recipe(config: ModelConfig) -> Recipe:
    """An imported model has no recipe, and gets the default optimiser, which is SegFormer's."""
    if trainings := config.provenance.trainings:
        return validate_settings(Recipe, trainings[0].recipe.model_dump())
    network: SettingsTable = {
        "encoder": {"name": config.architecture.recipe_encoder},
        "head": config.architecture.head.model_dump(),
    }
    defaults: SettingsTable = {
        "steps": round(_IMPORTED_MODEL_STEPS / _STEP_FRACTION),
        "members": {"presets": [1]},
        "augment": {"resize": {"size": config.resize.size}, "scale": (0.75, 1.5)},
        "loss": {"mean_over": "labelled"},
    }
    return validate_settings(Recipe, merge_tables(defaults, network))
