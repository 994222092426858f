"""Predicting an image that may be larger than memory.

The tiles, their blending and the upsampling are those of an image in memory. Only the storage differs: the
input's rows are decoded when they are needed, and the mask goes to a temporary file.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.inference.arrays import Array, compute_argmax
from dgseg.inference.batching import InferenceSample
from dgseg.inference.postprocessing import InferenceRequest, compute_confidence
from dgseg.inference.predictor import Predictor
from dgseg.inference.strips import ScoreStrips
from dgseg.inference.transfers import copy_to_host
from dgseg.media.raster import Pixels, iter_row_strips
from dgseg.media.sizing import Size
from dgseg.media.tiff_windows import WindowedTiff
from dgseg.media.value_range import ValueRange

_PREVIEW_SIDE = 4096
_BLOCK_ROWS = 512
"""The mask is completed in blocks of this many rows, a multiple of common TIFF tile heights."""


class DiskArray:
    """An H×W uint8 array in a file, which is appended to from the top and then read in windows."""

    def __init__(self, file: IO[bytes], shape: Size) -> None:
        self._file, self.shape = file, shape

    def append(self, rows: Pixels) -> None:
        self._file.write(rows.tobytes())
        self._file.flush()

    def __getitem__(self, window: tuple[slice, slice]) -> Pixels:
        """The file is mapped for one window only, since mapped pages count as the process's memory."""
        return np.array(np.memmap(self._file, np.uint8, "r", shape=self.shape)[window])


class WindowedPrediction(NamedTuple):
    mask: DiskArray
    trust: float
    confidence: DiskArray | None
    preview_image: Pixels
    """The h×w×3 image, downsampled to at most `_PREVIEW_SIDE` pixels per side."""
    preview_mask: Pixels
    """The h×w mask of `preview_image`."""


@contextmanager
def predict_in_windows(
    predictor: Predictor,
    tiff: WindowedTiff,
    value_range: ValueRange | None,
    confidence: bool,
    temporary_directory: Path,
    on_row: Callable[[], None],
) -> Iterator[WindowedPrediction]:
    """Yield the prediction of `tiff`, which is valid within the block. `on_row` reports the progress."""
    tiling, options, images = predictor.tiling, predictor.options, []
    for size in sorted(
        {tiling.compute_input_size(tiff.shape, scale) for scale in options.scales}, reverse=True
    ):
        view = _ResizedImage(tiff, value_range, size, options.antialias)
        is_tiled = tiling.compute_tile_grid(size).size != size
        images.append(cast(Pixels, view) if is_tiled else view[:])
    with ExitStack() as stack:
        files = [stack.enter_context(TemporaryFile(dir=temporary_directory)) for _ in range(1 + confidence)]
        sink = _RowSink(tiff, value_range, [DiskArray(file, tiff.shape) for file in files], on_row)
        request = _WindowedRequest(predictor.runner, tiling, "confidence" if confidence else "trust", sink)
        (result,) = request([InferenceSample(images, tiff.shape)])
        if isinstance(result, Exception):
            raise result
        confidence_map = sink.arrays[1] if confidence else None
        yield WindowedPrediction(
            sink.arrays[0], result[1], confidence_map, sink.preview_image, sink.preview_mask
        )


