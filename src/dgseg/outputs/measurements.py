"""Measuring each class of a mask: its pixel count, area, object count and skeleton length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dgseg.media.georeference import Georeference
from dgseg.outputs.components import ComponentTracker, MaskSource, iter_mask_strips, validate_mask
from dgseg.outputs.pixel_geometry import PixelGeometry, PixelSize, build_pixel_geometry
from dgseg.outputs.skeleton import measure_skeleton_lengths


class Measurement(NamedTuple):
    """The measurements of one class in one mask."""

    class_name: str
    pixel_count: int
    area: float
    """In `unit` squared."""
    object_count: int
    """The number of regions whose pixels touch at an edge or a corner."""
    length: float
    """The total length of the objects' skeletons, in `unit`."""
    unit: str
    """"px", the unit of the pixel size, or that of the CRS, such as "m"."""


def measure_mask(
    mask: ArrayLike,
    classes: Sequence[str],
    *,
    georeference: Georeference | None = None,
    pixel_size: PixelSize | None = None,
) -> list[Measurement]:
    """One `Measurement` for each of `classes`, in an H×W `mask` of their indices. 255 is no class.

    Args:
        georeference: the mask's position on a map, as from `read_georeference`.
        pixel_size: without a CRS, a pixel's side, its width and height, or text such as "0.5mm".
    """
    indices = validate_mask(mask, classes)
    geometry = build_pixel_geometry(indices.shape, georeference, PixelGeometry.from_pixel_size(pixel_size))
    return compute_measurements(indices, classes, geometry)


def compute_measurements(
    mask: MaskSource, classes: Sequence[str], geometry: PixelGeometry
) -> list[Measurement]:
    pixel_counts, object_counts, areas = np.zeros(256, np.int64), np.zeros(256, np.int64), np.zeros(256)
    tracker = ComponentTracker(mask.shape[0], connects_diagonals=True)
    for rows, strip in iter_mask_strips(mask):
        strip_counts, objects = np.bincount(strip.ravel(), minlength=256), tracker.label_strip(strip)
        pixel_counts += strip_counts
        areas += geometry.measure_areas(rows, strip, strip_counts)
        object_counts += np.bincount(objects.class_indices[~objects.is_open], minlength=256)
    columns = (pixel_counts, areas, object_counts, measure_skeleton_lengths(mask, geometry))
    return [
        Measurement(name, pixel_count, area, object_count, length, geometry.unit)
        for name, pixel_count, area, object_count, length in zip(
            classes, *(column.tolist() for column in columns), strict=False
        )
    ]
