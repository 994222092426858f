"""Drawing the class names and colours into the corner of an overlay."""

import math
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import compress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dgseg.data.classes import Colour
from dgseg.media.raster import Pixels

_MIN_FONT_SIZE = 10
_MAX_NAME_LENGTH = 32
_MAX_AREA_FRACTION = 0.15
"""A legend that would cover more of the image, even in the smallest font, is omitted."""
_OPACITY = 0.8

_Entries = tuple[tuple[str, Colour], ...]


class Legend:
    def __init__(self, classes: Sequence[str], colours: Sequence[Colour]) -> None:
        self._entries = tuple(zip(map(_shorten_name, classes), colours, strict=True))

    def draw_on_image(self, overlay: Image.Image, mask: Pixels) -> None:
        """Draw the classes that occur in the H×W `mask` into the bottom left of `overlay`, in place."""
        if panel := self._render_present_classes(mask):
            overlay.paste(panel, (0, overlay.height - panel.height), panel)

    def draw_on_frame(self, overlay: Pixels, mask: Pixels) -> None:
        """`draw_on_image` for an H×W×3 video frame. All classes are listed if they fit, to avoid flicker."""
        if panel := _render_fitting_panel(self._entries, *mask.shape) or self._render_present_classes(mask):
            corner = Image.fromarray(overlay[-panel.height :, : panel.width])
            corner.paste(panel, (0, 0), panel)
            overlay[-panel.height :, : panel.width] = np.asarray(corner)

    def _render_present_classes(self, mask: Pixels) -> Image.Image | None:
        pixel_counts = cv2.calcHist([mask], [0], None, [256], [0, 256]).ravel()
        return _render_fitting_panel(tuple(compress(self._entries, pixel_counts)), *mask.shape)


def _shorten_name(name: str) -> str:
    line = " ".join(name.split())
    return line if len(line) <= _MAX_NAME_LENGTH else line[: _MAX_NAME_LENGTH - 1] + "…"


@lru_cache(maxsize=16)
def _render_fitting_panel(entries: _Entries, height: int, width: int) -> Image.Image | None:
    """The RGBA legend for an image of this size, or None if there is no room for it."""
    font_size = max(_MIN_FONT_SIZE, round(math.sqrt(height * width) / 60))
    while entries and font_size >= _MIN_FONT_SIZE:
        panel = _render_panel(entries, font_size, height // 2)
        if panel.width <= width and panel.width * panel.height <= _MAX_AREA_FRACTION * height * width:
            return panel if panel.height <= height else None
        font_size = font_size * 7 // 8
    return None


def _render_panel(entries: _Entries, font_size: int, max_height: int) -> Image.Image:
    font, gap, line_height = _load_font(font_size), font_size // 2, font_size * 4 // 3
    column_count = math.ceil(len(entries) / max(1, (max_height - gap) // line_height))
    row_count = math.ceil(len(entries) / column_count)
    columns = [entries[start : start + row_count] for start in range(0, len(entries), row_count)]
    widths = [
        font_size + 2 * gap + math.ceil(max(font.getlength(name) for name, _ in column)) for column in columns
    ]
    size = gap + sum(widths), row_count * line_height + gap
    panel = Image.new("RGBA", size, (0, 0, 0, round(255 * _OPACITY)))
    draw, left = ImageDraw.Draw(panel), gap
    for column, column_width in zip(columns, widths, strict=True):
        for row, (name, colour) in enumerate(column):
            top = gap // 2 + row * line_height + (line_height - font_size) // 2
            draw.rectangle((left, top, left + font_size - 1, top + font_size - 1), tuple(colour), "silver")
            draw.text((left + font_size + gap, top + font_size // 2), name, "white", font, "lm")
        left += column_width
    return panel


def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Matplotlib's DejaVu Sans covers more scripts than Pillow's font. An inference-only install lacks it."""
    if (spec := find_spec("matplotlib")) and spec.origin:
        path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
        if path.exists():
            return ImageFont.truetype(path, size)
    return ImageFont.load_default(size)
