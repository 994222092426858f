"""Decoding an image file's bytes."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from dgseg.media.errors import DecodeError, SizeLimitError
from dgseg.media.images import decode_raster, read_raster

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def encode_tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif", "bmp", "ppm"])
def test_decode_raster_equals_read_raster(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"image.{suffix}"
    exif[274] = 6
    Image.fromarray(RGB).save(path, exif=exif)
    assert np.array_equal(decode_raster(path.read_bytes(), "It", 600).samples, read_raster(path).samples)
    with pytest.raises(SizeLimitError, match=r"^It is too large: the limit is 0\.000599 megapixels"):
        decode_raster(path.read_bytes(), "It", 599)
    with pytest.raises(DecodeError, match=r"^It cannot be read"):
        decode_raster(path.read_bytes()[:60], "It", 600)


def test_decode_raster_limits_tile_size_and_rejects_stack():
    with pytest.raises(SizeLimitError, match="64×64"):
        decode_raster(encode_tiff(RGB, tile=(64, 64)), "It", 600)
    with pytest.raises(DecodeError, match="stack of 2 pages"):
        decode_raster(encode_tiff(np.stack([RGB, RGB])), "It", 600)


def test_decoding_opens_no_file_that_ome_metadata_names(tmp_path, monkeypatch):
    (tmp_path / "other.tif").write_bytes(encode_tiff(RGB[..., 1]))
    description = """<?xml version="1.0"?><OME UUID="a"><!-- "truncated": true --><Image><Pixels
        DimensionOrder="XYZCT" Type="uint8" SizeX="30" SizeY="20" SizeZ="1" SizeC="1" SizeT="1">
        <TiffData><UUID FileName="other.tif">b</UUID></TiffData></Pixels></Image></OME>"""
    content = encode_tiff(RGB[..., 0], description=description, metadata=None)
    (path := tmp_path / "image.tif").write_bytes(content)
    sources, open_handle = [], tifffile.FileHandle.__init__

    def record_source(handle, source, *args, **kwargs):
        sources.append(source)
        open_handle(handle, source, *args, **kwargs)

    monkeypatch.setattr(tifffile.FileHandle, "__init__", record_source)
    assert np.array_equal(decode_raster(content, "It", 600).colour_samples, RGB[..., 0])
    assert np.array_equal(read_raster(path).colour_samples, RGB[..., 0])
    assert "other.tif" not in str(sources)
    with tifffile.TiffFile(path) as tiff:
        assert tiff.series[0] and "other.tif" in str(sources)
