"""Decoding TIFF files: layouts, colour spaces, bands and pages."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from sample_images import (
    ALPHA,
    GREY,
    RGB,
    broadcast_to_rgb,
    read_with_pillow,
    resolve_bit_depth,
    widen_samples,
    write_dataset,
    write_tiff,
)

from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.media.images import (
    count_pages,
    read_image,
)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb"},
        {"photometric": "minisblack"},  # GDAL's default for 16 bits
        {"photometric": "rgb", "tile": (16, 32), "compression": "zstd", "predictor": True},
        {"photometric": "rgb", "bigtiff": True, "byteorder": ">", "compression": "lzw", "rowsperstrip": 5},
    ],
)
def test_tiff_layouts_decode_identically(tmp_path, options, planar, bits):
    samples = widen_samples(RGB, 16) if bits == 16 else RGB
    samples, layout = (samples.transpose(2, 0, 1), "separate") if planar else (samples, "contig")
    assert np.array_equal(
        read_image(write_tiff(tmp_path / "a.tif", samples, planarconfig=layout, **options)), RGB
    )


def test_tiff_colour_spaces_match_pillow(tmp_path):
    path = tmp_path / "a.tif"
    assert np.array_equal(
        read_image(write_tiff(path, ~widen_samples(GREY, 16), photometric="miniswhite")),
        broadcast_to_rgb(GREY),
    )
    for samples, options in [
        (GREY >> 4, {"bitspersample": 4}),
        (RGB, {"compression": "jpeg", "tile": (16, 16)}),  # as YCbCr, subsampled
        (np.dstack([RGB, ALPHA]), {"extrasamples": ["assocalpha"]}),
        (np.dstack([widen_samples(RGB, 16), widen_samples(ALPHA, 16)]), {"extrasamples": ["assocalpha"]}),
        (widen_samples(np.dstack([RGB, ALPHA]), 16), {"photometric": "separated"}),
        (RGB, {"photometric": "cielab"}),
    ]:
        assert np.array_equal(read_image(write_tiff(path, samples, **options)), read_with_pillow(path)), (
            options
        )


@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (4, {"photometric": "rgb", "extratags": [(34735, "H", 4, (1, 1, 0, 0))]}),  # GDAL tags it as alpha
        (2, {"photometric": "minisblack"}),
        (4, {"photometric": "minisblack"}),
        (13, {"photometric": "minisblack"}),
    ],
)
def test_tiff_with_extra_bands_is_rejected(tmp_path, bands, options):
    path = write_tiff(tmp_path / "a.tif", np.dstack([GREY] * bands), planarconfig="contig", **options)
    with pytest.raises(DgsegError, match=rf"a\.tif has {bands} bands"):
        read_image(path)


def test_tiff_alpha_band_with_image_data_is_dropped_with_note(tmp_path):
    root = write_dataset(tmp_path / "set", RGB)
    (root / "images/0.png").unlink()
    geotiff_tags = [(34735, "H", 4, (1, 1, 0, 0))]
    assert np.array_equal(
        read_image(write_tiff(tmp_path / "a.tif", np.dstack([RGB, ALPHA]), extratags=geotiff_tags)), RGB
    )
    assert np.array_equal(read_image(write_tiff(root / "images/0.tif", np.dstack([RGB, GREY]))), RGB)
    assert "tagged as alpha" in compute_dataset_stats(open_dataset(root)).notes[0]


def test_tiff_stack_has_one_bit_depth_and_rejects_truncation(tmp_path):
    stack = np.stack([widen_samples(GREY // 8, 12), widen_samples(GREY, 12)])
    path = write_tiff(tmp_path / "a.tif", stack, metadata=None)
    assert resolve_bit_depth([path]) == 12
    (tmp_path / "cut.tif").write_bytes(path.read_bytes()[:-1000])
    with tifffile.TiffWriter(tmp_path / "preview first.tif") as writer:
        writer.write(RGB[::2, ::2], subfiletype=1, subifds=1)
        writer.write(RGB)
    for corrupt_path in (
        tmp_path / "preview first.tif",
        tmp_path / "cut.tif",
        write_tiff(tmp_path / "imagej.tif", stack, imagej=True, truncate=True),
        write_tiff(tmp_path / "shaped.tif", stack, truncate=True),
    ):
        with pytest.raises(DgsegError, match="truncated"):
            count_pages(corrupt_path)


@pytest.mark.slow
def test_count_pages_ignores_pyramids_thumbnails_and_previews(tmp_path):
    with tifffile.TiffWriter(tmp_path / "overviews.tif") as writer:
        writer.write(RGB[::8, ::8], subfiletype=1)
        writer.write(RGB)
        writer.write(GREY > 9, subfiletype=4, photometric="mask")
        writer.write(RGB[::2, ::2], subfiletype=1)
    with tifffile.TiffWriter(tmp_path / "ome.tif", ome=True) as writer:
        writer.write(RGB, subifds=1)
        writer.write(RGB[::2, ::2], subfiletype=1)
    assert all(np.array_equal(read_image(path), RGB) for path in tmp_path.iterdir())
    Image.fromarray(RGB).save(
        path := tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("L", (9, 9))]
    )
    assert count_pages(path) == 1 and np.array_equal(read_image(path), read_with_pillow(path))


def test_tiff_bands_follow_gdal_colour_interpretation(tmp_path):
    items = "".join(
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{colour}</Item>'
        for band, colour in enumerate(("Blue", "Green", "Red"))
    )
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.full((2, 2, 3), (1, 2, 3), np.uint8),
        photometric="minisblack",
        planarconfig="contig",
        extratags=[(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")],
    )
    assert read_image(tmp_path / "a.tif")[0, 0].tolist() == [3, 2, 1]
