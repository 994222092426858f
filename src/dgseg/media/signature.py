"""Recognising the files that `dgseg predict` has written, by a signature in their metadata."""

from contextlib import suppress
from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.media.images import open_pillow_image, read_tiff_tags
from dgseg.media.video import open_video
from dgseg.media.video_formats import VIDEO_SUFFIXES

PREDICT_SIGNATURE = "Written by dgseg predict"
GEOJSON_HEADER = f'{{"type":"FeatureCollection","generator":"{PREDICT_SIGNATURE}"'

_SIGNED_DIRECTORIES = frozenset({"confidence", "overlays", "masks", "polygons"})
"""The subdirectories of `outputs.formats`."""


def has_predict_signature(path: Path) -> bool:
    """Whether the file at `path` is signed. False if it is unreadable."""
    with suppress(DgsegError, AttributeError, OSError):
        if path.suffix == ".geojson":
            with path.open("rb") as file:
                return file.read(len(GEOJSON_HEADER)) == GEOJSON_HEADER.encode()
        if path.suffix == ".tif":
            return read_tiff_tags(path).get("Software") == PREDICT_SIGNATURE
        if path.suffix.lower() in VIDEO_SUFFIXES:
            with open_video(path) as video:
                return bool(video.comment == PREDICT_SIGNATURE)
        with open_pillow_image(path) as image:
            return PREDICT_SIGNATURE in (image.info.get("Software"), image.info.get("comment", b"").decode())
    return False


def is_predict_output(path: Path) -> bool:
    """Whether `path` is a signed file in an output subdirectory. Files elsewhere are not opened."""
    return not _SIGNED_DIRECTORIES.isdisjoint(path.absolute().parts) and has_predict_signature(path)
