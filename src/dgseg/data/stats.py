"""Statistics of a labelled dataset, computed in one cached pass that also validates every file."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgseg.data.dataset import FilePair, LabelledDataset
from dgseg.data.pair_checks import PairCheck, check_pairs
from dgseg.data.palettes import PaletteValidator
from dgseg.data.prelabels import find_unchanged_prelabels
from dgseg.data.sampling import subsample_evenly
from dgseg.data.stats_cache import PairStats, StatsCache
from dgseg.errors import DgsegError, format_list
from dgseg.media.value_range import FULL_RANGE, SampleStats, ValueRange, resolve_value_range
from dgseg.messages import format_command
from dgseg.progress import DEFAULT_PROGRESS, Progress

_IGNORED_FRACTION_THRESHOLD = 0.3
"""A larger fraction of ignored pixels gets a note. In the street datasets it is about 0.1."""
_MIN_BOUNDARY_LENGTH = 200
"""A class with a shorter boundary may consist of a few stray pixels, so its width is not estimated."""
_MIN_CLASS_WIDTH = 0.75
"""The estimated width is 0.64 for isolated pixels, and 0.9 on average for one-pixel lines."""


@dataclass(frozen=True)
class DatasetStats:
    dataset: LabelledDataset
    pair_stats: tuple[PairStats, ...]
    """The statistics of `dataset.pairs`, in the same order."""

    @classmethod
    def from_checks(cls, dataset: LabelledDataset, checks: Iterable[PairCheck]) -> Self:
        """Build the statistics of the valid pairs among the results of `check_pairs`."""
        stats_by_pair = {check.pair: check.stats for check in checks if check.stats is not None}
        stats = cls(replace(dataset, pairs=tuple(stats_by_pair)), tuple(stats_by_pair.values()))
        value_range = resolve_value_range(stats.iter_sample_stats(), dataset.value_range)
        return replace(stats, dataset=replace(stats.dataset, value_range=value_range))

    def iter_sample_stats(self) -> Iterator[tuple[str, SampleStats | None]]:
        """Yield the path and sample statistics of every image, as `resolve_value_range` expects them."""
        for pair, stats in zip(self.dataset.pairs, self.pair_stats, strict=True):
            yield pair.image_file, stats.sample_stats

    def select(self, indices: Sequence[int]) -> Self:
        dataset = replace(self.dataset, pairs=tuple(self.dataset.pairs[index] for index in indices))
        return type(self)(dataset, tuple(self.pair_stats[index] for index in indices))

    def subsample(self, max_count: int) -> Self:
        return self.select(subsample_evenly(range(len(self.pair_stats)), max_count))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the class names and the decoded pixels. It does not depend on the dataset's path."""
        hasher = hashlib.sha256("\n".join(self.dataset.classes).encode())
        for stats in self.pair_stats:
            hasher.update(stats.image_digest + stats.annotation_digest)
        return hasher.hexdigest()

    @property
    def image_digests(self) -> set[bytes]:
        return {stats.image_digest for stats in self.pair_stats}

    @cached_property
    def pixel_counts(self) -> NDArray[np.int64]:
        """The number of pixels per class."""
        return self._sum_per_class(stats.pixel_counts for stats in self.pair_stats)

    @cached_property
    def class_widths(self) -> NDArray[np.float64]:
        """`2 * area / perimeter` per class, in pixels: a line's width or a disc's radius. NaN if unknown."""
        lengths = self._sum_per_class(stats.boundary_lengths for stats in self.pair_stats)
        # Counting pixel edges overestimates a contour's length by 4 / pi, averaged over all directions.
        perimeters = np.pi / 4 * np.where(lengths >= _MIN_BOUNDARY_LENGTH, lengths, np.nan)
        widths = 2 * self.pixel_counts / perimeters
        return np.where(widths > _MIN_CLASS_WIDTH, widths, np.nan)

    @property
    def ignored_pixel_count(self) -> int:
        return sum(stats.ignored_pixel_count for stats in self.pair_stats)

    @property
    def images_per_class(self) -> NDArray[np.int64]:
        return self._sum_per_class(np.sign(stats.pixel_counts) for stats in self.pair_stats)

    @property
    def unchanged_prelabels(self) -> list[str]:
        """The names of the samples whose labels are unedited pre-labels of `dgseg pick`."""
        return find_unchanged_prelabels(self.dataset, self.pair_stats)

    @property
    def notes(self) -> list[str]:
        """Warnings that do not invalidate the dataset, such as skipped files and absent classes."""
        files_by_note: defaultdict[str, list[str]] = defaultdict(list)
        for file, reason in self.dataset.skipped.items():
            files_by_note[f"Skipped, since {reason}"].append(file)
        for pair, stats in zip(self.dataset.pairs, self.pair_stats, strict=True):
            for note in stats.notes:
                files_by_note[note].append(pair.image_file)
        notes = [f"{note}: {format_list(files, 3)}." for note, files in files_by_note.items()]
        if not self.pair_stats:
            return notes
        if unchanged := self.unchanged_prelabels:
            notes.append(
                f"{len(unchanged)} of {len(self.pair_stats)} labels are unedited model predictions: "
                f"{format_list(unchanged, 20)}. Correct or remove those that are wrong."
            )
        if self.dataset.value_range not in (None, FULL_RANGE):
            notes.append(
                f"The 16-bit images are read as using {self.dataset.value_range}. "
                "If that is wrong, set bit_depth or value_range in a dataset.toml."
            )
        counts, ignored_count = self.pixel_counts, self.ignored_pixel_count
        if absent := [name for name, count in zip(self.dataset.classes, counts, strict=True) if not count]:
            notes.append(f"No pixel has the class(es) {format_list(absent, 20)}.")
        ignored_fraction = ignored_count / (ignored_count + int(counts.sum()))
        if ignored_fraction > _IGNORED_FRACTION_THRESHOLD:
            notes.append(
                f"{ignored_fraction:.0%} of the pixels are ignored. A model will predict one of its classes "
                "for them, which no metric measures. If they are background, make that a class."
            )
        return notes

    def _sum_per_class(self, counts: Iterable[NDArray[np.int64]]) -> NDArray[np.int64]:
        return sum(counts, np.zeros(len(self.dataset.classes), np.int64))


