"""`Recipe`: all settings of a training run."""

import os
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, model_validator

from dgseg.augment.settings import AugmentSettings
from dgseg.errors import DgsegError, reject_url, suggest_choice
from dgseg.files import PathLike, expand_path, read_toml
from dgseg.inference.settings import InferenceSettings
from dgseg.methods.averaging.settings import AverageSettings, MemberSettings
from dgseg.methods.settings import MethodSettingsByName
from dgseg.models.settings import EncoderSettings, HeadSettings
from dgseg.recipes.auto_settings import AUTO_KEYS, AutoSettings
from dgseg.recipes.shipped import BUILTIN_RECIPES
from dgseg.recipes.tables import SettingsTable, merge_tables
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.settings import AUTO, flatten_table, validate_settings

TEACHING_METHOD = "teaching"


class Recipe(TrainingSettings):
    """Immutable settings of a training. Load one with `Recipe.named`, and derive variants with `changed`."""

    description: str = ""
    encoder: EncoderSettings = EncoderSettings()
    head: HeadSettings = HeadSettings()
    augment: AugmentSettings = AugmentSettings()
    methods: MethodSettingsByName = Field(default_factory=dict)
    members: MemberSettings = MemberSettings()
    average: AverageSettings = AverageSettings()
    inference: InferenceSettings = InferenceSettings()
    auto: AutoSettings = AutoSettings()

    @model_validator(mode="before")
    @classmethod
    def _enable_teaching_method(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("teacher") and isinstance(table.get("methods", {}), Mapping):
            return table | {"methods": {TEACHING_METHOD: True, **table.get("methods", {})}}
        return table

    @model_validator(mode="before")
    @classmethod
    def _reject_urls(cls, table: Any) -> Any:
        """A recipe is printed and stored, so it must not hold a URL's credentials."""
        for key, value in flatten_table(table) if isinstance(table, dict) else ():
            if isinstance(value, str) and key != "description":
                reject_url(value)
        return table

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        self.average.normalise_weights(self.member_count)
        if self.head.has_pooled_norm and self.batch_size < 2 and not self.freeze_batch_norm:
            raise ValueError("DeepLab's pooled branch has a BatchNorm, so set 'batch_size' to 2 or more")
        if self.domains == "effects" and not self.augment.effects.probability:
            raise ValueError("'domains' is \"effects\", so set 'augment.effects.probability' above 0")
        if self.augment.references and not self.reference_count:
            raise ValueError("No method of this recipe uses 'augment.references', so leave it empty")
        if self.loss.class_weights and any(method.weighs_classes for method in self.methods.values()):
            raise ValueError("A method of this recipe sets the class weights, so remove 'loss.class_weights'")
        if self.adapt and not self.init:
            raise ValueError("'adapt' is true, so set 'init' to the initial model")
        for key in self.unresolved_keys:
            if (base_key := AUTO_KEYS[key]) and not getattr(self.auto, base_key):
                raise ValueError(f"'{key}' is \"auto\", so set its base value 'auto.{base_key}'")
        return self

    @classmethod
    def named(cls, name: PathLike, set: Mapping[str, Any] | None = None) -> Self:
        """Load the shipped recipe or the TOML file `name`. `set` maps dotted keys to new values."""
        name = os.fspath(name)
        table = BUILTIN_RECIPES[name] if name in BUILTIN_RECIPES else _read_recipe_file(expand_path(name))
        return validate_settings(cls, _apply_overrides(table, set))

    def changed(self, set: Mapping[str, Any]) -> Self:
        """Return a copy in which the dotted keys of `set` have new values."""
        return validate_settings(type(self), _apply_overrides(self.model_dump(), set))

    @property
    def unresolved_keys(self) -> list[str]:
        """The settings that are "auto". A `Trainer` resolves them from its sources."""
        values = self.to_flat_dict()
        return [key for key in AUTO_KEYS if values[key] == AUTO]

    def to_flat_dict(self) -> dict[str, Any]:
        """Return all settings by their dotted keys."""
        return dict(flatten_table(self.model_dump(mode="json")))

    def resolve_auto(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values` for the `unresolved_keys`. `[auto]` keeps only their base values."""
        unresolved = self.unresolved_keys
        bases = {base_key: getattr(self.auto, base_key) for key in unresolved if (base_key := AUTO_KEYS[key])}
        resolved = self.changed({key: values[key] for key in unresolved})
        return resolved.model_copy(update={"auto": AutoSettings(**bases)})

    def resolve_auto_from(self, stored: "Recipe") -> Self:
        """Return a copy with the resolved values and the `[auto]` table of a `stored` run's recipe."""
        return self.resolve_auto(stored.to_flat_dict()).model_copy(update={"auto": stored.auto})

    def resolve_auto_defaults(self) -> Self:
        """Return a copy in which the "auto" settings have their base values, or else their defaults."""
        defaults = type(self)().to_flat_dict()
        return self.resolve_auto(
            {
                key: getattr(self.auto, base_key) if base_key else defaults[key]
                for key, base_key in AUTO_KEYS.items()
            }
        )

    @property
    def member_count(self) -> int:
        return len(self.members.presets)

    @property
    def member_names(self) -> list[str]:
        names = [f"member {index} (preset {preset})" for index, preset in enumerate(self.members.presets)]
        return names if len(names) > 1 else ["model"]

    @property
    def reference_count(self) -> int:
        return max((method.references for method in self.methods.values()), default=0)

    def count_domains(self, source_count: int) -> int:
        counts = {
            "sources": max(source_count, 1),
            "effects": len(self.augment.effects.kinds) + 1,
            "single": 1,
        }
        return counts[self.domains]

    def to_toml(self) -> str:
        """Return the text of a recipe file with all settings."""
        return tomli_w.dumps(self.model_dump(mode="json"))


def _apply_overrides(table: SettingsTable, overrides: Mapping[str, Any] | None) -> SettingsTable:
    nested = [
        reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        for key, value in (overrides or {}).items()
    ]
    return merge_tables(table, *nested)


def _read_recipe_file(path: Path) -> SettingsTable:
    if not path.is_file():
        raise DgsegError(
            f"'{path}' is neither a shipped recipe nor a file. {suggest_choice(str(path), BUILTIN_RECIPES)}"
        )
    table = read_toml(path)
    try:
        if not table:
            raise DgsegError(
                "The file is empty. Start from the output of the shell command `dgseg recipes revt-small`."
            )
        if (base := table.pop("base", None)) is not None:
            if str(base) not in BUILTIN_RECIPES:
                raise DgsegError(
                    f"The base '{base}' is not a shipped recipe. {suggest_choice(str(base), BUILTIN_RECIPES)}"
                )
            table = merge_tables(BUILTIN_RECIPES[base], {"description": f"Based on {base}"}, table)
        validate_settings(Recipe, table)
    except DgsegError as error:
        raise DgsegError(f"{path}: ", error) from None
    return table
