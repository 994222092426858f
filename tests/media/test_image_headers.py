"""Image headers that declare channels, or counts and sizes that the file does not hold."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from dgseg import DgsegError
from dgseg.media.images import count_pages, encode_image, read_image

PLANES = np.random.default_rng(0).integers(0, 256, (2, 2, 3, 8, 12), dtype=np.uint8)
"""T×Z×C×Y×X."""
RGB = PLANES[0, 0].transpose(1, 2, 0)


def write_hyperstack(path, planes, axes, flavour):
    tifffile.imwrite(path, planes, photometric="minisblack", metadata={"axes": axes}, **{flavour: True})
    return path


def write_ome_planes(path, tiff_data, channel_count=3):
    xml = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="this"><Image><Pixels '
        f'DimensionOrder="XYCZT" SizeC="{channel_count}" SizeZ="1" SizeT="1">{tiff_data}'
        "</Pixels></Image></OME>"
    )
    tifffile.imwrite(path, PLANES[0, 0], photometric="minisblack", description=xml, metadata=None)
    return path


def read_pages(path):
    return np.stack([read_image(path, page=page) for page in range(count_pages(path))])


def patch_png_chunk(content, chunk_type, field_offset, value):
    content, start = bytearray(content), content.index(chunk_type)
    end = start + 4 + int.from_bytes(content[start - 4 : start])
    struct.pack_into(">I", content, start + 4 + field_offset, value)
    struct.pack_into(">I", content, end, zlib.crc32(content[start:end]))
    return content


@pytest.mark.parametrize(("flavour", "axes"), [("imagej", "TZCYX"), ("ome", "TZCYX"), ("ome", "CTZYX")])
def test_tiff_channels_form_one_page_per_z_and_t(tmp_path, flavour, axes):
    planes = PLANES.transpose(["TZCYX".index(axis) for axis in axes])
    expected = PLANES.reshape(4, 3, 8, 12).transpose(0, 2, 3, 1)
    assert np.array_equal(read_pages(write_hyperstack(tmp_path / "a.tif", planes, axes, flavour)), expected)


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_tiff_channel_count_decides_the_colours(tmp_path, flavour):
    path = tmp_path / "a.tif"
    assert np.array_equal(
        read_image(write_hyperstack(path, PLANES[0, 0, :2], "CYX", flavour)), RGB * [1, 1, 0]
    )
    assert np.array_equal(
        read_pages(write_hyperstack(path, PLANES[0, 0], "ZYX", flavour))[..., 0], PLANES[0, 0]
    )
    with pytest.raises(DgsegError, match=r"a\.tif has 6 channels"):
        read_image(write_hyperstack(path, PLANES[0].reshape(6, 8, 12), "CYX", flavour))


def test_ome_tiff_data_assigns_channels_within_the_file(tmp_path):
    template = '<TiffData IFD="{}" FirstC="{}"><UUID>{}</UUID></TiffData>'
    planes = [(0, 2, "this"), (1, 1, "this"), (2, 0, "this"), (0, 3, "other")]
    path = write_ome_planes(tmp_path / "a.tif", "".join(template.format(*plane) for plane in planes), 4)
    assert np.array_equal(read_image(path), RGB[..., ::-1])


def test_ome_plane_count_beyond_the_file_is_rejected(tmp_path):
    path = write_ome_planes(tmp_path / "a.tif", f'<TiffData PlaneCount="{2**31}"/>', 2**31)
    with pytest.raises(DgsegError, match=rf"a\.tif.*declares {2**31} planes, but it holds 3"):
        count_pages(path)


@pytest.mark.parametrize("has_default_image", [False, True])
def test_apng_frame_count_must_match_the_chunks(tmp_path, has_default_image):
    frames = [Image.fromarray(RGB // divisor) for divisor in (2, 3)]
    content = encode_image(RGB, "PNG", save_all=True, append_images=frames, default_image=has_default_image)
    (path := tmp_path / "a.png").write_bytes(content)
    assert count_pages(path) == 3
    path.write_bytes(patch_png_chunk(content, b"acTL", 0, 2**31 - 1))
    with pytest.raises(DgsegError, match=rf"a\.png.*declares {2**31 - 1} frames, but holds"):
        count_pages(path)


def test_size_beyond_the_pixel_data_is_rejected(tmp_path):
    (tmp_path / "a.png").write_bytes(patch_png_chunk(encode_image(RGB, "PNG"), b"IHDR", 4, 9))
    jpeg = bytearray(encode_image(RGB, "JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 9000, 9000)
    (tmp_path / "a.jpg").write_bytes(jpeg)
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression="zlib", rowsperstrip=4)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageLength"].overwrite(16)
    for name, size in (("a.png", "12×9"), ("a.jpg", "9000×9000"), ("a.tif", "12×16")):
        with pytest.raises(DgsegError, match=f"{name}.*declares {size} pixels"):
            read_image(tmp_path / name)
