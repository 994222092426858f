"""The size of an image's pixels, and their position on a map."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dgseg.errors import DgsegError
from dgseg.media.georeference import Georeference, import_rasterio
from dgseg.messages import format_option
from dgseg.optional import import_optional

Floats = NDArray[np.float64]
PixelSize = float | Sequence[float] | str
"""A pixel's side, its width and height, or text with a unit, such as "0.5mm" or "0.5x0.8mm"."""

_NUMBER = r"(\d*\.?\d+(?:e[-+]?\d+)?)"
_PIXEL_SIZE_PATTERN = re.compile(rf"{_NUMBER}(?: ?[x×] ?{_NUMBER})? ?((?!x)[^\W\d_]*)")

_MAX_EARTH_AXIS_ERROR = 0.005
"""A semi-major axis that differs from WGS 84's by a larger fraction is that of another celestial body."""
_MAX_SCALE_ERROR = 0.005
"""A projection within this relative error, such as UTM, is measured on the map, as a GIS does."""
_GRID_SIDE = 32
"""The scale is sampled on a grid with this many nodes per side, and interpolated with cubic splines."""
_MAX_EDGE_DEVIATION = 0.02
"""How many pixels a straight edge in longitude and latitude may deviate from the edge in the image."""


class _Ellipsoid(NamedTuple):
    geographic_crs: str
    semi_major_axis: float
    eccentricity: float

    def project_equal_area(self, degrees: Floats) -> Floats:
        """Lambert's cylindrical projection, for N×2 longitudes and latitudes."""
        longitude, latitude = np.radians(degrees.T)
        y = np.sin(latitude)
        if eccentricity := self.eccentricity:
            sine = eccentricity * y
            y = (1 - eccentricity**2) / (2 * eccentricity) * (sine / (1 - sine**2) + np.arctanh(sine))
        return self.semi_major_axis * np.column_stack([longitude, y])


_WGS84 = _Ellipsoid("EPSG:4326", 6_378_137.0, 0.081_819_190_842_621_5)


class PixelGeometry:
    """Pixels of one size, whose polygons keep the image's coordinates."""

    def __init__(self, axes: Floats | None = None, unit: str = "px") -> None:
        """The columns of the 2×2 `axes` are the steps to the next column and to the next row, in `unit`."""
        self._axes, self.unit = np.eye(2) if axes is None else axes, unit
        (a, b), (c, d) = self._axes
        self._pixel_area = abs(a * d - b * c)

    @classmethod
    def from_pixel_size(cls, pixel_size: PixelSize | None) -> Self:
        if pixel_size is None:
            return cls()
        with suppress(TypeError, ValueError):
            sides, unit = pixel_size, ""
            if isinstance(pixel_size, str) and (match := _PIXEL_SIZE_PATTERN.fullmatch(pixel_size.strip())):
                sides, unit = (float(match[1]), float(match[2] or match[1])), match[3]
            diagonal = np.broadcast_to(np.asarray(sides, float), 2)
            if ((diagonal > 1e-30) & (diagonal < 1e30)).all():
                return cls(np.diag(diagonal), unit or "unit")
        raise DgsegError(
            format_option("pixel_size"),
            f" cannot be {pixel_size!r}. Expected a positive size or WIDTHxHEIGHT, with an optional unit, as "
            "in 0.5mm or 0.5x0.8mm.",
        )

    def measure_steps(self, centres: Floats, steps: Floats) -> Floats:
        """The lengths of 2×N `steps` at 2×N `centres`. Both are x and y in pixels."""
        return np.asarray(np.hypot(*(self._axes @ steps)))

    def measure_areas(self, rows: slice, strip: NDArray[np.uint8], pixel_counts: NDArray[Any]) -> Floats:
        """The area of each of the 256 values in the mask's `rows`, which have these `pixel_counts`."""
        return np.asarray(pixel_counts * self._pixel_area)

    def measure_polygons(self, polygons: Any) -> Floats:
        """The areas of an array of shapely geometries in pixel coordinates."""
        return np.asarray(import_optional("shapely", "geo").area(polygons) * self._pixel_area)

    def convert_polygons(self, polygons: Any) -> Any:
        """Convert an array of shapely geometries from pixel coordinates to those of the GeoJSON."""
        return polygons


class _LocalMapGeometry(PixelGeometry):
    """Pixels on a map that is not tied to the Earth, such as a site grid. Polygons get map coordinates."""

    def __init__(self, transform: Any, scale: PixelGeometry) -> None:
        super().__init__(scale._axes, scale.unit)
        self._transform = transform

    def convert_polygons(self, polygons: Any) -> Any:
        return import_optional("shapely", "geo").transform(
            polygons, lambda x, y: self._transform @ (x, y), interleaved=False
        )


