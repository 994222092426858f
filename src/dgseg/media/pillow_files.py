"""Decoding all formats except TIFF. Pillow reads the headers, and the pixels unless it would alter them."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from dgseg.media.png_chunks import validate_data_size, validate_frame_count
from dgseg.media.raster import Pixels, Raster, apply_exif_orientation, iter_row_strips, parse_orientation
from dgseg.media.sizing import LARGE_IMAGE_PIXELS
from dgseg.media.value_range import MAX_16_BIT

# `Image.open` would apply Pillow's size limit, which belongs to the host program, to every format. It would
# also count the previews and depth maps in a phone's JPEG as additional frames.
_READER_BY_MAGIC: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"II|MM": TiffImageFile,
    rb"BM": BmpImageFile,
    rb"P[1-6]\s": PpmImageFile,
    rb"....ftyp(avif|avis|mif1|msf1)": AvifImageFile,
}
_PNG_METADATA_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_JPEG_PIXELS_PER_BYTE = 512
"""Huffman coding spends at least one bit on each 8×8 block."""


def read_magic_bytes(file: BinaryIO) -> bytes:
    file.seek(0)
    header = file.read(32)
    file.seek(0)
    return header


def open_with_pillow(file: BinaryIO) -> ImageFile.ImageFile:
    header = read_magic_bytes(file)
    for magic, reader in _READER_BY_MAGIC.items():
        if re.match(magic, header, re.DOTALL):
            return reader(file)
    raise ValueError("it is not a JPEG, PNG, WebP, AVIF, TIFF, BMP or PPM file")


def pillow_to_raster(image: Image.Image) -> Raster:
    """Apply the EXIF orientation, and convert colour spaces other than grey, RGB and palette to RGB."""
    image.load()  # this applies a TIFF's orientation
    is_pgm = image.format == "PPM" and image.mode == "I"
    if _get_exif_orientation(image) > 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("P", "PA"):
        palette = np.array(image.getpalette() or [], np.uint8).reshape(-1, 3)
        return Raster(np.asarray(image), palette=palette, opacities=_read_opacities(image))
    colour_key = image.info.get("transparency")
    if image.mode == "1":
        return Raster(np.asarray(image).astype(np.uint8), 1, nodata_value=colour_key and 1)
    if image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGB")
    if image.mode == "RGB" and image.height * image.width > LARGE_IMAGE_PIXELS:  # asarray copies twice
        samples = np.empty((image.height, image.width, 3), np.uint8)
        for rows in iter_row_strips(image.height, image.width):
            samples[rows] = np.asarray(image.crop((0, rows.start, image.width, rows.stop)))
    else:
        samples = np.asarray(image, np.uint16 if is_pgm else None)
    return replace(
        Raster.from_samples(samples), nodata_value=colour_key if samples.shape[2:] in ((), (3,)) else None
    )


def _has_transparency(image: Image.Image) -> bool:
    """Pillow's property fails for a palette PNG without a PLTE chunk."""
    return (image.mode != "P" or image.palette is not None) and image.has_transparency_data


def _read_opacities(image: Image.Image) -> Pixels | None:
    """The alpha of each palette entry, or None if the palette is opaque."""
    if not _has_transparency(image):
        return None
    swatch = image.crop((0, 0, 1, 1))  # a copy, since `apply_transparency` works in place
    swatch.apply_transparency()
    return np.array(swatch.getpalette("RGBA") or [], np.uint8)[3::4]


def _get_exif_orientation(image: Image.Image) -> int:
    return parse_orientation(image.getexif().get(ExifTags.Base.Orientation))


class PillowFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, header, self._image = file, read_magic_bytes(file), open_with_pillow(file)
        self.format, self.size = str(self._image.format), self._image.size
        self.page_count: int = getattr(self._image, "n_frames", 1)
        self.info: Mapping[Any, Any] = self._image.info
        self._max_value = 255
        if self.format == "PNG":
            self._max_value = 2 ** header[24] - 1
            if self.page_count > 1:
                validate_frame_count(
                    self._read_bytes(), self.page_count - bool(self.info.get("default_image"))
                )
        elif self.format == "JPEG":
            pixel_count, byte_count = self.size[0] * self.size[1], file.seek(0, io.SEEK_END)
            if pixel_count > _MAX_JPEG_PIXELS_PER_BYTE * byte_count:  # libjpeg would fill the rest with grey
                raise ValueError(f"it declares {self.size[0]}×{self.size[1]} pixels in {byte_count} bytes")
        elif self.format == "PPM" and self._image.mode != "1":
            arguments = self._image.tile[0].args
            default_max_value = 255 if arguments == self._image.mode else MAX_16_BIT
            self._max_value = arguments[-1] if isinstance(arguments, tuple) else default_max_value

    def read_orientation(self) -> int:
        # Pillow decodes all of a PNG to find the metadata that may follow its pixels.
        if self.format == "PNG" and self._image.tile:
            content = self._read_bytes()
            if not any(marker in content for marker in _PNG_METADATA_MARKERS):
                return 1
        return _get_exif_orientation(self._image)

    def may_be_16_bit(self) -> bool:
        return self._max_value == MAX_16_BIT

    def may_have_nodata(self) -> bool:
        return _has_transparency(self._image)

    def is_lossless(self) -> bool:
        if self.format != "WEBP":
            return self.format in ("PNG", "BMP", "PPM")
        content, offset = self._read_bytes(), 12
        while content[offset : offset + 4] not in (b"VP8 ", b"VP8L", b""):
            length = int.from_bytes(content[offset + 4 : offset + 8], "little")
            offset += 8 + length + length % 2
        return content[offset : offset + 4] == b"VP8L"

    def read(self, page: int) -> Raster:
        image = self._image
        if self.format == "PPM" and image.mode != "1":  # Pillow rescales its values, one at a time
            return self._decode_netpbm()
        if self.format == "BMP" and image.mode in ("1", "L"):  # Pillow infers their depth from the palette
            samples = self._decode_with_opencv(cv2.IMREAD_GRAYSCALE)
            return Raster(samples // 255, 1) if image.mode == "1" else Raster(samples)
        if self.may_be_16_bit() and image.mode in ("RGB", "RGBA"):  # Pillow keeps only the high bytes
            if self.page_count > 1:
                raise ValueError("it is an animation with 16-bit colours")
            bgra = self._decode_with_opencv(cv2.IMREAD_UNCHANGED)
            return Raster.from_samples(
                apply_exif_orientation(bgra[..., [2, 1, 0, 3][: bgra.shape[2]]], self.read_orientation())
            )
        image.seek(page)
        raster = pillow_to_raster(image)
        if self.format == "PNG" and page == 0 and not self._has_content_in_last_row(raster):
            validate_data_size(self._read_bytes())
        if self._max_value < 255 and image.mode == "L":  # Pillow stretches 2 and 4 bits to 8
            step, colour_key = 255 // self._max_value, image.info.get("transparency")
            return Raster(
                raster.samples // step, self._max_value, nodata_value=colour_key and colour_key // step
            )
        return raster

    def _has_content_in_last_row(self, raster: Raster) -> bool:
        """Whether the decoder reached the last row, which makes `validate_data_size` unnecessary."""
        return (
            not self.info.get("interlace") and self.read_orientation() == 1 and bool(raster.samples[-1].any())
        )

    def _read_bytes(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def _decode_with_opencv(self, flags: int) -> Any:
        pixels = cv2.imdecode(
            np.frombuffer(self._read_bytes(), np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION
        )
        if pixels is None:
            raise ValueError("its pixel data is corrupt")
        return pixels

    def _decode_netpbm(self) -> Raster:
        content, tile = self._read_bytes(), self._image.tile[0]
        shape = (*self.size[::-1], *([3] if self._image.mode == "RGB" else []))
        sample_count, dtype = int(np.prod(shape)), np.dtype(">u2" if self._max_value > 255 else "u1")
        if tile.codec_name == "ppm_plain":
            samples = np.fromstring(re.sub(rb"#.*", b"", content[tile.offset :]), np.int64, sep=" ")[
                :sample_count
            ]
        else:
            samples = np.frombuffer(content, dtype, sample_count, tile.offset)
            if re.match(rb"\s*P[1-6]\s", content[tile.offset + samples.nbytes :]):
                raise ValueError("it holds several concatenated images")
        if samples.size < sample_count or not 0 <= samples.min() <= samples.max() <= self._max_value:
            raise ValueError("its samples do not match the count or maximum in its header")
        return Raster(samples.astype(dtype.newbyteorder("=")).reshape(shape), self._max_value)
