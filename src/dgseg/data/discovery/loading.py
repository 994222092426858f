"""Opening a dataset from a DATA argument, `[KIND=]PATH[@SPLIT]`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from dgseg.data.dataset import FilePair, FileProblem, LabelledDataset
from dgseg.data.discovery.layout import SampleEntry
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.discovery.picked import apply_corrections
from dgseg.data.discovery.recognition import DATASET_KINDS, detect_dataset
from dgseg.data.discovery.splits import DefaultSplit, find_entries, select_split
from dgseg.data.discovery.yolo_config import YAML_SUFFIXES
from dgseg.data.formats.yolo import YoloReader
from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.files import PathLike, ensure_list, expand_path
from dgseg.media.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from dgseg.media.video_formats import VIDEO_AS_DATASET_HINT, VIDEO_SUFFIXES
from dgseg.messages import format_command


class HasDataset(Protocol):
    @property
    def dataset(self) -> LabelledDataset: ...


DataLike = PathLike | LabelledDataset | HasDataset
"""`[KIND=]PATH[@SPLIT]`, or an opened dataset such as a `SegDataset`."""


def _resolve_argument(data: DataLike) -> str | LabelledDataset:
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    dataset = getattr(data, "dataset", data)
    if not isinstance(dataset, LabelledDataset):
        raise DgsegError(f"A {type(data).__name__} is not a dataset. Pass a path or a dgseg.SegDataset.")
    return dataset


def deduplicate_datasets(data: DataLike | Sequence[DataLike]) -> list[str | LabelledDataset]:
    """Return the distinct arguments in `data`, in order."""
    arguments = list(map(_resolve_argument, ensure_list(data)))
    return [argument for index, argument in enumerate(arguments) if argument not in arguments[:index]]


def open_datasets(
    data: DataLike | Sequence[DataLike], default_split: DefaultSplit = "val"
) -> list[LabelledDataset]:
    """Call `open_dataset` for every distinct argument in `data`."""
    return [open_dataset(argument, default_split) for argument in deduplicate_datasets(data)]


def open_dataset(data: DataLike, default_split: DefaultSplit = "val") -> LabelledDataset:
    """List and pair a dataset's files without decoding them. Raise if any file cannot be paired."""
    argument = _resolve_argument(data)
    dataset = list_dataset(argument, default_split)[0] if isinstance(argument, str) else argument
    if dataset.problems:
        message, count = dataset.problems[0]["message"], len(dataset.problems)
        if count > 1:
            raise DgsegError(message, " ", format_command("check"), f" lists all {count} problems.")
        raise DgsegError(message)
    return dataset


def list_dataset(data: PathLike, default_split: DefaultSplit) -> tuple[LabelledDataset, DatasetListing]:
    """Return the dataset, with pairing errors recorded in its `problems`, and the underlying listing."""
    name = os.fspath(data)
    requested_kind, path, requested_split = _parse_data_argument(name)
    listing = apply_corrections(detect_dataset(path, requested_kind))
    split, entries = select_split(listing, requested_split, default_split)
    spec, root = listing.spec, listing.root
    pairs, problems, skipped = [], [], {}
    excluded = set(find_entries(listing, spec.skip, f"'skip' of {path}")) if spec.skip else set()
    may_reject_pairs = bool(excluded or spec.bad_frames or listing.unsupported_images)
    for entry in entries:
        sample, condition, images, labels = entry
        if len(images) == len(labels) == 1 and not may_reject_pairs:  # the fast path for large datasets
            pairs.append(FilePair(sample, images[0], labels[0], condition))
        elif reason := "it is listed in 'skip'" if entry in excluded else _get_skip_reason(entry, listing):
            files = images or labels
            skipped[Path(os.path.relpath(files[0], root)).as_posix() if files else sample] = reason
        elif problem := _find_pairing_problem(entry, listing):
            problems.append(problem)
        else:
            pairs.append(FilePair(sample, images[0], labels[0], condition))
    if not pairs and not problems:
        causes = [f"{file} is skipped, since {reason}. " for file, reason in skipped.items()]
        causes += [_format_unsupported_message(file) + " " for file in listing.unsupported_images]
        raise DgsegError(
            f"{name} contains no usable images in {listing.layout.format_pattern(for_labels=False)}. ",
            *causes[:1],
            f"Add files that end in {format_list(IMAGE_SUFFIXES, 12)}, with their labels in "
            f"{listing.layout.format_pattern(for_labels=True)}, or choose another split.",
        )
    problems += _check_oriented_boxes(listing)
    dataset = LabelledDataset(
        name,
        root,
        spec.name,
        split,
        listing.layout.reader,
        tuple(pairs),
        skipped,
        tuple(problems),
        spec.edition(pairs) if spec.edition else "",
        spec.predicted_as,
        spec.labels_ignore_exif,
        spec.value_range,
    )
    return dataset, listing


