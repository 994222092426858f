"""Listing the files of a dataset layout, and grouping them by sample name."""

import os
import re
from collections import defaultdict
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path

from dgseg.data.discovery.layout import (
    CONVERTED_LABEL_SUFFIX,
    DatasetLayout,
    DatasetSpec,
    PathMatch,
    SampleEntry,
    find_split_name,
    iter_named_files,
    match_path_template,
)
from dgseg.data.formats.coco import CocoReader
from dgseg.data.formats.polygons import ShapeReader
from dgseg.data.formats.yolo import YoloReader
from dgseg.data.name_matching import normalise_nfc
from dgseg.media.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

_SampleByFile = dict[str, tuple[str, str]]
"""The sample name and condition for every file path."""
_YOLO_DIRECTORY_PATTERN = re.compile(r"(?<![^/])(images|labels)/")


class DatasetListing:
    """The files of a dataset in one layout."""

    def __init__(self, root: Path, spec: DatasetSpec, layout: DatasetLayout) -> None:
        self.root, self.spec, self.layout = root, spec, layout
        self.label_matches = self._match_paths(for_labels=True)
        # The image template "{split}" also matches the label directories of "{split}annot".
        label_splits = {match.path: match.split for match in self.label_matches if match.split}
        self.image_matches = [
            match
            for match in self._match_paths(for_labels=False)
            if label_splits.get(match.path, match.split) == match.split
        ]
        self._directory_splits = sorted({match.split for match in self.label_matches})
        self._pair_files_cached = cache(self._pair_files)
        self.unsupported_images: list[str] = []
        """The images in unsupported formats that have been listed so far."""

    @property
    def splits(self) -> list[str]:
        """The split directories that have labels, or [""] if the dataset has no split directories."""
        return sorted(self._subdirectory_splits) or self._directory_splits

    def list_entries(self, split: str) -> list[SampleEntry]:
        """Return the entries of one of `splits`, sorted by name."""
        return self._subdirectory_splits.get(split) or self._pair_files_cached(split)

    def list_all_entries(self) -> list[SampleEntry]:
        entries = [entry for split in self._directory_splits for entry in self._pair_files_cached(split)]
        if self._directory_splits != [""] and not any(match.split for match in self.image_matches):
            labelled = {entry.name for entry in entries}
            entries += [entry for entry in self._pair_files_cached("") if entry.name not in labelled]
        return entries

    def find_unsupported_label(self, entry: SampleEntry) -> str | None:
        """Return a file that has the path of the entry's label, but an unsupported extension."""
        files = self._unsupported_labels[normalise_nfc(entry.name)]
        return next((file for file in files if file not in entry.images), None)

    @cached_property
    def _unsupported_labels(self) -> defaultdict[str, list[str]]:
        files = defaultdict(list)
        for path, (name, _) in self._list_files(self.label_matches, True, ("",)).items():
            if not path.lower().endswith(self.layout.reader.suffixes):
                files[normalise_nfc(name)].append(path)
        return files

    @cached_property
    def _subdirectory_splits(self) -> dict[str, list[SampleEntry]]:
        """The entries below train/, val/ and test/, if there are two of these and no other splits."""
        splits = defaultdict(list)
        if self._directory_splits == [""] and not (self.spec.split_files or self.spec.unique_stems):
            for entry in self._pair_files_cached(""):
                if "/" in entry.name and (split := find_split_name(entry.name.rpartition("/")[0])):
                    splits[split].append(entry)
        labelled = {
            split: entries for split, entries in splits.items() if any(entry.labels for entry in entries)
        }
        return labelled if len(splits) > 1 else {}

    def _match_paths(self, for_labels: bool) -> list[PathMatch]:
        pairs = self.layout.directory_pairs
        if not pairs:
            template = self.layout.labels if for_labels else self.layout.images
            return match_path_template(self.root, template, self.spec)
        common_depth = len(os.path.commonprefix([Path(images).parts for images, _ in pairs]))  # noqa: RUF071
        return [
            PathMatch(
                self.root / pair[for_labels], "", name_prefix="/".join(Path(pair[0]).parts[common_depth:])
            )
            for pair in pairs
        ]

    def _pair_files(self, split: str) -> list[SampleEntry]:
        is_shared = not any(match.split for match in self.image_matches)  # one image directory for all splits
        images = self._list_images(
            [match for match in self.image_matches if is_shared or match.split == split]
        )
        labels = self._list_labels([match for match in self.label_matches if match.split == split], images)
        reader = self.layout.reader
        entries: dict[str, SampleEntry] = {}
        for path, (name, condition) in images.items():
            entry = entries.get(key := normalise_nfc(name))
            entries[key] = SampleEntry(name, condition, (*entry.images, path) if entry else (path,))
        for path, (name, condition) in labels:
            if entry := entries.get(key := normalise_nfc(name)):
                entries[key] = SampleEntry(entry.name, condition, entry.images, (*entry.labels, path))
            elif not (
                name.endswith(CONVERTED_LABEL_SUFFIX)
                or (isinstance(reader, ShapeReader) and not reader.is_label_file(Path(path)))
            ):
                entries[key] = SampleEntry(name, condition, (), (path,))
        sorted_entries = sorted(entries.values(), key=attrgetter("name"))
        if isinstance(reader, YoloReader):
            return _add_background_labels(sorted_entries)
        return [
            entry
            for entry in sorted_entries
            if entry.labels
            or not ((is_shared and split) or entry.images[0].lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES))
        ]

    def _list_images(self, matches: list[PathMatch]) -> _SampleByFile:
        """Include images in unsupported formats, unless a supported one has their name, as with RAW+JPEG."""
        files = self._list_files(matches, False, IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES)
        if unsupported_paths := [path for path in files if path.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES)]:
            self.unsupported_images += unsupported_paths
            unsupported_files = {path: files.pop(path) for path in unsupported_paths}
            supported_samples = set(files.values())
            files |= {
                path: sample for path, sample in unsupported_files.items() if sample not in supported_samples
            }
        return files

    def _list_labels(
        self, matches: list[PathMatch], images: _SampleByFile
    ) -> list[tuple[str, tuple[str, str]]]:
        """Return every label file with its sample name and condition, and remove masks from `images`."""
        layout, reader = self.layout, self.layout.reader
        if isinstance(reader, CocoReader):
            image_paths = {name: path for path, (name, _) in images.items()}
            return [
                (os.fspath(match.path), (name, ""))
                for match in matches
                for name in reader.match_sample_names(match.path, image_paths)
            ]
        masks = self._list_files(matches, True, reader.suffixes)
        # If the two directories overlap, a file belongs to the side with the more specific pattern.
        label_specificity = len(layout.label_prefix + layout.label_suffix), len(layout.labels)
        image_specificity = len(layout.image_prefix + layout.image_suffix), len(layout.images)
        less_specific = images if label_specificity > image_specificity else masks
        for path in images.keys() & masks.keys():
            del less_specific[path]
        return list(masks.items())

    def _list_files(
        self, matches: list[PathMatch], for_labels: bool, suffixes: tuple[str, ...]
    ) -> _SampleByFile:
        files, is_yolo = {}, isinstance(self.layout.reader, YoloReader)
        for match in matches:
            prefix = "".join(f"{part}/" for part in (match.condition, match.name_prefix) if part)
            for name, path in iter_named_files(match.path, self.layout.get_affixes(for_labels), suffixes):
                name = prefix + (name.rpartition("/")[2] if self.spec.unique_stems else name)
                files[path] = (_YOLO_DIRECTORY_PATTERN.sub("", name) if is_yolo else name, match.condition)
        return files


def _add_background_labels(entries: list[SampleEntry]) -> list[SampleEntry]:
    """Use an image without a label file as its own label path, since YOLO writes none for a negative.

    A top-level directory or a split without any label file is treated as unlabelled instead.
    """

    def get_group(entry: SampleEntry) -> tuple[str, str]:
        directory = entry.name.rpartition("/")[0]
        return directory.partition("/")[0], find_split_name(directory)

    labelled_groups = {get_group(entry) for entry in entries if entry.labels and entry.images}
    return [
        entry._replace(labels=entry.images[:1])
        if not entry.labels and get_group(entry) in labelled_groups
        else entry
        for entry in entries
    ]
