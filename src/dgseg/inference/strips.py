"""Streaming class scores in strips of rows, so that a full image's scores are never in memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import (
    Array,
    Device,
    can_capture,
    compute_source_positions,
    get_device_type,
    get_namespace,
    resize_scores,
)
from dgseg.inference.transfers import copy_to_device
from dgseg.media.sizing import Size

_MAX_SCORES_PER_STRIP = 2**19
"""The number of scores in a strip on a CPU, chosen to fit its cache."""
_TARGET_STRIP_ROWS = 8
"""A thinner strip mostly recomputes rows that it has in common with its neighbours. To reach this height, a
strip may exceed `_MAX_SCORES_PER_STRIP` by up to the same factor.
"""


class ScoreStrips:
    """classes×H×W scores, which are read once from top to bottom."""

    def __init__(self, strips: Iterable[Array], class_count: int, size: Size, device: Device) -> None:
        self.strips, self.class_count, self.size, self.device = iter(strips), class_count, size, device
        self._buffered_strips: deque[tuple[int, Array]] = deque()
        self._buffered_row_end = 0

    @classmethod
    def from_tensor(cls, scores: Array) -> Self:
        return cls([scores], len(scores), (scores.shape[1], scores.shape[2]), scores.device)

    def with_strips(self, strips: Iterable[Array], size: Size | None = None) -> Self:
        return type(self)(strips, self.class_count, size or self.size, self.device)

    def read_rows(self, top: int, bottom: int) -> Array:
        """classes×(bottom − top)×W. The rows above `top` are discarded."""
        while self._buffered_row_end < bottom:
            strip = next(self.strips)
            self._buffered_strips.append((self._buffered_row_end, strip))
            self._buffered_row_end += strip.shape[1]
        while self._buffered_strips[0][0] + self._buffered_strips[0][1].shape[1] <= top:
            self._buffered_strips.popleft()
        parts = [
            buffered_strip[:, max(top - start, 0) : bottom - start]
            for start, buffered_strip in self._buffered_strips
            if start < bottom
        ]
        return parts[0] if len(parts) == 1 else get_namespace(self.device).concatenate(parts, axis=1)

    def resize(self, input_size: Size, size: Size, align_corners: bool = False) -> Self:
        """Resize bilinearly to `input_size`, as the head does, and from there to `size`."""
        if self.size == input_size == size:
            return self
        height = compute_strip_height(self.class_count, size[1], self.device)

        def iter_resized_strips() -> Iterator[Array]:
            if fits_one_gpu_strip(self.class_count, (input_size, size), self.device):
                yield resize_scores(
                    resize_scores(self.read_rows(0, self.size[0]), input_size, align_corners), size
                )
                return
            for source_rows, weights in compute_row_weights(
                self.size[0], input_size[0], size[0], align_corners, height, self.device
            ):
                rows = self.read_rows(source_rows.start, source_rows.stop)
                rows = resize_scores(rows, (rows.shape[1], input_size[1]), align_corners)
                yield weights @ resize_scores(rows, (rows.shape[1], size[1]))

        return self.with_strips(iter_resized_strips(), size)

    def iter_strips(self) -> Iterator[tuple[slice, Array]]:
        """Yield the row slice and the scores of each strip, at the strip height of the device."""
        height = compute_strip_height(self.class_count, self.size[1], self.device)
        for top in range(0, self.size[0], height):
            bottom = min(top + height, self.size[0])
            yield slice(top, bottom), self.read_rows(top, bottom)


def compute_strip_height(class_count: int, width: int, device: Device) -> int:
    rows = _MAX_SCORES_PER_STRIP * (1 if get_device_type(device) == "cpu" else 128) / (class_count * width)
    return int(max(1, rows, min(_TARGET_STRIP_ROWS, _TARGET_STRIP_ROWS * rows)))


def fits_one_gpu_strip(class_count: int, sizes: Iterable[Size], device: Device) -> bool:
    return can_capture(device) and all(
        rows <= compute_strip_height(class_count, width, device) for rows, width in sizes
    )


@lru_cache(maxsize=16)
def compute_row_weights(
    source_height: int,
    input_height: int,
    output_height: int,
    align_corners: bool,
    strip_height: int,
    device: Device,
) -> list[tuple[slice, Array]]:
    """For each strip of output rows, the source rows that it depends on and their weights on `device`.

    The weights compose two bilinear resizes: from `source_height` to `input_height` to `output_height`.
    """

    source_positions = compute_source_positions(input_height, source_height, align_corners)
    output_positions, strips = compute_source_positions(output_height, input_height), []
    for top in range(0, output_height, strip_height):
        input_rows, output_weights = _compute_weights(output_positions[top : top + strip_height])
        rows, input_weights = _compute_weights(source_positions[input_rows])
        strips.append(
            (rows, copy_to_device([(output_weights @ input_weights).astype(np.float32)], device)[0])
        )
    return strips


def _compute_weights(positions: NDArray[np.float64]) -> tuple[slice, NDArray[np.float64]]:
    """The inputs that linear interpolation at ascending `positions` reads, and their weights."""
    inputs = slice(int(positions[0]), math.ceil(positions[-1]) + 1)
    return inputs, np.maximum(1 - np.abs(positions[:, None] - np.arange(inputs.start, inputs.stop)), 0)
