"""Converting masks to polygons."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from dgseg.data.synthetic_scenes import render_scene
from dgseg.labelling.contours import draw_polygons, polygonise_mask


def round_trip_polygons(mask, background):
    canvas = Image.new("L", mask.shape[::-1], 255 if background is None else background)
    polygons = polygonise_mask(mask, background)
    for index, vertices in polygons:
        assert len(vertices) >= 3
        ImageDraw.Draw(canvas).polygon(vertices, fill=index, outline=index)
    return np.asarray(canvas), sum(len(vertices) for _, vertices in polygons)


@given(st.integers(0, 1000), st.sampled_from([None, 0]), st.integers(1, 12))
def test_polygonise_mask_approximates_random_masks(seed, background, cell_size):
    scores = np.random.default_rng(seed).random((48 // cell_size, 60 // cell_size, 3))
    mask = cv2.resize(scores, (60, 48)).argmax(2).astype(np.uint8)
    assert (round_trip_polygons(mask, background)[0] == mask).mean() >= 0.98


def test_polygonise_mask_uses_few_vertices_and_keeps_thin_lines():
    mask = render_scene("day", 0, (360, 480))[1]
    label, vertex_count = round_trip_polygons(mask, None)
    assert (label == mask).mean() >= 0.98 and vertex_count < 1200
    lines = cv2.circle(cv2.line(np.zeros((400, 400), np.uint8), (5, 9), (390, 300), 1), (200, 200), 90, 1, 2)
    label, _ = round_trip_polygons(lines, 0)
    assert (label & lines).sum() / (label | lines).sum() >= 0.99


@pytest.mark.parametrize("background", [None, 0])
def test_polygonise_mask_keeps_small_objects(background):
    mask = np.zeros((540, 960), np.uint8)
    mask[:200], mask[300:335, 50:62], mask[400:402, 100:240], mask[500:506, 900:906] = 1, 1, 2, 3
    assert np.array_equal(round_trip_polygons(mask, background)[0], mask)


@given(st.integers(0, 1000), st.sampled_from([None, 0]), st.integers(1, 12))
def test_polygonise_mask_covers_exactly_the_ignored_pixels(seed, background, cell_size):
    scores = np.random.default_rng(seed).random((48 // cell_size, 60 // cell_size, 4))
    mask = np.uint8([0, 1, 255, 255])[cv2.resize(scores, (60, 48)).argmax(2)]
    label = round_trip_polygons(mask, background)[0]
    assert (label[mask == 255] == 255).all() and (label == mask).mean() >= 0.98
    assert background is None or np.array_equal(label == 255, mask == 255)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("background", [None, 0])
def test_polygonise_mask_keeps_crossing_thin_lines(seed, background):
    rng, mask = np.random.default_rng(seed), np.zeros((120, 160), np.uint8)
    for index in range(12):
        cv2.polylines(mask, [rng.integers(0, 160, (5, 2), np.int32)], False, 1 + index % 2, 1 + index // 10)
    label = draw_polygons(polygonise_mask(mask, background), mask, background)
    for index in range(3):
        assert ((label == index) & (mask == index)).sum() >= 0.99 * ((label == index) | (mask == index)).sum()
