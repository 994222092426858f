"""The rule that sets the network's input size for an image, in training and at inference."""

import math
import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from dgseg.errors import DgsegError
from dgseg.messages import Message, format_option
from dgseg.settings import Settings

Size = tuple[int, int]
"""Height and width."""

MIN_SIDE = 32
"""The smallest side that every encoder accepts."""
MAX_RESIZE_PIXELS = 100_000_000
LARGE_IMAGE_PIXELS = 2**22
"""Images with more pixels are processed in strips, to limit the peak memory."""

_BOX_PATTERN = re.compile(r"(\d{1,6})[x×](\d{1,6})")
_PERCENT_PATTERN = re.compile(r"(\d{1,3}(?:\.\d+)?) ?%")
_AREA_PATTERN = re.compile(r"(\d{1,6}(?:\.\d+)?|\.\d+) ?mp")


def parse_size(text: str) -> Size:
    """Parse "WIDTHxHEIGHT", such as "1024x512", into (height, width)."""
    match = _BOX_PATTERN.fullmatch(text.lower())
    height, width = (int(match[2]), int(match[1])) if match else (0, 0)
    if min(height, width) < MIN_SIDE or height * width > MAX_RESIZE_PIXELS:
        raise DgsegError(
            format_option("size"),
            f" cannot be '{text}'. Expected WIDTHxHEIGHT, as in 1024x512, with sides of at least {MIN_SIDE} "
            f"and at most {MAX_RESIZE_PIXELS // 10**6} megapixels.",
        )
    return height, width


def format_area(pixel_count: float) -> str:
    return f"{min(max(pixel_count, MIN_SIDE**2), MAX_RESIZE_PIXELS) / 1e6:.4g}MP"


class ResizeRule(Settings):
    size: str = "native"
    """"native", an area such as "0.3MP", a box such as "1024x512", or a percentage of each side: "50%"."""
    antialias: bool = True
    """Downsample by area averaging. False is bilinear sampling, as in the ReVT paper."""

    @field_validator("size")
    @classmethod
    def check_size(cls, size: str) -> str:
        if box := _BOX_PATTERN.fullmatch(size.lower()):
            pixel_count = float(int(box[1]) * int(box[2]))
        elif area := _AREA_PATTERN.fullmatch(size.lower()):
            pixel_count = float(area[1]) * 1e6
        elif percent := _PERCENT_PATTERN.fullmatch(size):
            if not 1 <= float(percent[1]) <= 400:
                raise ValueError("expected between 1% and 400%")
            return size
        elif size == "native":
            return size
        else:
            raise ValueError('expected "native", an area such as "0.3MP", a box such as "1024x512", or "50%"')
        if not MIN_SIDE**2 <= pixel_count <= MAX_RESIZE_PIXELS:
            raise ValueError(
                f"expected between {MIN_SIDE}x{MIN_SIDE} pixels and {MAX_RESIZE_PIXELS // 10**6}MP"
            )
        return size

    @property
    def has_fixed_scale(self) -> bool:
        """Whether the scale factor is independent of the image size."""
        return self.size == "native" or self.size.endswith("%")

    @property
    def box(self) -> list[int]:
        """The short and the long side if `size` is a box, otherwise an empty list."""
        match = _BOX_PATTERN.fullmatch(self.size.lower())
        return sorted(map(int, match.groups())) if match else []

    def compute_scale_factor(self, height: int, width: int) -> float:
        if box := self.box:
            return min(box[1] / max(height, width), box[0] / min(height, width))
        if area := _AREA_PATTERN.fullmatch(self.size.lower()):
            return math.sqrt(float(area[1]) * 1e6 / (height * width))
        return float(percent[1]) / 100 if (percent := _PERCENT_PATTERN.fullmatch(self.size)) else 1.0

    def compute_size(self, height: int, width: int, scale: float = 1.0) -> tuple[int, int]:
        """The height and width after resizing, multiplied by `scale`. The aspect ratio is kept."""
        factor = self.compute_scale_factor(height, width) * scale
        return max(MIN_SIDE, int(height * factor + 0.5)), max(MIN_SIDE, int(width * factor + 0.5))


class TilingRule(ResizeRule):
    """The rule that a model stores: how an image is resized, and how it is then split into tiles."""

    window: int = Field(0, ge=0)
    """The maximum side of a tile. 0 disables tiling."""
    stride: int = Field(0, ge=0)
    """The maximum step between adjacent tiles. 0 means two thirds of `window`."""

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        window, stride = format_option("window"), format_option("stride")
        if 0 < self.window < MIN_SIDE:
            raise ValueError(Message("Expected a ", window, f" of {MIN_SIDE} or more, got {self.window}"))
        if self.stride and not (self.window and self.window // 8 <= self.stride <= self.window):
            values = f" <= window, got window {self.window} and stride {self.stride}"
            raise ValueError(Message("Expected a ", window, " with window / 8 <= ", stride, values))
        return self

    @property
    def effective_stride(self) -> int:
        return self.stride or 2 * self.window // 3

    def with_window(self, window: int) -> Self:
        """Return a copy with this `window` and an overlap of one eighth, which is enough for blending."""
        return self.model_copy(update={"window": window, "stride": window - window // 8})

    def format_size(self, fixed_size: Size | None) -> str:
        """The size as results and exports state it. Without tiling, `fixed_size` takes precedence."""
        return (
            f"stretched to {fixed_size[1]}x{fixed_size[0]}" if fixed_size and not self.window else self.size
        )
