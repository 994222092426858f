"""Descriptions of dataset layouts, and finding the files that match them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dgseg.data.dataset import FilePair, LabelReader
from dgseg.data.name_matching import normalise_nfc
from dgseg.media.images import IMAGE_SUFFIXES, is_hidden, walk_files
from dgseg.media.value_range import ValueRange

MAIN_SPLITS = ("train", "val", "test")
CONVERTED_LABEL_SUFFIX = "_labelTrainIds"
"""The stem suffix of the converted masks that other tools write next to the originals."""

_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_MAX_PROBED_FILE_COUNT = 1000


@dataclass(frozen=True)
class DatasetLayout:
    """One directory layout. Its templates may contain `{split}`, `{condition}`, `{folder}` and `{any}`."""

    images: str
    labels: str
    reader: LabelReader
    image_suffix: str = ""
    """The text after the sample name in a file name, with or without the extension."""
    label_suffix: str = ""
    name_pattern: str = ".+"
    """A regular expression for sample names, if the directories alone do not identify the dataset."""
    image_prefix: str = ""
    label_prefix: str = ""
    directory_pairs: Sequence[tuple[str, str]] = ()
    """Explicit (image, label) directories, which replace `images` and `labels` if no template applies."""

    def get_affixes(self, for_labels: bool) -> tuple[str, str]:
        """Return the prefix and suffix around the sample name in label or image file names."""
        return (
            (self.label_prefix, self.label_suffix) if for_labels else (self.image_prefix, self.image_suffix)
        )

    def format_pattern(self, for_labels: bool) -> str:
        """Describe the expected location of the labels or images, for messages."""
        templates = (pair[for_labels] for pair in self.directory_pairs or [(self.images, self.labels)])
        location = " or ".join(templates).replace("{", "<").replace("}", ">")
        if location.lower().endswith(".json"):
            return location
        prefix, suffix = self.get_affixes(for_labels)
        return f"{location}/{prefix}*{suffix}" if prefix or suffix else f"{location}/"


class SampleEntry(NamedTuple):
    """The files of one sample name. A valid entry has exactly one image and one label."""

    name: str
    condition: str
    images: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class DatasetSpec:
    """A dataset's layouts, splits and pairing rules."""

    name: str
    title: str
    layouts: Sequence[DatasetLayout]
    """The supported layouts, in order of preference."""
    split_directories: Mapping[str, str] | None = None
    """The labelled split for every directory name. None accepts any directory name."""
    needs_split: bool = False
    """Whether "all" must be requested explicitly, even if the dataset has no split directories."""
    split_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The list files and image directories of every split, relative to the root."""
    sampled_splits: Mapping[str, Callable[[list[SampleEntry]], list[SampleEntry]]] = field(
        default_factory=dict
    )
    """Splits that are sampled from the training split, or from all frames if there are no splits."""
    samples_from_all: bool = False
    """Whether `sampled_splits` use all frames even if there is a training split."""
    sampled_split_suffix: str = ""
    """Appended to a sampled split's name, if the user configured the sampling."""
    split_hint: str = ""
    wrapper_directories: Sequence[str] = ()
    """Directories that extracting an archive may have added around a layout."""
    marker_files: Sequence[str] = ()
    """Files that identify the dataset even if its sample names do not match `name_pattern`."""
    unique_stems: bool = False
    """Whether file names alone identify samples, so that pairing ignores subdirectories."""
    bad_frames: Mapping[str, str] = field(default_factory=dict)
    """The reason for every sample that is always skipped."""
    skip: Sequence[str] = ()
    """The user's references to samples to skip."""
    orphan_labels: frozenset[str] = frozenset()
    """Samples that are skipped if they have no image."""
    skip_unlabelled: bool = False
    edition: Callable[[Sequence[FilePair]], str] | None = None
    download_hint: str = ""
    """Says what to download, in the error for an incomplete dataset."""
    predicted_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    labels_ignore_exif: bool = False
    value_range: ValueRange | None = None


class PathMatch(NamedTuple):
    path: Path
    split: str
    """Empty if the dataset has no split directories."""
    condition: str = ""
    name_prefix: str = ""
    """Prepended to the names of the samples in `path`."""


def normalise_split_name(name: str) -> str:
    return _SPLIT_ALIASES.get(name.lower(), name.lower())


