"""Adding inputs to a labelling project: images, videos, stacks, and datasets with their labels."""

import filecmp
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from dgseg.data.classes import build_class_lut, normalise_name
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.discovery.recognition import find_dataset
from dgseg.data.discovery.splits import list_split_names, select_split
from dgseg.data.discovery.tool_exports import has_masks
from dgseg.data.prelabels import is_pick_directory
from dgseg.data.stats import compute_dataset_stats
from dgseg.errors import DgsegError
from dgseg.files import write_bytes
from dgseg.labelling.image_source import ImageSource
from dgseg.labelling.label_file import LabelFile
from dgseg.labelling.manifest import ImageEntry, Manifest, read_file_stamp
from dgseg.labelling.store import LabelStore, is_label_project
from dgseg.media.frames import count_frames, subsample_frame_indices
from dgseg.media.images import encode_image, walk_files
from dgseg.media.inputs import InputFile, find_inputs
from dgseg.messages import Message
from dgseg.progress import Progress

MAX_FRAME_COUNT = 300
"""For one video or stack. They are evenly spaced."""
_MAX_IMAGE_COUNT = 200_000
_MAX_ID_LENGTH = 50
_ANNOTATION_SUFFIXES = (".txt", ".json", ".toml", ".yaml", ".yml", ".xml", ".csv")
_DATASET_MARKERS = ("dataset.toml", "picked.csv")


@dataclass
class ProjectInputs:
    files: list[InputFile]
    datasets: list[LabelledDataset]
    test_paths: set[Path]
    """The images of the datasets' validation and test splits."""


def find_project_inputs(paths: Sequence[Path], root: Path, progress: Progress) -> ProjectInputs:
    """List `paths` without the files of the project at `root`. Nothing is decoded or written."""
    inputs, root = ProjectInputs([], [], set()), root.resolve()
    for path in paths:
        if path.resolve().is_relative_to(root):
            continue
        if not _add_dataset(path, inputs, progress):
            files = find_inputs([path], progress)
            if root.is_relative_to(path.resolve()):
                files = [file for file in files if not file.real_path.is_relative_to(root)]
            inputs.files += files
    if len(inputs.files) > _MAX_IMAGE_COUNT:
        raise DgsegError(
            f"The inputs have {len(inputs.files):,} files, and the limit is {_MAX_IMAGE_COUNT:,}. Pass a "
            "subset of them."
        )
    return inputs


def _add_dataset(path: Path, inputs: ProjectInputs, progress: Progress) -> bool:
    """Returns whether `path` is a dataset with labels."""
    if not (path.is_dir() and _may_have_labels(path)):
        return False
    # With masks in labels/, an error is better than offering the masks as images to label.
    has_mask_directory = has_masks(path) and not is_label_project(path / "labels")
    is_declared = has_mask_directory or any((path / name).is_file() for name in _DATASET_MARKERS)
    try:
        if not (is_declared or find_dataset(path)):
            return False
        dataset, listing = list_dataset(path, "all")
    except DgsegError as error:
        if is_declared:
            raise
        progress.warn(Message(f"The images of {path} are opened without its labels. ", error))
        return False
    inputs.datasets.append(dataset)
    for entry in listing.list_all_entries():  # it includes the images that have no label yet
        for image_path in map(Path, entry.images[:1]):
            inputs.files.append(InputFile(image_path.absolute(), Path(entry.name + image_path.suffix), path))
    for split in {"val", "test"}.intersection(list_split_names(listing)):
        entries = select_split(listing, split, "val")[1]
        if len(entries) < len(listing.list_all_entries()):  # otherwise nothing would be left to train on
            inputs.test_paths.update(Path(file).absolute() for entry in entries for file in entry.images)
    return True


def _may_have_labels(directory: Path) -> bool:
    """Whether it has an annotation file, or a PNG in a subdirectory.

    Trying every dataset layout on a directory of 10,000 images would take about a second.
    """
    names = (name.lower() for name in walk_files(directory))
    return any(
        name.endswith(_ANNOTATION_SUFFIXES) or ("/" in name and name.endswith(".png")) for name in names
    )


def add_inputs(store: LabelStore, images: ImageSource, inputs: ProjectInputs, progress: Progress) -> None:
    """Register the files that are new, and copy the labels of datasets that are not yet imported."""
    for dataset in inputs.datasets:
        if dataset.value_range and _get_dataset_key(dataset) not in store.manifest.imported_datasets:
            store.include_value_range(dataset.value_range, dataset.name)
    ids_by_path = _register_files(store, inputs)
    for dataset in inputs.datasets:
        if (key := _get_dataset_key(dataset)) not in store.manifest.imported_datasets:
            _import_labels(store, images, dataset, ids_by_path, progress)
            with store.edit_manifest() as manifest:
                manifest.imported_datasets = [*manifest.imported_datasets, key]


def _get_dataset_key(dataset: LabelledDataset) -> str:
    return str(dataset.root.resolve())