def compute_dataset_stats(
    dataset: LabelledDataset, progress: Progress = DEFAULT_PROGRESS, trained_range: ValueRange | None = None
) -> DatasetStats:
    """Decode every pair that is not in the cache, and raise for the first invalid one.

    The result's dataset has the `value_range` that `resolve_value_range` returns for `trained_range`.
    """
    cache = StatsCache(dataset)
    stats_by_pair = {pair: stats for pair in dataset.pairs if (stats := cache.get(pair))}

    def decode_pairs(dataset: LabelledDataset, pairs: list[FilePair]) -> None:
        with closing(check_pairs(dataset, pairs, cache, progress)) as checks:
            for check in checks:
                if check.stats is None:
                    message = check.problems[0]["message"]
                    raise DgsegError(message, " ", format_command("check"), " lists every problem.")
                stats_by_pair[check.pair] = check.stats

    decode_pairs(dataset, [pair for pair in dataset.pairs if pair not in stats_by_pair])
    sample_stats = ((pair.image_file, stats_by_pair[pair].sample_stats) for pair in dataset.pairs)
    value_range = resolve_value_range(sample_stats, dataset.value_range, trained_range)
    dataset = replace(dataset, value_range=value_range)
    outdated = [pair for pair in dataset.pairs if stats_by_pair[pair].value_range not in (None, value_range)]
    decode_pairs(dataset, outdated)
    palettes = PaletteValidator()
    for pair in dataset.pairs:
        palettes.add(pair.label_file, stats_by_pair[pair].palette)
    return DatasetStats(dataset, tuple(stats_by_pair[pair] for pair in dataset.pairs))


def iter_stats_by_range(
    stats: DatasetStats, value_ranges: Set[ValueRange | None], progress: Progress
) -> Iterator[DatasetStats]:
    """Yield `stats`, then those for the other `value_ranges`, on which a 16-bit image's digest depends."""
    yield stats
    if stats.dataset.value_range:
        for value_range in value_ranges - {None, stats.dataset.value_range}:
            yield compute_dataset_stats(replace(stats.dataset, value_range=value_range), progress)
