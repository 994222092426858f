"""Reading an image's position on a map, from its GeoTIFF tags or its sidecar files."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dgseg.errors import escape_non_utf8
from dgseg.files import PathLike, expand_path, read_text
from dgseg.media.errors import DecodeError, MediaError, SizeLimitError
from dgseg.media.images import list_tiff_tags, read_exif_orientation, read_tiff_tags
from dgseg.optional import import_optional

TIFF_SUFFIXES = (".tif", ".tiff")

_DRIVER_BY_SUFFIX = {
    **dict.fromkeys((*TIFF_SUFFIXES, ".msk"), "GTiff"),
    **{".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".bmp": "BMP", ".webp": "WEBP"},
}
"""GDAL is restricted to one driver, since others, such as VRT, open the files and URLs that a file names."""
_GEOREFERENCE_TAGS = ("ModelTiepointTag", "ModelTransformationTag", "RPCCoefficientTag")
_GDAL_CACHE_BYTES = 2**26


@dataclass(frozen=True)
class Georeference:
    """An image's position on a map. For a rasterio dataset, it is `Georeference(d.crs, d.transform)`."""

    crs: Any = None
    """A rasterio CRS, or text such as "EPSG:32633". None if it is unknown."""
    transform: Any = None
    """The `Affine` from column and row, with (0, 0) at the image's top left corner, to map coordinates."""
    gcps: tuple[Any, ...] = ()
    """rasterio's ground control points, if there is no `transform`."""
    rpcs: Any = None
    """A satellite's rational polynomial coefficients, which are only copied to the mask."""


def import_rasterio(module: str = "") -> Any:
    """Import rasterio, or one of its submodules."""
    rasterio = import_optional("rasterio", "geo")
    return import_optional(f"rasterio.{module}", "geo") if module else rasterio


@contextmanager
def open_dataset(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    """Open a rasterio dataset with a small block cache. GDAL's default is 5% of the memory."""
    rasterio, path = import_rasterio(), path.absolute()
    if escape_non_utf8(str(path)) != str(path):
        raise MediaError(path, "has a path that is not valid UTF-8, which GDAL cannot open. Rename it.")
    with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
            dataset = rasterio.open(path, mode, _DRIVER_BY_SUFFIX[path.suffix.lower()], **profile)
        with dataset:
            yield dataset


def read_georeference(path: PathLike) -> Georeference | None:
    """The georeference of the image at `path` as dgseg decodes it, or None if it has none."""
    path = expand_path(path)
    if path.suffix.lower() not in _DRIVER_BY_SUFFIX or not (_has_sidecar(path) or _has_geotiff_tags(path)):
        return None
    try:
        with open_dataset(path) as dataset:
            (gcps, gcp_crs), crs, transform, rpcs = dataset.gcps, dataset.crs, dataset.transform, dataset.rpcs
            width, height = dataset.width, dataset.height
    except (OSError, ValueError) as error:
        raise DecodeError(path, f"has a georeference that GDAL cannot read ({error}). Convert it.") from None
    if transform.is_identity and not (gcps or rpcs) and (world_path := _find_world_file(path)):
        transform = _read_world_file(world_path)
    orientation = _read_orientation(path)
    to_stored = _build_orientation_transform(orientation, width, height)
    rpcs = rpcs if orientation == 1 else None
    if not transform.is_identity and not transform.is_degenerate:
        return Georeference(crs or _read_prj_file(path), transform @ to_stored, rpcs=rpcs)
    for gcp in gcps:
        gcp.col, gcp.row = ~to_stored @ (gcp.col, gcp.row)
    return Georeference(gcp_crs, gcps=tuple(gcps), rpcs=rpcs) if gcps or rpcs else None


def is_georeferenced(path: Path) -> bool:
    """For a GeoTIFF, it does not need rasterio."""
    return _has_geotiff_tags(path) or read_georeference(path) is not None


def is_geotiff(content: bytes) -> bool:
    """Whether the `content` of a decodable image file has a georeference. GDAL does not see it."""
    return any(tag.name in _GEOREFERENCE_TAGS for tag in list_tiff_tags(io.BytesIO(content)))


def _has_sidecar(path: Path) -> bool:
    """Whether there is a world file or GDAL's .aux.xml."""
    return bool(_find_world_file(path) or _find_sidecar(path, [f"{path.suffix}.aux.xml"]))


def _find_sidecar(path: Path, suffixes: list[str]) -> Path | None:
    """The first existing file that has the stem of `path` and one of `suffixes`, also in upper case."""
    return next(filter(Path.exists, map(path.with_suffix, [*suffixes, *map(str.upper, suffixes)])), None)


def _find_world_file(path: Path) -> Path | None:
    """For a .tif, that is a .tfw, .tifw or .wld."""
    suffix = path.suffix.lower()
    return _find_sidecar(path, [f".{suffix[1]}{suffix[-1]}w", f"{suffix}w", ".wld"])


def _read_world_file(path: Path) -> Any:
    """GDAL silently ignores a world file that it cannot parse, such as one with a byte order mark."""
    try:
        a, d, b, e, x, y = map(float, read_text(path).split())  # x and y are the first pixel's centre
    except ValueError as error:
        raise DecodeError(path, f"is not a valid world file ({error}). Correct or remove it.") from None
    return import_rasterio().Affine(a, b, x - (a + b) / 2, d, e, y - (d + e) / 2)


def _has_geotiff_tags(path: Path) -> bool:
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    return not read_tiff_tags(path).keys().isdisjoint(_GEOREFERENCE_TAGS)


def _read_orientation(path: Path) -> int:
    """An image above the size limit is read in windows, which requires the orientation 1."""
    try:
        return read_exif_orientation(path)
    except SizeLimitError:
        return 1


def _read_prj_file(path: Path) -> Any:
    """The CRS in the .prj file that accompanies a world file. GDAL does not read it for these formats."""
    if not (prj_path := _find_sidecar(path, [".prj"])):
        return None
    try:
        return import_rasterio().CRS.from_wkt(read_text(prj_path), morph_from_esri_dialect=True)
    except ValueError as error:
        raise DecodeError(prj_path, f"holds no valid CRS ({error}). Correct or remove it.") from None


def _build_orientation_transform(orientation: int, width: int, height: int) -> Any:
    """The `Affine` from oriented to stored pixel coordinates. GDAL ignores the EXIF orientation."""
    affine = import_rasterio().Affine
    flips_x, flips_y = orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)
    flip = affine(1 - 2 * flips_x, 0, width * flips_x, 0, 1 - 2 * flips_y, height * flips_y)
    return flip @ affine.permutation() if orientation > 4 else flip
