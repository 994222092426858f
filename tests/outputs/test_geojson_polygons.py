"""Polygons against shapely's validity rules, GDAL's rasteriser and RFC 7946."""

import cv2
import numpy as np
import pytest
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from rasterio.warp import transform as transform_points
from shapely.geometry import shape
from skimage.measure import label

from dgseg import DgsegError
from dgseg.media.georeference import Georeference
from dgseg.outputs.measurements import measure_mask
from dgseg.outputs.polygons import extract_polygons

CLASSES = ["0", "1"]


def parse_geometries(collection):
    """The features' geometries, which must be valid and follow the right-hand rule."""
    geometries = [shape(feature["geometry"]) for feature in collection["features"]]
    assert set(shapely.is_valid_reason(geometries)) <= {"Valid Geometry"}
    for polygon in shapely.get_parts(geometries):
        assert polygon.exterior.is_ccw and not any(hole.is_ccw for hole in polygon.interiors)
    return geometries


def test_extract_polygons_keeps_holes_and_separate_objects():
    mask = np.full((5, 7), 255, np.uint8)
    mask[:3, :3], mask[1, 1], mask[3, 3], mask[4, 6] = 0, 1, 0, 0
    collection = extract_polygons(mask, ['a "roof"', "=1+1"], pixel_size=(1, 2))
    ring, hole = shapely.box(0, 0, 3, 3), shapely.box(1, 1, 2, 2)
    expected = {
        ('a "roof"', 18): (ring - hole) | shapely.box(3, 3, 4, 4),
        ('a "roof"', 2): shapely.box(6, 4, 7, 5),
        ("=1+1", 2): hole,
    }
    for feature, geometry in zip(collection["features"], parse_geometries(collection), strict=True):
        assert geometry.equals(expected.pop((feature["properties"]["class"], feature["properties"]["area"])))
    assert not expected


def test_extract_polygons_of_empty_mask():
    assert extract_polygons([[255]], CLASSES) == {"type": "FeatureCollection", "features": []}


@pytest.mark.parametrize("strip_rows", [1, 2, 7, 100])
def test_extract_polygons_rasterises_back_to_mask(strip_rows, monkeypatch):
    monkeypatch.setattr("dgseg.outputs.components._STRIP_PIXELS", 1)
    monkeypatch.setattr("dgseg.outputs.components._MIN_STRIP_ROWS", strip_rows)
    rng = np.random.default_rng(strip_rows)
    masks = [rng.choice([0, 1, 255], rng.integers(4, 20, 2), p=rng.dirichlet([6, 3, 1])) for _ in range(8)]
    for mask in [*masks, np.indices((6, 6)).sum(0) % 2]:
        collection = extract_polygons(mask, CLASSES)
        geometries = parse_geometries(collection)
        values = [int(feature["properties"]["class"]) for feature in collection["features"]]
        raster = rasterize(zip(geometries, values, strict=True), mask.shape, fill=255, dtype="uint8")
        assert np.array_equal(raster, mask) and len(geometries) == label(mask, background=255).max()
        assert sum(shapely.area(geometries)) == np.sum(mask != 255)


def test_extract_polygons_simplifies_within_tolerance():
    mask = cv2.circle(np.zeros((200, 200), np.uint8), (100, 100), 80, 1, -1)
    mask[np.random.default_rng(0).random(mask.shape) < 0.002] = 255
    exact, simplified = (extract_polygons(mask, CLASSES, simplify=tolerance) for tolerance in (0, 1.5))
    assert [feature["properties"] for feature in exact["features"]] == [
        feature["properties"] for feature in simplified["features"]
    ]
    before, after = parse_geometries(exact), parse_geometries(simplified)
    assert max(shapely.hausdorff_distance(before, after)) <= 1.5
    assert sum(shapely.get_num_coordinates(after)) < sum(shapely.get_num_coordinates(before)) / 2
    with pytest.raises(DgsegError, match="'simplify' must be 0 or more pixels, got -1"):
        extract_polygons(mask, CLASSES, simplify=-1)


@pytest.mark.parametrize(
    ("crs", "transform", "crosses_antimeridian"),
    [
        ("EPSG:32633", Affine(0.001, 0, 400_000, 0, -0.001, 5_600_000), False),
        ("EPSG:32633", Affine(2000, 300, 400_000, 300, 2000, 7_600_000), False),
        ("EPSG:32760", Affine(100, 0, 818_000, 0, -100, 8_141_000), True),
        ("EPSG:4326", Affine(0.01, 0, 179.845, 0, -0.01, -16), True),
        ("EPSG:3413", Affine(1000, 0, -15_300, 0, -1000, 12_400), True),
    ],
    ids=["millimetres", "rotated", "Fiji", "beyond 180 degrees", "north pole"],
)
def test_extract_polygons_covers_pixel_centres_in_wgs84(crs, transform, crosses_antimeridian):
    mask = (np.random.default_rng(0).random((30, 30)) < 0.2).astype(np.uint8)
    mask[8:17, 11:20] = 0
    georeference = Georeference(crs, transform)
    collection = extract_polygons(mask, CLASSES, georeference=georeference)
    geometries = parse_geometries(collection)
    west, _, east, _ = shapely.total_bounds(geometries)
    assert ((west, east) == (-180, 180)) == crosses_antimeridian
    rows, columns = np.indices(mask.shape).reshape(2, -1) + np.array([[0.45], [0.4]])
    longitudes, latitudes = np.array(transform_points(crs, "EPSG:4326", *transform @ (columns, rows)))
    votes, areas = np.zeros((2, mask.size), int), np.zeros(2)
    for feature, geometry in zip(collection["features"], geometries, strict=True):
        class_index = int(feature["properties"]["class"])
        votes[class_index] += shapely.contains_xy(geometry, (longitudes + 180) % 360 - 180, latitudes)
        areas[class_index] += feature["properties"]["area"]
    assert np.array_equal(votes, [mask.ravel() == 0, mask.ravel() == 1])
    expected_areas = [row.area for row in measure_mask(mask, CLASSES, georeference=georeference)]
    assert areas == pytest.approx(expected_areas, rel=0.005)