def _check_oriented_boxes(listing: DatasetListing) -> list[FileProblem]:
    """Check all splits for oriented boxes, so that the result does not depend on the requested split."""
    reader = listing.layout.reader
    if not isinstance(reader, YoloReader):
        return []
    entries = (entry for entry in listing.list_all_entries() if entry.images and entry.labels)
    example = reader.find_oriented_boxes(
        FilePair(entry.name, entry.images[0], entry.labels[0]) for entry in entries
    )
    if not example:
        return []
    message = (
        f"The labels of {listing.root}, such as {example.label_path}, are oriented boxes (YOLO OBB) and not "
        "polygons. Export the annotations for segmentation. If the objects fill their boxes, set "
        'oriented_boxes = "fill" in a dataset.toml.'
    )
    return [FileProblem(file=example.label_file, message=message)]


def _parse_data_argument(text: str) -> tuple[str | None, Path, str | None]:
    """Return the kind, path and split. An existing path takes precedence, even if it contains `=` or `@`."""
    kind, separator, remainder = text.partition("=")
    for candidate in (text, remainder) if separator else (text,):
        at_signs = [index for index, character in enumerate(candidate) if character == "@"]
        for end in (len(candidate), *reversed(at_signs)):
            path = expand_path(candidate[:end])
            if end and (
                path.is_dir() or (path.suffix.lower() in (".toml", *YAML_SUFFIXES) and path.is_file())
            ):
                if candidate != text and kind.lower() not in DATASET_KINDS:
                    raise DgsegError(
                        f"Unknown dataset kind '{kind}' in {text}. "
                        f"{suggest_choice(kind.lower(), DATASET_KINDS)}"
                    )
                return None if candidate == text else kind.lower(), path, candidate[end + 1 :] or None
            if path.is_file():
                raise _build_file_error(path)
    raise DgsegError(f"The dataset {text} is not an existing directory, TOML or YAML file. Check the path.")


def _build_file_error(path: Path) -> DgsegError:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return DgsegError(f"{path} is a video. ", VIDEO_AS_DATASET_HINT)
    return DgsegError(
        f"{path} is a file, but a dataset is a directory of images with labels, or a TOML or YAML file that "
        "describes one. Extract an archive first. For an image or a label file, pass the dataset's root."
    )


def _get_skip_reason(entry: SampleEntry, listing: DatasetListing) -> str | None:
    if not entry.images and entry.name in listing.spec.orphan_labels:
        return "this release has no image for it"
    if not entry.labels and listing.spec.skip_unlabelled:
        if label := listing.find_unsupported_label(entry):
            return f"its label is a {Path(label).suffix} file, which this dataset's format does not use"
        return "it has no label"
    return listing.spec.bad_frames.get(entry.name)


def _format_unsupported_message(image_file: str) -> str:
    return f"{image_file} is in a format that dgseg does not read. Convert it to PNG, JPEG or TIFF."


def _find_pairing_problem(entry: SampleEntry, listing: DatasetListing) -> FileProblem | None:
    layout = listing.layout
    for files in (entry.images, entry.labels):
        if len(files) > 1:
            first, second = sorted(files)[:2]
            cause = f"{first} and {second} have the same sample name"
            if first == second:
                cause = f"{first} lists '{entry.name}' twice"
            return FileProblem(file=second, message=f"{cause}, so they cannot be paired. Rename one.")
    if entry.images and entry.images[0].lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES):
        return FileProblem(file=entry.images[0], message=_format_unsupported_message(entry.images[0]))
    if not entry.labels:
        if label := listing.find_unsupported_label(entry):
            message = (
                f"{label} is in a format that this dataset does not use: its labels end in "
                f"{format_list(layout.reader.suffixes, 12)}. Convert it, or set 'format' in a dataset.toml."
            )
            return FileProblem(file=label, message=message)
        message = (
            f"No label in {layout.format_pattern(for_labels=True)} for {entry.images[0]}. "
            'Add it, or set unlabelled = "skip" in a dataset.toml.'
        )
        return FileProblem(file=entry.images[0], message=message)
    if not entry.images:
        label = entry.labels[0]
        subject = label if Path(entry.name).name in label else f"'{entry.name}' of {label}"
        message = (
            f"No image in {layout.format_pattern(for_labels=False)} for {subject}. "
            "Add it, or list the sample under 'skip' in a dataset.toml."
        )
        return FileProblem(file=label, message=message)
    return None