class _EllipsoidGeometry(PixelGeometry):
    """Pixels on a celestial body, measured in metres on its ellipsoid unless the map's scale is true."""

    def __init__(self, georeference: Georeference, crs: Any, shape: Sequence[int]) -> None:
        from scipy.interpolate import RectBivariateSpline

        self._georeference, self._crs, self._ellipsoid = georeference, crs, _find_ellipsoid(crs)
        if self._ellipsoid != _WGS84 and crs.is_geographic:  # GDAL swaps the axes of a westward longitude
            self._crs = import_rasterio().CRS.from_string(self._ellipsoid.geographic_crs)
        ys, xs = ((np.arange(_GRID_SIDE) + 0.5) * side / _GRID_SIDE for side in shape)
        nodes, spacing = np.reshape(np.meshgrid(xs, ys), (2, -1)), min(1, xs[0], ys[0])
        column_steps, row_steps = (
            (self._to_cartesian(nodes + offset) - self._to_cartesian(nodes - offset)) / spacing
            for offset in np.eye(2)[..., None] * spacing / 2
        )
        # The squared length of a step (x, y) is xx·x² + 2·xy·x·y + yy·y².
        xx, xy, yy = (column_steps**2).sum(0), (column_steps * row_steps).sum(0), (row_steps**2).sum(0)
        pixel_areas = np.sqrt(xx * yy - xy**2)
        self._splines: list[Any] = []
        if scale := _match_map_scale(crs, georeference.transform, np.array([[xx, xy], [xy, yy]])):
            super().__init__(scale._axes, scale.unit)
        else:
            super().__init__(unit="m")
            self._splines = [
                RectBivariateSpline(ys, xs, values.reshape(_GRID_SIDE, -1), bbox=[0, shape[0], 0, shape[1]])
                for values in (xx, xy, yy, pixel_areas)
            ]
        pixel_metres = math.sqrt(np.median(pixel_areas))
        self._decimals = math.ceil(math.log10(1000 * math.radians(_WGS84.semi_major_axis) / pixel_metres))
        """Coordinates are rounded to a thousandth of a pixel or less."""
        # In longitude and latitude, a straight line curves with at least the radius of its parallel.
        radius = np.hypot(*self._to_cartesian(nodes)[:2]).min() / pixel_metres
        self._max_edge_length = max(1, math.sqrt(8 * _MAX_EDGE_DEVIATION * radius))

    def measure_steps(self, centres: Floats, steps: Floats) -> Floats:
        if not self._splines:
            return super().measure_steps(centres, steps)
        (xx, xy, yy), (x, y) = (spline.ev(*centres[::-1]) for spline in self._splines[:3]), steps
        return np.asarray(np.sqrt(np.maximum(xx * x**2 + 2 * xy * x * y + yy * y**2, 0)))

    def measure_areas(self, rows: slice, strip: NDArray[np.uint8], pixel_counts: NDArray[Any]) -> Floats:
        if not self._splines:
            return super().measure_areas(rows, strip, pixel_counts)
        weights = self._splines[3](np.arange(rows.start, rows.stop) + 0.5, np.arange(strip.shape[1]) + 0.5)
        return np.asarray(np.bincount(strip.ravel(), weights.ravel(), 256), float)

    def measure_polygons(self, polygons: Any) -> Floats:
        if not self._splines:
            return super().measure_polygons(polygons)
        shapely = import_optional("shapely", "geo")
        projected = shapely.transform(self._reproject(polygons), self._ellipsoid.project_equal_area)
        return np.asarray(shapely.area(projected))

    def convert_polygons(self, polygons: Any) -> Any:
        shapely = import_optional("shapely", "geo")
        if self._ellipsoid != _WGS84:  # GeoJSON's longitude and latitude are the Earth's
            return shapely.transform(polygons, lambda points: self._to_map(points.T).T)
        return repair_polygons(
            shapely.transform(self._reproject(polygons), lambda points: points.round(self._decimals))
        )

    def _reproject(self, polygons: Any) -> Any:
        """From pixels to longitude and latitude, with a cut at the antimeridian."""
        shapely = import_optional("shapely", "geo")
        dense = shapely.segmentize(polygons, self._max_edge_length)
        result = shapely.transform(dense, lambda points: self._to_degrees(points.T).T)
        west, _, east, _ = shapely.bounds(result).T
        for index in np.flatnonzero((east - west > 180) | (west < -180) | (east > 180)):
            result[index] = _cut_at_antimeridian(result[index])
        return result

    def _to_map(self, pixels: Floats) -> Floats:
        """From 2×N x and y in pixels to 2×N coordinates of the CRS."""
        transform, gcps = self._georeference.transform, self._georeference.gcps
        if transform:
            return np.array(transform @ tuple(pixels))
        return np.array(import_rasterio("transform").xy(list(gcps), *pixels[::-1], offset="ul"))

    def _to_degrees(self, pixels: Floats) -> Floats:
        """From 2×N x and y in pixels to 2×N longitude and latitude."""
        points, warp = self._to_map(pixels), import_rasterio("warp")
        with suppress(import_rasterio("_err").CPLE_BaseError):
            degrees = np.array(warp.transform(self._crs, self._ellipsoid.geographic_crs, *points))
            if np.isfinite(degrees).all() and np.abs(degrees[1]).max() < 90 + 1e-6:
                return degrees
        raise DgsegError(
            f"The image extends beyond the area in which its CRS, {self._crs.to_string()[:80]}, has a "
            "longitude and latitude. Correct the CRS, or crop the image."
        )

    def _to_cartesian(self, pixels: Floats) -> Floats:
        """From 2×N x and y in pixels to 3×N geocentric coordinates in metres."""
        longitude, latitude = np.radians(self._to_degrees(pixels))
        _, semi_major_axis, eccentricity = self._ellipsoid
        radius = semi_major_axis / np.sqrt(1 - (eccentricity * np.sin(latitude)) ** 2)
        equatorial, z = radius * np.cos(latitude), radius * (1 - eccentricity**2) * np.sin(latitude)
        return np.array([equatorial * np.cos(longitude), equatorial * np.sin(longitude), z])


