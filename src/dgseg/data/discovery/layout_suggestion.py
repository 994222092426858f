"""Suggesting a dataset.toml for a directory tree of unknown layout."""

import json
import os
import re
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from dgseg.data.discovery.layout import MAIN_SPLITS, normalise_split_name
from dgseg.data.discovery.tool_exports import SPLIT_NAME_PATTERN, DatasetTable, list_children
from dgseg.data.formats.masks import read_mask
from dgseg.data.formats.polygons import LabelMeReader
from dgseg.data.formats.yolo import YoloReader
from dgseg.errors import DgsegError, format_list
from dgseg.media.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, walk_files

_LABEL_NAME_PATTERN = re.compile(r"mask|label|seg|truth|ann|(?<![a-z])gt", re.IGNORECASE)
_AUXILIARY_NAME_PATTERN = re.compile(r"depth|instance|normal|flow|colou?r_?(mask|label)|vis", re.IGNORECASE)
_FORMAT_BY_SUFFIX = {".json": "labelme", ".txt": "yolo"}
_MAX_FILE_COUNT, _MAX_CANDIDATE_COUNT, _MAX_LABEL_VALUE_COUNT = 100_000, 12, 64

DATASET_TOML_TEMPLATE = (
    'images = "DIRECTORY"\nlabels = "DIRECTORY"\nclasses = ["NAME OF VALUE 0", "NAME OF VALUE 1"]'
)


def scan_files(root: Path) -> list[PurePosixPath]:
    return [PurePosixPath(path) for path in sorted(islice(walk_files(root), _MAX_FILE_COUNT))]


def describe_unsupported_files(files: list[PurePosixPath]) -> str:
    """Name examples of the `files` that may be images or labels in an unsupported format, or return ""."""
    file_by_suffix = {file.suffix.lower(): file for file in reversed(files)}
    suffixes = (*UNSUPPORTED_IMAGE_SUFFIXES, ".xml", ".npy", ".npz", ".mat")
    if examples := [file_by_suffix[suffix] for suffix in suffixes if suffix in file_by_suffix]:
        return f"dgseg does not read the format of {format_list(examples, 3)}. Convert the required files."
    return ""


