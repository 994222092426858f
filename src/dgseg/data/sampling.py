"""The order of training samples. It is a pure function of the seed, so resuming needs no sampler state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.rle import compute_row_runs
from dgseg.media.images import Pixels
from dgseg.media.sizing import LARGE_IMAGE_PIXELS

Point = tuple[float, float]
"""A row and a column, in label pixels."""


_CENTROID_TILE_SIZE = 1024
_MIN_CLASS_FREQUENCY = 1e-3
"""Frequencies are clamped to this, or a class of a few stray pixels would dominate every batch."""


def compute_class_centroids(label: Pixels, is_sparse: bool = False) -> NDArray[np.float32]:
    """Return the K×3 class, row and column of every class's centroid in every 1024² tile of an H×W label.

    A small crop around the centroid of a curved line may miss the line. For sparse labels and those above
    `LARGE_IMAGE_PIXELS`, such a centroid is therefore moved to the nearest run of its class.
    """
    centroids = []
    for top in range(0, label.shape[0], _CENTROID_TILE_SIZE):
        for left in range(0, label.shape[1], _CENTROID_TILE_SIZE):
            tile = label[top : top + _CENTROID_TILE_SIZE, left : left + _CENTROID_TILE_SIZE]
            values, starts, lengths = compute_row_runs(tile)
            counts = np.bincount(values, lengths, 256)
            present = np.flatnonzero(counts[:IGNORE_INDEX])
            row, first_column = np.divmod(starts, tile.shape[1])
            run_centres = np.stack([row, first_column + (lengths - 1) / 2], 1)
            sums = np.stack(
                [np.bincount(values, coordinates * lengths, 256) for coordinates in run_centres.T], 1
            )
            points = sums[present] / counts[present, None]
            if is_sparse or label.size > LARGE_IMAGE_PIXELS:
                for point, value in zip(points, present, strict=True):
                    if tile[int(point[0]), int(point[1])] != value:
                        class_centres = run_centres[values == value]
                        point[:] = class_centres[np.square(class_centres - point).sum(1).argmin()]
            centroids.append(np.column_stack([present, np.add(points, (top, left))]))
    return np.concatenate(centroids).astype(np.float32)


def subsample_evenly[ItemT](items: Sequence[ItemT], max_count: int) -> list[ItemT]:
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def compute_class_sampling_weights(pixel_counts: NDArray[np.int64], exponent: float) -> NDArray[np.float64]:
    """Return `max(frequency, _MIN_CLASS_FREQUENCY) ** -exponent` per class."""
    return np.maximum(pixel_counts / max(int(pixel_counts.sum()), 1), _MIN_CLASS_FREQUENCY) ** -exponent


class EpochSampler:
    """Samples shuffled epochs of one source with `size` images.

    With class-uniform sampling, `uniform_fraction` of an epoch is divided among the classes that occur,
    evenly or by `weights`. These samples are anchored at a class centroid, which their crop must contain.
    """

    def __init__(
        self,
        size: int,
        uniform_fraction: float = 0.0,
        centroids: Sequence[NDArray[np.float32]] = (),
        weights: NDArray[np.float64] | None = None,
    ) -> None:
        self.size = size
        self.anchored_count = int(uniform_fraction * size)
        # Per class, rows of (image index, row, column).
        self.centroids_by_class: list[NDArray[np.float64]] = []
        if self.anchored_count:
            images = np.repeat(np.arange(size), [len(points) for points in centroids])
            table = np.column_stack([images, np.concatenate(centroids)])
            present = np.unique(table[:, 1]).astype(int)
            self.centroids_by_class = [
                table[table[:, 1] == class_index][:, [0, 2, 3]] for class_index in present
            ]
            self.weights = np.ones(len(present)) if weights is None else weights[present]

    def sample_epoch(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return size×3 rows of image index, anchor row and anchor column. A missing anchor is NaN."""
        epoch = np.full((self.size, 3), np.nan)
        epoch[:, 0] = rng.permutation(self.size)
        if self.anchored_count:
            anchored_positions = rng.permutation(self.size)[: self.anchored_count]
            order = rng.permutation(len(self.centroids_by_class))
            counts = (self.anchored_count * self.weights[order] / self.weights.sum()).astype(int)
            counts[: self.anchored_count - counts.sum()] += 1
            for positions, index in zip(
                np.split(anchored_positions, counts.cumsum()[:-1]), order, strict=True
            ):
                choices = self.centroids_by_class[index]
                epoch[positions] = choices[np.resize(rng.permutation(len(choices)), len(positions))]
        return epoch


class RoundRobinSampler:
    """Cycles through `sources`, taking `samples_per_source` from one at a time. 1 gives balanced batches."""

    def __init__(self, sources: Sequence[EpochSampler], seed: int, samples_per_source: int = 1) -> None:
        self.sources = sources
        self.seed = seed
        self.samples_per_source = samples_per_source
        self._cached_epochs: dict[int, tuple[int, NDArray[np.float64]]] = {}

    def __getitem__(self, position: int) -> tuple[int, int, Point | None]:
        """Return the source index, the image index within it, and the point that the crop must contain."""
        block, offset = divmod(position, self.samples_per_source)
        cycle, source = divmod(block, len(self.sources))
        epoch, epoch_position = divmod(cycle * self.samples_per_source + offset, self.sources[source].size)
        if source not in self._cached_epochs or self._cached_epochs[source][0] != epoch:
            rng = np.random.default_rng([self.seed, source, epoch, 1])
            self._cached_epochs[source] = (epoch, self.sources[source].sample_epoch(rng))
        index, row, column = self._cached_epochs[source][1][epoch_position]
        return source, int(index), None if np.isnan(row) else (float(row), float(column))