def build_pixel_geometry(
    shape: Sequence[int], georeference: Georeference | None, default: PixelGeometry
) -> PixelGeometry:
    """The geometry of an H×W image. `default` gives the pixel size unless `georeference` has a CRS."""
    if not georeference or not (georeference.transform or len(georeference.gcps) > 2):
        return default
    rasterio = import_rasterio()
    crs = georeference.crs and rasterio.CRS.from_user_input(georeference.crs)
    if crs and (crs.is_geographic or crs.is_projected):
        return _EllipsoidGeometry(georeference, crs, shape)
    transform = georeference.transform or rasterio.transform.from_gcps(georeference.gcps)
    return _LocalMapGeometry(transform, _get_map_scale(crs, transform) if crs else default)


def repair_polygons(polygons: Any) -> Any:
    """Make those of an array of shapely geometries valid whose moved vertices have crossed an edge."""
    shapely = import_optional("shapely", "geo")
    is_invalid = ~shapely.is_valid(polygons)
    polygons[is_invalid] = shapely.make_valid(polygons[is_invalid], method="structure", keep_collapsed=False)
    return polygons


def _find_ellipsoid(crs: Any) -> _Ellipsoid:
    """WGS 84 for a CRS of the Earth, and otherwise the CRS's own ellipsoid or sphere."""
    parameters = crs.to_dict()
    major = parameters.get("R") or parameters.get("a") or _WGS84.semi_major_axis
    if abs(major / _WGS84.semi_major_axis - 1) <= _MAX_EARTH_AXIS_ERROR:
        return _WGS84
    minor = parameters.get("b") or major * (1 - 1 / parameters.get("rf", math.inf))
    return _Ellipsoid(f"+proj=longlat +a={major} +b={minor}", major, math.sqrt(1 - (minor / major) ** 2))


def _get_map_scale(crs: Any, transform: Any) -> PixelGeometry:
    unit, metres = crs.units_factor
    return PixelGeometry(np.reshape(transform, (3, 3))[:2, :2], "m" if metres == 1 else unit)


def _match_map_scale(crs: Any, transform: Any, metrics: Floats) -> PixelGeometry | None:
    """The map's own scale, if it agrees in every direction with the 2×2×N `metrics` on the ground."""
    if not (crs.is_projected and transform):
        return None
    scale = _get_map_scale(crs, transform)
    to_pixels = np.linalg.inv(scale._axes * crs.units_factor[1])
    ratios = np.sqrt(np.linalg.eigvalsh(to_pixels.T @ metrics.T @ to_pixels))
    return scale if np.abs(ratios - 1).max() <= _MAX_SCALE_ERROR else None


def _cut_at_antimeridian(geometry: Any) -> Any:
    """Split a geometry in degrees into parts between -180 and 180. No edge spans 180 degrees or more."""
    shapely, parts = import_optional("shapely", "geo"), []
    for polygon in shapely.get_parts(geometry):
        shell, *holes = map(_fill_ring, shapely.get_rings(polygon))
        parts.extend(shapely.get_parts(shell.difference(shapely.union_all(holes)) if holes else shell))
    return parts[0] if len(parts) == 1 else shapely.multipolygons(parts)


def _fill_ring(ring: Any) -> Any:
    """The region that a ring in degrees encloses, between the longitudes -180 and 180."""
    shapely = import_optional("shapely", "geo")
    points = shapely.get_coordinates(ring)
    points[1:, 0] -= 360 * np.cumsum(np.round(np.diff(points[:, 0]) / 360))
    if abs(points[-1, 0] - points[0, 0]) > 180:  # it encloses a pole, to which its nearest vertex is joined
        start, turn = np.abs(points[:-1, 1]).argmax(), (points[-1, 0] - points[0, 0], 0)
        points = np.vstack([points[start:-1], points[: start + 1] + turn])
        points = np.vstack([points, [(points[end, 0], math.copysign(90, points[0, 1])) for end in (-1, 0)]])
    west, east = points[:, 0].min(), points[:, 0].max()
    turns = range(math.floor((west + 180) / 360), math.ceil((east + 180) / 360))
    shifted = repair_polygons(shapely.polygons([points - (360 * turn, 0) for turn in turns]))
    pieces = shapely.get_parts(shapely.intersection(shifted, shapely.box(-180, -90, 180, 90)))
    return shapely.union_all(pieces[shapely.area(pieces) > 0], grid_size=1e-12)
