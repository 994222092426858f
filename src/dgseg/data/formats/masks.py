"""Label files that are images: grey, palette, 16-bit and colour masks, or one channel of a mask."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.dataset import FilePair, LabelReader, NoteCallback
from dgseg.data.label_map import LabelValue
from dgseg.data.palettes import PaletteUsage, resolve_palette_values
from dgseg.data.rle import compute_row_runs
from dgseg.errors import DgsegError
from dgseg.media.images import Pixels, open_image, read_page
from dgseg.media.raster import Raster

Channel = Literal["red", "green", "blue"]
MaskCoding = Literal["values", "colours", Channel]

_CHANNEL_INDICES = {"red": 0, "green": 1, "blue": 2}
_MAX_LABEL_VALUE_COUNT = 2**16


@dataclass(frozen=True)
class MaskReader(LabelReader):
    coding: MaskCoding = "values"
    colour_mask_hint: str = (
        'In a dataset.toml, set format = "colours", or set channel to the one with the values.'
    )
    """The hint in the error for a colour mask, if `coding` is "values"."""

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        return self.read_with_palette(pair, note)[0]

    def read_with_palette(self, pair: FilePair, note: NoteCallback) -> tuple[Pixels, PaletteUsage]:
        return self.read_file_with_palette(pair.label_path)

    def read_file_with_palette(self, path: Path) -> tuple[Pixels, PaletteUsage]:
        """Return H×W class indices, and the palette usage for a `PaletteValidator`."""
        raster = _read_raster(path, self.coding)
        values = self._extract_values(raster, path)
        run_values, _, run_lengths = compute_row_runs(values)
        unique_values, unique_indices = np.unique(run_values, return_inverse=True)
        if len(unique_values) > _MAX_LABEL_VALUE_COUNT:
            raise DgsegError(
                f"{path} contains {len(unique_values)} distinct values, but a mask has at most "
                f"{_MAX_LABEL_VALUE_COUNT}. Replace it with a mask."
            )
        label_values, palette = unique_values.tolist(), PaletteUsage()
        if self.coding == "values":
            label_values, palette = resolve_palette_values(raster, label_values, self.label_map, path)
        elif self.coding == "colours":
            label_values = [(packed >> 16, packed >> 8 & 255, packed & 255) for packed in label_values]
        class_indices = np.array(self.map_to_classes(label_values, path), np.uint8)
        if values.dtype == np.uint8:
            lut = np.zeros(256, np.uint8)
            lut[unique_values] = class_indices
            return np.asarray(cv2.LUT(values, lut)), palette
        return np.repeat(class_indices[unique_indices], run_lengths).reshape(values.shape), palette

    def map_to_classes(self, values: list[LabelValue], path: Path) -> list[int]:
        return self.label_map.map_values(values, path)

    def _extract_values(self, raster: Raster, path: Path) -> NDArray[Any]:
        """Return H×W integers. A colour is packed as 0xRRGGBB."""
        pixels = raster.colour_samples
        if self.coding == "colours":
            if pixels.dtype != np.uint8:
                raise DgsegError(f"{path} has more than 8 bits per channel. Save colour masks with 8 bits.")
            channels = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))
            return (
                channels[..., 0].astype(np.int32) << 16
                | channels[..., 1].astype(np.int32) << 8
                | channels[..., 2]
            )
        if pixels.ndim == 2:
            return pixels
        if self.coding == "values" and (pixels != pixels[..., :1]).any():
            raise DgsegError(f"{path} contains colours, not class indices. ", self.colour_mask_hint)
        return pixels[..., _CHANNEL_INDICES.get(self.coding, 0)]


def read_mask(path: Path) -> NDArray[Any]:
    """Return a mask's raw H×W or H×W×3 integers, with its EXIF orientation but not its palette applied."""
    return _read_raster(path, "values").colour_samples


def _read_raster(path: Path, coding: MaskCoding) -> Raster:
    """Decode a lossless mask. Unless `coding` is "values", palette indices are converted to colours."""
    with open_image(path) as image:
        if not image.is_lossless():
            raise DgsegError(
                f"{path} may be compressed or converted with loss, which changes labels. Export masks as PNG."
            )
        raster = read_page(image, path)
    if raster.samples.dtype.kind not in "ui":
        raise DgsegError(f"{path} has {raster.samples.dtype} pixels. Save it as a grey, palette or RGB PNG.")
    alpha = raster.alpha
    if raster.opacities is not None and coding == "colours":
        alpha = np.append(raster.opacities, 255).astype(np.uint8).take(raster.colour_samples, mode="clip")
    if image.format == "WEBP" and coding != "colours" and alpha is not None and not alpha.all():
        raise DgsegError(f"{path} has transparent pixels, whose values WebP may lose. Export masks as PNG.")
    if coding != "values" and (
        raster.palette is not None or raster.white_is_zero or 0 < raster.max_value < 16
    ):
        raster = Raster(raster.to_rgb(None, path))
    if coding == "colours" and alpha is not None and alpha.any():
        # Transparent pixels count as black, regardless of their stored colour.
        return replace(raster, samples=np.atleast_3d(raster.colour_samples) * (alpha > 0)[..., None])
    return raster
