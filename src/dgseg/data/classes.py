"""Class lists, their colours, and matching them by name."""

import colorsys
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.files import read_text

IGNORE_INDEX = 255
"""The label value of pixels that are excluded from training and scoring."""

LABELME_IGNORE = "__ignore__"

Colour = tuple[int, int, int]

# The conventional colours of Pascal VOC and Cityscapes.
_DEFAULT_COLOURS: dict[str, Colour] = {
    "background": (0, 0, 0),
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "cyclist": (255, 128, 0),
    "car": (0, 0, 142),
    "vehicle": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}


def normalise_name(name: str) -> str:
    """Normalise the case, whitespace and Unicode form of `name`."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def normalise_class_name(name: str) -> str:
    """Return the key by which class names are matched. LabelMe's `_background_` becomes `background`."""
    key = normalise_name(name)
    return "background" if key.strip("_") == "background" else key


def read_class_names(path: Path, numbered: bool = True, min_count: int = 2) -> tuple[str, ...]:
    """Read one class name per line. If `numbered`, a name's index is its label value, so gaps are errors."""
    lines = [
        (line_number, re.sub(r"\s#(\s.*)?$", "", line).strip())
        for line_number, line in enumerate(read_text(path).split("\n"), 1)
        if not re.match(r"\s*#(?!\d)", line)  # "#1" is a name, not a comment
    ]
    name_by_line = {line_number: line for line_number, line in lines if line not in ("", LABELME_IGNORE)}
    if numbered and name_by_line:
        first_line, last_line = min(name_by_line), max(name_by_line)
        for line_number, line in lines:
            if first_line < line_number < last_line and line_number not in name_by_line:
                raise DgsegError(
                    f"Line {line_number} of {path} is {line or 'blank'}, so the label values of the names "
                    "below it are ambiguous. Remove the line, or name its class if it represents a value."
                )
    names = list(name_by_line.values())
    if not min_count <= len(names) <= IGNORE_INDEX:
        raise DgsegError(
            f"{path} lists {len(names)} class(es). List {min_count} to {IGNORE_INDEX}, one name per line."
        )
    validate_unique_classes(names, path)
    return tuple(names)


def validate_unique_classes(names: Sequence[str], origin: object) -> None:
    if duplicates := [name for name, count in Counter(map(normalise_class_name, names)).items() if count > 1]:
        raise DgsegError(
            f"{origin} lists {format_list(duplicates)} more than once. Give every class a unique name."
        )


def assign_class_colours(classes: Sequence[str]) -> tuple[Colour, ...]:
    """Return a distinct colour per class. If there is a (black) background class, no other one is dark."""
    colours: list[Colour] = []
    has_background = "background" in map(normalise_class_name, classes)
    for index, name in enumerate(classes):
        colour = _DEFAULT_COLOURS.get(normalise_class_name(name))
        if colour is None or colour in colours or (has_background and 0 < max(colour) < 128):
            # Steps of the golden angle keep any number of hues apart.
            red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.8, 255 - index % 3 * 50)
            colour = (round(red), round(green), round(blue))
        colours.append(colour)
    return tuple(colours)


def extend_colours(colours: Sequence[Colour], classes: Sequence[str]) -> tuple[Colour, ...]:
    """Keep `colours` for the leading `classes`, and assign unused colours to the remaining ones."""
    defaults = assign_class_colours(classes)
    candidates = (*defaults[len(colours) :], *defaults)
    unused = list(dict.fromkeys(colour for colour in candidates if colour not in colours))
    return (*colours, *unused)[: len(classes)]


def build_class_lut(
    source_classes: Sequence[str],
    target_classes: Sequence[str],
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> NDArray[np.uint8]:
    """Build a 256-entry lookup table from source to target class indices, matched by name.

    Unmatched classes map to `IGNORE_INDEX`. `aliases` lists additional source names per target class.
    """
    index_by_name = {normalise_class_name(name): index for index, name in enumerate(target_classes)}
    index_by_name |= {
        normalise_class_name(alias): index_by_name[normalise_class_name(name)]
        for name, names in (aliases or {}).items()
        for alias in names
    }
    lut = np.full(256, IGNORE_INDEX, np.uint8)
    for index, name in enumerate(source_classes):
        lut[index] = index_by_name.get(normalise_class_name(name), IGNORE_INDEX)
    return lut


def validate_known_classes(
    classes: Sequence[str],
    reference_classes: Sequence[str],
    origin: str,
    reference: str,
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Reject `classes` without a match in `reference_classes`. `origin` and `reference` name the lists."""
    keys = set(map(normalise_class_name, reference_classes))
    for name in (name for names in (aliases or {}).values() for name in names):
        if normalise_class_name(name) not in keys:
            raise DgsegError(
                f"[predicted_as] of {origin} lists '{name}', which {reference} lacks. "
                f"{suggest_choice(name, reference_classes)}"
            )
    matched_indices = set(build_class_lut(reference_classes, classes, aliases).tolist())
    if unknown := [name for index, name in enumerate(classes) if index not in matched_indices]:
        raise DgsegError(
            f"{origin} has classes that {reference} lacks: {format_list(map(repr, unknown), 10)}. "
            f"Classes are matched by name, and {reference} has {format_list(reference_classes, 30)}. "
            "Map them in a dataset.toml: [rename] renames, merges or ignores a class, and [predicted_as] "
            "lets several of a model's classes count as one."
        )


def resolve_source_classes(sources: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Return the longest class list in `sources`. Every other list must be a subset of it."""
    longest = max(sources, key=lambda name: len(sources[name]))
    for name, classes in sources.items():
        validate_known_classes(classes, sources[longest], name, longest)
    return tuple(sources[longest])
