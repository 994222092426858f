"""Converting a mask to polygons with few vertices, without losing thin or small objects."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.rle import compute_row_runs
from dgseg.evaluation.confusion import compute_joint_histogram
from dgseg.media.images import Pixels

ClassPolygon = tuple[int, list[tuple[int, int]]]
"""A class index, and the x and y of each vertex."""

_TOLERANCES = np.array([8, 4, 2, 1, 0.75, 0])
"""The maximum deviation of a polygon from its contour in pixels, from coarse to exact."""
_MIN_CLASS_IOU = 0.99
_MIN_KEPT_AREA = 30
"""Only smaller regions may be omitted, and only while their class keeps `_MIN_CLASS_IOU`."""


class _Region(NamedTuple):
    area: float
    """The area in pixels, including holes."""
    class_index: int
    contour: NDArray[np.int32]


def polygonise_mask(mask: Pixels, background: int | None) -> list[ClassPolygon]:
    """Approximate an H×W mask by polygons, in drawing order, such that each class keeps `_MIN_CLASS_IOU`.

    Pixels outside all polygons are `background`, which has polygons only for the holes in objects.
    The polygons of `IGNORE_INDEX` are exact and follow the regions, so no class covers an ignored pixel.
    """
    regions = sorted(_iter_regions(mask, background), key=lambda region: -region.area)
    ignored_polygons = list(_iter_ignored_polygons(mask))
    levels, exact_level = np.zeros(256, np.intp), len(_TOLERANCES) - 1
    while True:
        polygons = [*_simplify_regions(regions, _TOLERANCES[levels]), *ignored_polygons]
        label = draw_polygons(polygons, mask, background)
        counts = compute_joint_histogram(mask, label)
        pixel_counts, intersections = counts.sum(1), counts.diagonal()
        unions = pixel_counts + counts.sum(0) - intersections
        is_present = (pixel_counts > 0) & (np.arange(256) != IGNORE_INDEX)
        is_failing = is_present & (intersections < _MIN_CLASS_IOU * unions)
        if not is_failing.any():
            return polygons
        is_refinable = is_present & (levels < exact_level)
        # A class that fails with exact contours is confused with its simplified or omitted neighbours.
        is_neighbour = (counts + counts.T)[is_failing & ~is_refinable].any(0)
        if not (is_refined := is_refinable & (is_failing | is_neighbour)).any():
            return polygons + list(
                _iter_patches(mask, (mask != label) & (is_failing[mask] | is_failing[label]))
            )
        levels[is_refined] += 1


def draw_polygons(polygons: Iterable[ClassPolygon], mask: Pixels, background: int | None) -> Pixels:
    """Return the H×W label that LabelMe rasterizes from the polygons of `mask`."""
    canvas = Image.new("L", (mask.shape[1], len(mask)), IGNORE_INDEX if background is None else background)
    draw = ImageDraw.Draw(canvas)
    for class_index, vertices in polygons:
        draw.polygon(vertices, fill=class_index, outline=class_index)
    return np.asarray(canvas)


def _iter_regions(mask: Pixels, background: int | None) -> Iterator[_Region]:
    for class_index in np.unique(mask[mask != IGNORE_INDEX]).tolist():
        class_mask = mask == class_index
        if class_index == background:
            padded = np.pad(class_mask | (mask == IGNORE_INDEX), 1, constant_values=True).view(np.uint8)
            cv2.floodFill(padded, None, (0, 0), (0,))
            class_mask &= padded[1:-1, 1:-1] > 0
        contours, tree = cv2.findContours(class_mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        for contour, (*_, parent) in zip(contours, tree[0] if contours else (), strict=True):
            if parent < 0:
                area = cv2.contourArea(contour) + cv2.arcLength(contour, True) / 2 + 1
                yield _Region(area, class_index, np.asarray(contour, np.int32))


def _simplify_regions(regions: Iterable[_Region], tolerances: NDArray[np.float64]) -> Iterator[ClassPolygon]:
    """`tolerances` is indexed by class. It is limited to a quarter of each region's width."""
    for area, class_index, contour in regions:
        if area < min(_MIN_KEPT_AREA, 8 * tolerances[class_index] ** 2):
            continue
        tolerance = min(tolerances[class_index], area / max(cv2.arcLength(contour, True), 1) / 2)
        simplified = cv2.approxPolyDP(contour, tolerance, True) if tolerance else contour
        yield class_index, _to_vertices(simplified)


def _iter_ignored_polygons(mask: Pixels) -> Iterator[ClassPolygon]:
    """Cover exactly the ignored pixels. A polygon has no holes, so the mask is cut at the top of a hole."""
    is_ignored = (mask == IGNORE_INDEX).view(np.uint8)
    contours, tree = cv2.findContours(is_ignored, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    hole_tops = {
        int(contour[..., 1].min()) + 1 for index, contour in enumerate(contours) if tree[0, index, 3] >= 0
    }
    for top, bottom in pairwise([0, *sorted(hole_tops), len(mask)]):
        strip = is_ignored[top:bottom]
        for contour in cv2.findContours(strip, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=(0, top))[
            0
        ]:
            yield IGNORE_INDEX, _to_vertices(contour)


def _to_vertices(contour: NDArray[Any]) -> list[tuple[int, int]]:
    """A point or a straight line repeats its last vertex, since a polygon needs three."""
    vertices = [(int(x), int(y)) for x, y in contour.reshape(-1, 2).tolist()]
    return vertices + vertices[-1:] * (3 - len(vertices))


def _iter_patches(mask: Pixels, is_wrong: NDArray[np.bool_]) -> Iterator[ClassPolygon]:
    """Restore, row by row, the pixels that remain wrong where diagonally connected regions cross."""
    for value, start, length in zip(*compute_row_runs(np.where(is_wrong, mask, IGNORE_INDEX)), strict=True):
        if value != IGNORE_INDEX:
            y, x = divmod(int(start), mask.shape[1])
            yield int(value), [(x, y), (x + int(length) - 1, y), (x, y)]
