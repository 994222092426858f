"""Measurements against shapes of known size, and against scikit-image."""

import math

import cv2
import numpy as np
import pytest
from rasterio import Affine
from rasterio.control import GroundControlPoint
from skimage.measure import label
from skimage.morphology import thin

from dgseg import DgsegError
from dgseg.media.georeference import Georeference
from dgseg.outputs.measurements import measure_mask
from dgseg.outputs.polygons import extract_polygons
from dgseg.outputs.skeleton import thin_mask

CLASSES = ["crack", "stain", "wall"]
UTM_ORIGIN = Affine.translation(400_000, 5_600_000)


def draw_line(start, end, thickness=1, shape=(440, 440)):
    return cv2.line(np.full(shape, 255, np.uint8), start, end, 0, thickness)


def make_random_mask(seed, shape=(90, 70)):
    noise = np.random.default_rng(seed).random((*shape, 4), np.float32)
    return np.uint8([0, 1, 2, 255])[cv2.GaussianBlur(noise, None, 0.3 + seed).argmax(2)]


def test_measure_mask_counts_pixels_and_objects():
    mask = np.uint8([[0, 2, 2, 0], [2, 0, 2, 255], [2, 2, 2, 0]])
    rows = [(*row[:4], row.unit) for row in measure_mask(mask, CLASSES)]
    assert rows == [("crack", 4, 4, 3, "px"), ("stain", 0, 0, 0, "px"), ("wall", 7, 7, 1, "px")]


@pytest.mark.parametrize("seed", range(4))
def test_thin_mask_matches_scikit_image(seed):
    mask = make_random_mask(seed)
    skeleton = thin_mask(mask)[1:-1, 1:-1]
    for class_index in range(3):
        assert np.array_equal(skeleton == class_index, thin(mask == class_index))


@pytest.mark.parametrize(("thickness", "tolerance"), [(1, 0.005), (2, 0.01), (7, 0.015)])
def test_length_is_unbiased_at_every_angle(thickness, tolerance):
    for angle in np.radians([*range(0, 180, 7), 45, 90, 135]):
        dx, dy = round(200 * math.cos(angle)), round(200 * math.sin(angle))
        mask = draw_line((220 - dx, 220 - dy), (220 + dx, 220 + dy), thickness)
        assert measure_mask(mask, CLASSES)[0].length == pytest.approx(2 * math.hypot(dx, dy), rel=tolerance)


def test_length_of_circle_and_cross():
    ring = cv2.circle(np.full((200, 200), 255, np.uint8), (100, 100), 80, 0, 5)
    assert measure_mask(ring, CLASSES)[0].length == pytest.approx(2 * math.pi * 80, rel=0.01)
    cross = cv2.line(draw_line((10, 60), (110, 60)), (60, 20), (60, 100), 0)
    assert measure_mask(cross, CLASSES)[0].length == pytest.approx(180)


def test_length_of_ribbon_beyond_thinning_limit():
    assert measure_mask(np.zeros((200, 3000), np.uint8), CLASSES)[0].length == pytest.approx(3000, rel=0.03)


@pytest.mark.parametrize(
    ("pixel_size", "width", "height", "unit"),
    [
        (2, 2, 2, "unit"),
        ((1, 3), 1, 3, "unit"),
        ("0.5mm", 0.5, 0.5, "mm"),
        ("2.5e-1x.75 µm", 0.25, 0.75, "µm"),
    ],
)
def test_measure_mask_scales_by_pixel_size(pixel_size, width, height, unit):
    crack = measure_mask(draw_line((10, 10), (410, 160)), CLASSES, pixel_size=pixel_size)[0]
    assert (crack.area, crack.unit) == (401 * width * height, unit)
    assert crack.length == pytest.approx(math.hypot(400 * width, 150 * height), rel=0.006)


@pytest.mark.parametrize("pixel_size", [0, -1, math.nan, "mm", "1x", "0,5mm", "1x2x3", (1, 2, 3)])
def test_measure_mask_rejects_invalid_pixel_size(pixel_size):
    with pytest.raises(DgsegError, match="'pixel_size' cannot be"):
        measure_mask([[0]], CLASSES, pixel_size=pixel_size)


@pytest.mark.parametrize(("mask", "message"), [([[3]], "value 3"), ([[0.5]], "float64"), ([0], "shape")])
def test_measure_mask_rejects_invalid_mask(mask, message):
    with pytest.raises(DgsegError, match=message):
        measure_mask(mask, CLASSES)


@pytest.mark.parametrize(
    ("crs", "origin", "unit"),
    [
        ("EPSG:32633", UTM_ORIGIN, "m"),
        ("EPSG:2263", Affine.translation(1e6, 2e5), "US survey foot"),
        ('LOCAL_CS["site",UNIT["metre",1]]', Affine.identity(), "m"),
    ],
)
def test_measure_mask_uses_map_units_for_rotated_pixels(crs, origin, unit):
    georeference = Georeference(crs, origin @ Affine.rotation(30) @ Affine.scale(0.5, -2))
    crack = measure_mask(draw_line((0, 0), (300, 300)), CLASSES, georeference=georeference, pixel_size=9)[0]
    assert (crack.area, crack.length, crack.unit) == pytest.approx((301, math.hypot(150, 600), unit))


