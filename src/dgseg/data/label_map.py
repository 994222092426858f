"""The mapping from the integers, colours or names in a label file to class indices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dgseg.data.classes import IGNORE_INDEX, Colour, normalise_class_name, normalise_name
from dgseg.errors import DgsegError, format_list

LabelValue = int | Colour | str
"""What a label file stores for a pixel: an integer, a colour, or the name of a shape."""

IGNORE_CLASS_NAME = "ignore"
"""The reserved class name for ignored pixels."""

_REMAPPED_TITLE_MARKER = " by dataset.toml "
"""Stored results contain this text, so it must not change."""


def format_remapped_title(base_title: str, digest: str) -> str:
    """Return the title of a label map that a dataset.toml has changed."""
    return f"{base_title}{_REMAPPED_TITLE_MARKER}{digest}"


def is_remapped_title(title: str) -> bool:
    return _REMAPPED_TITLE_MARKER in title


@dataclass(frozen=True)
class LabelMap:
    title: str
    """The name under which results record this mapping."""
    classes: tuple[str, ...]
    indices: Mapping[LabelValue, int]
    """The class index of every label value, or `IGNORE_INDEX`. Names are normalised by `normalise_name`."""
    unlisted_hint: str
    """The end of the error message for a label value that is not in `indices`."""
    ignore_unlisted: bool = False
    ignores_255_by_default: bool = True
    """The labels are mask values and no setting mentions 255, so a 0/255 mask would lose its foreground."""

    @classmethod
    def from_values(
        cls,
        title: str,
        values_by_class: Mapping[str, Iterable[LabelValue]],
        ignored_values: Iterable[LabelValue],
        unlisted_hint: str,
    ) -> Self:
        """Build a label map. `values_by_class` takes precedence over `ignored_values`."""
        indices = dict.fromkeys(ignored_values, IGNORE_INDEX)
        indices |= {value: index for index, values in enumerate(values_by_class.values()) for value in values}
        return cls(title, tuple(values_by_class), indices, unlisted_hint)

    @classmethod
    def from_class_order(cls, title: str, classes: Sequence[str], unlisted_hint: str) -> Self:
        """Build the identity mapping, for masks that store class indices."""
        return cls.from_values(
            title, {name: [index] for index, name in enumerate(classes)}, [IGNORE_INDEX], unlisted_hint
        )

    def map_values(self, values: Sequence[LabelValue], origin: object) -> list[int]:
        """Return the class index of every label value. `origin` names their file in errors."""
        keys = [normalise_name(value) if isinstance(value, str) else value for value in values]
        unlisted = [value for value, key in zip(values, keys, strict=True) if key not in self.indices]
        if unlisted and not self.ignore_unlisted:
            noun = {int: "value", tuple: "colour", str: "name"}[type(unlisted[0])]
            examples = (
                repr(list(value) if isinstance(value, tuple) else value) for value in dict.fromkeys(unlisted)
            )
            raise DgsegError(
                f"{origin} contains the {noun}(s) {format_list(examples, 10)}, ", self.unlisted_hint
            )
        return [self.indices.get(key, IGNORE_INDEX) for key in keys]

    def rename_classes(self, names: Mapping[str, str]) -> Self:
        """Apply the renaming `names`. Classes with equal names are merged, and "ignore" drops a class."""
        new_names = {normalise_class_name(old): new for old, new in names.items()}
        name_by_key: dict[str, str] = {}
        new_indices = {}
        for index, old_name in enumerate(self.classes):
            new_name = new_names.get(normalise_class_name(old_name), old_name)
            key = normalise_class_name(new_name)
            if key != IGNORE_CLASS_NAME or normalise_class_name(old_name) not in new_names:
                name_by_key.setdefault(key, new_name)
                new_indices[index] = list(name_by_key).index(key)
        indices = {value: new_indices.get(index, IGNORE_INDEX) for value, index in self.indices.items()}
        return replace(self, classes=tuple(name_by_key.values()), indices=indices)