def _register_files(store: LabelStore, inputs: ProjectInputs) -> dict[Path, str]:
    """Returns an image id for each input file."""
    with store.edit_manifest() as manifest:
        known_ids = _match_known_files(store, manifest, inputs.files)
        used_keys = set(map(normalise_name, manifest.images))
        next_suffixes: dict[str, Iterator[int]] = {}
        for file in inputs.files:
            if (path := str(file.real_path)) in known_ids:
                continue
            known_ids[path] = []
            byte_count, mtime_ns = read_file_stamp(file.path) or (0, 0)
            frame_indices = _list_frame_indices(file)
            content_digest = "" if frame_indices == [None] else file.compute_content_digest()
            for frame_index in frame_indices:
                image_id = _reserve_id(file.path.stem, frame_index, used_keys, next_suffixes)
                known_ids[path].append(image_id)
                manifest.images[image_id] = ImageEntry(
                    path=path,
                    name=file.relative_path.as_posix(),
                    byte_count=byte_count,
                    mtime_ns=mtime_ns,
                    content_digest=content_digest,
                    frame_index=frame_index,
                    is_test=file.path in inputs.test_paths,
                )
    return {file.path: known_ids[str(file.real_path)][0] for file in inputs.files}


def _match_known_files(
    store: LabelStore, manifest: Manifest, files: Sequence[InputFile]
) -> dict[str, list[str]]:
    """Update `manifest` for the moved and overwritten `files`. Returns the image ids of each known path."""
    entries, known_ids = manifest.images, dict[str, list[str]]()
    paths_by_identity = {}
    for image_id, entry in entries.items():
        if not entry.is_replaced:
            known_ids.setdefault(entry.path, []).append(image_id)
            paths_by_identity[entry.name, entry.byte_count] = entry.path
    for file in files:
        if not (stamp := read_file_stamp(file.path)):
            continue
        old_path = path = str(file.real_path)
        if path not in known_ids:
            old_path = paths_by_identity.get((file.relative_path.as_posix(), stamp[0]), "")
            if old_path not in known_ids or Path(old_path).exists():
                continue
        image_ids = known_ids[old_path]
        if entries[image_ids[0]].is_input_unmodified():
            continue
        if _has_same_content(store, image_ids[0], file):
            known_ids[path] = known_ids.pop(old_path)
            changes = {"path": path, "byte_count": stamp[0], "mtime_ns": stamp[1]}
            entries.update({key: entries[key].model_copy(update=changes) for key in image_ids})
        elif old_path == path:
            _detach_overwritten_input(store, manifest, known_ids.pop(path))
    return known_ids


def _has_same_content(store: LabelStore, image_id: str, file: InputFile) -> bool:
    """Whether `file` is still the input of `image_id`. Without a digest or a copy, only the size is known."""
    entry, copy_path = store.get_entry(image_id), store.get_copy_path(image_id)
    if entry.content_digest:
        return entry.content_digest == file.compute_content_digest()
    if entry.frame_index is None and copy_path.exists():
        return filecmp.cmp(copy_path, file.path, shallow=False)
    return entry.byte_count == file.path.stat().st_size


def _detach_overwritten_input(store: LabelStore, manifest: Manifest, image_ids: Sequence[str]) -> None:
    """Keep the images that the project has a copy of, and remove the others, whose pixels are lost."""
    for image_id in image_ids:
        if store.get_copy_path(image_id).exists() or store.get_label_path(image_id).exists():
            manifest.images[image_id] = manifest.images[image_id].model_copy(update={"is_replaced": True})
        else:
            store.get_prelabel_path(image_id).unlink(missing_ok=True)
            del manifest.images[image_id]


def _list_frame_indices(file: InputFile) -> Sequence[int | None]:
    """An unreadable file gets one entry, which is marked as corrupt when it is opened."""
    if file.is_video or file.path.suffix.lower() in (".tif", ".tiff"):
        with suppress(DgsegError):
            if (frame_count := count_frames(file)) > 1:
                return sorted(subsample_frame_indices([frame_count], MAX_FRAME_COUNT)[0])
    return [0 if file.is_video else None]


def _reserve_id(
    stem: str, frame_index: int | None, used_keys: set[str], next_suffixes: dict[str, Iterator[int]]
) -> str:
    """A file stem that is unique even on a case-insensitive file system."""
    stem = re.sub(r"[^\w-]+", "_", stem)[:_MAX_ID_LENGTH]
    image_id = stem = stem if frame_index is None else f"{stem}-{frame_index:06}"
    while normalise_name(image_id) in used_keys:
        image_id = f"{stem}_{next(next_suffixes.setdefault(stem, count(2)))}"
    used_keys.add(normalise_name(image_id))
    return image_id


def _import_labels(
    store: LabelStore,
    images: ImageSource,
    dataset: LabelledDataset,
    ids_by_path: dict[Path, str],
    progress: Progress,
) -> None:
    """A pre-label of `pick` that nobody has changed stays a prediction. Existing labels are kept."""
    store.include_classes(dataset.classes)
    lut = build_class_lut(dataset.classes, store.classes)
    is_picked = is_pick_directory(dataset.root)
    unreviewed = set(compute_dataset_stats(dataset, progress).unchanged_prelabels if is_picked else ())
    with progress.task(f"Loading the labels of {dataset.name}", len(dataset.pairs)) as advance:
        for pair in dataset.pairs:
            image_id = ids_by_path[pair.image_path.absolute()]
            advance("")
            try:
                mask = lut[dataset.read_label(pair)]
                dataset.validate_label_size(pair, images.read(image_id), mask)
            except DgsegError as error:
                progress.warn(Message(f"The labels of {pair.name} are not loaded. ", error))
                continue
            with store.lock():
                if pair.name in unreviewed:
                    write_bytes(store.get_prelabel_path(image_id), encode_image(mask, "PNG"))
                elif not store.get_label_path(image_id).exists():
                    labels = LabelFile(mask, np.zeros(mask.shape, bool), 0)
                    store.write_labels(image_id, labels, partial(images.read, image_id))
