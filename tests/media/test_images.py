"""Opening images of any format: bit depth, stacks, truncation and the size limit."""

import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image
from sample_images import (
    GREY,
    LABEL,
    RGB,
    build_png_chunk,
    build_range,
    resolve_bit_depth,
    widen_samples,
    write_dataset,
    write_tiff,
)
from support import run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.digests import hash_pixels
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.media.images import (
    count_pages,
    read_image,
    read_image_size,
)


def test_resolve_bit_depth_prefers_requested_then_trained_then_measured(tmp_path):
    dark, bright = (
        write_file(tmp_path / "dark.png", widen_samples(RGB // 8, 12)),
        write_file(tmp_path / "b.png", widen_samples(RGB, 12)),
    )
    path_8_bit, corrupt_path = (
        write_file(tmp_path / "plain.png", RGB),
        write_file(tmp_path / "broken.png", "junk"),
    )
    assert resolve_bit_depth([dark, corrupt_path, bright, path_8_bit]) == 12
    assert resolve_bit_depth([dark], trained=12) == resolve_bit_depth([bright], trained=10) == 12
    assert resolve_bit_depth([path_8_bit, bright], requested=14, trained=12) == 14
    assert resolve_bit_depth([path_8_bit], requested=12, trained=12) is None
    with pytest.raises(
        DgsegError, match=r"b\.png holds values up to 40\d\d, but a bit depth of 10 ends at 1023"
    ):
        read_image(bright, build_range(10))


def test_resolve_bit_depth_handles_alpha_and_widened_samples(tmp_path):
    opaque = np.dstack([widen_samples(RGB, 12), np.full(GREY.shape, 65535, np.uint16)])
    assert resolve_bit_depth([write_tiff(tmp_path / "a.tif", opaque)]) == 12
    assert np.array_equal(read_image(tmp_path / "a.tif", build_range(12)), RGB)
    for factor in (256, 257):
        assert (
            resolve_bit_depth([write_file(tmp_path / "dark.png", (RGB // 8).astype(np.uint16) * factor)])
            == 16
        )


def test_dataset_has_one_bit_depth_with_consistent_cache(tmp_path):
    root = write_dataset(tmp_path / "deep", widen_samples(RGB // 8, 12), widen_samples(RGB, 12), RGB)

    def read_dataset(trained=None):
        stats = compute_dataset_stats(open_dataset(root), trained_range=build_range(trained))
        images = [stats.dataset.read(pair)[0] for pair in stats.dataset.pairs]
        assert list(map(hash_pixels, images)) == [pair_stats.image_digest for pair_stats in stats.pair_stats]
        return stats.dataset.value_range.bit_depth, [image.max() for image in images]

    assert read_dataset() == read_dataset() == read_dataset(trained=10) == (12, [31, 255, 255])
    assert read_dataset(trained=14) == (14, [7, 63, 255])
    settings = 'images = "images"\nlabels = "labels"\nbit_depth = {}\n[classes]\na = 0\nb = 1\n'
    write_file(root / "dataset.toml", settings.format(16))
    assert read_dataset(trained=14) == (16, [1, 15, 255])
    write_file(root / "dataset.toml", settings.format(10))
    with pytest.raises(DgsegError, match=r"1\.png holds values up to"):
        read_dataset()


def test_dataset_notes_are_equal_with_and_without_cache(tmp_path):
    root = write_dataset(tmp_path / "set", widen_samples(RGB, 12), RGB)
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(RGB).save(root / "images/1.png", exif=exif)
    write_file(root / "labels/0.png", LABEL | 255)
    write_file(root / "classes.txt", "a\nb\nc\n")
    notes = compute_dataset_stats(open_dataset(root)).notes
    for note, words in zip(
        notes, ["EXIF", "using 12 bits", "class(es) c.", "50% of the pixels"], strict=True
    ):
        assert words in note
    assert compute_dataset_stats(open_dataset(root)).notes == notes
    assert set(dgseg.check(root)["results"][0]["notes"]) >= set(notes[::2])


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "avif"])
def test_read_image_reads_every_page_of_stack(tmp_path, suffix):
    pages, path = (
        [Image.new("RGB", (16, 16), (level,) * 3) for level in (0, 100, 200)],
        tmp_path / f"a.{suffix}",
    )
    pages[0].save(path, save_all=True, append_images=pages[1:])
    assert count_pages(path) == 3
    assert [read_image(path, page=page).mean() for page in (2, 0, 1)] == pytest.approx([200, 0, 100], abs=2)
    for page, message in ((None, "is a stack of 3 pages"), (3, "has no page 3")):
        with pytest.raises(DgsegError, match=rf"a\.{suffix} {message}"):
            read_image(path, page=page)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "bmp", "ppm"])
def test_read_image_names_truncated_file(tmp_path, suffix):
    content = write_file(tmp_path / f"a.{suffix}", RGB).read_bytes()
    for length in (0, 5, 20, 40, 100, len(content) // 2):
        (path := tmp_path / f"cut.{suffix}").write_bytes(content[:length])
        with pytest.raises(DgsegError, match=rf"cut\.{suffix}"):
            read_image(path)


def test_size_limit_uses_header_and_ignores_pillow_limit(tmp_path, monkeypatch):
    def write_png_header(width, height):
        header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
        (path := tmp_path / f"{width}.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT", b"")
        )
        return path

    with tifffile.TiffFile(write_tiff(tmp_path / "wide.tif", GREY), mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(7_000_000)
    for path in (write_png_header(20_000, 10_101), tmp_path / "wide.tif"):
        with pytest.raises(DgsegError, match="the limit is 202 megapixels"):
            read_image(path)
    files = [write_file(tmp_path / f"a.{suffix}", RGB) for suffix in ("png", "tif", "bmp", "ppm")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert read_image_size(write_png_header(16384, 12288)) == (12288, 16384)
        assert {image.shape for image in pool.map(read_image, files * 3)} == {RGB.shape}
    assert Image.MAX_IMAGE_PIXELS == 10


def test_check_command_ignores_pillow_limit(tmp_path, monkeypatch):
    write_file(tmp_path / "images/a.jpg", RGB)
    write_file(tmp_path / "labels/a.png", GREY % 2)
    write_file(tmp_path / "classes.txt", "a\nb")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert run_cli("check", tmp_path) == 0 and Image.MAX_IMAGE_PIXELS == 10


def test_import_keeps_pillow_limit_and_warning_filters():
    script = """
import sys, warnings, cv2, PIL.Image
before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import dgseg.media.images
assert before == (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters) and "tifffile" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
