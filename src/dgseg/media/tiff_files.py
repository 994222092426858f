"""Decoding TIFF files with tifffile. This module is imported when the first one is opened."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from dgseg.media.errors import DecodeError
from dgseg.media.pillow_files import open_with_pillow, pillow_to_raster
from dgseg.media.raster import Raster, apply_exif_orientation, parse_orientation, validate_image_size
from dgseg.media.tiff_channels import group_channels
from dgseg.media.value_range import MAX_16_BIT

_LOSSLESS_PATTERN = re.compile("NONE|CCITT.*|LZW|.*DEFLATE|PACKBITS|LZMA|ZSTD.*|PNG")
_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_XMP_ORIENTATION_PATTERN = re.compile(r'tiff:Orientation(?:="|>)([1-8])')
_GDAL_COLOUR_PATTERN = re.compile(r'sample="([012])" role="colorinterp">(Red|Green|Blue)<')


class _ImageIfds(NamedTuple):
    """The indices of the TIFF directories that make up one page."""

    channels: tuple[int, ...]
    mask: int | None


class TiffFile:
    format = "TIFF"

    def __init__(self, file: BinaryIO, path: Path | str, max_pixels: int | None = None) -> None:
        """`path` is a `str` if it is only the name of a file in memory."""
        self._file, self._path, self._tiff = file, path, tifffile.TiffFile(file)
        self._max_pixels = max_pixels
        if isinstance(path, Path):
            stat = path.stat()
            self._ifds = _index_file(path, stat.st_ino, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns)
        else:
            self._ifds = _index_pages(self._tiff)
        self._first_ifd = self._get_ifd(self._ifds[0].channels[0])
        self.size = (self._first_ifd.imagewidth, self._first_ifd.imagelength)
        self.page_count = len(self._ifds)
        self._mask_path = self._find_external_mask()
        key, _, value = self._first_ifd.description.partition("=")
        self.info: Mapping[Any, Any] = {key: value}
        if self._has_hidden_images():
            raise self._build_hidden_planes_error()

    def read_orientation(self) -> int:
        return _get_ifd_orientation(self._first_ifd)

    def may_be_16_bit(self) -> bool:
        return self.page_count > 1 or self._first_ifd.bitspersample == 16

    def may_have_nodata(self) -> bool:
        has_alpha = self._first_ifd.samplesperpixel > (self._count_colour_bands(self._first_ifd) or 0)
        has_mask = self._ifds[0].mask is not None or self._mask_path is not None
        return has_alpha or has_mask or "GDAL_NODATA" in self._first_ifd.tags

    def is_lossless(self) -> bool:
        name = getattr(self._first_ifd.compression, "name", "")
        return bool(_LOSSLESS_PATTERN.fullmatch(name)) and self._first_ifd.photometric <= PHOTOMETRIC.PALETTE

    def read(self, page: int) -> Raster:
        channel_indices, mask_index = self._ifds[page]
        raster = self._read_channels(channel_indices)
        ifd = self._get_ifd(channel_indices[0])
        validity = self._read_external_mask(self._mask_path) if self._mask_path else None
        if mask_index is not None:
            validity = self._read_samples(self._get_ifd(mask_index))[..., 0]
        if validity is not None:
            raster = replace(raster, validity=apply_exif_orientation(validity, _get_ifd_orientation(ifd)))
        if ifd.photometric == PHOTOMETRIC.SEPARATED:
            return raster
        return replace(raster, nodata_value=_parse_nodata_value(ifd))

    def _find_external_mask(self) -> Path | None:
        """By default, GDAL before 3.9 writes the mask band of NAME.tif to the TIFF NAME.tif.msk."""
        if isinstance(self._path, str) or self.page_count > 1 or self._ifds[0].mask is not None:
            return None
        if not (mask_path := Path(f"{self._path}.msk")).is_file():
            return None
        with tifffile.TiffFile(mask_path) as tiff:
            if tiff.pages.first.shape != self.size[::-1]:
                raise DecodeError(
                    self._path,
                    f"has the mask {mask_path.name}, which is not one band of its size. Remove it.",
                )
        return mask_path

    def _read_external_mask(self, path: Path) -> NDArray[Any]:
        """H×W, with 0 for nodata."""
        with tifffile.TiffFile(path) as tiff:
            return np.asarray(tiff.pages.first.asarray(maxworkers=1))

    def _read_channels(self, ifd_indices: tuple[int, ...]) -> Raster:
        """Two or three channels become red, green and blue. A missing blue one is black."""
        if len(ifd_indices) == 1:
            return self._read_ifd(ifd_indices[0])
        ifds = list(map(self._get_ifd, ifd_indices[:4]))
        if len(ifds) > 3 or any(ifd.samplesperpixel > 1 for ifd in ifds):
            raise DecodeError(
                self._path,
                f"has {len(ifd_indices) * ifds[0].samplesperpixel} channels, but dgseg reads "
                "up to 3. Save the channels to use, or declare the planes as Z or T if they are a stack.",
            )
        if len({(ifd.shape, ifd.dtype, ifd.bitspersample) for ifd in ifds}) > 1:
            raise ValueError("its channels differ in size or bit depth")
        channels = list(map(self._read_ifd, ifd_indices))
        planes = [channel.colour_samples for channel in channels]
        return Raster(np.dstack([*planes, np.zeros_like(planes[0])][:3]), channels[0].max_value)

    def _read_samples(self, ifd: Any) -> NDArray[Any]:
        """H×W×C, as stored."""
        planes = ifd.asarray(squeeze=False, maxworkers=1)[:, 0]  # planes × H × W × samples
        return np.asarray(planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0))

    def _read_ifd(self, ifd_index: int) -> Raster:
        ifd = self._get_ifd(ifd_index)
        band_count = self._count_colour_bands(ifd)
        if band_count is None:
            image = open_with_pillow(self._file)
            image.seek(ifd_index)
            return pillow_to_raster(image)
        if not band_count <= ifd.samplesperpixel <= band_count + 1:
            raise self._build_extra_bands_error(ifd)
        samples = apply_exif_orientation(self._read_samples(ifd), _get_ifd_orientation(ifd))
        band_by_colour = {
            colour: int(band)
            for band, colour in _GDAL_COLOUR_PATTERN.findall(str(ifd.tags.valueof("GDAL_METADATA")))
        }
        if len(band_by_colour) == band_count == 3:  # satellites often put blue first
            samples[..., :3] = samples[
                ..., [band_by_colour["Red"], band_by_colour["Green"], band_by_colour["Blue"]]
            ]
        raster = Raster.from_samples(
            samples.astype(np.uint8) if samples.dtype in (bool, np.int8) else samples
        )
        if raster.max_value and isinstance(ifd.bitspersample, int):
            raster = replace(raster, max_value=2**ifd.bitspersample - 1)
        if ifd.samplesperpixel > band_count:
            raster = self._apply_alpha_band(raster, ifd)
        if ifd.photometric == PHOTOMETRIC.SEPARATED:
            return _cmyk_to_raster(raster.samples[..., :4])
        palette = None
        if ifd.photometric == PHOTOMETRIC.PALETTE:
            palette = (np.array(ifd.colormap).T >> 8).astype(np.uint8)
        return replace(raster, palette=palette, white_is_zero=ifd.photometric == PHOTOMETRIC.MINISWHITE)

    def _has_hidden_images(self) -> bool:
        """Large stacks may have one header for all their slices, and a camera's first page is a preview."""
        tiff, first_ifd = self._tiff, self._first_ifd
        if first_ifd.is_reduced and first_ifd.subifds:
            return True
        if self.page_count == 1 and (first_ifd.is_stk or '"truncated": true' in first_ifd.description):
            # Without a kind, tifffile would open the files that OME or Micro-Manager metadata names.
            return any(
                series.is_truncated for series in tiff.series(kind="stk" if first_ifd.is_stk else "shaped")
            )
        return (tiff.imagej_metadata or {}).get("images", 1) > sum(len(ifds.channels) for ifds in self._ifds)

    def _get_ifd(self, ifd_index: int) -> Any:
        """An IFD whose declared size is within the limit, and covered by strips or tiles in the file."""
        ifd: Any = self._tiff.pages.get(ifd_index)
        self._validate_size(ifd)
        if ifd.imagedepth > 1 or ifd.tiledepth > 1:
            raise self._build_hidden_planes_error()
        if not (ifd.imagewidth > 0 and ifd.imagelength > 0):
            raise ValueError("it has no pixels")
        segment_ends = list(map(sum, zip(ifd.dataoffsets, ifd.databytecounts, strict=False)))
        if len(segment_ends) < math.prod(ifd.chunked) or max(segment_ends) > self._tiff.filehandle.size:
            raise ValueError(f"it declares {ifd.imagewidth}×{ifd.imagelength} pixels, but is truncated")
        return ifd

    def _validate_size(self, ifd: Any) -> None:
        for size in ((ifd.imagewidth, ifd.imagelength), (ifd.tilewidth, ifd.tilelength)):
            validate_image_size(size, self._path, self._max_pixels)

    def _build_hidden_planes_error(self) -> DecodeError:
        return DecodeError(
            self._path,
            "stores images outside its pages, or is truncated. Save them as pages of a BigTIFF or as "
            "separate files.",
        )

    def _count_colour_bands(self, ifd: Any) -> int | None:
        """Return None for the rare colour spaces that only Pillow converts to RGB."""
        if ifd.photometric in _GREY_PHOTOMETRICS:  # GDAL calls all bands grey, unless they have 8 bits
            return 3 if ifd.samplesperpixel > 2 else 1
        if ifd.photometric == PHOTOMETRIC.YCBCR:
            return 3 if ifd.compression == COMPRESSION.JPEG and ifd.planarconfig == 1 else None
        return {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.SEPARATED: 4}.get(ifd.photometric)

    def _apply_alpha_band(self, raster: Raster, ifd: Any) -> Raster:
        """The last band must be alpha or padding. OpenCV writes alpha without a tag."""
        band, band_type = raster.samples[..., -1], (ifd.extrasamples or [EXTRASAMPLE.UNASSALPHA])[-1]
        if band.min() < band.max():
            # Most writers tag any fourth band as alpha. Real alpha is mostly opaque or transparent.
            is_soft = np.mean((band == 0) | (band == band.max())) < 0.5
            if band_type == EXTRASAMPLE.UNSPECIFIED or (is_soft and ifd.is_geotiff):
                raise self._build_extra_bands_error(ifd)
            if is_soft and band_type != EXTRASAMPLE.ASSOCALPHA:
                note = "The last band is tagged as alpha and ignored, although it looks like image data"
                return replace(raster, samples=raster.samples[..., :-1], note=note)
        if band_type == EXTRASAMPLE.UNSPECIFIED:
            return replace(raster, samples=raster.samples[..., :-1])
        return replace(raster, premultiplied=band_type == EXTRASAMPLE.ASSOCALPHA)

    def _build_extra_bands_error(self, ifd: Any) -> DecodeError:
        return DecodeError(
            self._path,
            f"has {ifd.samplesperpixel} bands, but dgseg reads one or three, with or without "
            "alpha. Save the bands to use, e.g. with 'gdal_translate -b 1 -b 2 -b 3'.",
        )


