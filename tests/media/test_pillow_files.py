"""The formats that Pillow decodes, EXIF orientation, and sample maxima in headers."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from sample_images import (
    ALPHA,
    RGB,
    build_png_chunk,
    build_range,
    read_with_pillow,
    resolve_bit_depth,
    widen_samples,
    write_tiff,
)

from dgseg.media.images import (
    read_image,
    read_image_size,
)


@pytest.mark.parametrize(
    ("suffix", "modes", "options"),
    [
        ("png", "1 L LA P RGB RGBA", {}),
        ("jpg", "L RGB CMYK", {}),
        ("webp", "RGB RGBA", {}),
        ("avif", "RGB", {"speed": 10}),
        ("bmp", "1 L P RGB RGBA", {}),
        ("ppm", "1 L RGB", {}),
        ("tif", "1 L LA P PA RGB RGBA RGBX CMYK", {}),
        ("tif", "1 L P RGB RGBA CMYK YCbCr", {"compression": "tiff_lzw"}),
        ("tif", "L RGB CMYK YCbCr", {"compression": "jpeg"}),
        ("tif", "1", {"compression": "group4"}),
        ("tif", "1 L", {"tiffinfo": {262: 0}}),
    ],
)
def test_read_image_matches_pillow_for_8_bit_files(tmp_path, suffix, modes, options):
    for mode in modes.split():
        image = Image.fromarray(RGB).convert(mode.removesuffix("A")).convert(mode)
        if mode.endswith("A"):
            image.putalpha(Image.fromarray(ALPHA))
        image.save(path := tmp_path / f"{mode}.{suffix}", **options)
        assert np.array_equal(read_image(path), read_with_pillow(path)), mode


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    expected = read_with_pillow(tmp_path / "a.png")
    write_tiff(tmp_path / "a.tif", widen_samples(RGB, 16), extratags=[(0x0112, "H", 1, orientation)])
    png_16_bit = imagecodecs.png_encode(widen_samples(RGB, 16))
    (tmp_path / "deep.png").write_bytes(
        png_16_bit[:-12] + build_png_chunk(b"eXIf", exif.tobytes()[6:]) + png_16_bit[-12:]
    )
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), expected) and read_image_size(path) == expected.shape[:2], (
            path
        )


def test_read_image_uses_maximum_from_header(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 48 32 1023\n" + widen_samples(RGB, 10).astype(">u2").tobytes())
    write_tiff(tmp_path / "a.tif", widen_samples(RGB, 12), bitspersample=12)
    (tmp_path / "a.avif").write_bytes(
        imagecodecs.avif_encode(widen_samples(RGB, 10), 100, speed=10, bitspersample=10)
    )
    assert resolve_bit_depth(tmp_path.iterdir(), requested=14) is None
    for path in tmp_path.iterdir():
        assert np.abs(read_image(path, build_range(14)).astype(int) - RGB).max() <= (
            path.suffix == ".avif"
        ), path
    (tmp_path / "a.pgm").write_bytes(b"P2\n# plain\n3 1\n100\n0 20 # a comment\n100\n")
    assert read_image(tmp_path / "a.pgm")[..., 0].tolist() == [[0, 51, 255]]
