"""YOLO's `data.yaml`: its class names, and the image locations of its splits."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.discovery.layout import MAIN_SPLITS, normalise_split_name
from dgseg.data.formats.class_tables import build_class_table
from dgseg.data.formats.yolo import get_yolo_label_path
from dgseg.data.name_matching import list_path_tails
from dgseg.errors import DgsegError, format_list
from dgseg.files import expand_path, parse_bounded, read_lines, read_text

YAML_SUFFIXES = (".yaml", ".yml")

_YAML_NULLS = ("", "~", "null", "Null", "NULL")
_MAX_YAML_BYTES = 2**20


def read_data_yaml(file: Path) -> dict[str, Any]:
    """Return the equivalent dataset.toml keys, relative to `file`. Its `download` script is never run."""
    try:
        # BaseLoader creates only strings, lists and mappings, so the class "no" does not become False.
        content = parse_bounded(partial(yaml.load, Loader=yaml.BaseLoader), read_text(file, _MAX_YAML_BYTES))
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DgsegError(f"{file} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(content, dict):
        raise DgsegError(f"{file} is not YOLO's data.yaml. It needs the keys 'train' and 'names'.")
    content = {key: value for key, value in content.items() if value not in _YAML_NULLS}
    for key in ("path", "masks_dir"):
        if not isinstance(content.get(key, ""), str):
            raise DgsegError(f"'{key}' of {file} is a list or a mapping. Set it to one directory.")
    if "kpt_shape" in content:
        raise DgsegError(f"{file} describes pose labels, which have no polygons. Export for segmentation.")
    names, splits = _parse_class_names(content, file), _parse_splits(content, file)
    roots = _find_dataset_roots(file.parent, splits)
    has_masks, has_polygons = (
        any(os.path.isdir(file.parent / root / name) for root in roots)  # noqa: PTH112
        for name in ("masks", "labels")
    )
    if "masks_dir" in content or (has_masks and ("label_mapping" in content or not has_polygons)):
        return _build_mask_settings(content, names, splits, roots, file)
    classes = build_class_table((name, class_id) for class_id, name in names.items())
    return {"format": "yolo", "classes": classes, "splits": splits, "unlabelled": "skip"}


def _parse_splits(content: dict[str, Any], file: Path) -> dict[str, list[str]]:
    splits, prefixes = {}, set()
    for key, value in content.items():
        split, paths = normalise_split_name(key), value if isinstance(value, list) else [value]
        if split not in MAIN_SPLITS or not all(isinstance(path, str) and path for path in paths):
            continue
        paths = [path.replace("\\", "/").rstrip("/") for path in paths]
        if "roboflow" in content:  # its "../test/images" is always inside the export
            paths = [path.removeprefix("../") for path in paths]
        locations = {
            path: location
            for path in paths
            if (location := _locate_path(path, file, content.get("path", "")))
        }
        if not locations:  # Roboflow names all three splits, even those that it omits
            continue
        if missing := [path for path in paths if path not in locations]:
            raise DgsegError(f"{file} names {missing[0]}, which does not exist. Correct '{key}'.")
        splits[split] = list(locations.values())
        prefixes |= {path.removesuffix(tail) for path, tail in locations.items() if path.endswith(tail)}
    if not splits:
        raise DgsegError(
            f"{file} names no images that exist. Correct 'path', 'train' and 'val', or export with images."
        )
    prefixes -= {"", "./", "../"}
    if len(prefixes) > 1:
        raise DgsegError(
            f"{file} takes its splits from {format_list(sorted(prefixes))}, which cannot all be the "
            "directory that contains it. Correct the paths that do not exist."
        )
    return splits


def _find_dataset_roots(directory: Path, splits: dict[str, list[str]]) -> list[str]:
    """Return the parents of the splits' `images` directories, relative to `directory` where possible."""
    image_directories = find_yolo_directories(
        directory, [path for paths in splits.values() for path in paths]
    )
    return sorted({f"/{path}/".rpartition("/images/")[0][1:] or "." for path, _ in image_directories})


