"""Running an image's tiles, and stitching their logits."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from dgseg.inference.arrays import Array, Device, get_namespace, to_float32
from dgseg.inference.base_runner import Runner
from dgseg.inference.strips import ScoreStrips, compute_strip_height
from dgseg.inference.tiling import TileGrid
from dgseg.inference.transfers import copy_to_device, to_image_batch
from dgseg.media.images import Pixels

_CHUNKS_PER_TILE_ROW = 8
"""A row of tiles is stored in this many chunks, so that the upper ones are freed before the next row."""


def stitch_tiles(runner: Runner, image: Pixels, tiles: TileGrid) -> ScoreStrips:
    """The logits of an H×W×3 `image`, at the same size.

    A row of tiles is run when it is first needed, and is kept at the head's resolution until it has been
    read.
    """
    strips = _iter_stitched_strips(runner, image, tiles)
    first = next(strips)
    return ScoreStrips(chain([first], strips), len(first), (len(image), image.shape[1]), first.device)


def _iter_stitched_strips(runner: Runner, image: Pixels, tiles: TileGrid) -> Iterator[Array]:
    device, (height, width) = runner.device, tiles.size
    row_weights = dict(
        zip(tiles.tops, _compute_blend_weights(tiles.tops, height, tiles.blend, device), strict=True)
    )
    column_weights = _compute_blend_weights(tiles.lefts, width, tiles.blend, device)
    xp = get_namespace(device)
    open_rows: dict[int, ScoreStrips] = {}
    for start, stop in pairwise(sorted({*tiles.tops, *(top + height for top in tiles.tops)})):
        open_rows.pop(start - height, None)
        if start in row_weights:
            open_rows[start] = _run_tile_row(runner, image[start : start + height], tiles)
        strip_height = compute_strip_height(next(iter(open_rows.values())).class_count, width, device)
        for strip_top in range(start, stop, strip_height):
            strip_bottom = min(strip_top + strip_height, stop)
            weighted_rows = (
                row.read_rows(strip_top - top, strip_bottom - top)
                * row_weights[top][strip_top - top : strip_bottom - top, None]
                for top, row in open_rows.items()
            )
            columns = sum(weighted_rows, next(weighted_rows))
            columns = columns.reshape(len(tiles.lefts), -1, *columns.shape[1:])
            strip = xp.zeros((*columns.shape[1:3], image.shape[1]), dtype=xp.float32, device=device)
            for left, column, weights in zip(tiles.lefts, columns, column_weights, strict=True):
                strip[..., left : left + width] += column * weights
            yield strip


def _run_tile_row(runner: Runner, image_rows: Pixels, tiles: TileGrid) -> ScoreStrips:
    """The logits of a row of tiles at the tile size, concatenated along the class dimension."""
    (height, width), xp = tiles.size, get_namespace(runner.device)
    batch_size, chunks = max(1, runner.max_batch_pixels // (height * width)), deque[Array]()
    for start in range(0, len(tiles.lefts), batch_size):
        tile_images = [image_rows[:, left : left + width] for left in tiles.lefts[start : start + batch_size]]
        batch = runner(to_image_batch(tile_images, runner.device))
        chunk_height = math.ceil(batch.shape[2] / _CHUNKS_PER_TILE_ROW)
        batch_chunks = [
            batch[:, :, top : top + chunk_height] for top in range(0, batch.shape[2], chunk_height)
        ]
        if not chunks:
            chunks += (
                xp.empty((len(tiles.lefts), *batch_chunk.shape[1:]), dtype=batch.dtype, device=batch.device)
                for batch_chunk in batch_chunks
            )
        for chunk, batch_chunk in zip(chunks, batch_chunks, strict=True):
            chunk[start : start + batch_size] = batch_chunk
    plane_count, (_, _, row_count, column_count) = len(tiles.lefts) * batch.shape[1], batch.shape
    strips = (to_float32(chunks.popleft().reshape(plane_count, -1, column_count)) for _ in range(len(chunks)))
    coarse = ScoreStrips(strips, plane_count, (row_count, column_count), batch.device)
    return coarse.resize(tiles.size, tiles.size, runner.align_corners)


def _compute_blend_weights(starts: list[int], length: int, blend: bool, device: Device) -> Array:
    """tiles×length: each tile's normalised weights along one axis. With `blend`, they are triangular."""
    centres = np.arange(length, dtype=np.float32) + 0.5
    weights = np.minimum(centres, length - centres) if blend else np.ones_like(centres)
    total = np.zeros(starts[-1] + length, np.float32)
    for start in starts:
        total[start : start + length] += weights
    return copy_to_device([weights / total[start : start + length] for start in starts], device)
