"""The length of each class's skeleton, in linear time and bounded memory.

scikit-image's `thin` gives the same skeletons, but it scans the whole image for each class and iteration.
Here all classes are thinned together, and an iteration visits only the neighbours of recently removed pixels.
"""

from functools import cache
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.media.raster import Pixels
from dgseg.outputs.components import MaskSource
from dgseg.outputs.pixel_geometry import Floats, PixelGeometry

_MAX_THINNING_ITERATIONS = 64
"""This limits how far a pixel affects the skeleton, so that a window with a margin gives the exact result.

A region wider than twice this keeps a core. Half of the core's outline counts, which is a ribbon's length.
"""
_SMOOTHING_ITERATIONS = 6
"""A path of pixels is up to 8% longer than the line that it follows. Smoothing leaves less than 0.5%."""
_WINDOW_SIDE = 1536

_NEIGHBOURS = ((0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1), (1, 0), (1, 1))
"""Row and column offsets, anticlockwise from the east. A neighbourhood code has one bit for each."""

Indices = NDArray[np.intp]


def measure_skeleton_lengths(mask: MaskSource, geometry: PixelGeometry) -> Floats:
    """The skeleton length of each of the 256 values of `mask`, in the unit of `geometry`."""
    (height, width), lengths = mask.shape, np.zeros(256)
    margin = 2 * _MAX_THINNING_ITERATIONS + _SMOOTHING_ITERATIONS + 4
    for top, left in product(range(0, height, _WINDOW_SIDE), range(0, width, _WINDOW_SIDE)):
        rows, columns = (
            slice(max(0, start - margin), min(side, start + _WINDOW_SIDE + margin))
            for start, side in ((top, height), (left, width))
        )
        skeleton = thin_mask(mask[rows, columns])
        nodes, starts, ends, weights = _build_graph(skeleton)
        points = np.array(np.divmod(nodes, skeleton.shape[1])[::-1], float)
        points += [[columns.start - 0.5], [rows.start - 0.5]]  # pixel centres, without the padding
        # An edge belongs to the window of its first pixel.
        is_counted = (points // _WINDOW_SIDE == np.array([[left], [top]]) // _WINDOW_SIDE).all(0)[starts]
        _smooth_paths(points, starts, ends)
        starts, ends = starts[is_counted], ends[is_counted]
        step_lengths = geometry.measure_steps(points[:, starts], points[:, ends] - points[:, starts])
        lengths += np.bincount(skeleton.ravel()[nodes[starts]], step_lengths * weights[is_counted], 256)
    return lengths


def thin_mask(mask: Pixels) -> Pixels:
    """Thin each class of an H×W `mask`. The result is (H + 2)×(W + 2), with `IGNORE_INDEX` elsewhere."""
    padded = np.pad(mask, 1, constant_values=IGNORE_INDEX)
    pixels, codes, offsets = padded.ravel(), _compute_codes(padded).ravel(), _get_offsets(padded)
    is_removable = _build_removal_tables()
    is_queued = np.zeros(len(pixels), bool)
    queue = np.flatnonzero(is_removable.any(0)[codes])
    is_queued[queue] = True
    for step in range(2 * _MAX_THINNING_ITERATIONS):
        if not len(queue):
            break
        queue_codes = codes[queue]
        is_removed = is_removable[step % 2][queue_codes]
        is_kept = is_removable[1 - step % 2][queue_codes] & ~is_removed
        removed, removed_codes = queue[is_removed], queue_codes[is_removed]
        is_queued[queue[~is_kept & ~is_removed]] = False
        pixels[removed], queues = IGNORE_INDEX, [queue[is_kept]]
        for bit, offset in enumerate(offsets):
            neighbours = removed[removed_codes & (1 << bit) > 0] + offset
            codes[neighbours] &= 255 - (1 << (bit + 4) % 8)
            queues.append(neighbours[~is_queued[neighbours]])
            is_queued[queues[-1]] = True
        queue = np.concatenate(queues)
    return padded


@cache
def _build_removal_tables() -> NDArray[np.bool_]:
    """2×256: whether each subiteration of Guo and Hall (1989, algorithm A1) removes a pixel, by its code."""
    x = (np.arange(256) >> np.arange(9)[:, None] % 8 & 1).astype(bool)
    sides, next_corners, next_sides = x[0:8:2], x[1:8:2], x[2:9:2]
    is_simple = (~sides & (next_corners | next_sides)).sum(0) == 1
    pair_count = np.minimum((sides | next_corners).sum(0), (next_corners | next_sides).sum(0))
    is_protected = np.array([(x[1] | x[2] | ~x[7]) & x[0], (x[5] | x[6] | ~x[3]) & x[4]])
    return np.asarray(is_simple & (pair_count >= 2) & (pair_count <= 3) & ~is_protected)


def _get_offsets(padded: Pixels) -> list[int]:
    return [row * padded.shape[1] + column for row, column in _NEIGHBOURS]


def _compute_codes(padded: Pixels) -> Pixels:
    """For each pixel, which of its `_NEIGHBOURS` have its class. It is 0 for pixels without a class."""
    codes, (height, width) = np.zeros_like(padded), padded.shape
    for bit, (row, column) in enumerate(_NEIGHBOURS):
        neighbours = padded[1 + row : height - 1 + row, 1 + column : width - 1 + column]
        codes[1:-1, 1:-1] |= (neighbours == padded[1:-1, 1:-1]).view(np.uint8) * np.uint8(1 << bit)
    codes *= padded != IGNORE_INDEX
    return codes


def _build_graph(skeleton: Pixels) -> tuple[Indices, Indices, Indices, NDArray[Any]]:
    """The flat index of each node, and each edge's two nodes and weight. A core is reduced to its outline."""
    is_interior = _compute_codes(skeleton) & 0b01010101 == 0b01010101
    # Lines that cross have single interior pixels too.
    is_core = cv2.morphologyEx(is_interior.view(np.uint8), cv2.MORPH_ERODE, np.ones((2, 2), np.uint8))
    is_core = cv2.dilate(is_core, np.ones((2, 2), np.uint8), anchor=(0, 0))
    is_outline = cv2.dilate(is_core, np.ones((3, 3), np.uint8)).ravel()
    codes = _compute_codes(np.where(is_core, np.uint8(IGNORE_INDEX), skeleton)).ravel()
    nodes = np.flatnonzero(codes)
    node_indices = np.empty(len(codes), np.int32)
    node_indices[nodes] = np.arange(len(nodes))
    codes, starts, ends = codes[nodes], [], []
    for bit, offset in enumerate(_get_offsets(skeleton)[:4]):
        # A diagonal edge is omitted where two straight edges connect the same pixels.
        pattern = 0b111 << (bit - 1) if bit % 2 else 1 << bit
        starts.append(np.flatnonzero(codes & pattern == 1 << bit))
        ends.append(node_indices[nodes[starts[-1]] + offset].astype(np.intp))
    first, second = np.concatenate(starts), np.concatenate(ends)
    on_outline = is_outline[nodes].astype(bool)
    return nodes, first, second, np.where(on_outline[first] & on_outline[second], np.float32(0.5), 1)


def _smooth_paths(points: Floats, starts: Indices, ends: Indices) -> None:
    """Average 2×N `points` with their neighbours along the edges, in place. Ends and junctions stay."""
    node_count = points.shape[1]
    nodes, neighbours = np.concatenate([starts, ends]), np.concatenate([ends, starts])
    movable = np.flatnonzero(np.bincount(nodes, minlength=node_count) == 2)
    some_neighbour = np.zeros(node_count, np.intp)
    some_neighbour[nodes] = neighbours
    first = some_neighbour[movable]
    second = np.bincount(nodes, neighbours, node_count)[movable].astype(np.intp) - first
    for coordinates, _ in product(points, range(_SMOOTHING_ITERATIONS)):
        coordinates[movable] = (coordinates[first] + 2 * coordinates[movable] + coordinates[second]) / 4
