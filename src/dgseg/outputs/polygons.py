"""Converting a mask to GeoJSON, with one feature for each object.

GDAL traces the 4-connected parts in each strip of rows as valid polygons. Parts that touch at a corner
form one object, a MultiPolygon. Only the objects that reach the current strip are in memory.
"""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dgseg.errors import DgsegError
from dgseg.media.georeference import Georeference, import_rasterio
from dgseg.media.signature import GEOJSON_HEADER
from dgseg.messages import format_option
from dgseg.optional import import_optional
from dgseg.outputs.components import (
    ComponentTracker,
    LabelledStrip,
    MaskSource,
    iter_mask_strips,
    validate_mask,
)
from dgseg.outputs.pixel_geometry import PixelGeometry, PixelSize, build_pixel_geometry, repair_polygons

_BATCH_SIZE = 4096


def extract_polygons(
    mask: ArrayLike,
    classes: Sequence[str],
    *,
    georeference: Georeference | None = None,
    pixel_size: PixelSize | None = None,
    simplify: float = 0,
) -> dict[str, Any]:
    """The GeoJSON FeatureCollection of an H×W `mask`, whose values index `classes`, or are 255 for none.

    Each object is a feature with the properties `class` and `area`. Coordinates are longitude and latitude
    with a `georeference`, and otherwise the column and row of pixel corners.

    Args:
        georeference, pixel_size: see `measure_mask`.
        simplify: the maximum deviation from the pixels' outline, in pixels. With 0, polygons are exact.
    """
    validate_tolerance(simplify)
    indices = validate_mask(mask, classes)
    geometry = build_pixel_geometry(indices.shape, georeference, PixelGeometry.from_pixel_size(pixel_size))
    features = iter_features(indices, classes, geometry, simplify)
    return {"type": "FeatureCollection", "features": list(map(json.loads, features))}


def validate_tolerance(simplify: float) -> None:
    if not 0 <= simplify < math.inf:
        raise DgsegError(format_option("simplify"), f" must be 0 or more pixels, got {simplify}.")


def write_polygons(
    path: Path, mask: MaskSource, classes: Sequence[str], geometry: PixelGeometry, simplify: float
) -> None:
    """Write the FeatureCollection of `mask`, with one feature per line."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f'{GEOJSON_HEADER},"features":[')
        for index, feature in enumerate(iter_features(mask, classes, geometry, simplify)):
            file.writelines([",\n" if index else "\n", feature])
        file.write("\n]}\n")


def iter_features(
    mask: MaskSource, classes: Sequence[str], geometry: PixelGeometry, simplify: float
) -> Iterator[str]:
    """Yield the JSON text of each object's feature. Its area is that of its pixels, even if simplified."""
    shapely, names = import_optional("shapely", "geo"), list(map(json.dumps, classes))
    for class_indices, polygons in _iter_objects(mask):
        areas = geometry.measure_polygons(polygons).tolist()
        outlines = repair_polygons(shapely.simplify(polygons, simplify)) if simplify else polygons
        texts = shapely.to_geojson(shapely.orient_polygons(geometry.convert_polygons(outlines)))
        for class_index, area, text in zip(class_indices, areas, texts, strict=True):
            properties = f'{{"class":{names[class_index]},"area":{float(f"{area:.12g}")}}}'
            yield f'{{"type":"Feature","properties":{properties},"geometry":{text}}}'


class _ComponentBuffer:
    """Collects the polygons of each component until the strip in which it ends."""

    def __init__(self) -> None:
        self._polygons_by_id: dict[int, list[Any]] = {}

    def pop_complete(
        self, strip: LabelledStrip, additions: Iterator[tuple[int, Any]]
    ) -> dict[int, list[Any]]:
        """Add pairs of an id in `strip` and a polygon, and return the components that end in `strip`."""
        merged: dict[int, list[Any]] = {}
        for previous_id, polygons in self._polygons_by_id.items():
            component_id = strip.id_by_previous_id[previous_id]
            shorter, longer = sorted((merged.get(component_id, []), polygons), key=len)
            longer += shorter
            merged[component_id] = longer
        for component_id, polygon in additions:
            merged.setdefault(component_id, []).append(polygon)
        self._polygons_by_id = {key: merged.pop(key) for key in list(merged) if strip.is_open[key]}
        return merged


