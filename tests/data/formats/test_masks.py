"""Every lossless encoding of a mask gives the same labels, or is rejected."""

import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.formats.masks import MaskReader
from dgseg.data.formats.street_labels import CITYSCAPES_READER
from dgseg.data.label_map import LabelMap
from dgseg.data.stats import compute_dataset_stats

BLACK, WHITE, RED, BLUE, GREY = (0, 0, 0), (255, 255, 255), (128, 0, 0), (0, 0, 128), (128, 128, 128)
COLOURS = np.random.default_rng(0).integers(0, 256, (256, 3), dtype=np.uint8)
PILLOW_OPTIONS = {
    "png": [{}, {"optimize": True}],
    "bmp": [{}],
    "ppm": [{}],
    "webp": [{"lossless": True, "method": 0}],
    "tif": [
        {"compression": compression} for compression in ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits")
    ],
}
OPENCV_OPTIONS = {
    "png": [[], [cv2.IMWRITE_PNG_COMPRESSION, 9]],
    "tif": [[], [cv2.IMWRITE_TIFF_COMPRESSION, 8]],
    "pnm": [[], [cv2.IMWRITE_PXM_BINARY, 0]],
    "bmp": [[]],
    "webp": [[cv2.IMWRITE_WEBP_QUALITY, 101]],
}


def build_reader(class_count):
    return MaskReader(LabelMap.from_class_order("", list(map(str, range(class_count))), "which is no class."))


def make_grey_palette(*levels):
    return [(level,) * 3 for level in levels]


def make_palette_image(indices, palette):
    image = Image.fromarray(np.atleast_2d(np.uint8(indices)))
    image.putpalette(np.uint8(palette).tobytes())
    return image


def make_optimised_image(label, rng=None):
    """Encode `label` as a PNG optimiser does: with a palette of the grey levels that occur, in any order."""
    levels = rng.permutation(np.unique(label)) if rng else np.unique(label)
    return make_palette_image(
        np.argmax(np.uint8(label)[..., None] == levels, axis=-1), make_grey_palette(*levels)
    )


def pack_bits(values, bits):
    return np.packbits(np.unpackbits(np.uint8(values)[:, None], axis=1)[:, -bits:]).tobytes()


def write_grey_png(path, values, bits):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", len(values), 1, bits, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + pack_bits(values, bits)),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def write_grey_bmp(path, values, bits, levels):
    palette, row = np.uint8(levels).repeat(4).tobytes(), pack_bits(values, bits).ljust(64, b"\0")
    header = struct.pack("<I4xIIiiHH16xII", 0, 54 + len(palette), 40, len(values), 1, 1, bits, len(levels), 0)
    path.write_bytes(b"BM" + header + palette + row)
    return path


def iter_encodings(label, rng, directory):
    """Save `label` in every encoding. Yield the path, and whether the reader may reject that encoding."""
    grey = Image.fromarray(label)
    images = [grey.convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA", "I;16", "I", "F")]
    images += [
        make_palette_image(label, COLOURS),
        make_optimised_image(label, rng),
        grey.quantize(method=Image.Quantize.MEDIANCUT),
    ]
    images += [Image.fromarray(label.astype(bool))] if label.max() < 2 else []
    for index, image in enumerate(images):
        for suffix, option_sets in PILLOW_OPTIONS.items():
            if suffix == "webp" and (index == 8 or image.mode == "1"):
                continue  # Pillow would store the colours instead of the values
            for options in option_sets:
                try:
                    image.save(path := directory / f"{index}.{suffix}", **options)
                except (OSError, ValueError):
                    continue
                yield path, image.mode == "F" or index in (9, 10)
    for channels in (1, 3):
        for suffix, option_sets in OPENCV_OPTIONS.items():
            for dtype in (np.uint8,) if suffix in ("bmp", "webp") else (np.uint8, np.uint16):
                for options in option_sets:
                    path = directory / f"cv.{suffix}"
                    assert cv2.imwrite(path, np.dstack([dtype(label)] * channels), options)
                    yield path, False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(12))