def guess_dataset_toml(root: Path, files: list[PurePosixPath]) -> str | None:
    """Find one label and an image with a similar name, and generalise their paths to all `files`."""
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    example_by_group = {
        _get_group_key(file): file
        for file in reversed(files)
        if file.suffix.lower() in (*IMAGE_SUFFIXES, *_FORMAT_BY_SUFFIX)
    }
    for label in sorted(example_by_group.values(), key=_rank_label_candidate)[:_MAX_CANDIDATE_COUNT]:
        if _is_label_file(root / label) and (image := _find_matching_image(root, label, images)):
            labels = [root / file for file in files if _get_group_key(file) == _get_group_key(label)]
            class_settings = _guess_class_settings(root, labels[:: len(labels) // _MAX_CANDIDATE_COUNT + 1])
            return _format_toml(_guess_path_settings(root, image, label) | class_settings)
    return None


def _get_group_key(file: PurePosixPath) -> tuple[str, ...]:
    """Return a key that is equal for all label files of one dataset."""
    directory = re.sub(r"\d+", "", str(file.parent))
    return (
        directory,
        file.suffix,
        *_LABEL_NAME_PATTERN.findall(file.stem),
        *_AUXILIARY_NAME_PATTERN.findall(file.stem),
    )


def _rank_label_candidate(file: PurePosixPath) -> tuple[bool, bool, str]:
    return (
        not _LABEL_NAME_PATTERN.search(str(file)),
        bool(_AUXILIARY_NAME_PATTERN.search(str(file))),
        str(file),
    )


def _read_label_values(mask: Path) -> list[tuple[int, ...]]:
    """Return the distinct values or colours of `mask`, or [] if it is not plausibly a mask."""
    with suppress(DgsegError):
        pixels = np.atleast_3d(read_mask(mask)).astype(np.int64)
        packed, first_indices = np.unique(pixels @ (1 << 16 * np.arange(pixels.shape[2])), return_index=True)
        if len(packed) <= _MAX_LABEL_VALUE_COUNT:
            return list(map(tuple, pixels.reshape(-1, pixels.shape[2])[first_indices].tolist()))
    return []


def _is_label_file(file: Path) -> bool:
    is_label = {".json": LabelMeReader.is_label_file, ".txt": YoloReader.is_label_file}.get(
        file.suffix.lower()
    )
    return is_label(file) if is_label else bool(_read_label_values(file))


def _tokenise_stem(file: PurePosixPath) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+|.", file.stem)


def _find_common_name(image: PurePosixPath, label: PurePosixPath) -> str:
    tokens = _tokenise_stem(label)
    match = SequenceMatcher(None, tokens, _tokenise_stem(image), autojunk=False).find_longest_match()
    common_name = "".join(tokens[match.a : match.a + match.size])
    return common_name if image.stem == label.stem else common_name.strip("_-. ")


def _find_matching_image(
    root: Path, label: PurePosixPath, images: list[PurePosixPath]
) -> PurePosixPath | None:
    """Return the image whose name and directory are most similar to the label's."""
    tokens = {token for token in _tokenise_stem(label) if token.isalnum()}
    frame_number = max((token for token in tokens if token.isdigit()), key=len, default=None)

    def compute_similarity(file: PurePosixPath) -> tuple[int, bool, int]:
        common_directories = set(file.parent.parts) & set(label.parent.parts)
        return (
            len(_find_common_name(file, label)),
            not _AUXILIARY_NAME_PATTERN.search(str(file)),
            len(common_directories),
        )

    candidates = [
        file
        for file in images
        if _get_group_key(file) != _get_group_key(label)
        and (
            frame_number in _tokenise_stem(file)
            if frame_number
            else tokens.intersection(_tokenise_stem(file))
        )
    ]
    best = sorted(candidates, key=compute_similarity, reverse=True)[:_MAX_CANDIDATE_COUNT]
    # Prefer an image that does not look like a mask.
    return min(best, key=lambda file: bool(_read_label_values(root / file)), default=None)


def _guess_path_settings(root: Path, image: PurePosixPath, label: PurePosixPath) -> DatasetTable:
    image_parts, label_parts = list(image.parent.parts), list(label.parent.parts)
    # Equal subdirectories become part of the sample name, so they need no setting.
    while image_parts and label_parts and image_parts[-1] == label_parts[-1]:
        del image_parts[-1], label_parts[-1]
    for depth, name in enumerate(os.path.commonprefix([image_parts, label_parts])):  # noqa: RUF071
        parent, subpath = root.joinpath(*label_parts[:depth]), Path(*label_parts[depth + 1 :])
        is_split = normalise_split_name(name) in MAIN_SPLITS
        if is_split or sum((sibling / subpath).is_dir() for sibling in list_children(parent)) > 1:
            image_parts[depth] = label_parts[depth] = "{split}" if is_split else "{folder}"
            break
    directories = "/".join(image_parts) or ".", "/".join(label_parts) or "."
    differ_only_in_extension = image_parts == label_parts and image.stem == label.stem
    common_name = _find_common_name(image, label)
    table: DatasetTable = {}
    for role, file, directory in zip(("image", "label"), (image, label), directories, strict=True):
        if "{" not in directory and all(map(SPLIT_NAME_PATTERN.search, directories)):
            directory = SPLIT_NAME_PATTERN.sub("{split}", directory, count=1)
        prefix, _, suffix = file.stem.partition(common_name)
        if differ_only_in_extension and label.suffix.lower() not in _FORMAT_BY_SUFFIX:
            suffix = file.suffix
        table |= {f"{role}s": directory, f"{role}_prefix": prefix, f"{role}_suffix": suffix}
    return {key: value for key, value in table.items() if value}


def _guess_class_settings(root: Path, labels: list[Path]) -> DatasetTable:
    """Infer the format and the classes from a sample of `labels`."""
    has_class_list = (root / "classes.txt").is_file()
    if label_format := _FORMAT_BY_SUFFIX.get(labels[0].suffix.lower()):
        if has_class_list or label_format == "labelme":
            return {"format": label_format}
        return {"format": label_format, "classes": ["NAME OF CLASS 0"]}
    pixels = sorted({pixel for label in labels for pixel in _read_label_values(label)})
    table: DatasetTable = {}
    if any(len(set(pixel)) > 1 for pixel in pixels):
        if any(any(pixel[1:]) for pixel in pixels) or max(pixels)[0] > 127:
            codes = [bytes(channel & 255 for channel in (pixel * 3)[:3]).hex() for pixel in pixels]
            return {"format": "colours", "classes": {f"colour_{code}": f"#{code}" for code in codes}}
        table["channel"] = "red"
    values = sorted({pixel[0] for pixel in pixels})
    if values != [0, 255]:
        values = [value for value in values if value != 255]
    if not has_class_list or 255 in values:
        table["classes"] = {f"value_{value}": value for value in values}
    return table


def _format_toml(table: DatasetTable) -> str:
    def format_lines(settings: DatasetTable) -> list[str]:
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]

    if not isinstance(table.get("classes"), dict):
        return "\n".join(format_lines(table))
    classes = table.pop("classes")
    lines = [*format_lines(table), "", "[classes]  # replace the keys by the class names"]
    if "channel" in table:
        lines.append('# For CARLA, replace this table by classes = "carla-0.9.14" or "carla-0.9.13".')
    return "\n".join(lines + format_lines(classes))
