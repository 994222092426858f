"""The full dataset validation of `check`, which collects all problems instead of raising on the first."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import TypedDict

from dgseg.data.dataset import FileProblem, LabelledDataset
from dgseg.data.discovery.layout import MAIN_SPLITS
from dgseg.data.discovery.listing import DatasetListing
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.discovery.splits import ALL_SPLITS, list_split_names, select_split
from dgseg.data.discovery.tool_exports import iter_files
from dgseg.data.pair_checks import check_pairs
from dgseg.data.preconditions import check_scorable, check_two_classes
from dgseg.data.stats import DatasetStats
from dgseg.data.stats_cache import StatsCache
from dgseg.errors import DgsegError, format_list
from dgseg.media.images import IMAGE_SUFFIXES
from dgseg.messages import Message
from dgseg.progress import Progress
from dgseg.urls import redact_url


class DatasetCheck(TypedDict):
    dataset: str
    kind: str | None
    """None if the dataset could not be opened."""
    split: str | None
    splits: dict[str, int]
    """Number of image-label pairs per named split, excluding skipped ones."""
    images: int
    """Number of valid pairs. The statistics cover only these."""
    bit_depth: int | None
    """Significant bits of 16-bit images. None if there are no such images, or their range is narrow."""
    value_range: list[int] | None
    """The 16-bit values that map to black and to white."""
    pixels: dict[str, int]
    ignored_pixels: int
    images_per_class: dict[str, int]
    widths: dict[str, float | None]
    """Typical object width in pixels per class, or None if its boundary is too short for an estimate."""
    problems: list[FileProblem]
    notes: list[str]
    skipped: list[str]


class CheckReport(TypedDict):
    results: list[DatasetCheck]


def check_datasets(datasets: Sequence[str | LabelledDataset], progress: Progress) -> CheckReport:
    checked = [_check_dataset(dataset, progress) for dataset in datasets]
    decoded = [(result, stats) for result, stats in checked if stats]
    try:
        check_two_classes([stats for _, stats in decoded])
    except DgsegError as error:
        for result, stats in decoded:
            _add_problem(result, stats.dataset.root, error)
    return {"results": [result for result, _ in checked]}


def _add_problem(result: DatasetCheck, file: object, cause: object) -> None:
    result["problems"].append(FileProblem(file=str(file), message=Message(cause)))


def _check_dataset(
    data: str | LabelledDataset, progress: Progress
) -> tuple[DatasetCheck, DatasetStats | None]:
    """Return the result, and the statistics if the labels are usable."""
    name = redact_url(data) if isinstance(data, str) else data.name
    result = DatasetCheck(
        dataset=name,
        kind=None,
        split=None,
        splits={},
        images=0,
        bit_depth=None,
        value_range=None,
        pixels={},
        ignored_pixels=0,
        images_per_class={},
        widths={},
        problems=[],
        notes=[],
        skipped=[],
    )
    try:
        dataset, listing = list_dataset(data, ALL_SPLITS) if isinstance(data, str) else (data, None)
    except (DgsegError, OSError) as error:
        _add_problem(result, name, error)
        return result, None
    result.update({"kind": dataset.kind, "split": dataset.split, "skipped": list(dataset.skipped)})
    result["problems"] += dataset.problems
    if dataset.edition:
        result["notes"].append(f"This is {dataset.edition} of the dataset.")
    split_images = _check_splits(dataset, listing, result) if listing and dataset.split == ALL_SPLITS else {}
    stats = _check_files(dataset, result, progress)
    result["problems"] += _find_duplicates(stats, split_images)
    if not stats.pair_stats:
        return result, None
    try:
        check_scorable(dataset, stats.pixel_counts, stats.ignored_pixel_count)
    except DgsegError as error:
        _add_problem(result, dataset.root, error)
        return result, None
    return result, stats


def _find_duplicates(stats: DatasetStats, split_images: dict[str, set[str]]) -> Iterator[FileProblem]:
    """Yield a problem for every two of train, val and test that have equal pixels in different files."""
    pairs = zip(stats.dataset.pairs, stats.pair_stats, strict=True)
    digests = {pair.image_file: pair_stats.image_digest for pair, pair_stats in pairs}
    for first_split, second_split in combinations(MAIN_SPLITS, 2):
        first_files = split_images.get(first_split, set()) & digests.keys()
        second_files = (split_images.get(second_split, set()) & digests.keys()) - first_files
        originals = {digests[file]: file for file in sorted(first_files, reverse=True)}
        if duplicates := sorted(file for file in second_files if digests[file] in originals):
            examples = format_list((f"{file} equals {originals[digests[file]]}" for file in duplicates), 3)
            message = (
                f"{len(duplicates)} image(s) of the split {second_split} have the same pixels as one of "
                f"{first_split}: {examples}. Remove them from one split, or list them under 'skip' in a "
                "dataset.toml."
            )
            yield FileProblem(file=duplicates[0], message=message)


def _check_splits(
    dataset: LabelledDataset, listing: DatasetListing, result: DatasetCheck
) -> dict[str, set[str]]:
    """Return the image files per split."""
    images: dict[str, set[str]] = {}
    for split in list_split_names(listing):
        try:
            images[split] = {
                file for entry in select_split(listing, split, ALL_SPLITS)[1] for file in entry.images
            }
        except DgsegError as error:
            _add_problem(result, dataset.root, error)
    paired = {pair.image_file for pair in dataset.pairs}
    result["splits"] = {split: len(files & paired) for split, files in images.items()}
    for split in ("val", "test"):
        if overlap := sorted(paired & images.get("train", set()) & images.get(split, set())):
            message = f"The splits train and {split} both have {format_list(overlap, 3)}. Keep them in one."
            _add_problem(result, overlap[0], message)
    matches = (match for match in listing.image_matches if match.split not in ("", *listing.splits))
    if unlabelled := sorted(
        {match.split for match in matches if any(iter_files(match.path, IMAGE_SUFFIXES))}
    ):
        result["notes"].append(
            f"The split(s) {format_list(unlabelled)} have images but no labels, and are excluded."
        )
    if images and (outside := sorted(paired.difference(*images.values()))):
        result["notes"].append(
            f"{len(outside)} image(s) are in no split but @all: {format_list(outside, 3)}."
        )
    return images


def _check_files(dataset: LabelledDataset, result: DatasetCheck, progress: Progress) -> DatasetStats:
    pair_checks = list(check_pairs(dataset, dataset.pairs, StatsCache(dataset), progress))
    stats = DatasetStats.from_checks(dataset, pair_checks)
    result["problems"] += [problem for pair_check in pair_checks for problem in pair_check.problems]
    result["notes"] += stats.notes
    result["images"] = len(stats.pair_stats)
    if value_range := stats.dataset.value_range:
        result["bit_depth"], result["value_range"] = value_range.bit_depth, list(value_range)
    result["ignored_pixels"] = stats.ignored_pixel_count
    result["pixels"] = dict(zip(dataset.classes, stats.pixel_counts.tolist(), strict=True))
    result["images_per_class"] = dict(zip(dataset.classes, stats.images_per_class.tolist(), strict=True))
    widths = (None if math.isnan(width) else round(width, 1) for width in stats.class_widths.tolist())
    result["widths"] = dict(zip(dataset.classes, widths, strict=True))
    return stats