def test_mask_reader_preserves_labels_in_lossless_encodings(tmp_path, seed):
    rng = np.random.default_rng(seed)
    class_count = [2, 3, 19, 255][seed % 4]
    values = [0, 1] if seed < 2 else rng.choice([*range(class_count), 255], rng.integers(1, 7))
    label = rng.choice(np.uint8(values), rng.integers(5, 20, 2))
    read_count = 0
    for path, may_be_rejected in iter_encodings(label, rng, tmp_path):
        try:
            assert np.array_equal(build_reader(class_count).read_file_with_palette(path)[0], label), path
            read_count += 1
        except DgsegError:
            if not may_be_rejected:
                raise
    assert read_count > 70


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_mask_reader_does_not_scale_low_bit_depths(tmp_path, bits):
    values = list(range(2**bits))
    tifffile.imwrite(tmp_path / "a.tif", np.uint8([values]), bitspersample=bits)
    (tmp_path / "a.pgm").write_bytes(b"P5 %d 1 %d\n" % (len(values), values[-1]) + bytes(values))
    write_grey_png(tmp_path / "a.png", values, bits)
    write_grey_bmp(tmp_path / "ramp.bmp", values, {2: 4}.get(bits, bits), np.linspace(0, 255, len(values)))
    write_grey_bmp(tmp_path / "plain.bmp", values, 4, range(16))
    for path in tmp_path.iterdir():
        assert build_reader(len(values)).read_file_with_palette(path)[0].tolist() == [values], path


def test_mask_reader_matches_listed_grey_levels_in_any_encoding(tmp_path):
    reader = MaskReader(LabelMap.from_values("", {"ground": [0], "crack": [255]}, [], ""))
    write_grey_png(tmp_path / "bit.png", [0, 1], 1)
    write_file(tmp_path / "reversed.png", make_palette_image([1, 0], [WHITE, BLACK]))
    write_grey_bmp(tmp_path / "a.bmp", [0, 1], 8, [0, 255])
    assert [reader.read_file_with_palette(path)[0].tolist() for path in tmp_path.iterdir()] == [[[0, 1]]] * 3


@pytest.mark.parametrize(
    ("indices", "palette", "class_count", "expected"),
    [
        ([0, 1, 2, 3], make_grey_palette(0, 3, 4, 255), 5, [0, 3, 4, 255]),  # from a PNG optimiser
        ([0], [WHITE], 5, [255]),
        ([0, 1, 2], make_grey_palette(0, 127, 255), 3, [0, 1, 2]),  # a palette for visualisation
        ([0, 2], make_grey_palette(0, 127, 255), 3, [0, 2]),
        ([0, 1], [BLACK, WHITE], 2, [0, 1]),
        ([0, 7], [BLACK, *[RED] * 6, GREY], 150, [0, 7]),  # Pascal VOC's background and car
        ([3], [BLACK] * 256, 5, [3]),
        ([0, 1], [BLACK, WHITE], 3, None),  # class 1, or ignored?
        ([0, 1], [WHITE, BLACK], 2, None),
        ([0, 1], make_grey_palette(0, 100, 200), 255, None),
    ],
)
def test_mask_reader_resolves_grey_palette(tmp_path, indices, palette, class_count, expected):
    path = write_file(tmp_path / "a.png", make_palette_image(indices, palette))
    if expected:
        assert build_reader(class_count).read_file_with_palette(path)[0].tolist() == [expected]
    else:
        with pytest.raises(DgsegError, match=r"a\.png has a grey palette.*channel"):
            build_reader(class_count).read_file_with_palette(path)


def test_mask_reader_reads_grey_gta5_classes_by_index(tmp_path):
    palette = np.zeros((35, 3))
    palette[[7, 11, 17]] = (128, 64, 128), (70, 70, 70), (153, 153, 153)
    path = write_file(tmp_path / "a.png", make_palette_image([0, 11, 17], palette))
    assert CITYSCAPES_READER.read_file_with_palette(path)[0].tolist() == [[255, 2, 5]]


