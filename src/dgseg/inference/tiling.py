"""The input size and tile grid of an image."""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from dgseg.inference.settings import InferenceOptions
from dgseg.media.sizing import Size, TilingRule
from dgseg.models.settings import EncoderLayout

_MAX_TOKEN_COUNT = 12_288
"""A ViT's attention is quadratic in the token count. The papers' largest images have 12,100 tokens."""
_WINDOW_PATCHES = 40
_MAX_UNTILED_PIXELS = 2**22
"""Encoders other than ViTs need about 1.5 GB for this many pixels."""
_WINDOW_PIXELS = 1024
_PYRAMID_STRIDE = 32


def get_max_untiled_pixels(encoder: EncoderLayout) -> int:
    """A larger image is tiled even without a window."""
    if encoder.patch_size:
        return min(_MAX_UNTILED_PIXELS, _MAX_TOKEN_COUNT * encoder.patch_size**2)
    return _MAX_UNTILED_PIXELS


class TileGrid(NamedTuple):
    tops: list[int]
    lefts: list[int]
    size: Size
    """The size of one tile."""
    blend: bool = False

    @property
    def windows(self) -> list[tuple[slice, slice]]:
        height, width = self.size
        return [
            (slice(top, top + height), slice(left, left + width))
            for top, left in product(self.tops, self.lefts)
        ]


@dataclass(frozen=True)
class Tiling:
    options: InferenceOptions
    encoder: EncoderLayout
    fixed_size: Size | None = None
    """The input size, if the network accepts only one."""

    def compute_input_size(self, size: Size, scale: float) -> Size:
        """The resized size of an image. It is `fixed_size` if set, or at least that with a window."""
        if not self.fixed_size:
            return self.options.compute_size(*size, scale)
        height, width = self.options.compute_size(*size, scale) if self.options.window else self.fixed_size
        return max(height, self.fixed_size[0]), max(width, self.fixed_size[1])

    def is_tiling_forced(self, size: Size) -> bool:
        """Whether an image of this `size` is tiled although no window is set."""
        resized = self.compute_input_size(size, max(self.options.scales))
        return not self.options.window and self.compute_tile_grid(resized).size != resized

    def compute_tile_grid(self, size: Size) -> TileGrid:
        """The tiles of a resized image. Without a window, there is one unless it exceeds the limit."""
        options, patch_size = self.options, self.encoder.patch_size
        rule: TilingRule = options
        if not options.window:
            if self.fixed_size or math.prod(size) <= get_max_untiled_pixels(self.encoder):
                return TileGrid([0], [0], size)
            rule = TilingRule().with_window(_WINDOW_PATCHES * patch_size if patch_size else _WINDOW_PIXELS)
        multiple = rule.window if self.fixed_size else patch_size or _PYRAMID_STRIDE
        (tops, height), (lefts, width) = (
            _layout_tiles_evenly(side, rule, multiple)
            if options.blend
            else _layout_tiles_by_stride(side, rule)
            for side in size
        )
        return TileGrid(tops, lefts, (height, width), options.blend)


def _layout_tiles_by_stride(side: int, rule: TilingRule) -> tuple[list[int], int]:
    """The starts and the length of tiles along one side. The last is moved back to fit; none is padded."""
    starts = [*range(0, side - rule.window, rule.effective_stride), max(side - rule.window, 0)]
    return starts, min(side, rule.window)


def _layout_tiles_evenly(side: int, rule: TilingRule, multiple: int) -> tuple[list[int], int]:
    """Like `_layout_tiles_by_stride`, with the same count and at least the same overlap, but evenly spaced.

    The length is the smallest sufficient multiple of `multiple`, capped by the window and by `side`.
    """
    count, overlap = len(_layout_tiles_by_stride(side, rule)[0]), rule.window - rule.effective_stride
    min_length = math.ceil((side + (count - 1) * overlap) / count)
    length = min(multiple * math.ceil(min_length / multiple), rule.window, side)
    return [index * (side - length) // max(count - 1, 1) for index in range(count)], length
