"""`predict` with georeferenced inputs, polygons, measurements and legends."""

import csv
import json
import sys

import numpy as np
import pytest
import rasterio
import rasterio.warp
import tifffile
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from support import make_dataset, make_model, make_synthetic_pair, make_video, run_cli, train_tiny, write_file

import dgseg
from dgseg import DgsegError, DgsegWarning
from dgseg.augment.geometry import resize_image
from dgseg.hardware import resolve_hardware
from dgseg.inference.windowed import _ResizedImage
from dgseg.media.images import read_image
from dgseg.media.tiff_windows import open_windowed_tiff
from dgseg.outputs import geotiff
from dgseg.outputs.legend import Legend

CLASSES = ("ground", "=1+1", "Straße")
CRS, TRANSFORM = "EPSG:32633", Affine(0.5, 0.1, 400_000, 0.1, -0.5, 5_600_000)
IMAGE = make_synthetic_pair(np.random.default_rng(0), (150, 120))[0]


@pytest.fixture
def predictor():
    model = make_model("test_resnet", classes=CLASSES)
    predictor = dgseg.Predictor.from_model(model, resolve_hardware("cpu", "fp32"))
    # Centre the logits, so that every class occurs.
    log_probabilities = np.log(predictor.probabilities(IMAGE)).mean((1, 2))
    bias = [parameter for parameter in predictor.network.parameters() if parameter.shape == (3,)][-1]
    bias.data -= bias.new_tensor(log_probabilities)
    assert len(np.unique(predictor.predict(IMAGE))) == 3
    return predictor


def write_geotiff(path, image=IMAGE, validity=None, **profile):
    bands = np.atleast_3d(image).transpose(2, 0, 1)
    profile = {"crs": CRS, "transform": TRANSFORM, "count": len(bands), "dtype": image.dtype} | profile
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *bands.shape[:0:-1], **profile) as dataset:
        dataset.write(bands)
        if validity is not None:
            dataset.write_mask(validity)
    return path


def read_band(path):
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def enable_windows(monkeypatch):
    monkeypatch.setattr("dgseg.media.tiff_windows._MIN_WINDOWED_PIXELS", 0)
    monkeypatch.setattr("dgseg.media.raster.LARGE_IMAGE_PIXELS", 20 * 120)
    monkeypatch.setattr("dgseg.inference.windowed._BLOCK_ROWS", 16)
    monkeypatch.setattr("dgseg.outputs.pipeline.open_image", None)


def test_predict_writes_georeferenced_outputs(predictor, tmp_path):
    image = IMAGE.clip(1)
    image[:10] = 0
    path, out = write_geotiff(tmp_path / "a.tif", image, nodata=0), tmp_path / "out"
    paths = dgseg.predict(predictor, path, out, polygons=True, measure=True, confidence=True)
    assert paths == [out / "masks/a.tif"]
    mask, georeference = predictor.predict(path), dgseg.read_georeference(path)
    with rasterio.open(paths[0]) as dataset, rasterio.open(out / "confidence/a.tif") as confidence:
        assert (dataset.crs, dataset.transform, dataset.nodata) == (CRS, TRANSFORM, 255)
        assert (confidence.crs, confidence.transform, confidence.nodata) == (CRS, TRANSFORM, None)
        assert dataset.block_shapes == [(256, 256)] and np.array_equal(dataset.read(1), mask)
        assert [dataset.colormap(1)[index][:3] for index in range(3)] == list(predictor.colours)
    assert (mask[:10] == 255).all()
    features = json.loads((out / "polygons/a.geojson").read_text())["features"]
    assert features == dgseg.extract_polygons(mask, CLASSES, georeference=georeference)["features"]
    shapes = [
        (
            rasterio.warp.transform_geom("EPSG:4326", CRS, feature["geometry"]),
            CLASSES.index(feature["properties"]["class"]),
        )
        for feature in features
    ]
    assert np.array_equal(rasterize(shapes, mask.shape, 255, transform=TRANSFORM, dtype="uint8"), mask)
    rows = read_rows(out / "measurements.csv")
    assert [(row["file"], row["class"], row["unit"]) for row in rows] == [
        ("a.tif", name, "m") for name in ("ground", "'=1+1", "Straße")
    ]
    assert [float(row["area"]) for row in rows] == pytest.approx(0.26 * np.bincount(mask.ravel())[:3])
    assert sum(int(row["object_count"]) for row in rows) == len(features)


