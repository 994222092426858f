"""The range of 16-bit sample values that maps to 8 bits, and the one rule that chooses it."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from dgseg.errors import DgsegError
from dgseg.media.errors import OutOfRangeError
from dgseg.messages import format_option

MAX_16_BIT = 2**16 - 1

_MEASURED_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MIN_LEVEL_COUNT = 64
"""Images that span fewer of the 256 output levels at their bit depth get a narrow range instead."""
_MARGIN_FRACTION = 1 / 8
"""Added to each side of a narrow range, for later images that are a little darker or brighter."""
_MEDIAN_SAMPLE_COUNT = 2**16


class ValueRange(NamedTuple):
    """The samples `low` to `high`, inclusive, map linearly to 0 to 255."""

    low: int
    high: int

    @classmethod
    def from_bit_depth(cls, bit_depth: int) -> Self:
        return cls(0, 2**bit_depth - 1)

    @property
    def bit_depth(self) -> int | None:
        """None for a narrow range, which is any range other than that of 8 to 16 bits."""
        bit_count = self.high.bit_length()
        return bit_count if bit_count >= 8 and self == self.from_bit_depth(bit_count) else None

    def __str__(self) -> str:
        return f"{self.bit_depth} bits" if self.bit_depth else f"values {self.low} to {self.high}"

    def scale_samples(self, samples: NDArray[Any]) -> NDArray[np.uint8]:
        """Map uint16 samples to uint8. Samples outside the range are clipped."""
        levels = (np.arange(MAX_16_BIT + 1) - self.low) * 256 // (self.high - self.low + 1)
        return np.asarray(levels.clip(0, 255).astype(np.uint8)[samples])


FULL_RANGE = ValueRange(0, MAX_16_BIT)
MIN_BIT_DEPTH_RANGE = ValueRange.from_bit_depth(8)
"""As `trained_range`, it makes `resolve_value_range` measure a bit depth and never a narrow range."""


def _validate_bounds(value_range: ValueRange) -> ValueRange:
    if not 0 <= value_range.low < value_range.high <= MAX_16_BIT:
        raise ValueError(f"expected 0 <= low < high <= {MAX_16_BIT}")
    return value_range


ValueRangeSetting = Annotated[ValueRange, AfterValidator(_validate_bounds)]


def parse_value_range(bit_depth: int | None, bounds: Iterable[int] | None) -> ValueRange | None:
    """The range that the options `bit_depth` and `value_range` request, or None if both are unset."""
    if bounds is None:
        if bit_depth is not None and bit_depth not in range(8, 17):
            raise DgsegError(
                format_option("bit_depth"), f" cannot be {bit_depth!r}. Expected a number from 8 to 16."
            )
        return None if bit_depth is None else ValueRange.from_bit_depth(int(bit_depth))
    if bit_depth is not None:
        raise DgsegError(
            format_option("bit_depth"),
            " and ",
            format_option("value_range"),
            " both set the range of 16-bit images. Pass only one.",
        )
    try:
        return _validate_bounds(ValueRange(*map(int, bounds)))
    except (TypeError, ValueError):
        raise DgsegError(
            format_option("value_range"),
            f" cannot be {bounds!r}. Expected two integers, 0 <= low < high <= {MAX_16_BIT}.",
        ) from None


class SampleStats(NamedTuple):
    """Statistics of the valid colour samples of one 16-bit image."""

    peak: int
    low: int
    high: int
    """`low` and `high` follow a 3×3 median filter, which removes a sensor's dead and hot pixels."""
    median: int

    @classmethod
    def from_samples(cls, samples: NDArray[Any], is_invalid: NDArray[np.bool_] | None) -> Self:
        """`samples` is H×W or H×W×3 uint16, and `is_invalid` has the same shape."""
        values = samples.ravel() if is_invalid is None else samples[~is_invalid]
        if not values.size:
            return cls(0, 0, 0, 0)
        median = int(np.median(values[:: values.size // _MEDIAN_SAMPLE_COUNT | 1]))
        filled = samples if is_invalid is None else np.where(is_invalid, np.uint16(median), samples)
        filtered = cv2.medianBlur(np.ascontiguousarray(filled), 3)
        peak, low, high = int(values.max()), int(filtered.min()), int(filtered.max())
        if peak > 255 and _is_widened_from_8_bits(values):
            return cls(MAX_16_BIT, *(FULL_RANGE if low < high else (low, high)), median)
        return cls(peak, low, high, median)


def _is_widened_from_8_bits(values: NDArray[Any]) -> bool:
    """Whether 8-bit values were multiplied by 257 or 256."""
    high_bytes, low_bytes = values >> 8, values & 255
    return np.array_equal(high_bytes, low_bytes) or (not low_bytes.any() and len(np.unique(high_bytes)) >= 8)


def resolve_value_range(
    images: Iterable[tuple[object, SampleStats | None]],
    requested_range: ValueRange | None = None,
    trained_range: ValueRange | None = None,
) -> ValueRange | None:
    """The one range for a set of named images, or None if none of them has 16 bits.

    `requested_range` comes first, then the model's `trained_range`, then the measured range. Images that
    exceed a trained bit depth get a higher bit depth. `images` is consumed only until the result is final.
    """
    result, peak, low, high = None, 0, MAX_16_BIT, 0
    for name, stats in images:
        if stats is None:
            continue
        if requested_range:
            return requested_range
        has_contrast = stats.low < stats.high
        if trained_range and not trained_range.bit_depth:
            if has_contrast and not trained_range.low <= stats.median <= trained_range.high:
                raise OutOfRangeError(
                    name,
                    f"has the median value {stats.median}, but the model's range is {trained_range}, "
                    "so most of the image would be clipped",
                )
            result = trained_range
            continue
        peak = max(peak, stats.peak)
        if has_contrast:
            low, high = min(low, stats.low), max(high, stats.high)
        if trained_range:
            result = trained_range if peak <= trained_range.high else _fit_bit_depth(peak)
        else:
            result = _fit_range(peak, low, high)
        if result == FULL_RANGE and (trained_range or low < high):
            break
    return result


def _fit_bit_depth(peak: int) -> ValueRange:
    return ValueRange.from_bit_depth(next(depth for depth in _MEASURED_BIT_DEPTHS if peak < 2**depth))


def _fit_range(peak: int, low: int, high: int) -> ValueRange:
    """The range of a bit depth, unless the values `low` to `high` would lose their contrast in it."""
    depth_range, span = _fit_bit_depth(peak), high - low
    if span <= 0 or peak < 256 or span * 256 >= _MIN_LEVEL_COUNT * (depth_range.high + 1):
        return depth_range
    width = max(255, round(span * (1 + 2 * _MARGIN_FRACTION)))  # at most one output level per input value
    start = min(max(0, (low + high - width) // 2), MAX_16_BIT - width)
    narrow_range = ValueRange(start, start + width)
    # The range of a bit depth rejects higher values, and hot pixels need to be clipped.
    return ValueRange(0, width + 1) if narrow_range.bit_depth else narrow_range
