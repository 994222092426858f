"""Detecting a dataset's kind and layout from its files."""

import re
from collections.abc import Collection
from pathlib import Path

from dgseg.data.discovery.custom_datasets import (
    DIRECTORY_KIND,
    TOML_KIND,
    apply_dataset_settings,
    list_custom_dataset,
    list_default_layout,
    list_exported_dataset,
)
from dgseg.data.discovery.label_readers import reject_settings_in_classes
from dgseg.data.discovery.layout import DatasetSpec, find_split_name, probe_layout
from dgseg.data.discovery.layout_suggestion import (
    DATASET_TOML_TEMPLATE,
    describe_unsupported_files,
    guess_dataset_toml,
    scan_files,
)
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.discovery.public_datasets import PUBLIC_DATASETS
from dgseg.data.discovery.settings import LABEL_KEYS, PATH_KEYS, DatasetSettings
from dgseg.data.discovery.tool_exports import (
    DATASET_FORMATS,
    DatasetTable,
    has_masks,
    list_children,
)
from dgseg.data.discovery.yolo_config import YAML_SUFFIXES, read_data_yaml
from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.files import expand_path, read_toml
from dgseg.media.images import IMAGE_SUFFIXES
from dgseg.media.video_formats import VIDEO_AS_DATASET_HINT, VIDEO_SUFFIXES
from dgseg.settings import validate_settings

DATASET_KINDS = (TOML_KIND, *DATASET_FORMATS, *PUBLIC_DATASETS)

_MAX_WRAPPER_DEPTH = 5


def detect_dataset(path: Path, requested_kind: str | None) -> DatasetListing:
    """Detect the dataset at `path`: a directory, a TOML file or YOLO's YAML file."""
    if listing := find_dataset(path, requested_kind):
        return listing
    raise _build_unknown_dataset_error(path)


def find_dataset(path: Path, requested_kind: str | None = None) -> DatasetListing | None:
    """Like `detect_dataset`, but return None if no layout matches."""
    is_yaml = path.is_file() and path.suffix.lower() in YAML_SUFFIXES
    directory = path.parent if path.is_file() else path
    file = path if path.is_file() and not is_yaml else directory / "dataset.toml"
    if is_yaml:
        _validate_requested_kind(requested_kind, "yolo", path)
        table = read_toml(file) if file.is_file() else {}
        overrides = {} if table.keys() & {"root", "kind", "format", *PATH_KEYS} else table
        return list_exported_dataset("yolo", directory, read_data_yaml(path), overrides, file)
    if requested_kind == TOML_KIND or path.is_file() or (requested_kind is None and file.is_file()):
        _validate_requested_kind(requested_kind, TOML_KIND, file)
        table = read_toml(file)
        try:
            return _list_toml_dataset(table, file)
        except DgsegError as error:
            raise DgsegError(f"{file}: ", error) from None
    if requested_kind in PUBLIC_DATASETS:
        return _list_public_dataset(path, PUBLIC_DATASETS[requested_kind])
    if requested_kind and requested_kind != DIRECTORY_KIND:
        return _list_named_export(path, requested_kind, {}, file)
    is_plain = (path / "images").is_dir() and (path / "classes.txt").is_file()
    if is_plain and (requested_kind or has_masks(path)):
        return list_default_layout(path)
    if requested_kind:
        return _detect_export(path, [requested_kind], {}, file) or list_default_layout(path)
    listing = _detect_public_dataset(path, PUBLIC_DATASETS.values())
    if listing := listing or _detect_export(path, DATASET_FORMATS, {}, file):
        return listing
    return list_default_layout(path) if is_plain and (path / "labels").is_dir() else None


def _validate_requested_kind(requested_kind: str | None, expected_kind: str, file: Path) -> None:
    if requested_kind not in (None, expected_kind):
        raise DgsegError(f"{file} already defines the dataset's kind. Remove the prefix '{requested_kind}='.")


def _list_toml_dataset(table: DatasetTable, file: Path) -> DatasetListing:
    """List the dataset that `table` describes. Without path keys, it overrides the detected settings."""
    reject_settings_in_classes(table.get("classes"))
    header = validate_settings(DatasetSettings, {key: table[key] for key in ("root", "kind") if key in table})
    kind, root = header.kind, file.parent / expand_path(header.root)
    if not root.is_dir():
        raise DgsegError(f"The root {root} is not an existing directory. Correct 'root'.")
    if kind in DATASET_FORMATS.keys() - {DIRECTORY_KIND}:
        return _list_named_export(root, kind, {key: table[key] for key in table.keys() - {"kind"}}, file)
    if kind:
        if kind not in PUBLIC_DATASETS:
            raise DgsegError(f"Unknown kind '{kind}'. {suggest_choice(kind, DATASET_KINDS[2:])}")
        settings = validate_settings(DatasetSettings, table)
        return _list_public_dataset(root, apply_dataset_settings(PUBLIC_DATASETS[kind], settings, root))
    has_label_keys = bool(table.keys() & set(LABEL_KEYS))
    is_plain = has_masks(root) and (has_label_keys or (root / "classes.txt").is_file())
    if not (table.keys() & set(PATH_KEYS) or is_plain or ("format" in table and (root / "images").is_dir())):
        if not has_label_keys and (listing := _detect_public_dataset(root, PUBLIC_DATASETS.values())):
            settings = validate_settings(DatasetSettings, table | {"kind": listing.spec.name})
            spec = apply_dataset_settings(listing.spec, settings, root)
            return _list_public_dataset(root, spec, any_names=False)
        if listing := _detect_export(root, DATASET_FORMATS, table, file):
            return listing
    return list_custom_dataset(validate_settings(DatasetSettings, table), root, file)


