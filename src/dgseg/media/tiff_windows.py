"""Decoding a TIFF that may be larger than memory, in windows of rows.

GDAL decodes the samples, and `TiffFile` interprets them, so both ways of reading give the same pixels.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC

from dgseg.errors import DgsegError
from dgseg.media.errors import SizeLimitError
from dgseg.media.georeference import TIFF_SUFFIXES, open_dataset, read_georeference
from dgseg.media.images import compute_page_stats, open_for_decoding, read_tiff_tags, translate_decoder_errors
from dgseg.media.raster import MAX_DECODED_PIXELS, Raster, iter_row_strips, validate_image_size
from dgseg.media.tiff_files import TiffFile
from dgseg.media.value_range import SampleStats

_MIN_WINDOWED_PIXELS = 2**25
_MAX_SIDE = 300_000
_PREVIEW_SIDE = 2048


class WindowedTiff(TiffFile):
    """Use it through `open_windowed_tiff`, in one thread."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        super().__init__(file, path)
        self.path, self.shape = path, self.size[::-1]
        self._dataset: Any = None
        self._read_options: dict[str, Any] = {}
        self._preview: Raster | None = None

    def supports_windows(self) -> bool:
        """False for the layouts that GDAL reads differently from `TiffFile`."""
        return (
            self.page_count == len(self._ifds[0].channels) == self.read_orientation() == 1
            and self._count_colour_bands(self._first_ifd) is not None
            and self._first_ifd.photometric != PHOTOMETRIC.SEPARATED
        )

    def attach_dataset(self, dataset: Any) -> None:
        self._dataset = dataset
        validate_image_size(dataset.block_shapes[0], self.path)
        if dataset.count in (2, 4):  # whether the last band is alpha is decided once, for the whole image
            step = math.ceil(max(self.shape) / _PREVIEW_SIDE)
            self._read_options = {"out_shape": tuple(math.ceil(side / step) for side in self.shape)}
            self._preview = self.read(0)

    def read_rows(self, rows: slice) -> Raster:
        self._read_options = {"window": ((rows.start, rows.stop), (0, self.shape[1]))}
        with translate_decoder_errors(self.path):
            return self.read(0)

    def compute_sample_stats(self) -> SampleStats | None:
        """Combine the statistics of all strips that have data. None unless the image has 16 bits."""
        if not self.may_be_16_bit():
            return None
        strip_stats = (self.read_rows(rows).compute_sample_stats() for rows in iter_row_strips(*self.shape))
        valid_stats = [stats for stats in strip_stats if stats and stats.peak] or [SampleStats(0, 0, 0, 0)]
        peaks, lows, highs, medians = zip(*valid_stats, strict=True)
        return SampleStats(max(peaks), min(lows), max(highs), median_low(medians))

    def _validate_size(self, ifd: Any) -> None:
        if max(ifd.imagewidth, ifd.imagelength) > _MAX_SIDE:
            raise SizeLimitError(
                self._path,
                f"is too large: the limit is {_MAX_SIDE:,} pixels per side, and it has "
                f"{ifd.imagewidth}×{ifd.imagelength}. Split it into tiles.",
            )

    def _read_samples(self, ifd: Any) -> NDArray[Any]:
        if ifd.is_mask:
            return np.asarray(self._dataset.read_masks(1, **self._read_options)[..., None])
        return np.dstack(self._dataset.read(**self._read_options))

    def _read_external_mask(self, path: Path) -> NDArray[Any]:
        with open_dataset(path) as dataset:
            return np.asarray(dataset.read(1, **self._read_options))

    def _apply_alpha_band(self, raster: Raster, ifd: Any) -> Raster:
        if (preview := self._preview) is None:
            return super()._apply_alpha_band(raster, ifd)
        if preview.alpha is None:
            return replace(raster, samples=raster.samples[..., :-1], note=preview.note)
        is_padding = not preview.alpha.any() and (preview.nodata is None or not preview.nodata.all())
        validity = np.ones_like(raster.samples[..., -1]) if is_padding else raster.samples[..., -1]
        return replace(raster, premultiplied=preview.premultiplied, validity=validity)


@contextmanager
def open_windowed_tiff(path: Path) -> Iterator[WindowedTiff]:
    """Open a file for which `is_read_in_windows` holds. Exceptions within the block are not translated."""
    with ExitStack() as stack:
        with translate_decoder_errors(path):
            tiff = WindowedTiff(stack.enter_context(path.open("rb")), path)
            tiff.attach_dataset(stack.enter_context(open_dataset(path)))
        yield tiff


def is_read_in_windows(path: Path) -> bool:
    """Whether `path` is a TIFF above the limit for decoding at once, or a large georeferenced one."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    tags = read_tiff_tags(path)
    with translate_decoder_errors(path):
        pixel_count = int(tags.get("ImageWidth", 0)) * int(tags.get("ImageLength", 0))
    if pixel_count <= _MIN_WINDOWED_PIXELS or not (
        pixel_count > MAX_DECODED_PIXELS or read_georeference(path)
    ):
        return False
    with open_for_decoding(path) as file:
        return WindowedTiff(file, path).supports_windows()


def compute_file_stats(path: Path) -> list[tuple[Path, SampleStats | None]]:
    """`compute_page_stats` for files of any size."""
    with suppress(DgsegError):
        if is_read_in_windows(path):
            with open_windowed_tiff(path) as tiff:
                return [(path, tiff.compute_sample_stats())]
    return compute_page_stats(path)
