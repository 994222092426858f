"""Custom datasets: the default layout, and the layouts that a `dataset.toml` or a tool's export describes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dgseg.data.classes import IGNORE_INDEX, normalise_class_name, read_class_names
from dgseg.data.discovery.holdout import select_holdout_split
from dgseg.data.discovery.label_readers import build_label_reader
from dgseg.data.discovery.layout import DatasetLayout, DatasetSpec, match_path_template, normalise_split_name
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.discovery.settings import LABEL_KEYS, DatasetSettings
from dgseg.data.discovery.tool_exports import DATASET_FORMATS, DatasetTable
from dgseg.data.discovery.yolo_config import find_yolo_directories
from dgseg.data.formats.masks import MaskReader
from dgseg.data.label_map import LabelMap, format_remapped_title
from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.media.value_range import parse_value_range
from dgseg.settings import validate_settings

DIRECTORY_KIND, TOML_KIND = "folder", "toml"

_HOLDOUT_HINT = "To sample a validation split, add a dataset.toml with the line [holdout]."


def list_default_layout(root: Path) -> DatasetListing:
    if missing := [part for part in ("images", "labels", "classes.txt") if not (root / part).exists()]:
        raise DgsegError(
            f"{root} is not a plain dataset directory: it lacks {format_list(missing)}. Pass a directory "
            "with images/, labels/ and classes.txt, or describe this one in a dataset.toml."
        )
    classes = read_class_names(root / "classes.txt")
    unlisted_hint = (
        f"but {root / 'classes.txt'} lists only classes 0 to {len(classes) - 1}. Add the missing classes, "
        f"set those pixels to {IGNORE_INDEX} to ignore them, or map them in a dataset.toml."
    )
    title, label_mapping, _ = DATASET_FORMATS[DIRECTORY_KIND]
    reader = MaskReader(LabelMap.from_class_order(label_mapping, classes, unlisted_hint))
    layout = DatasetLayout("images", "labels", reader)
    return DatasetListing(root, DatasetSpec(DIRECTORY_KIND, title, [layout]), layout)


def list_custom_dataset(settings: DatasetSettings, root: Path, file: Path) -> DatasetListing:
    layout = _build_layout(
        settings, root, f"which {file} does not list. Add them to a class, or to 'ignore'."
    )
    spec = apply_dataset_settings(DatasetSpec(TOML_KIND, "a custom dataset", [layout]), settings, root)
    return DatasetListing(root, spec, spec.layouts[0])


def list_exported_dataset(
    kind: str, root: Path, detected: DatasetTable, overrides: DatasetTable, file: Path
) -> DatasetListing:
    """List an export of `kind`, from its `detected` settings and the `overrides` in the TOML `file`."""
    export = DATASET_FORMATS[kind]
    try:
        settings = validate_settings(DatasetSettings, detected | overrides)
        hint = f"which no class of {root} has. Add them to its list of classes, or to 'ignore' in {file}."
        layout = _build_layout(settings, root, hint, export.label_mapping)
        spec = DatasetSpec(kind, export.title, [layout], split_hint=_HOLDOUT_HINT)
        spec = apply_dataset_settings(spec, settings, root, bool(overrides.keys() & {"rename", *LABEL_KEYS}))
    except DgsegError as error:
        raise DgsegError(f"{root} is read as {export.title}. ", error) from None
    return DatasetListing(root, spec, spec.layouts[0])


def _build_layout(
    settings: DatasetSettings, root: Path, unlisted_hint: str, title: str = ""
) -> DatasetLayout:
    explicit_keys = settings.model_fields_set
    images = settings.images.replace("\\", "/")
    labels = settings.labels.replace("\\", "/")
    directory_pairs: list[tuple[str, str]] = []
    if settings.format == "labelme" and "labels" not in explicit_keys:
        labels = images
    if settings.format == "yolo" and settings.splits and not explicit_keys & {"images", "labels"}:
        _validate_split_paths(settings, root)
        directory_pairs = find_yolo_directories(
            root, [path for paths in settings.splits.values() for path in paths]
        )
        images = labels = "."
    for key, path in (("images", images), ("labels", labels)):
        if not match_path_template(root, path):
            raise DgsegError(f"{root / path} does not exist. Correct '{key}'.")
    if "{split}" in images and "{split}" not in labels:
        raise DgsegError(f"'images' is '{images}', but 'labels' has no {{split}}. Use it in both or neither.")
    reader = build_label_reader(settings.model_copy(update={"labels": labels}), root, unlisted_hint)
    layout = DatasetLayout(
        images,
        labels,
        replace(reader, label_map=replace(reader.label_map, title=title)),
        image_suffix=settings.image_suffix,
        label_suffix=settings.label_suffix,
        image_prefix=settings.image_prefix,
        label_prefix=settings.label_prefix,
        directory_pairs=directory_pairs,
    )
    has_same_affixes = layout.get_affixes(for_labels=False) == layout.get_affixes(for_labels=True)
    if not settings.has_shapes and Path(images) == Path(labels) and has_same_affixes:
        raise DgsegError(
            f"Images and masks are both in '{images}'. Distinguish them by 'label_suffix', such as "
            "\"_mask\", or by 'label_prefix'."
        )
    return layout


def _validate_split_paths(settings: DatasetSettings, root: Path) -> None:
    for path in (root / path for paths in settings.splits.values() for path in paths):
        if not path.exists():
            raise DgsegError(f"{path} does not exist. Correct it under [splits].")


def apply_dataset_settings(
    spec: DatasetSpec, settings: DatasetSettings, root: Path, is_remapped: bool = True
) -> DatasetSpec:
    """Apply the keys that are valid for all datasets. `is_remapped` says whether the user set the classes."""
    layouts = []
    for layout in spec.layouts:
        label_map = _rename_classes(layout.reader.label_map, settings, is_remapped)
        layouts.append(replace(layout, reader=replace(layout.reader, label_map=label_map)))
    _validate_class_names(settings.predicted_as, layouts[0].reader.label_map.classes, "predicted_as")
    aliases = Counter(
        normalise_class_name(name) for names in settings.predicted_as.values() for name in names
    )
    if duplicates := [name for name, count in aliases.items() if count > 1]:
        raise DgsegError(
            f"[predicted_as] lists the model's class '{duplicates[0]}' twice. List it only once."
        )
    _validate_split_paths(settings, root)
    holdout, sampled_splits, suffix = settings.holdout, spec.sampled_splits, ""
    if "holdout" in settings.model_fields_set:
        sampled_splits = {split: partial(select_holdout_split, holdout, split) for split in ("train", "val")}
        scope = " of all" if holdout.among == "all" else ""
        suffix = f" (holdout {holdout.share}{scope}, seed {holdout.seed}, by {holdout.by})"
    return replace(
        spec,
        sampled_split_suffix=suffix,
        layouts=layouts,
        split_files={
            **spec.split_files,
            **{normalise_split_name(split): paths for split, paths in settings.splits.items()},
        },
        sampled_splits=sampled_splits,
        samples_from_all=holdout.among == "all",
        skip=settings.skip,
        skip_unlabelled=settings.unlabelled == "skip",
        predicted_as=settings.predicted_as,
        labels_ignore_exif=settings.drawn_on == "stored",
        value_range=parse_value_range(settings.bit_depth, settings.value_range),
    )


def _rename_classes(label_map: LabelMap, settings: DatasetSettings, is_remapped: bool) -> LabelMap:
    if settings.kind and not settings.rename:
        return label_map
    _validate_class_names(settings.rename, label_map.classes, "rename")
    if len(label_map.classes) <= IGNORE_INDEX:
        label_map = label_map.rename_classes(settings.rename)
    if not 2 <= len(label_map.classes) <= IGNORE_INDEX or not all(map(str.strip, label_map.classes)):
        raise DgsegError(
            f"The settings define {len(label_map.classes)} class(es). Define 2 to {IGNORE_INDEX}, all named."
        )
    if not is_remapped:
        return label_map
    # Results record the title, so it must differ whenever the mapping does.
    mapping = (
        label_map.classes,
        sorted(map(repr, label_map.indices.items())),
        label_map.ignore_unlisted,
        settings.channel,
    )
    digest = hashlib.sha256(repr(mapping).encode()).hexdigest()[:8]
    return replace(label_map, title=format_remapped_title(label_map.title or settings.format, digest))


def _validate_class_names(names: Iterable[str], classes: Sequence[str], table: str) -> None:
    valid_names = set(map(normalise_class_name, classes))
    for name in names:
        if normalise_class_name(name) not in valid_names:
            raise DgsegError(
                f"[{table}] names '{name}', which is not a class. {suggest_choice(name, classes)}"
            )
