"""Building the label reader that a dataset's settings describe."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from dgseg.data.classes import (
    IGNORE_INDEX,
    LABELME_IGNORE,
    normalise_class_name,
    normalise_name,
    read_class_names,
    validate_unique_classes,
)
from dgseg.data.dataset import LabelReader
from dgseg.data.discovery.layout import match_path_template
from dgseg.data.discovery.settings import DatasetSettings
from dgseg.data.formats.coco import CocoReader, collect_coco_classes, read_coco
from dgseg.data.formats.masks import Channel, MaskReader
from dgseg.data.formats.polygons import UNCOVERED_NAME, LabelMeReader, read_shape_names
from dgseg.data.formats.street_labels import CARLA_TABLES
from dgseg.data.formats.yolo import YoloReader
from dgseg.data.label_map import IGNORE_CLASS_NAME, LabelMap, LabelValue
from dgseg.errors import DgsegError, suggest_choice
from dgseg.media.images import find_images

_LABELME_RESERVED_NAMES = (LABELME_IGNORE, UNCOVERED_NAME)
"""LabelMe's class lists begin with these names, which are not classes."""
_RESERVED_KEYS = DatasetSettings.model_fields.keys() - {"root", "channel", "kind"}
"""Keys that are rejected under [classes]. The three exceptions are plausible class names."""
_VALUE_EXAMPLES = {
    "values": 'integers, such as 7 or [7, 8]. For colours, set format = "colours"',
    "colours": 'colours, such as [128, 64, 128], "#804080" or a list of them',
    "coco": 'category names, such as "car" or ["car", "van"]',
    "labelme": 'shape names, such as "car" or ["car", "van"]',
    "yolo": "class numbers, such as 0 or [0, 1]",
}
_NUMERIC_FORMATS = ("values", "yolo")


def build_label_reader(settings: DatasetSettings, root: Path, unlisted_hint: str) -> LabelReader:
    """`unlisted_hint` ends the error message for a label value that no class lists."""
    ignores_exif = settings.drawn_on == "stored"
    if settings.format == "coco":
        files = {match.path: read_coco(match.path) for match in match_path_template(root, settings.labels)}
        return CocoReader(
            _build_label_map(settings, root, unlisted_hint, collect_coco_classes(files.values())),
            ignores_exif,
            files,
        )
    if settings.format == "labelme":
        names = _collect_labelme_names(settings, root) if settings.classes is None else None
        return LabelMeReader(_build_label_map(settings, root, unlisted_hint, names), ignores_exif)
    if settings.format == "yolo":
        return YoloReader(
            _build_label_map(settings, root, unlisted_hint), ignores_exif, settings.oriented_boxes == "fill"
        )
    if isinstance(settings.classes, str) and settings.format == "values":
        return MaskReader(
            _build_label_map(_apply_carla_ids(settings), root, unlisted_hint), settings.channel or "red"
        )
    return MaskReader(_build_label_map(settings, root, unlisted_hint), settings.channel or settings.format)


def reject_settings_in_classes(classes: Any) -> None:
    """Reject a top-level key that was written after the [classes] header, and thus parsed as a class."""
    if not isinstance(classes, dict):
        return
    for name, value in classes.items():
        if name in _RESERVED_KEYS or (name == "channel" and value in get_args(Channel)):
            raise DgsegError(f"'{name}' is below [classes], which makes it a class. Move it above.")


def _collect_labelme_names(settings: DatasetSettings, root: Path) -> list[str]:
    """Return the names in the class list, or else the sorted shape names of all splits."""
    for list_path in (root / "classes.txt", root / "labels.txt"):
        if list_path.is_file():
            return list(read_class_names(list_path, numbered=False, min_count=1))
    files = (
        file
        for match in match_path_template(root, settings.labels)
        for file in find_images(match.path, (".json",))
    )
    names = {
        normalise_name(name): name.strip() for name in sorted(set().union(*map(read_shape_names, files)))
    }
    return [names[key] for key in sorted(names)]


def _apply_carla_ids(settings: DatasetSettings) -> DatasetSettings:
    if settings.classes not in CARLA_TABLES:
        raise DgsegError(f"There is no class table '{settings.classes}'. {suggest_choice('', CARLA_TABLES)}")
    classes, max_id = CARLA_TABLES[settings.classes]
    unused = set(range(max_id + 1)).difference(*classes.values())
    ignore = [*sorted(unused), *_parse_label_values(settings.ignore, "values", "ignore")]
    return settings.model_copy(update={"classes": classes, "ignore": ignore})