def test_measure_mask_uses_ground_control_points():
    corners = [(0, 0), (0, 440), (440, 0), (440, 440)]
    gcps = [GroundControlPoint(row, column, 500_000 + 2 * column, 5e6 - 2 * row) for row, column in corners]
    crack = measure_mask(
        draw_line((0, 0), (0, 99)), CLASSES, georeference=Georeference("EPSG:32633", gcps=gcps)
    )[0]
    # UTM's scale on the central meridian is 0.9996.
    assert (crack.area, crack.length) == pytest.approx((400 / 0.9996**2, 198 / 0.9996), rel=1e-5)


@pytest.mark.parametrize(
    ("crs", "transform", "width", "height"),
    [
        # At 60° north, a degree of longitude has 55,800 m, and one of latitude 111,412 m.
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), 0.558, 1.11412),
        ("EPSG:3857", Affine(1, 0, 1e6, 0, -1, 8_399_737.89), 55_800 / 111_319.49, 55_706 / 111_319.49),
        # Mars as a sphere of radius 3,396,190 m: a degree of latitude has 59,274.7 m, and cos(60°) is 0.5.
        ("IAU_2015:49900", Affine(1e-5, 0, 10, 0, -1e-5, 60), 0.2963735, 0.592747),
        ("IAU_2015:49910", Affine(1, 0, 1e6, 0, -1, 60 * 59_274.7), 0.5, 1),
        # On the equator of its ellipsoid, a degree of latitude is shorter by (3,376,200 / 3,396,190)².
        ("IAU_2015:49901", Affine(1e-5, 0, 10, 0, -1e-5, 0), 0.592747, 0.585790),
        ("ESRI:104905", Affine(1e-5, 0, 10, 0, -1e-5, 0), 0.592747, 0.585790),
    ],
)
def test_measure_mask_gives_ground_metres(crs, transform, width, height):
    mask, georeference = draw_line((0, 0), (99, 99), shape=(100, 100)), Georeference(crs, transform)
    crack = measure_mask(mask, CLASSES, georeference=georeference)[0]
    expected = (100 * width * height, 99 * math.hypot(width, height))
    assert (crack.area, crack.length) == pytest.approx(expected, rel=1e-4) and crack.unit == "m"
    (feature,) = extract_polygons(mask, CLASSES, georeference=georeference)["features"]
    assert feature["properties"]["area"] == pytest.approx(crack.area, rel=1e-6)


@pytest.mark.parametrize("west", [-180, 0])
def test_measure_mask_gives_area_of_earth(west):
    mask, georeference = (
        np.zeros((180, 360), np.uint8),
        Georeference("EPSG:4326", Affine(1, 0, west, 0, -1, 90)),
    )
    assert measure_mask(mask, CLASSES, georeference=georeference)[0].area == pytest.approx(
        5.100656e14, rel=1e-4
    )
    (feature,) = extract_polygons(mask, CLASSES, georeference=georeference)["features"]
    assert feature["properties"]["area"] == pytest.approx(5.100656e14, rel=1e-6)


def test_extract_polygons_keeps_map_coordinates_on_moon():
    georeference = Georeference("IAU_2015:30135", Affine(2, 0, 100, 0, -2, 500))  # polar stereographic
    (feature,) = extract_polygons([[0]], CLASSES, georeference=georeference)["features"]
    vertices = set(map(tuple, feature["geometry"]["coordinates"][0]))
    assert vertices == {(100, 500), (102, 500), (102, 498), (100, 498)}
    assert feature["properties"]["area"] == 4


def test_measure_mask_rejects_coordinates_outside_crs():
    with pytest.raises(DgsegError, match="beyond the area in which its CRS, EPSG:4326"):
        measure_mask([[0]], CLASSES, georeference=Georeference("EPSG:4326", UTM_ORIGIN))


@pytest.mark.parametrize("seed", [0, 2, 9])
def test_measure_mask_is_independent_of_windows(seed, monkeypatch):
    monkeypatch.setattr("dgseg.outputs.skeleton._MAX_THINNING_ITERATIONS", 4)
    mask = make_random_mask(seed, (130, 110))
    expected = measure_mask(mask, CLASSES)
    assert [row.object_count for row in expected] == [label(mask == index).max() for index in range(3)]
    monkeypatch.setattr("dgseg.outputs.skeleton._WINDOW_SIDE", 40)
    monkeypatch.setattr("dgseg.outputs.components._STRIP_PIXELS", 1)
    monkeypatch.setattr("dgseg.outputs.components._MIN_STRIP_ROWS", 3)
    for actual_row, expected_row in zip(measure_mask(mask, CLASSES), expected, strict=True):
        assert actual_row[1:5] == pytest.approx(expected_row[1:5], rel=1e-12)
