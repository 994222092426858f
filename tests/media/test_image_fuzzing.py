"""Seeded fuzzing of the image and mask readers. `fuzzing.py` describes how to lengthen it."""

import io
import re
import struct
import zlib
from contextlib import suppress
from functools import partial

import cv2
import numpy as np
import pytest
import tifffile
from fuzzing import run_fuzz_loop
from PIL import Image

from dgseg.data.formats.masks import MaskReader
from dgseg.data.label_map import LabelMap
from dgseg.errors import DgsegError
from dgseg.media import images, raster

ITERATIONS_PER_FILE = 40
MAX_PIXEL_COUNT = 2**20
"""Replaces the readers' limit, so that a declared size within the limit is cheap to decode."""
BOUNDARY_VALUES = (0, 1, 2, 3, 4, 5, 8, 16, 32, 255, 256, 1000, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**32 - 1)


def encode_tiff(*pages, file_options=None):
    with tifffile.TiffWriter(file := io.BytesIO(), **file_options or {}) as writer:
        for samples, options in pages:
            writer.write(samples, **options)
    return file.getvalue()


def build_corpus():
    rgb = np.random.default_rng(0).integers(0, 4, (20, 24, 3), dtype=np.uint8)
    grey, rgb_16_bit, pillow_image = rgb[..., 0].copy(), rgb * np.uint16(1000), Image.fromarray(rgb)
    planes = rgb_16_bit.transpose(2, 0, 1)
    (exif := Image.Exif())[0x0112] = 6
    animation = {"save_all": True, "append_images": [Image.fromarray(~rgb), pillow_image]}
    corpus = {
        "rgb.png": images.encode_image(pillow_image, "PNG", exif=exif),
        "grey.png": images.encode_image(grey, "PNG", transparency=1),
        "palette.png": images.encode_image(pillow_image.quantize(4), "PNG", transparency=b"\0\x80"),
        "16-bit.png": cv2.imencode(".png", np.dstack([rgb_16_bit, rgb_16_bit[..., 0]]))[1].tobytes(),
        "animated.png": images.encode_image(pillow_image, "PNG", **animation),
        "baseline.jpg": images.encode_image(pillow_image, "JPEG", exif=exif),
        "progressive.jpg": images.encode_image(pillow_image.convert("CMYK"), "JPEG", progressive=True),
        "lossless.webp": images.encode_image(pillow_image.convert("RGBA"), "WEBP", lossless=True, exif=exif),
        "animated.webp": images.encode_image(pillow_image, "WEBP", **animation),
        "single.avif": images.encode_image(pillow_image, "AVIF", exif=exif, speed=10),
        "animated.avif": images.encode_image(pillow_image, "AVIF", speed=10, **animation),
        "palette.bmp": images.encode_image(pillow_image.quantize(4), "BMP"),
        "grey.bmp": images.encode_image(grey, "BMP"),
        "binary.ppm": images.encode_image(pillow_image, "PPM"),
        "plain.pgm": b"P2\n3 2\n1000\n0 1 2 # comment\n3 4 1000\n",
        "plain.pbm": b"P1\n3 2\n0 1 0\n1 1 0\n",
        "lab.tif": encode_tiff((rgb, {"photometric": "cielab"})),
        "jpeg.tif": encode_tiff((rgb, {"compression": "jpeg", "tile": (16, 16)})),
        "lzw.tif": encode_tiff((rgb_16_bit, {"compression": "lzw", "predictor": True, "rowsperstrip": 8})),
        "palette.tif": images.encode_image(pillow_image.quantize(4), "TIFF", compression="packbits"),
        "cmyk.tif": images.encode_image(pillow_image.convert("CMYK"), "TIFF"),
        "alpha.tif": encode_tiff((np.dstack([rgb, grey]), {"extrasamples": ["assocalpha"]})),
        "planar.tif": encode_tiff(
            (planes, {"photometric": "rgb", "compression": "zstd", "tile": (16, 16)}),
            file_options={"bigtiff": True, "byteorder": ">"},
        ),
        "nodata.tif": encode_tiff(
            (rgb_16_bit, {"compression": "zlib", "extratags": [(42113, "s", 0, "0")]}),
            (grey > 0, {"subfiletype": 4, "photometric": "mask"}),
            (rgb_16_bit[::2, ::2], {"subfiletype": 1}),
        ),
    }
    hyperstack = np.stack([planes, planes]), {"photometric": "minisblack", "metadata": {"axes": "ZCYX"}}
    corpus["imagej.tif"] = encode_tiff(hyperstack, file_options={"imagej": True})
    corpus["shaped.tif"] = encode_tiff(hyperstack)
    ome = encode_tiff(hyperstack, file_options={"ome": True})
    corpus["ome.tif"] = re.sub(rb"(?<=urn:uuid:)[\w-]{36}", b"0" * 36, ome)
    return corpus