def _detect_export(
    root: Path, kinds: Collection[str], overrides: DatasetTable, file: Path
) -> DatasetListing | None:
    """Detect an export in `root`, or below wrapper directories such as VOCdevkit/VOC2012."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        children = [
            path for path in list_children(root) if path.suffix not in (".toml", ".zip") or path.is_dir()
        ]
        is_wrapper = len(children) == 1 and children[0].is_dir() and not find_split_name(children[0].name)
        if not is_wrapper:
            for kind in kinds:
                if (table := DATASET_FORMATS[kind].detect(root)) is not None:
                    return list_exported_dataset(kind, root, table, overrides, file)
        directories = [path for path in children if path.is_dir()]
        if len(directories) != 1 or (directories[0] / "dataset.toml").exists():
            break
        root = directories[0]
    return None


def _list_named_export(root: Path, kind: str, overrides: DatasetTable, file: Path) -> DatasetListing:
    if listing := _detect_export(root, [kind], overrides, file):
        return listing
    mismatch = _describe_mismatch(root, DATASET_FORMATS[kind].title)
    raise DgsegError(f"{mismatch} Remove the kind '{kind}', or check the path.")


def _detect_public_dataset(
    root: Path, specs: Collection[DatasetSpec], any_names: bool = False
) -> DatasetListing | None:
    """Return the listing of the first layout with both images and labels. Reject several datasets."""
    listing_by_title: dict[str, DatasetListing] = {}
    for spec in specs:
        for layout in spec.layouts:
            if all(probe_layout(root, spec, layout, any_names)):
                listing_by_title.setdefault(spec.title, DatasetListing(root, spec, layout))
                break
    listing = next(iter(listing_by_title.values()), None)
    if listing and len(listing_by_title) > 1:
        raise DgsegError(
            f"{root} contains {format_list(listing_by_title)}. Pass the directory of one, or write "
            f"{listing.spec.name}={root}."
        )
    return listing


def _list_public_dataset(root: Path, spec: DatasetSpec, any_names: bool = True) -> DatasetListing:
    if listing := _detect_public_dataset(root, [spec], any_names):
        return listing
    official = next(
        layout for layout in spec.layouts if not (spec.needs_split and "{split}" in layout.images)
    )
    hint = _describe_incomplete_dataset(root, [spec], is_requested=True) or (
        f"Expected {official.format_pattern(for_labels=False)} and "
        f"{official.format_pattern(for_labels=True)}. {spec.download_hint}"
    )
    raise DgsegError(f"{_describe_mismatch(root, spec.title)}\n{hint.rstrip()}")


def _describe_incomplete_dataset(root: Path, specs: Collection[DatasetSpec], is_requested: bool) -> str:
    """Describe the public dataset of which `root` has only the labels or only the images, or return ""."""
    candidates = [(spec, layout) for spec in specs for layout in spec.layouts]
    for for_labels in (True, False):
        for spec, layout in candidates:
            present, missing = layout.format_pattern(for_labels), layout.format_pattern(not for_labels)
            is_generic = re.fullmatch(r"((images|labels|<split>)/)+", present)
            if (is_requested or not is_generic) and probe_layout(root, spec, layout, is_requested)[
                for_labels
            ]:
                return (
                    f"It has {present} as {spec.title} does, but no {missing}. {spec.download_hint}".rstrip()
                )
    return ""


def _describe_mismatch(root: Path, expected: str) -> str:
    names = (f"{path.name}/" if path.is_dir() else path.name for path in list_children(root))
    return f"{root} is not {expected}. It contains {format_list(names, 12) or 'nothing'}."


def _build_unknown_dataset_error(root: Path) -> DgsegError:
    files = scan_files(root)
    suffixes = {file.suffix.lower() for file in files}
    if suffixes & set(VIDEO_SUFFIXES) and not suffixes & set(IMAGE_SUFFIXES):
        return DgsegError(f"{root} contains videos and no images. ", VIDEO_AS_DATASET_HINT)
    lines = [_describe_mismatch(root, "a dataset in a known layout"), describe_unsupported_files(files)]
    if has_masks(root):
        lines.append("As a plain dataset directory, it lacks classes.txt.")
    markers = ("classes.txt", "dataset.toml", "data.yaml", "JPEGImages")
    if nested := [path for path in list_children(root) if any((path / name).exists() for name in markers)]:
        lines.append(f"Did you mean {nested[0]}?")
    elif toml := guess_dataset_toml(root, files):
        lines.append(
            f"This is the closest guess. Check it, and save it as {root / 'dataset.toml'}:\n\n{toml}"
        )
    else:
        lines.append(
            _describe_incomplete_dataset(root, PUBLIC_DATASETS.values(), is_requested=False)
            or "No image has a label with a similar name. If there are labels, complete this and save it as "
            f"{root / 'dataset.toml'}:\n\n{DATASET_TOML_TEMPLATE}"
        )
    return DgsegError("\n".join(filter(None, lines)))
