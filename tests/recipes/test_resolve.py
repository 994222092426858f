"""Resolving shipped recipes, recipe files and overrides."""

import subprocess
import sys

import pytest

from dgseg import DgsegError
from dgseg.cli.options import parse_overrides
from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.shipped import BUILTIN_RECIPES


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_recipe_round_trips_through_toml_with_bom_and_crlf(tmp_path, name):
    recipe = resolve_recipe(name)
    (tmp_path / "r.toml").write_text(recipe.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert resolve_recipe(tmp_path / "r.toml") == recipe


def test_revt_recipe_matches_paper():
    recipe = resolve_recipe("revt-b5")
    assert (recipe.steps, recipe.batch_size, recipe.augment.crop) == (40_000, 2, 512)
    assert (recipe.members.presets, recipe.augment.scale) == ((1, 4, 6), (1, 1))
    assert resolve_recipe("baseline-b5").members.presets == (1,)


def test_recipe_file_overrides_base(tmp_path):
    (tmp_path / "r.toml").write_text('base = "revt-small"\n[optimizer]\nlr = 0.5\n')
    recipe = resolve_recipe(tmp_path / "r.toml")
    assert (recipe.optimizer.lr, recipe.optimizer.head_lr, recipe.head.kind) == (0.5, 2e-3, "linear")


def test_overrides_parse_numbers_lists_and_bare_words():
    texts = [
        "optimizer.lr=1e-4",
        "members.presets = [2,3]",
        r"encoder.weights=C:\a=b.pth",
        "checkpoint_every=7",
    ]
    recipe = resolve_recipe("revt-b2", parse_overrides(texts))
    assert (recipe.optimizer.lr, recipe.members.presets) == (1e-4, (2, 3))
    assert (recipe.encoder.weights, recipe.checkpoint_every) == (r"C:\a=b.pth", 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "Unknown setting 'optimiser.lr'. Did you mean 'optimizer.lr'"),
        ("augment.corp=64", "Did you mean 'augment.crop'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("members.presets=1,4", "in brackets"),
        ("augment.scale=[1]", "whole list"),
        ("steps=0", "'steps' cannot be 0"),
        ("steps=true", "'steps' cannot be True"),
        ("optimizer.lr=nan", "'optimizer.lr' cannot be nan"),
        ("members.presets=[7]", "'members.presets' cannot be 7"),
        ("augment.scale=[2,1]", r"\[low, high\]"),
        ("inference.size=big", "'inference.size' cannot be 'big'"),
        ("average.decoder=3", "decoder 3 does not exist"),
        ("average.weights=[1,2]", "do not fit 3"),
        ("methods.nothing.x=1", "method 'nothing' is not installed"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_setting(override, message):
    with pytest.raises(DgsegError, match=message):
        resolve_recipe("revt-small", parse_overrides([override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [("steps = = 1", "line 1"), ("", "empty"), ('base = "revt"', "base"), ("step = 1", "steps")],
)
def test_invalid_recipe_file_error_names_file(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(DgsegError, match=rf"r\.toml.*{message}"):
        resolve_recipe(tmp_path / "r.toml")


@pytest.mark.slow
def test_cli_and_recipes_do_not_import_torch():
    program = (
        "import sys, dgseg.cli; from dgseg.recipes.resolve import *;"
        "[resolve_recipe(name) for name in BUILTIN_RECIPES]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