def test_predict_copies_ground_control_points(predictor, tmp_path):
    points = [(0, 0, 10, 50), (0, 120, 10.1, 50), (150, 0, 10, 49.9)]
    gcps = [GroundControlPoint(*point) for point in points]
    path = write_geotiff(tmp_path / "a.tif", crs="EPSG:4326", transform=None, gcps=gcps)
    with rasterio.open(dgseg.predict(predictor, path, tmp_path / "out")[0]) as dataset:
        assert [(gcp.row, gcp.col, gcp.x, gcp.y) for gcp in dataset.gcps[0]] == points
        assert dataset.gcps[1] == "EPSG:4326"


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_georeference_follows_world_file_and_orientation(orientation, tmp_path):
    exif, image = Image.Exif(), np.zeros((4, 6), np.uint8)
    exif[274], image[1, 2] = orientation, 255
    Image.fromarray(image).save(path := tmp_path / "a.png", exif=exif)
    write_file(tmp_path / "a.pgw", "2\n0\n0\n-2\n400001\n5599999\n")
    write_file(tmp_path / "a.prj", rasterio.CRS.from_user_input(CRS).to_wkt(version="WKT1_ESRI"))
    georeference, ((row, column),) = dgseg.read_georeference(path), np.argwhere(read_image(path)[..., 0])
    assert georeference.transform @ (column + 0.5, row + 0.5) == (400_005, 5_599_997)
    assert georeference.crs.to_epsg() == 32633


def test_predict_names_missing_extra_for_georeferenced_input_only(predictor, tmp_path, monkeypatch):
    inputs = [write_geotiff(tmp_path / "a.tif"), write_file(tmp_path / "b.tif", IMAGE)]
    monkeypatch.setitem(sys.modules, "rasterio", None)
    with pytest.raises(DgsegError, match=r"(?s)1 of 2 files.*a\.tif.*dgseg\[geo\]"):
        dgseg.predict(predictor, inputs, tmp_path / "out")
    assert list_files(tmp_path / "out/masks") == ["b.png"]