def _iter_objects(mask: MaskSource) -> Iterator[tuple[list[int], Any]]:
    """Yield batches of 8-connected components: their class indices, and their geometries in pixels."""
    shapely = import_optional("shapely", "geo")
    part_tracker, object_tracker = (ComponentTracker(mask.shape[0], diagonal) for diagonal in (False, True))
    part_buffer, object_buffer = _ComponentBuffer(), _ComponentBuffer()
    previous_rows: list[tuple[int, int]] = []
    for rows, pixels in iter_mask_strips(mask):
        parts, objects = part_tracker.label_strip(pixels), object_tracker.label_strip(pixels)
        object_id_by_part_id = np.zeros(len(parts.is_open), np.int32)
        object_id_by_part_id[parts.labels] = objects.labels
        for part_id, object_id in previous_rows:  # a part may have ended with the previous strip
            object_id_by_part_id[parts.id_by_previous_id[part_id]] = objects.id_by_previous_id[object_id]
        previous_rows = list(set(zip(parts.labels[-1].tolist(), objects.labels[-1].tolist(), strict=True)))
        complete_parts = part_buffer.pop_complete(parts, _trace_parts(parts, rows.start))
        object_ids = object_id_by_part_id[list(complete_parts)].tolist()
        additions = zip(object_ids, map(_join_pieces, complete_parts.values()), strict=True)
        for batch in batched(object_buffer.pop_complete(objects, additions).items(), _BATCH_SIZE):
            geometries = [group[0] if len(group) == 1 else shapely.multipolygons(group) for _, group in batch]
            yield objects.class_indices[[object_id for object_id, _ in batch]].tolist(), np.array(geometries)


def _trace_parts(parts: LabelledStrip, top: int) -> Iterator[tuple[int, Any]]:
    """Yield the id and the polygon of each piece of a part, in a strip that starts at the row `top`."""
    shapely, rasterio = import_optional("shapely", "geo"), import_rasterio()
    # The transform is offset by one column, because rasterio warns about the identity.
    transform = rasterio.Affine.translation(1, top)
    shapes = import_rasterio("features").shapes(parts.labels, parts.labels > 0, 4, transform)
    for batch in batched(shapes, _BATCH_SIZE):
        rings = [ring for shape, _ in batch for ring in shape["coordinates"]]
        vertices = np.array([vertex for ring in rings for vertex in ring]) - (1, 0)
        ring_offsets = np.cumsum([0, *map(len, rings)])
        polygon_offsets = np.cumsum([0, *(len(shape["coordinates"]) for shape, _ in batch)])
        polygons = shapely.from_ragged_array(
            shapely.GeometryType.POLYGON, vertices, (ring_offsets, polygon_offsets)
        )
        yield from zip((int(part_id) for _, part_id in batch), polygons, strict=True)


def _join_pieces(pieces: list[Any]) -> Any:
    """The union of one part's pieces. Their holes bypass it, since they do not reach a strip's border."""
    if len(pieces) == 1:
        return pieces[0]
    shapely = import_optional("shapely", "geo")
    rings, piece_indices = shapely.get_rings(pieces, return_index=True)
    is_shell = np.diff(piece_indices, prepend=-1) > 0
    shell, *holes = shapely.get_rings(shapely.union_all(shapely.polygons(rings[is_shell])))
    # A tolerance of 0 removes the collinear vertices on the strips' borders.
    shell, *holes = shapely.simplify([shell, *holes], 0, preserve_topology=False)
    return shapely.polygons(shell, [*holes, *rings[~is_shell]] or None)
