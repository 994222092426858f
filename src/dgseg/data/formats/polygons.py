"""Label files with shapes, one JSON file per image: the LabelMe and IDD formats."""

import base64
import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.dataset import FilePair, LabelReader, NoteCallback
from dgseg.errors import DgsegError
from dgseg.files import read_text
from dgseg.media.images import Pixels, read_exif_orientation, read_image_size, validate_image_size

UNCOVERED_NAME = "_background_"
"""The label value of pixels that no shape covers. It is LabelMe's name for them."""
BOXES_ONLY_HINT = "Export the annotations for segmentation, or list the image under 'skip' in a dataset.toml."

_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as in LabelMe's mask export
_MAX_COORDINATE = 10**6
_MAX_RADIUS_PER_SIDE = 20
"""Pillow's time for a circle grows with its radius, even outside the image."""


@contextmanager
def translate_parse_errors(origin: object, expected_format: str) -> Iterator[None]:
    """Translate the exceptions that a malformed JSON document causes into a `DgsegError` about `origin`."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DgsegError(f"{origin} is not {expected_format} ({reason}). Export it again.") from None


def parse_canvas_size(width: Any, height: Any, origin: object) -> tuple[int, int]:
    size = int(width), int(height)
    if min(size) < 1:
        raise ValueError(f"its size is {width}×{height}")
    validate_image_size(size, origin)
    return size


def parse_points(points: Any) -> list[tuple[float, float]]:
    vertices = [(float(x), float(y)) for x, y in points]
    if not all(abs(x) < _MAX_COORDINATE and abs(y) < _MAX_COORDINATE for x, y in vertices):
        raise ValueError("a point lies far outside the image")
    return vertices


@dataclass(frozen=True)
class ShapeReader(LabelReader):
    """Base class of the readers that rasterize shapes at their image's size."""

    ignores_exif: bool = False
    """Whether the coordinates refer to the image before its EXIF rotation."""

    @staticmethod
    def is_label_file(path: Path) -> bool:
        """Distinguish a label whose image is missing from an unrelated file with the same suffix."""
        return True

    def get_canvas_size(
        self, pair: FilePair, declared_size: tuple[Any, Any] = (None, None)
    ) -> tuple[int, int]:
        """Return the width and height that the label declares, or else those of the image."""
        if all(declared_size):
            return parse_canvas_size(*declared_size, pair.label_path)
        height, width = read_image_size(pair.image_path)
        if self.ignores_exif and read_exif_orientation(pair.image_path) > 4:
            return height, width
        return width, height


def read_file_head(path: Path) -> bytes:
    """Return the first MiB of a file, for format detection."""
    with path.open("rb") as file:
        return file.read(2**20)


def read_shape_names(path: Path) -> set[str]:
    """Return the shape names in a LabelMe file. An invalid file is reported later, when it is read."""
    with suppress(DgsegError), translate_parse_errors(path, "a LabelMe file"):
        return {str(shape["label"]) for shape in json.loads(read_text(path))["shapes"]}
    return set()


@dataclass(frozen=True)
class LabelMeReader(ShapeReader):
    """Later shapes cover earlier ones."""

    suffixes = (".json",)

    @staticmethod
    def is_label_file(path: Path) -> bool:
        return path.is_file() and b'"shapes"' in read_file_head(path)

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        with translate_parse_errors(pair.label_path, "a LabelMe file"):
            content = json.loads(read_text(pair.label_path))
            shapes = content["shapes"]
            names = [UNCOVERED_NAME, *(str(shape["label"]) for shape in shapes)]
            uncovered_index, *class_indices = self.label_map.map_values(names, pair.label_path)
            size = self.get_canvas_size(pair, (content.get("imageWidth"), content.get("imageHeight")))
            canvas = Image.new("L", size, uncovered_index)
            for shape, class_index in zip(shapes, class_indices, strict=True):
                _draw_shape(canvas, shape, class_index, pair.label_path)
        return np.asarray(canvas)


def _draw_shape(canvas: Image.Image, shape: dict[str, Any], class_index: int, origin: Path) -> None:
    draw, points = ImageDraw.Draw(canvas), parse_points(shape["points"])
    match shape.get("shape_type") or "polygon":
        case "polygon" | "oriented_rectangle" | "rotation" | "quadrilateral":
            draw.polygon(points, fill=class_index, outline=class_index)
        case "cuboid":  # X-AnyLabeling's eight projected vertices, whose convex hull is the silhouette
            if len(points) != 8:
                raise ValueError(f"a cuboid has {len(points)} vertices instead of 8")
            hull_indices = cv2.convexHull(np.array(points, np.float32), returnPoints=False).ravel().tolist()
            draw.polygon(
                [points[int(vertex)] for vertex in hull_indices], fill=class_index, outline=class_index
            )
        case "rectangle":
            columns, rows = zip(*points, strict=True)
            draw.rectangle((min(columns), min(rows), max(columns), max(rows)), fill=class_index)
        case "circle":
            radius = math.dist(*points)
            if radius > _MAX_RADIUS_PER_SIDE * max(canvas.size):
                raise ValueError(f"a circle's radius of {radius:.0f} pixels is far larger than the image")
            draw.circle(points[0], radius, fill=class_index)
        case "line" | "linestrip":
            draw.line(points, fill=class_index, width=_LINE_WIDTH, joint="curve")
        case "point":
            draw.circle(points[0], _POINT_RADIUS, fill=class_index)
        case "mask":
            try:
                stencil = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=("PNG",))
                validate_image_size(stencil.size, f"A shape's mask in {origin}")
                covered = Image.fromarray(np.asarray(stencil.convert("L")) > 0)
            except (OSError, SyntaxError, Image.DecompressionBombError):
                raise ValueError("a shape's mask is damaged") from None
            canvas.paste(class_index, (int(points[0][0]), int(points[0][1])), covered)
        case shape_type:
            raise ValueError(f"the shape type '{shape_type}' is unknown")


@dataclass(frozen=True)
class IddReader(LabelReader):
    """Rasterizes as IDD's official tools do. Ignored classes are drawn too, since they occlude others."""

    suffixes = (".json",)

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        index_by_name = self.label_map.indices
        with translate_parse_errors(pair.label_path, "an IDD polygon file"):
            content = json.loads(read_text(pair.label_path))
            size = parse_canvas_size(content["imgWidth"], content["imgHeight"], pair.label_path)
            canvas = Image.new("L", size, IGNORE_INDEX)
            draw = ImageDraw.Draw(canvas)
            for shape in content["objects"]:
                if shape.get("deleted") or len(shape["polygon"]) < 3:
                    continue
                name = (
                    shape["label"]
                    if shape["label"] in index_by_name
                    else shape["label"].removesuffix("group")
                )
                if name in index_by_name:
                    draw.polygon(parse_points(shape["polygon"]), fill=index_by_name[name])
                else:
                    note(f"Shapes with the unknown name '{shape['label']}' are skipped, as in IDD's tools")
        return np.asarray(canvas)