def _build_mask_settings(
    content: dict[str, Any], names: dict[int, str], splits: dict[str, list[str]], roots: list[str], file: Path
) -> dict[str, Any]:
    """Return the keys for an Ultralytics semantic dataset, whose `masks_dir` mirrors its sibling `images`."""
    mapping = content.get("label_mapping") or {}
    if len(names) == 1:
        names = {0: "background", 1: next(iter(names.values()))}
    try:
        targets = {class_id: class_id for class_id in names} | {
            int(value): IGNORE_INDEX if target in ("ignore_label", *_YAML_NULLS) else int(target)
            for value, target in mapping.items()
        }
        rows = [(names[target], value) for value, target in targets.items() if target != IGNORE_INDEX]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DgsegError(
            f"'label_mapping' of {file} must map every value to a class number, null or ignore_label."
        ) from None
    parent, *other_roots = roots or ["."]
    if other_roots and parent != ".":  # as in train/images
        parent = Path(parent).with_name("{folder}").as_posix()
    return {
        "images": f"{parent}/images",
        "labels": f"{parent}/{content.get('masks_dir', 'masks')}",
        "classes": {name: [] for name in build_class_table((name, 0) for name in names.values())}
        | build_class_table(rows),
        "ignore": [value for value, target in targets.items() if target == IGNORE_INDEX],
        "splits": splits,
        "unlabelled": "skip",
    }


def _parse_class_names(content: dict[str, Any], file: Path) -> dict[int, str]:
    names = content.get("names")
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", class_id) and isinstance(name, str) and name
        for class_id, name in names.items()
    ):
        raise DgsegError(f"{file} does not name its classes. Write them as names: [cat, dog].")
    if (count := content.get("nc", str(len(names)))) != str(len(names)):
        shown_count = count if isinstance(count, str) else "not a number"
        raise DgsegError(f"{file} has {len(names)} names, but 'nc' is {shown_count}. Correct one of them.")
    return {int(class_id): names[class_id] for class_id in sorted(names, key=int)}


def _locate_path(path: str, file: Path, base: str) -> str | None:
    """Resolve a `path` in `file` that may be from another machine, relative to `file` if possible."""
    directory = file.parent
    sibling_path = directory / expand_path(path.removeprefix("../"))  # for Roboflow's "../train/images"
    declared_path = directory / expand_path(base.replace("\\", "/")) / path
    # After a doubled slash, a suffix would be an absolute path.
    suffixes = list_path_tails(re.sub("/+", "/", path).rstrip("/"))[1:]
    relocated_paths = [directory / suffix for suffix in suffixes if suffix != "images" and ".." not in suffix]
    existing_paths = list(filter(os.path.exists, (sibling_path, declared_path, *relocated_paths)))
    if (
        base
        and file.suffix.lower() in YAML_SUFFIXES
        and existing_paths[:2] == [sibling_path, declared_path]
        and not sibling_path.samefile(declared_path)
    ):
        raise DgsegError(
            f"{file} may mean {declared_path}, as its 'path' says, or {sibling_path} next to it. Set path: . "
            "for the latter, or write the split's absolute path."
        )
    return _make_relative(existing_paths[0], directory) if existing_paths else None


def _make_relative(path: Path, root: Path) -> str:
    for inner, outer in ((path, root), (path.resolve(), root.resolve())):
        if inner.is_relative_to(outer) and ".." not in (relative := inner.relative_to(outer)).parts:
            return relative.as_posix()
    return path.resolve().as_posix()


def find_yolo_directories(root: Path, sources: list[str]) -> list[tuple[str, str]]:
    """Return the (image, label) directories that the splits' directories and list files, `sources`, use."""
    directories: set[Path] = set()
    for source in (root / path for path in sources):
        if source.is_dir():
            directories.add(source)
            continue
        parents = {line.replace("\\", "/").rpartition("/")[0] or "." for line in read_lines(source)}
        locations = [_locate_path(parent, source, os.fspath(root.absolute())) for parent in parents]
        # If a listed path does not exist, its images are matched by name in this directory.
        fallback = root / "images" if (root / "images").is_dir() else root
        directories |= {source.parent / location if location else fallback for location in locations}
    outermost = sorted(
        _make_relative(path, root) for path in directories if directories.isdisjoint(path.parents)
    )
    return [(path, get_yolo_label_path(Path(path)).as_posix()) for path in outermost]
