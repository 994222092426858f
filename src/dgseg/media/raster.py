"""An image's samples as its file stores them, and their conversion to 8-bit RGB."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.media.errors import DecodeError, MediaError, SizeLimitError
from dgseg.media.sizing import LARGE_IMAGE_PIXELS
from dgseg.media.value_range import FULL_RANGE, MAX_16_BIT, SampleStats, ValueRange
from dgseg.messages import format_option

Pixels = NDArray[np.uint8]
"""An H×W×3 RGB image, or an H×W mask of class indices."""

MAX_DECODED_PIXELS = 202_000_000
"""Just above the largest phone cameras' 16384×12288."""


class DecodedImage(NamedTuple):
    rgb: Pixels
    """H×W×3 uint8."""
    nodata: NDArray[np.bool_] | None = None
    """H×W: the pixels that are declared as nodata or fully transparent. None if there are none."""
    size: str | None = None
    """The `size` at which to predict this image, instead of the model's."""


@dataclass(frozen=True)
class Raster:
    samples: NDArray[Any]
    """H×W, or H×W×C for grey and alpha, RGB or RGBA, with the EXIF orientation applied."""
    max_value: int = 255
    """The largest sample that the file could hold. It is 0 for signed, 32-bit and floating-point ones."""
    palette: Pixels | None = None
    """K×3 RGB colours if the samples are palette indices."""
    opacities: Pixels | None = None
    """The alpha of each of the K palette entries, or None if all are opaque."""
    white_is_zero: bool = False
    premultiplied: bool = False
    note: str = ""
    nodata_value: int | tuple[int, ...] | None = None
    """The stored value, or RGB colour, of pixels without data."""
    validity: NDArray[Any] | None = None
    """H×W, 0 for pixels without data. It takes precedence over alpha."""

    @classmethod
    def from_samples(cls, samples: NDArray[Any]) -> "Raster":
        """Infer `max_value` from the dtype of `samples`."""
        samples = samples.astype(samples.dtype.newbyteorder("="), copy=False)
        return cls(samples, {"uint8": 255, "uint16": MAX_16_BIT}.get(samples.dtype.name, 0))

    @property
    def colour_samples(self) -> NDArray[Any]:
        """H×W or H×W×3: the samples without alpha."""
        if self.samples.ndim == 2:
            return self.samples
        return self.samples[..., :3] if self.samples.shape[2] > 2 else self.samples[..., 0]

    @property
    def alpha(self) -> NDArray[Any] | None:
        return self.samples[..., -1] if self.samples.shape[2:] in ((2,), (4,)) else None

    @property
    def is_16_bit(self) -> bool:
        """Whether the samples are stored in 16 bits, of which an unknown number is used."""
        return self.max_value == MAX_16_BIT and self.palette is None

    @cached_property
    def nodata(self) -> NDArray[np.bool_] | None:
        """`DecodedImage.nodata`. A pixel equals `nodata_value` only if all of its colour samples do."""
        colour, alpha = self.colour_samples, self.alpha
        if alpha is None and self.opacities is not None:
            alpha = np.pad(self.opacities, (0, 256), constant_values=255)[colour]
        if self.validity is not None:
            alpha = self.validity
        elif alpha is not None and not alpha.any() and (colour != colour[0, 0]).any():
            alpha = None  # an all-zero band beside image content is padding
        nodata = None if alpha is None else alpha == 0
        if self.nodata_value is not None:
            is_declared = np.atleast_3d(colour == self.nodata_value).all(2)
            nodata = is_declared if nodata is None else nodata | is_declared
        return nodata if nodata is not None and nodata.any() else None

    def _find_invalid_samples(self) -> NDArray[np.bool_] | None:
        """A mask shaped like `colour_samples`. One band of a valid pixel may equal `nodata_value` too."""
        is_invalid = None if self.nodata_value is None else self.colour_samples == self.nodata_value
        if self.nodata is None:
            return is_invalid
        in_nodata_pixel = np.broadcast_to(self.nodata.T, self.colour_samples.T.shape).T
        return in_nodata_pixel if is_invalid is None else is_invalid | in_nodata_pixel

    def compute_sample_stats(self) -> SampleStats | None:
        """None unless the image `is_16_bit`."""
        return (
            SampleStats.from_samples(self.colour_samples, self._find_invalid_samples())
            if self.is_16_bit
            else None
        )

    def decode(self, value_range: ValueRange | None, path: object) -> DecodedImage:
        """Return the result of `to_rgb` together with the nodata mask."""
        return DecodedImage(self.to_rgb(value_range, path), self.nodata)

    def _scale_16_bit_samples(self, value_range: ValueRange, path: object) -> Pixels:
        if not value_range.bit_depth:
            return value_range.scale_samples(self.samples)
        if value_range == FULL_RANGE or self.colour_samples.max() <= value_range.high:
            return _to_8_bits(self.samples, value_range.high)
        is_invalid = self._find_invalid_samples()
        peak = self.colour_samples.max(initial=0, where=True if is_invalid is None else ~is_invalid)
        if peak > value_range.high:
            raise MediaError(
                path,
                f"holds values up to {peak}, but a bit depth of {value_range.bit_depth} ends at "
                f"{value_range.high}. Set a higher one with ",
                format_option("bit_depth"),
                ", or with bit_depth in a dataset.toml.",
            )
        return value_range.scale_samples(self.samples)

    def to_rgb(self, value_range: ValueRange | None, path: object) -> Pixels:
        """Convert to H×W×3 uint8. 16-bit samples are scaled from `value_range`, by default 0 to 65535.

        `path` names the image in errors.
        """
        if not self.max_value:
            raise DecodeError(
                path,
                f"holds {self.samples.dtype} pixels, which have no fixed range. "
                "Save it with 8 or 16 unsigned bits.",
            )
        if self.palette is not None:
            lut = np.pad(self.palette, ((0, 256), (0, 0)))  # indices beyond the palette are black
            if self.samples.dtype == np.uint8:
                return np.asarray(cv2.applyColorMap(self.colour_samples, lut[:256, None]))
            return lut[self.colour_samples]
        if self.is_16_bit:
            pixels = self._scale_16_bit_samples(value_range or FULL_RANGE, path)
        else:
            pixels = _to_8_bits(self.samples, self.max_value)
        if self.white_is_zero:
            pixels = ~pixels
        if pixels.shape[2:] == (4,):
            pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB))
        elif pixels.shape[2:] != (3,):
            pixels = np.asarray(cv2.cvtColor(np.atleast_3d(pixels)[..., 0], cv2.COLOR_GRAY2RGB))
        if self.premultiplied:
            alpha = _to_8_bits(self.samples[..., -1:], self.max_value)
            straight = np.minimum(pixels * np.uint16(255) // np.maximum(alpha, 1), 255)
            pixels = (straight * (alpha > 0)).astype(np.uint8)
        return np.ascontiguousarray(pixels)


class ImageReader(Protocol):
    """An open image file. Its pixels are decoded only by `read`."""

    format: str
    size: tuple[int, int]
    """Width and height before the EXIF orientation is applied."""
    page_count: int
    info: Mapping[Any, Any]
    """Format-specific metadata, such as a PNG's text chunks."""

    def read_orientation(self) -> int:
        """Read the EXIF orientation: 1 is the identity, and 5 to 8 swap height and width."""

    def may_be_16_bit(self) -> bool: ...

    def may_have_nodata(self) -> bool: ...

    def is_lossless(self) -> bool:
        """Whether the compression preserves the sample values exactly."""

    def read(self, page: int) -> Raster: ...


def _to_8_bits(samples: NDArray[Any], max_value: int) -> Pixels:
    if max_value >= 255 and not max_value & (max_value + 1):
        shift = max_value.bit_length() - 8
        return (samples >> shift if shift else samples).astype(np.uint8, copy=False)
    return np.rint(np.linspace(0, 255, max_value + 1)).astype(np.uint8).take(samples, mode="clip")


def iter_row_strips(height: int, width: int) -> Iterator[slice]:
    """Yield row ranges of about `LARGE_IMAGE_PIXELS`, to process a large image without a full copy."""
    step = max(1, LARGE_IMAGE_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def parse_orientation(tag: object) -> int:
    return int(tag) if isinstance(tag, int) and 1 <= tag <= 8 else 1


def apply_exif_orientation(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate and flip H×W or H×W×C `samples` as the EXIF `orientation` prescribes."""
    samples = samples.swapaxes(0, 1) if orientation > 4 else samples
    rows, columns = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(samples[::rows, ::columns])


def validate_image_size(size: tuple[int, int], path: object, max_pixels: int | None = None) -> None:
    limit = min(max_pixels or MAX_DECODED_PIXELS, MAX_DECODED_PIXELS)
    if size[0] * size[1] > limit:
        raise SizeLimitError(
            path,
            f"is too large: the limit is {limit / 10**6:g} megapixels, and it has "
            f"{size[0]}×{size[1]} pixels. Downsample it or split it into tiles.",
        )