@lru_cache(maxsize=64)
def _index_file(path: Path, *signature: int) -> tuple[_ImageIfds, ...]:
    """The result is cached by the file's `signature`, since a stack may be opened once for each page."""
    with tifffile.TiffFile(path) as tiff:
        return _index_pages(tiff)


def _index_pages(tiff: tifffile.TiffFile) -> tuple[_ImageIfds, ...]:
    """List the pages, without pyramid levels, thumbnails and masks."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):  # the last readable IFD points to a further one
        raise ValueError("it is truncated")
    image_indices: list[int] = []
    mask_indices: dict[int, int] = {}
    image_size = None
    for index in range(1 if tiff.is_svs else len(tiff.pages)):
        ifd = tiff.pages[index].aspage()
        if not (ifd.is_reduced or ifd.is_mask):
            image_indices.append(index)
            image_size = ifd.imagewidth, ifd.imagelength
        elif ifd.is_mask and (ifd.imagewidth, ifd.imagelength) == image_size and ifd.samplesperpixel == 1:
            mask_indices[image_indices[-1]] = index
    groups = group_channels(tiff, image_indices or [0])
    return tuple(_ImageIfds(channels, mask_indices.get(channels[0])) for channels in groups)


def _parse_nodata_value(ifd: Any) -> int | None:
    """GDAL writes it as text. tifffile's `nodata` is 0 also if the tag is absent or out of range."""
    with suppress(TypeError, ValueError):
        if (value := float(ifd.tags.valueof("GDAL_NODATA"))).is_integer() and 0 <= value <= MAX_16_BIT:
            return int(value)
    return None


def _get_ifd_orientation(ifd: Any) -> int:
    xmp_match = _XMP_ORIENTATION_PATTERN.search(str(ifd.tags.valueof(ExifTags.Base.XMLPacket)))
    return parse_orientation(ifd.tags.valueof(ExifTags.Base.Orientation, xmp_match and int(xmp_match[1])))


def _cmyk_to_raster(cmyk: NDArray[Any]) -> Raster:
    """Convert H×W×4 CMYK samples of 8 or 16 bits to 8-bit RGB."""
    content = (cmyk >> 8 * (cmyk.itemsize - 1)).astype(np.uint8).tobytes()
    return pillow_to_raster(Image.frombytes("CMYK", (cmyk.shape[1], cmyk.shape[0]), content))