def _build_label_map(
    settings: DatasetSettings, root: Path, unlisted_hint: str, detected_names: list[str] | None = None
) -> LabelMap:
    """`detected_names` are the class names in the label files."""
    ignored = _parse_label_values(settings.ignore, settings.format, "ignore")
    values_by_class = _resolve_class_values(settings, root, detected_names, ignored)
    ignored += values_by_class.pop(LABELME_IGNORE, [])
    class_by_value: dict[LabelValue, str] = dict.fromkeys(ignored, "ignore")
    for name, values in values_by_class.items():
        for value in values:
            if class_by_value.setdefault(value, name) != name:
                raise DgsegError(
                    f"Both '{class_by_value[value]}' and '{name}' list {value!r}. Remove it from one of them."
                )
    if settings.format == "values":
        ignored.append(IGNORE_INDEX)
    elif settings.has_shapes:
        ignored += _LABELME_RESERVED_NAMES
        key = normalise_class_name(settings.uncovered)
        is_ignored = key == IGNORE_CLASS_NAME or class_by_value.get(key) == "ignore"
        if not is_ignored and UNCOVERED_NAME not in class_by_value:
            name_by_key = {normalise_class_name(name): name for name in values_by_class}
            if key in name_by_key:
                values_by_class[name_by_key[key]].append(UNCOVERED_NAME)
            else:
                values_by_class = {settings.uncovered: [UNCOVERED_NAME], **values_by_class}
    if settings.format == "colours":
        unlisted_hint += ' To ignore the blended colours of anti-aliased edges, set unlisted = "ignore".'
    return replace(
        LabelMap.from_values("", values_by_class, ignored, unlisted_hint),
        ignore_unlisted=settings.unlisted == "ignore",
        ignores_255_by_default=settings.format == "values" and IGNORE_INDEX not in class_by_value,
    )


def _resolve_class_values(
    settings: DatasetSettings, root: Path, detected_names: list[str] | None, ignored: list[LabelValue]
) -> dict[str, list[LabelValue]]:
    names = settings.classes
    if isinstance(names, dict):
        validate_unique_classes(list(names), "[classes]")
        return {
            name: _parse_label_values(setting, settings.format, f"classes.{name}")
            for name, setting in names.items()
        }
    if names is None and settings.format != "colours":
        list_path = root / "classes.txt"
        min_count = 1 if settings.has_shapes else 2
        names = detected_names or (
            list(read_class_names(list_path, min_count=min_count)) if list_path.is_file() else None
        )
        if names is None:
            raise DgsegError(
                f"No class names are defined. List them in {list_path}, one per line starting with class 0, "
                "or as 'classes' in a dataset.toml."
            )
    if (
        settings.format == "colours"
        or not isinstance(names, list)
        or not all(isinstance(name, str) for name in names)
    ):
        raise DgsegError(
            f"Add a [classes] table that maps every class to {_VALUE_EXAMPLES[settings.format]}."
        )
    value_by_class: dict[str, LabelValue] = {
        name: index if settings.format in _NUMERIC_FORMATS else normalise_name(name)
        for index, name in enumerate(names)
    }
    validate_unique_classes(
        [name for name in names if value_by_class[name] not in _LABELME_RESERVED_NAMES], "'classes'"
    )
    excluded = {*ignored, *_LABELME_RESERVED_NAMES}
    return {name: [value] for name, value in value_by_class.items() if value not in excluded}


def _parse_label_values(setting: Any, label_format: str, key: str) -> list[LabelValue]:
    """Parse the `setting` named `key`, which is one label value or a list of them."""
    is_list = isinstance(setting, list | tuple) and not (label_format == "colours" and _is_colour(setting))
    values: list[LabelValue] = []
    for item in setting if is_list else [setting]:
        if label_format in _NUMERIC_FORMATS and type(item) is int:
            values.append(item)
        elif label_format == "colours" and _is_colour(item):
            values.append(tuple(item))
        elif label_format == "colours" and isinstance(item, str) and re.fullmatch("#[0-9a-fA-F]{6}", item):
            red, green, blue = bytes.fromhex(item[1:])
            values.append((red, green, blue))
        elif label_format in ("coco", "labelme") and isinstance(item, str):
            values.append(normalise_name(item))
        else:
            raise DgsegError(
                f"The setting '{key}' cannot be {setting!r}. Use {_VALUE_EXAMPLES[label_format]}."
            )
    return values


def _is_colour(setting: Any) -> bool:
    return (
        isinstance(setting, list)
        and len(setting) == 3
        and all(type(item) is int and 0 <= item < 256 for item in setting)
    )
