"""Selecting a split: by directory, from `split.mat` or a list file, or by deterministic sampling."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final, Literal

from dgseg.data.discovery.layout import SampleEntry, normalise_split_name
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.formats.yolo import get_yolo_label_path
from dgseg.data.name_matching import SampleNameIndex, normalise_nfc, strip_image_suffix
from dgseg.errors import DgsegError, format_list
from dgseg.files import expand_path, read_lines
from dgseg.messages import Message

ALL_SPLITS: Final = "all"
DefaultSplit = Literal["train", "val", "all"]


class MissingSplitError(DgsegError):
    """The dataset has no labelled split of the requested name."""


def sort_by_hash(names: Iterable[str], seed: int = 0) -> list[str]:
    """Shuffle the distinct `names` in an order that is the same on every machine and in every release."""

    def hash_name(name: str) -> bytes:
        return hashlib.sha256(f"{seed}:{name}".encode(errors="surrogateescape")).digest()

    return sorted(set(names), key=hash_name)


def sample_names(names: Iterable[str], count: int, seed: int = 0) -> set[str]:
    return set(sort_by_hash(names, seed)[:count])


def list_split_names(listing: DatasetListing) -> list[str]:
    spec = listing.spec
    sampled = spec.sampled_splits if spec.sampled_split_suffix or "train" in listing.splits else ()
    return list(dict.fromkeys([*filter(None, listing.splits), *_find_split_files(listing), *sampled]))


def select_split(
    listing: DatasetListing, requested: str | None, default: DefaultSplit
) -> tuple[str, list[SampleEntry]]:
    """Return the name under which results record the split, and its entries."""
    spec, split_names = listing.spec, list_split_names(listing)
    split = normalise_split_name(requested or (default if split_names or spec.needs_split else ALL_SPLITS))
    if split == ALL_SPLITS:
        return ALL_SPLITS, listing.list_all_entries()
    if split in spec.sampled_splits:
        return split + spec.sampled_split_suffix, spec.sampled_splits[split](_get_sampling_pool(listing))
    files = _find_split_files(listing).get(split, [])
    if split in listing.splits and all(map(_is_matlab_file, files)):
        return split, listing.list_entries(split)
    if not files and requested:
        files = [path for path in (expand_path(requested), listing.root / requested) if path.is_file()][:1]
        split = default
    if files:
        if _is_matlab_file(files[0]) and split == ALL_SPLITS:
            return ALL_SPLITS, listing.list_all_entries()
        is_list = len(files) == 1 and files[0].is_file() and not _is_matlab_file(files[0])
        return files[0].name if is_list else split, _read_split_entries(listing, files, split)
    if requested:
        prefix = normalise_nfc(requested) + "/"
        entries = [
            entry for entry in listing.list_all_entries() if normalise_nfc(entry.name).startswith(prefix)
        ]
        if entries:
            return f"{requested}/", entries
    choices = format_list([f"@{name}" for name in (*split_names, ALL_SPLITS)], 20)
    raise MissingSplitError(
        f"{listing.root} is read as {spec.title}, and has no split '{requested or split}' with labels. "
        f"Append {choices}, or @FILE for an existing file that lists sample names.",
        Message(" ", spec.split_hint) if spec.split_hint else "",
    )


def _get_sampling_pool(listing: DatasetListing) -> list[SampleEntry]:
    if listing.spec.samples_from_all:
        return listing.list_all_entries()
    lists = {
        split: files for split, files in _find_split_files(listing).items() if not _is_matlab_file(files[0])
    }
    if "train" in lists:
        return _read_split_entries(listing, lists["train"], "train")
    if "train" in listing.splits:
        return listing.list_entries("train")
    if lists or any(listing.splits):
        raise DgsegError(
            f"The split is sampled from the training split, which {listing.root} lacks. Add it, or set "
            'among = "all" under [holdout] in a dataset.toml.'
        )
    return listing.list_all_entries()


def _is_matlab_file(file: Path) -> bool:
    return file.suffix.lower() == ".mat"


def _find_split_files(listing: DatasetListing) -> dict[str, list[Path]]:
    directories = [listing.root, *(listing.root / wrapper for wrapper in listing.spec.wrapper_directories)]
    return {
        split: [directory / relative for relative in relatives]
        for split, relatives in listing.spec.split_files.items()
        for directory in reversed(directories)
        if relatives and (directory / relatives[0]).exists()
    }


def _read_split_entries(listing: DatasetListing, files: Sequence[Path], split: str) -> list[SampleEntry]:
    """Return the entries that `files` list. A directory in `files` selects the entries below it."""
    entries: list[SampleEntry] = []
    for file in files:
        if file.is_dir():
            # Include YOLO labels without an image, so that they are reported.
            prefixes = f"{file}{os.sep}", f"{get_yolo_label_path(file)}{os.sep}"
            entries += [
                entry
                for entry in listing.list_all_entries()
                if (entry.images or entry.labels)[0].replace("/", os.sep).startswith(prefixes)
            ]
            continue
        references = _read_matlab_split(file, split) if _is_matlab_file(file) else read_lines(file)
        if not references:
            raise DgsegError(f"{file} is empty. List one sample name per line.")
        entries += find_entries(listing, references, file)
    return list(dict.fromkeys(entries))


def find_entries(listing: DatasetListing, references: Sequence[str], origin: object) -> list[SampleEntry]:
    """Resolve the sample names that `origin` lists. An absent one of `spec.bad_frames` gets no files."""
    entries = listing.list_all_entries()
    name_index = SampleNameIndex((entry.name, (entry.images or entry.labels)[0]) for entry in entries)
    indices = {reference: name_index.find(reference, origin) for reference in references}
    missing = {
        reference: strip_image_suffix(reference) for reference in indices if indices[reference] is None
    }
    if unknown := [reference for reference, name in missing.items() if name not in listing.spec.bad_frames]:
        raise DgsegError(
            f"{origin} lists {format_list(unknown)}, which {listing.root} lacks. Complete the dataset, or "
            "list only the samples that it has, one name per line."
        )
    selected = [
        entries[index] for index in sorted({index for index in indices.values() if index is not None})
    ]
    return selected + [SampleEntry(name, "") for name in dict.fromkeys(missing.values())]


def _read_matlab_split(file: Path, split: str) -> list[str]:
    """Read GTA5's `split.mat`, which has one column of frame numbers per split."""
    from scipy.io import loadmat  # importing it takes longer than listing a dataset

    key = f"{split}Ids"
    try:
        return [f"{int(number):05}" for number in loadmat(file, variable_names=[key])[key].ravel()]
    except Exception:  # SciPy raises many exception types for a corrupt file
        raise DgsegError(f"{file} is damaged, or has no '{key}'. Unpack read_mapping.zip again.") from None
