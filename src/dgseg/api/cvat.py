"""A dgseg model as an auto-annotation function of CVAT:

cvat-cli task auto-annotate TASK_ID --function-module dgseg.api.cvat -p model=str:runs/fast
"""

from typing import Any, Unpack

import numpy as np
from PIL import Image

from dgseg.api.load import load
from dgseg.api.model_reference import ModelLike
from dgseg.data.classes import IGNORE_INDEX, normalise_class_name
from dgseg.inference.predictor import Predictor
from dgseg.inference.settings import InferenceKeywords
from dgseg.media.images import Pixels
from dgseg.optional import import_optional
from dgseg.outputs.polygons import extract_polygons

_Ring = list[list[float]]
"""The x and y of each vertex. The last one repeats the first."""
_POLYGON_TOLERANCE = 0.75
"""In pixels. It straightens the steps of a slanted edge."""


class SegmentationFunction:
    """Implements `cvat_sdk.auto_annotation.DetectionFunction`. A class named "background" gets no shapes."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._sdk = import_optional("cvat_sdk.auto_annotation", "cvat")
        self._encode_mask = import_optional("cvat_sdk.masks", "cvat").encode_mask
        self._class_indices = [
            index
            for index, name in enumerate(predictor.classes)
            if normalise_class_name(name) != "background"
        ]
        self.spec = self._sdk.DetectionFunctionSpec(
            labels=[self._sdk.label_spec(predictor.classes[index], index) for index in self._class_indices]
        )

    def detect(self, context: Any, image: Image.Image) -> list[Any]:
        """One mask for each class, or polygons. Pixels below `context.conf_threshold` get no class."""
        mask, _, confidence = self._predictor.assess(image, confidence=bool(context.conf_threshold))
        if confidence is not None:
            mask = np.where(confidence < 255 * context.conf_threshold, np.uint8(IGNORE_INDEX), mask)
        if context.conv_mask_to_poly:
            return self._build_polygons(mask)
        return [
            self._sdk.mask(index, self._encode_mask(class_mask))
            for index in self._class_indices
            if (class_mask := mask == index).any()
        ]

    def _build_polygons(self, mask: Pixels) -> list[Any]:
        classes, shapes = self._predictor.classes, []
        for feature in extract_polygons(mask, classes, simplify=_POLYGON_TOLERANCE)["features"]:
            index, geometry = classes.index(feature["properties"]["class"]), feature["geometry"]
            if index in self._class_indices:
                parts = (
                    [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
                )
                shapes += [self._sdk.polygon(index, _join_rings(*rings)) for rings in parts]
        return shapes


def _join_rings(shell: _Ring, *holes: _Ring) -> list[float]:
    """A CVAT polygon has no holes, so a zero-width cut joins each to the nearest vertex of `shell`."""
    vertices, detours = np.array(shell), [[vertex] for vertex in shell[:-1]]
    for hole in holes:
        index = np.hypot(*(vertices[:-1] - hole[0]).T).argmin()
        detours[index] += [*hole, shell[index]]
    return [float(value) for detour in detours for vertex in detour for value in vertex]


def create(
    model: ModelLike, device: str = "auto", precision: str = "auto", **options: Unpack[InferenceKeywords]
) -> SegmentationFunction:
    """The factory that `cvat-cli` calls with its `-p` parameters, which are those of `dgseg.load`."""
    return SegmentationFunction(load(model, device, precision, **options))
