"""Listing the output of `dgseg pick` after CVAT's exports have been unpacked over it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from dgseg.data.classes import normalise_class_name
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.discovery.splits import list_split_names, select_split
from dgseg.data.formats.class_tables import read_labelmap
from dgseg.data.formats.coco import CocoReader
from dgseg.data.formats.masks import MaskReader
from dgseg.data.formats.picked import PickedCocoReader, PickedCvatReader
from dgseg.data.name_matching import normalise_nfc
from dgseg.data.prelabels import (
    COCO_MASK_IDS,
    CVAT_LABELMAP_MARKER,
    CVAT_UPLOAD,
    is_pick_directory,
    read_prelabel_ids,
)
from dgseg.files import read_lines, read_toml

CVAT_DEFAULT_LIST = "ImageSets/Segmentation/default.txt"

_MAX_WRITE_INTERVAL_SECONDS = 60
"""The maximum time between writing two consecutive files of one export."""


def apply_corrections(listing: DatasetListing) -> DatasetListing:
    """Adjust the label reader and the training split of a `pick` directory. Others are returned as is."""
    root, reader = listing.root, listing.layout.reader
    if not is_pick_directory(root):
        return listing
    if isinstance(reader, CocoReader):
        reader = _build_coco_reader(root, reader)
    elif isinstance(reader, MaskReader) and reader.coding == "colours" and (root / "labelmap.txt").is_file():
        reader = _build_cvat_reader(root, reader)
    else:
        return listing
    listing = DatasetListing(root, listing.spec, replace(listing.layout, reader=reader))
    settings = read_toml(root / "dataset.toml") if (root / "dataset.toml").is_file() else {}
    if settings.keys() & {"splits", "holdout"} or not (splits := list_split_names(listing)):
        return listing
    # CVAT names an export after the task's subset, which says nothing about the frames outside that task.
    held_out_names = {
        entry.name
        for split in ("val", "test")
        if split in splits
        for entry in select_split(listing, split, "val")[1]
    }
    sampled_splits = {
        "train": lambda entries: [entry for entry in entries if entry.name not in held_out_names]
    }
    listing.spec = replace(listing.spec, sampled_splits=sampled_splits, samples_from_all=True)
    return listing


def read_exported_lists(root: Path) -> dict[Path, list[str]]:
    """Return the frame names in each list file, as far as a CVAT export has written them."""
    default_list, instance_masks = root / CVAT_DEFAULT_LIST, root / "SegmentationObject"
    has_upload = (root / CVAT_UPLOAD).is_dir()
    is_labelmap_replaced = has_upload and CVAT_LABELMAP_MARKER not in read_lines(root / "labelmap.txt")
    if not (is_labelmap_replaced or instance_masks.is_dir()):
        return {}
    lists = {path: read_lines(path) for path in default_list.parent.glob("[!.]*.txt")}
    if not has_upload and (names := lists.pop(default_list, None)) and not lists:
        # Releases up to 0.8.0 appended each round to this list, so only a prefix of it is certainly exported.
        while names and not (instance_masks / f"{names[-1]}.png").is_file():
            names.pop()
        lists[default_list] = names
    return lists


def _build_coco_reader(root: Path, reader: CocoReader) -> PickedCocoReader:
    """An exported subset's file supersedes the entries of the same images in the file that `pick` wrote."""
    files, default_path = dict(reader.files), root / "annotations" / "instances_default.json"
    if default_file := files.pop(default_path, None):
        superseded = {image.file_name for file in files.values() for image in file.images}
        remaining = [image for image in default_file.images if image.file_name not in superseded]
        files[default_path] = replace(default_file, images=remaining)
    mask_ids = read_lines(root / COCO_MASK_IDS) if (root / COCO_MASK_IDS).is_file() else []
    return PickedCocoReader(reader.label_map, reader.ignores_exif, files, mask_ids=frozenset(mask_ids))


def _build_cvat_reader(root: Path, reader: MaskReader) -> PickedCvatReader:
    labelmap, lists = read_labelmap(root / "labelmap.txt", False), read_exported_lists(root)
    write_times = {
        normalise_nfc(path.stem): path.stat().st_mtime for path in root.glob("SegmentationObject/*.png")
    }
    outdated_frames = (
        name for path in lists for name in _iter_outdated_frames(path, lists[path], write_times)
    )
    return PickedCvatReader(
        reader.label_map,
        reader.coding,
        colours=tuple((normalise_class_name(name), tuple(colours[0])) for name, colours in labelmap.items()),
        empty_frames=tuple(
            sorted(
                {name for names in lists.values() for name in names if normalise_nfc(name) not in write_times}
            )
        ),
        outdated_frames=tuple(sorted(outdated_frames)),
        prelabel_ids=frozenset(read_prelabel_ids(root)),
    )


def _iter_outdated_frames(
    list_path: Path, names: list[str], write_times: Mapping[str, float]
) -> Iterator[str]:
    """Yield the frames whose instance mask predates the export that wrote `list_path` and other masks."""
    times = {name: write_times[normalise_nfc(name)] for name in names if normalise_nfc(name) in write_times}
    export_start, is_exported = list_path.stat().st_mtime, False
    for name in sorted(times, key=times.__getitem__, reverse=True):
        if export_start - times[name] <= _MAX_WRITE_INTERVAL_SECONDS:
            is_exported |= times[name] - export_start <= _MAX_WRITE_INTERVAL_SECONDS
            export_start = min(export_start, times[name])
        elif is_exported:  # otherwise the list was edited manually
            yield name
