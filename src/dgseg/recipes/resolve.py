"""Resolving recipe names, files and overrides to validated recipes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dgseg.errors import DgsegError, format_list
from dgseg.files import PathLike, ensure_list
from dgseg.messages import format_option
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.shipped import BUILTIN_RECIPES
from dgseg.settings import flatten_table

RecipesLike = PathLike | Recipe | Sequence[PathLike | Recipe] | Mapping[str, PathLike | Recipe]


def resolve_recipe(recipe: PathLike | Recipe, overrides: Mapping[str, Any] | None = None) -> Recipe:
    return recipe.changed(overrides or {}) if isinstance(recipe, Recipe) else Recipe.named(recipe, overrides)


def merge_keyword_overrides(overrides: Mapping[str, Any] | None, **keywords: int | None) -> dict[str, Any]:
    """Add the `keywords` that are not None, such as `steps`, to `overrides`. Keywords take precedence."""
    return {**(overrides or {}), **{key: value for key, value in keywords.items() if value is not None}}


def resolve_recipes(recipes: RecipesLike, overrides: Mapping[str, Any]) -> dict[str, Recipe]:
    """Return the recipes by name. A method's override applies only to the recipes that have the method."""
    if isinstance(recipes, Mapping):
        names, recipes = list(recipes), list(recipes.values())
    else:
        recipes = ensure_list(recipes)
        names = [_get_recipe_name(recipe, index) for index, recipe in enumerate(recipes)]
    _validate_recipe_names(names)
    flat_overrides = dict(flatten_table(overrides))
    common = {key: value for key, value in flat_overrides.items() if not _is_method_specific(key)}
    resolved, unused_keys = {}, list(flat_overrides)
    for name, requested in zip(names, recipes, strict=True):
        with prefix_errors(name):
            recipe = resolve_recipe(requested, common)
            applicable = {
                key: value for key, value in flat_overrides.items() if _applies_to_recipe(key, recipe)
            }
            resolved[name] = recipe.changed(applicable)
        unused_keys = [key for key in unused_keys if key not in applicable]
    if unused_keys:
        raise DgsegError(
            f"None of the recipes has a method that uses {format_list(unused_keys)}. Correct ",
            format_option("set"),
            ".",
        )
    return resolved


def _get_recipe_name(recipe: PathLike | Recipe, index: int) -> str:
    if isinstance(recipe, Recipe):
        return f"recipe-{index}"
    return str(recipe) if recipe in BUILTIN_RECIPES else Path(recipe).stem


def _validate_recipe_names(names: Sequence[str]) -> None:
    if not names:
        raise DgsegError("There is nothing to compare. Pass at least one recipe.")
    for name in names:
        if Path(name).name != name or name in ("", ".."):
            raise DgsegError(f"A recipe cannot be called '{name}', which is not a directory name. Rename it.")
        if sum(other.casefold() == name.casefold() for other in names) > 1:
            raise DgsegError(f"Two recipes are called '{name}'. Remove the duplicate, or rename its file.")


def _is_method_specific(key: str) -> bool:
    return key == "augment.references" or (key.startswith("methods.") and key.count(".") > 1)


def _applies_to_recipe(key: str, recipe: Recipe) -> bool:
    """A method's setting must not add the method to the baseline."""
    if not _is_method_specific(key):
        return True
    return key.split(".")[1] in recipe.methods if key.startswith("methods.") else recipe.reference_count > 0


@contextmanager
def prefix_errors(recipe_name: str) -> Iterator[None]:
    try:
        yield
    except DgsegError as error:
        raise DgsegError(f"{recipe_name}: ", error) from None
