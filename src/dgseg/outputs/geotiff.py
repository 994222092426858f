"""Writing a mask or a confidence map as a tiled GeoTIFF."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dgseg.data.classes import IGNORE_INDEX, Colour
from dgseg.media.georeference import Georeference, import_rasterio, open_dataset
from dgseg.media.raster import Pixels
from dgseg.media.signature import PREDICT_SIGNATURE
from dgseg.outputs.components import MaskSource

_TILE_SIDE = 256
_MAX_SIDE_WITHOUT_OVERVIEW = 2048


def write_geotiff(
    path: Path,
    values: MaskSource,
    georeference: Georeference | None,
    lut: Pixels | None = None,
    colours: Sequence[Colour] | None = None,
    description: str = "",
) -> None:
    """Write H×W `values`. With a `lut` of 256 label values, they are a mask, in which 255 is nodata."""
    (height, width), position = values.shape, georeference or Georeference()
    rasterio = import_rasterio()
    profile: dict[str, Any] = {"height": height, "width": width, "count": 1, "dtype": "uint8"}
    profile |= {"crs": position.crs, "transform": position.transform, "rpcs": position.rpcs}
    if position.gcps:
        profile |= {"gcps": list(position.gcps), "crs": position.crs or rasterio.CRS()}
    profile |= {"tiled": True, "blockxsize": _TILE_SIDE, "blockysize": _TILE_SIDE}
    profile |= {"compress": "deflate", "bigtiff": "if_safer", "nodata": None if lut is None else IGNORE_INDEX}
    level_count = ((max(height, width) - 1) // _MAX_SIDE_WITHOUT_OVERVIEW).bit_length()

    def iter_strips() -> Iterator[tuple[Any, Pixels]]:
        for top in range(0, height, _TILE_SIDE):
            strip = values[top : top + _TILE_SIDE, 0:width]
            yield ((top, top + len(strip)), (0, width)), strip if lut is None else lut[strip]

    with open_dataset(path, "w", **profile) as dataset:
        dataset.update_tags(TIFFTAG_SOFTWARE=PREDICT_SIGNATURE, TIFFTAG_IMAGEDESCRIPTION=description)
        if colours:
            dataset.write_colormap(1, dict(enumerate(colours)))
        for window, strip in iter_strips():
            dataset.write(strip, 1, window=window)
        if level_count:
            dataset.build_overviews([2 << level for level in range(level_count)])  # nearest neighbour
    # rasterio raises nothing if GDAL fails to flush its cache, so the file is read back.
    with suppress(OSError), open_dataset(path) as dataset:
        if len(dataset.overviews(1)) == level_count and all(
            np.array_equal(dataset.read(1, window=window), strip) for window, strip in iter_strips()
        ):
            return
    raise OSError(errno.EIO, "The GeoTIFF was not written completely. Check the free disk space", str(path))