@cache
def find_split_name(directory: str) -> str:
    """Return the first of "train", "val" and "test" that a component of `directory` names, or ""."""
    return next((name for name in map(normalise_split_name, directory.split("/")) if name in MAIN_SPLITS), "")


def match_path_template(root: Path, template: str, spec: DatasetSpec | None = None) -> list[PathMatch]:
    """Return the existing paths that match `template`, in `root` or else in a wrapper directory of `spec`."""
    split_by_directory = spec.split_directories if spec else None
    for wrapper in ("", *(spec.wrapper_directories if spec else ())):
        matches = []
        for path, fields in _expand_template(root, Path(wrapper, template).parts, {}):
            split = fields.get("split", "")
            if not split or split_by_directory is None:
                split = normalise_split_name(split)
            elif split in split_by_directory:
                split = split_by_directory[split]
            else:
                continue
            matches.append(PathMatch(path, split, fields.get("condition", ""), fields.get("folder", "")))
        if matches:
            return matches
    return []


def _expand_template(
    directory: Path, parts: Sequence[str], fields: dict[str, str]
) -> Iterator[tuple[Path, dict[str, str]]]:
    if not parts:
        if directory.is_dir() or (directory.suffix.lower() == ".json" and directory.exists()):
            yield directory, fields
        return
    literal = re.escape(normalise_nfc(parts[0]))
    pattern = re.sub(r"\\\{(split|condition|folder|any)\\\}", r"(?P<\1>.+)", literal, count=1)
    if pattern == literal and (parts[0].isascii() or (directory / parts[0]).exists()):
        yield from _expand_template(directory / parts[0], parts[1:], fields)
    elif directory.is_dir():
        with os.scandir(directory) as entries:  # it knows the file types, so images cost no system call
            names = [
                entry.name
                for entry in entries
                if not entry.is_file(follow_symlinks=False) or entry.name.lower().endswith(".json")
            ]
        for name in sorted(names):
            if not is_hidden(name) and (match := re.fullmatch(pattern, normalise_nfc(name))):
                yield from _expand_template(directory / name, parts[1:], fields | match.groupdict())


def iter_named_files(
    directory: Path, affixes: tuple[str, str], extensions: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Yield the sample name and path of files below `directory` that match `affixes` and `extensions`."""
    prefix, stem_suffix = affixes
    if stem_suffix.lower().endswith(tuple(filter(None, extensions))):
        stem_suffix, dot, extension = stem_suffix.rpartition(".")
        extensions = (dot + extension.lower(),)
    directory_prefix = os.fspath(directory) + os.sep
    is_unfiltered = all(extensions) and not (prefix or stem_suffix)
    for path in walk_files(directory) if directory.is_dir() else ():
        if not path.lower().endswith(extensions):
            continue
        if is_unfiltered:
            yield path.rpartition(".")[0], directory_prefix + path
            continue
        parent, slash, name = path.rpartition("/")
        stem = name.rpartition(".")[0]
        if stem.startswith(prefix) and stem.endswith(stem_suffix):
            sample = stem.removesuffix(stem_suffix).removeprefix(prefix)
            yield parent + slash + sample, directory_prefix + path


def probe_layout(root: Path, spec: DatasetSpec, layout: DatasetLayout, any_names: bool) -> tuple[bool, bool]:
    """Return whether `root` has images, and whether it has labels, in `layout`.

    Sample names must match `layout.name_pattern`, unless `any_names` is set or a marker file exists.
    """
    any_names = any_names or any((root / marker).exists() for marker in spec.marker_files)
    name_pattern = re.compile(".+" if any_names else layout.name_pattern)

    def has_files(template: str, stem_suffix: str, extensions: tuple[str, ...]) -> bool:
        return any(
            name_pattern.fullmatch(name.rpartition("/")[2]) and not name.endswith(CONVERTED_LABEL_SUFFIX)
            for match in match_path_template(root, template, spec)
            for name, _ in islice(
                iter_named_files(match.path, ("", stem_suffix), extensions), _MAX_PROBED_FILE_COUNT
            )
        )

    return (
        has_files(layout.images, layout.image_suffix, IMAGE_SUFFIXES),
        has_files(layout.labels, layout.label_suffix, layout.reader.suffixes),
    )