def test_mask_reader_treats_transparent_colours_as_black(tmp_path):
    reader = MaskReader(LabelMap.from_values("", {"none": [BLACK], "red": [RED]}, [], ""), "colours")
    image = make_palette_image([0, 1], [BLUE, RED])
    image.save(tmp_path / "key.png", transparency=0)
    image.save(tmp_path / "table.png", transparency=b"\0\x80")
    write_file(tmp_path / "alpha.png", np.uint8([[(*BLUE, 0), (*RED, 255)]]))
    assert [reader.read_file_with_palette(path)[0].tolist() for path in tmp_path.iterdir()] == [[[0, 1]]] * 3


def write_dataset(root, *masks, classes="a\nb\nc\n"):
    for index, mask in enumerate(masks):
        write_file(root / f"labels/{index}.png", mask)
        write_file(root / f"images/{index}.png", np.zeros((1, 2), np.uint8))
    return write_file(root / "classes.txt", classes).parent


@pytest.mark.parametrize(
    ("second", "pixel_counts"),
    [
        (make_palette_image([0, 1], [BLACK, RED]), [2, 2, 0]),  # a short palette
        (make_palette_image([0, 2], [BLACK, WHITE, GREY]), [2, 1, 1]),  # only unused colours differ
        (make_palette_image([0, 2], [BLACK, RED, BLACK]), [2, 1, 1]),  # one colour twice, as in GTA5
        (make_palette_image([1, 2], make_grey_palette(0, 1, 2)), [1, 2, 1]),
        (np.uint8([[2, 255]]), [1, 1, 1]),
        (make_optimised_image([2, 255]), [1, 1, 1]),
    ],
)
def test_palette_validator_compares_only_used_entries(tmp_path, second, pixel_counts):
    root = write_dataset(tmp_path, make_palette_image([0, 1], [BLACK, RED, BLUE]), second)
    assert compute_dataset_stats(open_dataset(root)).pixel_counts.tolist() == pixel_counts


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            make_palette_image([0, 1], [BLACK, RED]),
            make_palette_image([0, 1], [BLACK, BLUE]),
            "index 1 is #800000 and #000080",
        ),
        (
            make_palette_image([0, 0], [RED, BLUE]),
            make_palette_image([1, 1], [BLUE, RED]),
            "#800000 is index 0 and 1",
        ),
        (
            make_optimised_image([0, 255]),
            make_optimised_image([0, 1]),
            "0.png has a low bit depth or a grey palette",
        ),
        (np.uint8([[1, 255]]), np.array([[False, True]]), "1.png has a low bit depth"),
        (
            make_optimised_image([0, 1]),
            make_optimised_image([0, 7]),
            "1.png has a low bit depth or a grey",
        ),  # 7 is a stray value
    ],
)
def test_palette_validator_rejects_conflict_with_and_without_cache(tmp_path, first, second, message):
    compute_dataset_stats(open_dataset(write_dataset(tmp_path, first, classes="a\nb\n")))
    root = write_dataset(tmp_path, classes="a\nb\n")
    write_file(root / "labels/1.png", second)
    write_file(root / "images/1.png", np.zeros((1, 2), np.uint8))
    for _ in range(2):
        with pytest.raises(DgsegError, match=message):
            compute_dataset_stats(open_dataset(root))
    problems = dgseg.check(root)["results"][0]["problems"]
    assert problems[0]["file"].endswith("1.png") and message in problems[0]["message"]


def test_palette_validator_rejects_grey_levels_packed_into_4_bits(tmp_path):
    write_dataset(
        tmp_path, np.uint8([[1, 255]]), np.uint8([[17, 255]]), classes="\n".join(map(str, range(19)))
    )
    write_grey_png(tmp_path / "labels/1.png", [1, 15], 4)
    with pytest.raises(DgsegError, match=r"1\.png has a low bit depth"):
        compute_dataset_stats(open_dataset(tmp_path))