@dataclass(frozen=True)
class _ResizedImage:
    """The part of an h×w×3 array's interface that `stitch_tiles` uses, for a TIFF resized to `size`."""

    tiff: WindowedTiff
    value_range: ValueRange | None
    size: Size
    antialias: bool
    is_flipped: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, 3

    def __len__(self) -> int:
        return self.size[0]

    def __getitem__(self, key: slice | tuple[slice, slice]) -> Any:
        """The pixels of a range of rows, or the mirrored image for `[:, ::-1]`."""
        if isinstance(key, tuple):
            assert key == np.s_[:, ::-1]
            return replace(self, is_flipped=not self.is_flipped)
        top, bottom, _ = key.indices(len(self))
        pixels = np.empty((bottom - top, self.size[1], 3), np.uint8)
        source_pixels_per_row = math.ceil(math.prod(self.tiff.shape) / len(self))
        for rows in iter_row_strips(len(pixels), max(source_pixels_per_row, self.size[1])):
            pixels[rows] = self._read_resized_rows(top + rows.start, top + rows.stop)
        return pixels[:, ::-1] if self.is_flipped else pixels

    def _read_resized_rows(self, top: int, bottom: int) -> NDArray[Any]:
        """These rows of `resize_image`'s result, apart from rounding by one level."""
        (height, width), tiff = self.size, self.tiff
        if self.size == tiff.shape:
            return tiff.read_rows(slice(top, bottom)).to_rgb(self.value_range, tiff.path)
        is_area = self.antialias and height < tiff.shape[0] and width < tiff.shape[1]
        step = tiff.shape[0] / height
        # Linear interpolation is the average over a span of one source row.
        span = step if is_area else 1
        starts = (np.arange(top, bottom)[:, None] + 0.5) * step - span / 2
        indices = np.floor(starts).astype(int) + np.arange(math.ceil(span) + 1)
        weights = (np.minimum(indices + 1, starts + span) - np.maximum(indices, starts)).clip(0) / span
        indices = indices.clip(0, tiff.shape[0] - 1)
        first, last = int(indices.min()), int(indices.max())
        source = tiff.read_rows(slice(first, last + 1)).to_rgb(self.value_range, tiff.path)
        rows = np.zeros((bottom - top, *source.shape[1:]), np.float32)
        for tap_indices, tap_weights in zip(indices.T - first, weights.T.astype(np.float32), strict=True):
            rows += source[tap_indices] * tap_weights[:, None, None]
        interpolation = cv2.INTER_AREA if is_area else cv2.INTER_LINEAR
        return np.rint(cv2.resize(rows, (width, len(rows)), interpolation=interpolation))


class _RowSink:
    """Receives the mask and any confidence map from the top, applies nodata, and builds the previews."""

    def __init__(
        self,
        tiff: WindowedTiff,
        value_range: ValueRange | None,
        arrays: list[DiskArray],
        on_row: Callable[[], None],
    ) -> None:
        self._tiff, self._value_range, self.arrays, self._on_row = tiff, value_range, arrays, on_row
        scale = min(1, _PREVIEW_SIDE / max(tiff.shape))
        height, width = (max(1, round(side * scale)) for side in tiff.shape)
        self.preview_image = np.zeros((height, width, 3), np.uint8)
        self.preview_mask = np.zeros((height, width), np.uint8)
        self._block = np.empty((len(arrays), _BLOCK_ROWS, tiff.shape[1]), np.uint8)

    def write_rows(self, rows: slice, strips: list[NDArray[Any]]) -> None:
        for row in range(rows.start, rows.stop):
            index = row % _BLOCK_ROWS
            self._block[:, index] = [strip[row - rows.start] for strip in strips]
            if index + 1 == _BLOCK_ROWS or row + 1 == self._tiff.shape[0]:
                self._write_block(row - index, self._block[:, : index + 1])
            self._on_row()

    def _write_block(self, top: int, block: Pixels) -> None:
        bottom, tiff = top + block.shape[1], self._tiff
        image, nodata, _ = tiff.read_rows(slice(top, bottom)).decode(self._value_range, tiff.path)
        for array, values, fill_value in zip(self.arrays, block, (IGNORE_INDEX, 0), strict=False):
            if nodata is not None:
                values[nodata] = fill_value
            array.append(values)
        height, width = self.preview_mask.shape
        start, stop = (round(row * height / tiff.shape[0]) for row in (top, bottom))
        if stop > start:
            size = width, stop - start
            self.preview_image[start:stop] = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            self.preview_mask[start:stop] = cv2.resize(block[0], size, interpolation=cv2.INTER_NEAREST_EXACT)


@dataclass(frozen=True)
class _WindowedRequest(InferenceRequest):
    """Passes the outputs of its one sample to `sink`. Only the trust of its result is meaningful."""

    sink: _RowSink

    def _replay(self, samples: list[InferenceSample]) -> None:
        return None

    def _collect_outputs(
        self, scores: ScoreStrips, sample: InferenceSample, summed: bool
    ) -> tuple[list[Array], NDArray[np.bool_] | None]:
        resized = scores.resize(sample.input_size, sample.original_size, self.runner.align_corners)
        for rows, strip in resized.iter_strips():
            outputs = [compute_argmax(strip)]
            if self.output_type == "confidence":
                outputs.append(compute_confidence(strip, summed))
            self.sink.write_rows(rows, copy_to_host(outputs, scores.device))
        nodata = self.sink.preview_mask == IGNORE_INDEX
        return outputs[:1], nodata if nodata.any() else None