def test_write_geotiff_reports_incomplete_file(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="not written completely"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            geotiff.write_geotiff(tmp_path / "a.tif", IMAGE[..., 0], None)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_score_reads_geotiff_masks(predictor, tmp_path):
    path = write_geotiff(tmp_path / "data/images/a.tif")
    write_file(tmp_path / "data/labels/a.png", 2 - predictor.predict(path))
    write_file(tmp_path / "data/classes.txt", "\n".join(CLASSES[::-1]))
    dgseg.predict(predictor, path, tmp_path / "out")
    assert dgseg.score(tmp_path / "out", tmp_path / "data")["results"][0]["miou"] == 100


def test_world_file_with_byte_order_mark_and_upper_case_prj_is_read(tmp_path):
    write_file(path := tmp_path / "A.PNG", IMAGE)
    (tmp_path / "A.PGW").write_text("2\n0\n0\n-2\n401\n599\n", "utf-8-sig")  # at the first pixel's centre
    write_file(tmp_path / "A.PRJ", rasterio.CRS.from_user_input(CRS).to_wkt(version="WKT1_ESRI"))
    georeference = dgseg.read_georeference(path)
    assert (georeference.crs.to_epsg(), georeference.transform) == (32633, Affine(2, 0, 400, 0, -2, 600))
    write_file(tmp_path / "A.PGW", "2\n0\n")
    with pytest.raises(DgsegError, match=r"(?i)A\.PGW is not a valid world file"):
        dgseg.read_georeference(path)


ALPHA = np.where(np.add.outer(np.arange(150), np.arange(120) // 4) < 70, 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("image", "profile", "options"),
    [
        (IMAGE, {"tiled": True, "blockxsize": 32, "blockysize": 32}, {"flip": True}),
        (np.dstack([IMAGE, ALPHA]), {"photometric": "rgb", "alpha": "yes"}, {}),
        (np.dstack([IMAGE, 0 * ALPHA]), {"photometric": "rgb", "alpha": "yes"}, {"window": 0}),
        (IMAGE, {"validity": ALPHA, "interleave": "band", "compress": "lzw"}, {}),
        (IMAGE[..., 0] * (ALPHA > 0) * np.uint16(13), {"nodata": 0}, {}),
    ],
    ids=["flip", "alpha", "padding", "mask band", "12 bits"],
)
def test_predict_in_windows_equals_in_memory(image, profile, options, predictor, tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", image, **profile)
    options = {"window": 64, "polygons": True, "measure": True, "confidence": True} | options
    dgseg.predict(predictor, path, tmp_path / "expected", **options)
    enable_windows(monkeypatch)
    dgseg.predict(predictor, path, tmp_path / "actual", **options)
    assert list_files(tmp_path / "actual") == list_files(tmp_path / "expected")
    for name in list_files(tmp_path / "expected"):
        assert (tmp_path / "actual" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes(), name


@pytest.mark.parametrize(("size", "antialias"), [((61, 47), True), ((61, 47), False), ((200, 171), True)])
def test_resized_image_matches_opencv(size, antialias, tmp_path, monkeypatch):
    enable_windows(monkeypatch)
    with open_windowed_tiff(write_geotiff(tmp_path / "a.tif")) as tiff:
        view = _ResizedImage(tiff, None, size, antialias)
        actual = np.vstack([view[:17], view[17:]])
    assert np.abs(actual.astype(int) - resize_image(IMAGE, size, antialias)).max() <= 1


@pytest.mark.parametrize("is_windowed", [False, True])
def test_predict_rejects_downsampled_map_unless_size_is_passed(is_windowed, predictor, tmp_path, monkeypatch):
    if is_windowed:
        enable_windows(monkeypatch)
    path, out = write_geotiff(tmp_path / "a.tif", np.tile(IMAGE, (2, 2, 1))), tmp_path / "out"
    model_path = dgseg.load(predictor, size="40x32").save(tmp_path / "model.safetensors")
    with pytest.raises(
        DgsegError, match=r"a\.tif has 240×300 pixels.* to 13\.3%.*size='native'.*size='40x32'"
    ):
        dgseg.predict(model_path, path, out)
    assert list_files(out) == []
    (mask_path,) = dgseg.predict(model_path, path, out, size="40x32")
    assert read_band(mask_path).shape == (300, 240)


def test_large_map_gets_scale_of_training_images(tmp_path, monkeypatch):
    train_tiny(make_dataset(tmp_path / "data"), tmp_path / "run", {"inference.size": "128x96"}, steps=1)
    predictor = dgseg.load(tmp_path / "run")  # it doubles the sides of its 64×48 training images
    assert predictor.predict(write_geotiff(tmp_path / "tile.tif", IMAGE[:96])).shape == (96, 120)
    write_file(tmp_path / "photo.png", IMAGE)
    assert predictor.predict(tmp_path / "photo.png").shape == (150, 120)
    path = write_geotiff(tmp_path / "mosaic.tif")
    doubled, shrunk = (dgseg.load(tmp_path / "run", size=size) for size in ("200%", "128x96"))
    assert predictor.preprocess(tmp_path / "photo.png")[0].shape == shrunk.preprocess(path)[0].shape
    assert predictor.preprocess(path)[0].shape == doubled.preprocess(IMAGE)[0].shape
    expected = doubled.predict(IMAGE)
    assert not np.array_equal(expected, shrunk.predict(path))
    assert np.array_equal(predictor.predict(path), expected)
    assert np.array_equal(next(dgseg.stream(predictor, path)).mask, expected)
    for out in (tmp_path / "in-memory", tmp_path / "windowed"):
        with pytest.warns(DgsegWarning, match="resized to 200%"):
            (mask_path,) = dgseg.predict(predictor, path, out)
        assert (read_band(mask_path) == expected).mean() > 0.97
        enable_windows(monkeypatch)


@pytest.mark.parametrize("is_windowed", [False, True])
def test_predict_excludes_nodata_of_external_mask(is_windowed, predictor, tmp_path, monkeypatch):
    if is_windowed:
        enable_windows(monkeypatch)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_geotiff(tmp_path / "a.tif", validity=ALPHA)
    assert (tmp_path / "a.tif.msk").exists()
    (mask_path,) = dgseg.predict(predictor, path, tmp_path / "out", window=64)
    assert np.array_equal(read_band(mask_path) == 255, ALPHA == 0)


def test_predict_in_windows_reports_corrupt_tile(predictor, tmp_path, monkeypatch):
    enable_windows(monkeypatch)
    path = write_geotiff(tmp_path / "a.tif", compress="deflate")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[-1])
        file.write(bytes(20))
    with pytest.raises(DgsegError, match=r"a\.tif cannot be read as an image"):
        dgseg.predict(predictor, path, tmp_path / "out", window=64)
    assert list_files(tmp_path / "out") == []


def test_predict_keeps_measurements_consistent_with_masks(predictor, tmp_path):
    first, out = write_geotiff(tmp_path / "=a.tif"), tmp_path / "out"
    make_video(video := tmp_path / "b.mp4", [0, 40])
    dgseg.predict(predictor, first, out, polygons=True, measure=True)
    for _ in range(2):
        dgseg.predict(predictor, video, out, polygons=True, measure=True, pixel_size="2mm")
    rows = read_rows(out / "measurements.csv")
    assert [(row["file"], row["unit"]) for row in rows[::3]] == [
        ("'=a.tif", "m"), ("b.mp4#000000", "mm"), ("b.mp4#000001", "mm")
    ]  # fmt: skip
    assert sum(float(row["area"]) for row in rows[-3:]) == 4 * 49 * 65
    dgseg.predict(predictor, write_file(first, IMAGE), out)  # the edited file has no georeference
    assert read_rows(out / "measurements.csv") == rows[3:]
    assert [name for name in list_files(out) if name.startswith(("masks", "polygons"))] == [
        "masks/=a.png", "polygons/b.frames/000000.geojson", "polygons/b.frames/000001.geojson"
    ]  # fmt: skip
    assert [row["output"] for row in read_rows(out / "summary.csv")] == ["masks/=a.png", "overlays/b.mp4"]


@pytest.mark.parametrize("name", ["measurements.csv", "polygons/a.geojson"])
def test_predict_keeps_foreign_files(name, predictor, tmp_path):
    path, foreign = write_file(tmp_path / "a.png", IMAGE), write_file(tmp_path / "out" / name, "mine")
    with pytest.raises(DgsegError, match="did not write"):
        dgseg.predict(predictor, path, tmp_path / "out", polygons=True, measure=True)
    dgseg.predict(predictor, path, tmp_path / "out")
    assert foreign.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--simplify", 1], "--simplify needs --polygons"),
        (["--pixel-size", 1], "--pixel-size needs --measure or --polygons"),
        (["--measure", "--pixel-size", "big"], "--pixel-size cannot be 'big'"),
    ],
)
def test_predict_command_rejects_invalid_options(options, message):
    assert message in run_cli("predict", "model", "a.png", "--out", "out", *options)


def test_predict_draws_legend_unless_disabled(predictor, tmp_path):
    path = write_file(tmp_path / "a.png", np.tile(IMAGE, (2, 2, 1)))
    for name, legend in (("with", True), ("without", False)):
        dgseg.predict(predictor, path, tmp_path / name, legend=legend)
    changed = read_image(tmp_path / "with/overlays/a.jpg") != read_image(tmp_path / "without/overlays/a.jpg")
    assert changed[-40:, :40].mean() > 0.9 and not changed[:200].any()
    (tmp_path / "with/summary.csv").unlink()  # the input is then recognised by its overlay
    assert dgseg.predict(predictor, path, tmp_path / "with", overwrite=True) == [
        tmp_path / "with/masks/a.png"
    ]


@pytest.mark.parametrize(("side", "image_colours", "frame_colours"), [(200, [1], [0, 1]), (32, [], [])])
def test_legend_lists_classes_that_fit(side, image_colours, frame_colours):
    colours, mask = [(255, 0, 0), (0, 255, 0)], np.ones((side, side), np.uint8)
    legend, image, frame = (
        Legend(["a", "b"], colours),
        Image.new("RGB", (side, side)),
        np.zeros((side, side, 3), np.uint8),
    )
    legend.draw_on_image(image, mask)
    legend.draw_on_frame(frame, mask)
    for overlay, expected in ((np.asarray(image), image_colours), (frame, frame_colours)):
        assert [index for index in range(2) if (overlay == colours[index]).all(2).any()] == expected
