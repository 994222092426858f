"""Nested tables of settings, from which recipes are composed."""

from collections.abc import Mapping
from typing import Any

SettingsTable = dict[str, Any]


def merge_tables(*tables: Mapping[str, Any]) -> SettingsTable:
    """Merge `tables` recursively. Later values override earlier ones."""
    merged: SettingsTable = {}
    for table in tables:
        for key, value in table.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_tables(merged[key], value) if both_tables else value
    return merged


def build_recipe_table(description: str, *parts: SettingsTable) -> SettingsTable:
    return merge_tables(*parts, {"description": description})


def build_members_table(*presets: int) -> SettingsTable:
    return {"members": {"presets": presets}}
