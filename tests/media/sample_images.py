"""Images and helpers for the tests of the image decoders."""

import struct
import zlib

import numpy as np
import tifffile
from PIL import Image, ImageOps
from support import write_file

from dgseg.media.images import (
    resolve_file_value_range,
)
from dgseg.media.value_range import parse_value_range

RGB = np.random.default_rng(0).integers(0, 256, (32, 48, 3), dtype=np.uint8)
GREY = RGB[..., 0].copy()
ALPHA = np.resize(np.uint8([255, 255, 0, 128]), GREY.shape)
LABEL = np.resize(np.uint8([0, 1]), GREY.shape)


def widen_samples(image, bits):
    """Extend 8-bit samples to `bits` bits, with noise in the added low bits."""
    noise = np.random.default_rng(1).integers(0, 2 ** (bits - 8), image.shape, dtype=np.uint16)
    return image.astype(np.uint16) << bits - 8 | noise


def build_range(bit_depth):
    return parse_value_range(bit_depth, None)


def resolve_bit_depth(paths, requested=None, trained=None):
    value_range = resolve_file_value_range(paths, build_range(requested), build_range(trained))
    return value_range and value_range.bit_depth


def broadcast_to_rgb(image):
    return np.broadcast_to(np.atleast_3d(image), RGB.shape)


def read_with_pillow(path):
    with Image.open(path) as image:
        image.load()
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def write_tiff(path, samples, **options):
    tifffile.imwrite(path, samples, **options)
    return path


def write_dataset(root, *images):
    for index, image in enumerate(images):
        write_file(root / f"images/{index}.png", image)
        write_file(root / f"labels/{index}.png", LABEL)
    return write_file(root / "classes.txt", "a\nb\n").parent


def build_png_chunk(chunk_type, content):
    return (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + struct.pack(">I", zlib.crc32(chunk_type + content))
    )
