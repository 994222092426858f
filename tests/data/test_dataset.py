"""Reading image and label pairs, and the errors for invalid files."""

import cv2
import numpy as np
import pytest
from PIL import Image
from support import make_dataset

from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.media.images import read_image


@pytest.fixture
def root(tmp_path):
    return make_dataset(tmp_path / "set", count=3)


def test_dataset_ignores_bom_suffix_case_and_system_files(root):
    expected_fingerprint = compute_dataset_stats(open_dataset(root)).fingerprint
    (root / "classes.txt").write_bytes(b"\xef\xbb\xbfground \r\nbox\r\nbar\r\n\r\n")
    (root / "images" / "0.png").rename(root / "images" / "0.PNG")
    (root / "images" / "._1.png").write_bytes(b"resource fork")
    (root / "labels" / "Thumbs.db").write_bytes(b"")
    assert compute_dataset_stats(open_dataset(root)).fingerprint == expected_fingerprint


@pytest.mark.parametrize("mode", ["P", "I;16", "RGB", "RGBA", "LA"])
def test_dataset_reads_index_mask_in_every_mode(root, mode):
    values = np.resize(np.uint8([0, 1, 2, 255]), (48, 64))
    mask = Image.fromarray(values.astype(np.uint16) if mode == "I;16" else values)
    if mode == "P":
        mask.putpalette(list(range(256))[::-1] * 3)
    mask.convert(mode).save(root / "labels" / "0.png")
    dataset = open_dataset(root)
    assert np.array_equal(dataset.read(dataset.pairs[0])[1], values)


def test_read_image_applies_exif_orientation_and_scales_16_bits(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # 90° clockwise
    Image.fromarray(np.array([[10, 20]], np.uint8)).save(tmp_path / "rotated.png", exif=exif)
    assert read_image(tmp_path / "rotated.png")[..., 0].tolist() == [[10], [20]]
    Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16)).save(tmp_path / "16-bit.png")
    assert read_image(tmp_path / "16-bit.png")[..., 0].tolist() == [[0, 128, 255]]


def write_constant(path, value, shape=(48, 64), dtype=np.uint8):
    Image.fromarray(np.full(shape, value, dtype)).save(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda root: (root / "labels/1.png").unlink(), r"No label .* for .*1\.png"),
        (lambda root: (root / "images/1.png").unlink(), r"No image .* for .*1\.png"),
        (lambda root: write_constant(root / "images/1.jpg", 0), "have the same sample name"),
        (lambda root: write_constant(root / "labels/2.png", 3), r"2\.png contains the value\(s\) 3"),
        (lambda root: write_constant(root / "labels/2.png", 257, dtype=np.uint16), r"value\(s\) 257"),
        (lambda root: write_constant(root / "labels/2.png", 0, (10, 20)), r"2\.png is 20×10"),
        (
            lambda root: write_constant(root / "labels/2.png", (9, 0, 0), (48, 64, 3)),
            "colours, not class indices",
        ),
        (lambda root: Image.new("L", (64, 48)).save(root / "labels/2.png", "WEBP"), "with loss"),
        (lambda root: Image.new("L", (64, 48)).save(root / "labels/2.png", "JPEG"), "with loss"),
        (
            lambda root: Image.new("L", (64, 48)).save(root / "labels/2.png", "TIFF", compression="jpeg"),
            "with loss",
        ),
        (
            lambda root: cv2.imwrite(root / "labels/2.png", np.full((48, 64, 3), 257, np.uint16)),
            r"value\(s\) 257",
        ),
        (lambda root: (root / "images/2.png").write_bytes(b"junk"), r"2\.png cannot be read"),
        (lambda root: (root / "classes.txt").unlink(), r"lacks classes\.txt"),
        (lambda root: (root / "classes.txt").write_text("a\nb\nA\n"), "more than once"),
        (lambda root: (root / "classes.txt").write_text("a, b, c"), "one name per line"),
        (lambda root: (root / "classes.txt").write_text("a\nb\nc", "utf-16"), "UTF-8"),
    ],
)
def test_dataset_error_names_invalid_file(root, corrupt, message):
    corrupt(root)
    with pytest.raises(DgsegError, match=message):
        compute_dataset_stats(open_dataset(root))