def repair_png_checksums(content):
    offset = 8
    while offset + 12 <= len(content):
        end = offset + 8 + int.from_bytes(content[offset : offset + 4])
        if end + 4 > len(content):
            break
        struct.pack_into(">I", content, end, zlib.crc32(content[offset + 4 : end]))
        offset = end + 4


def write_mutation(path, original, rng):
    content = bytearray(original)
    for _ in range(rng.choice([1, 1, 2, 4])):
        offset = rng.randrange(min(len(content), rng.choice([48, 300, len(content)])))
        match rng.choice(["bit", "byte", "integer", "integer", "decimal", "delete", "repeat", "truncate"]):
            case "bit":
                content[offset] ^= 1 << rng.randrange(8)
            case "byte":
                content[offset] = rng.randrange(rng.choice([18, 256]))
            case "integer":
                size = rng.choice([2, 4])
                value = rng.choice(BOUNDARY_VALUES) % 256**size
                offset -= offset % rng.choice([1, 2, 2])
                content[offset : offset + size] = value.to_bytes(size, rng.choice(["little", "big"]))
            case "decimal" if numbers := list(re.finditer(rb'(?<=[="\s])\d+', content)):
                start, end = rng.choice(numbers).span()
                content[start:end] = b"%d" % rng.choice(BOUNDARY_VALUES)
            case "delete":
                del content[offset + 1 : offset + rng.randrange(2, 16)]
            case "repeat":
                content[offset:offset] = content[offset : offset + rng.randrange(1, 64)]
            case "truncate":
                del content[offset + 1 :]
    if content.startswith(b"\x89PNG"):
        repair_png_checksums(content)
    path.write_bytes(content)


def read_with_all_readers(path):
    """Raise `DgsegError` if the file is unreadable as an image. No reader may raise anything else."""
    label_map = LabelMap.from_class_order("indices", list("abcd"), "")
    mask_readers = [MaskReader(label_map, coding).read_file_with_palette for coding in ("values", "colours")]
    for reader in (images.read_image_size, images.read_nodata, *mask_readers):
        with suppress(DgsegError):
            reader(path)
    value_range, errors = images.resolve_file_value_range([path]), []
    for page in range(images.count_pages(path)):  # `predict` also continues after an unreadable page
        try:
            rgb, nodata, _ = images.read_raster(path, page).decode(value_range, path)
        except DgsegError as error:
            errors.append(error)
        else:
            assert rgb.dtype == np.uint8 and rgb.shape[2:] == (3,) and rgb.size
            assert nodata is None or nodata.shape == rgb.shape[:2]
    if errors:
        raise errors[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_readers_decode_or_reject_mutated_files(tmp_path, monkeypatch, subtests):
    monkeypatch.setattr(raster, "MAX_DECODED_PIXELS", MAX_PIXEL_COUNT)
    for name, content in build_corpus().items():
        (path := tmp_path / name).write_bytes(content)
        with subtests.test(name):
            run_fuzz_loop(
                name,
                ITERATIONS_PER_FILE,
                partial(write_mutation, path, content),
                partial(read_with_all_readers, path),
            )
