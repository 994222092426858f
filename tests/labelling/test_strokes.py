"""The drawing tools."""

import numpy as np
import pytest

from dgseg import DgsegError
from dgseg.labelling.strokes import draw_polygon, draw_stroke, trace_stroke


def test_draw_stroke_has_requested_width_and_round_ends():
    rows, columns = np.indices((20, 30))
    expected = np.hypot(columns - np.clip(columns, 5, 40), rows - 10) <= 2.5
    assert np.array_equal(draw_stroke((20, 30), [(5, 10), (40, 10)], 5), expected)
    assert np.argwhere(draw_stroke((20, 30), [(3, 4)], 1)).tolist() == [[4, 3]]


def test_draw_polygon_is_clipped_to_image():
    mask = draw_polygon((10, 10), [(2, 3), (50, 3), (50, 6), (2, 6)])
    assert mask[3:7, 2:].all() and mask.sum() == 32


@pytest.mark.parametrize("points", [[], [(1, float("nan"))], [(1, 2, 3)], "ab", [(1e12, 0)]])
def test_draw_stroke_rejects_invalid_points(points):
    with pytest.raises(DgsegError, match="'points' must be"):
        draw_stroke((10, 10), points, 3)


@pytest.mark.parametrize(("length", "width", "contrast"), [(120, 3, -60), (120, 7, 60), (700, 3, -60)])
def test_trace_stroke_follows_curved_line_and_measures_width(length, width, contrast):
    rows, columns = np.indices((length // 2, length))
    centres = length / 4 + length / 8 * np.sin(columns * 2 * np.pi / length)
    slopes = np.gradient(centres, axis=1)
    line = np.abs(rows - centres) <= width / 2 * np.hypot(1, slopes)
    grey = 128 + contrast * line + np.random.default_rng(0).normal(0, 10, line.shape)
    image = np.dstack([grey.astype(np.uint8)] * 3)
    mask = trace_stroke(image, (0, centres[0, 0]), (length - 1, centres[0, -1]), None)
    assert (mask & line).sum() / (mask | line).sum() > 0.75


def test_trace_stroke_follows_changing_width():
    rows, columns = np.indices((80, 300))
    line = np.abs(rows - 40) <= np.where(columns < 150, 2, 4)
    image = np.dstack([np.where(line, 60, 160).astype(np.uint8)] * 3)
    widths = trace_stroke(image, (0, 40), (299, 40), None).sum(0)
    assert (widths[60], widths[240]) == (5, 9)


def test_trace_stroke_prefers_faint_line_to_strong_step_edge():
    rows = np.indices((100, 300))[0]
    grey = np.where(rows < 30, 0, 180) - 25 * (np.abs(rows - 55) <= 1)
    mask = trace_stroke(np.dstack([grey.astype(np.uint8)] * 3), (0, 55), (299, 55), None)
    assert np.flatnonzero(mask.any(1)).tolist() == [54, 55, 56]
