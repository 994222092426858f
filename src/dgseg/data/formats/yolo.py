"""YOLO segmentation labels: one text file per image, with a class and a polygon on every line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.data.dataset import FilePair, NoteCallback
from dgseg.data.formats.polygons import BOXES_ONLY_HINT, UNCOVERED_NAME, ShapeReader, read_file_head
from dgseg.errors import DgsegError
from dgseg.files import read_text
from dgseg.media.images import Pixels, read_image_size

_ROUNDING_TOLERANCE_PIXELS = 0.05
"""Rounding to six decimals can move a vertex just below its integer pixel coordinate."""
_BOX_TOLERANCE_PIXELS = 1.01
"""Converters round a box's vertices to integer pixels."""
_MAX_SAMPLED_FILE_COUNT = 200


def get_yolo_label_path(image_directory: Path) -> Path:
    """Replace the last `images` component with `labels`. Without one, labels are next to their images."""
    parts = list(image_directory.parts)
    if "images" in parts:
        parts[-1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


@dataclass(frozen=True)
class YoloReader(ShapeReader):
    """Rasterizes as Ultralytics does: vertices are truncated, and smaller shapes cover larger ones."""

    suffixes = (".txt",)
    fills_oriented_boxes: bool = False

    @staticmethod
    def is_label_file(path: Path) -> bool:
        return path.is_file() and bool(re.match(rb"\W*+[\d.]+([ \t]+[-+\d.e]+){4}", read_file_head(path)))

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        (uncovered_index,) = self.label_map.map_values([UNCOVERED_NAME], pair.label_path)
        if pair.label_file == pair.image_file:
            note("Images without a label file are entirely the 'uncovered' class")
            return np.full(read_image_size(pair.image_path), uncovered_index, np.uint8)
        shapes = _read_shapes(pair.label_path)
        class_indices = self.label_map.map_values([class_id for class_id, _ in shapes], pair.label_path)
        width, height = self.get_canvas_size(pair)
        polygons = [
            (vertices * (width, height) + _ROUNDING_TOLERANCE_PIXELS).astype(np.int32)
            for _, vertices in shapes
        ]
        label = np.full((height, width), uncovered_index, np.uint8)
        for index in sorted(range(len(polygons)), key=lambda index: -cv2.contourArea(polygons[index])):
            cv2.fillPoly(label, [polygons[index]], (class_indices[index],))
        return label

    def find_oriented_boxes(self, pairs: Iterable[FilePair]) -> FilePair | None:
        """Return a pair with a rotated box, if every shape in the first label files is a box.

        A line of YOLO's OBB format has the syntax of a four-vertex polygon, so only the geometry of many
        shapes tells them apart. A box is any parallelogram, since exports may stretch their images.
        """
        if self.fills_oriented_boxes:
            return None
        example = None
        labelled = (pair for pair in pairs if pair.label_file != pair.image_file)
        for pair in islice(labelled, _MAX_SAMPLED_FILE_COUNT):
            try:
                polygons = [vertices for _, vertices in _read_shapes(pair.label_path)]
                if any(len(vertices) != 4 for vertices in polygons):
                    return None
                size = self.get_canvas_size(pair)
            except (DgsegError, OSError):  # reported when the pair is decoded
                continue
            for vertices in polygons:
                edges = (np.roll(vertices, -1, axis=0) - vertices) * size
                if np.abs(edges[0] + edges[2]).max() <= _BOX_TOLERANCE_PIXELS:
                    if np.abs(edges).min(axis=1).max() > _BOX_TOLERANCE_PIXELS:  # an edge is oblique
                        example = example or pair
                elif ((vertices > 0) & (vertices < 1)).all():  # otherwise it may be clipped to the image
                    return None
        return example


def _read_shapes(path: Path) -> list[tuple[int, NDArray[np.float64]]]:
    lines = enumerate(read_text(path).splitlines(), 1)
    return [_parse_polygon_line(line, f"Line {number} of {path}") for number, line in lines if line.strip()]


def _parse_polygon_line(line: str, origin: str) -> tuple[int, NDArray[np.float64]]:
    """Return the class id, and the N×2 vertices as fractions of the image's width and height."""
    try:
        class_id, *coordinates = map(float, line.split())
    except ValueError:
        raise DgsegError(f"{origin} contains non-numeric text. Export the labels again.") from None
    if len(coordinates) == 4:
        raise DgsegError(f"{origin} is a box for detection, not a polygon. {BOXES_ONLY_HINT}")
    points = np.array(coordinates)
    if not class_id.is_integer() or len(points) < 6 or len(points) % 2 or not (abs(points - 0.5) < 1).all():
        raise DgsegError(
            f"{origin} is not a polygon, but perhaps a pose or a prediction. Expected a class number and "
            "three or more x y pairs from 0 to 1. Export the annotations for segmentation."
        )
    return int(class_id), points.reshape(-1, 2)
