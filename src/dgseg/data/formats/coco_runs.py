"""COCO segmentations as runs of pixels, whose cost depends on the shape and not on the image size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_masks

from dgseg.data.formats.polygons import parse_points

Runs = NDArray[np.int64]
"""N×2 start and stop offsets of foreground runs, in column-major pixel order. They do not overlap."""

_MAX_PERIMETER_PIXELS = 5_000_000
"""pycocotools allocates 80 bytes per pixel of a polygon's perimeter, and crashes if that fails."""
_MAX_CHARACTERS_PER_COUNT = 7


def compute_runs(segmentation: Any, height: int, width: int, scale: tuple[float, float] = (1, 1)) -> Runs:
    """Rasterize polygons, whose x and y are multiplied by `scale`, or decode a run-length mask."""
    if not isinstance(segmentation, list):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"a run-length mask has the size {segmentation['size']}, not {[height, width]}")
        return _convert_counts(segmentation["counts"], height * width)
    if all(np.size(part) in (1, 2) for part in segmentation):  # one polygon, without an enclosing list
        segmentation = [segmentation]
    polygons = [parse_points(np.reshape(part, (-1, 2))) for part in segmentation]
    return _merge_runs(
        [_rasterize(np.multiply(points, scale), height, width) for points in polygons if len(points) >= 3]
    )


def _rasterize(vertices: NDArray[np.float64], height: int, width: int) -> Runs:
    perimeter = np.abs(np.diff(vertices, axis=0, append=vertices[:1])).max(axis=1).sum()
    if perimeter > _MAX_PERIMETER_PIXELS:
        raise ValueError(f"a polygon's perimeter exceeds {_MAX_PERIMETER_PIXELS:,} pixels")
    (encoded,) = coco_masks.frPyObjects([vertices.ravel().tolist()], height, width)
    return _convert_counts(encoded["counts"].decode(), height * width)


def _merge_runs(parts: list[Runs]) -> Runs:
    """Return the union of `parts`."""
    if len(parts) == 1:
        return parts[0]
    runs = np.concatenate([np.zeros((0, 2), np.int64), *parts])
    runs = runs[np.argsort(runs[:, 0])]
    runs[1:, 0] = np.maximum(runs[1:, 0], np.maximum.accumulate(runs[:-1, 1]))
    return runs[runs[:, 0] < runs[:, 1]]


def _convert_counts(counts: Any, pixel_count: int) -> Runs:
    """`counts` are the alternating lengths of background and foreground runs, as a list or compressed."""
    lengths = _decompress_counts(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    if lengths.ndim != 1 or ((lengths < 0) | (lengths > pixel_count)).any() or lengths.sum() != pixel_count:
        raise ValueError(f"a run-length mask does not cover the image's {pixel_count} pixels")
    return np.cumsum(lengths[: len(lengths) // 2 * 2]).reshape(-1, 2)


def _decompress_counts(text: str) -> NDArray[np.int64]:
    """Decode COCO's string of signed variable-length integers.

    A character minus 48 holds five bits, least significant group first, and a continuation bit.
    From the fourth integer on, each is the difference from the count two positions earlier.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    last_indices = np.flatnonzero(codes < 32)
    sizes = np.diff(last_indices, prepend=-1)
    if not text or (codes >> 6).any() or codes[-1] >= 32 or sizes.max() > _MAX_CHARACTERS_PER_COUNT:
        raise ValueError("a run-length mask has malformed 'counts'")
    first_indices = last_indices - sizes + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(first_indices, sizes))
    counts = np.add.reduceat((codes & 31) << shifts, first_indices)
    counts -= (codes[last_indices] >> 4) << (5 * sizes)  # the highest bit is the sign
    counts[1::2], counts[2::2] = np.cumsum(counts[1::2]), np.cumsum(counts[2::2])
    return np.asarray(counts)
