"""An example's ground truth, prediction and errors, as translucent layers over its image.

They do not rely on colour alone: regions have boundaries, and the larger ones show their class index.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from dgseg.data.classes import IGNORE_INDEX, assign_class_colours
from dgseg.evaluation.findings import ExampleImage
from dgseg.media.images import Pixels, decode_image, encode_image
from dgseg.report.charts import LegendEntry
from dgseg.report.scores import OTHER_CLASS_NAME

_MAX_REGION_LABEL_COUNT = 24
_MIN_LABELLED_REGION_FRACTION = 0.004
_OPACITY = 165
_ERROR_COLOURS = ((0, 0, 0, 150), (255, 176, 0, 235), (86, 150, 233, 120))
"""The RGBA colours of correct, incorrect and unlabelled pixels."""


class RegionLabel(NamedTuple):
    class_index: int
    left: float
    top: float
    """`left` and `top` are in percent of the image's width and height."""


class OverlayLayer(NamedTuple):
    name: str
    png: bytes
    region_labels: Sequence[RegionLabel] = ()


class ExampleView(NamedTuple):
    example: ExampleImage
    size: tuple[int, int]
    layers: list[OverlayLayer]
    legend: list[LegendEntry]
    top_confusion: tuple[str, str, float] | None
    """The most frequent error: the true class, the predicted class, and its percentage of labelled pixels."""


def build_class_legend(classes: Sequence[str]) -> list[LegendEntry]:
    return [
        LegendEntry(name, "#" + bytes(colour).hex(), str(index))
        for index, (name, colour) in enumerate(zip(classes, assign_class_colours(classes), strict=True))
    ]


def build_example_view(example: ExampleImage, classes: Sequence[str]) -> ExampleView:
    truth, prediction = decode_image(example.truth), decode_image(example.prediction)
    is_error = (truth != prediction) & (truth != IGNORE_INDEX)
    masks = {"ground truth": example.truth, "prediction": example.prediction}
    layers, legend = build_overlay_layers(masks, classes)
    layers.append(
        OverlayLayer(
            "errors",
            _encode_palette_png(
                np.where(truth == IGNORE_INDEX, 2, is_error).astype(np.uint8), _ERROR_COLOURS
            ),
        )
    )
    top_confusion = None
    if is_error.any():
        counts = np.bincount(truth[is_error].astype(int) * 256 + prediction[is_error])
        true_index, predicted_index = divmod(int(counts.argmax()), 256)
        predicted_name = classes[predicted_index] if predicted_index < len(classes) else OTHER_CLASS_NAME
        top_confusion = (
            classes[true_index],
            predicted_name,
            float(100 * counts.max() / (truth != IGNORE_INDEX).sum()),
        )
    return ExampleView(example, (truth.shape[1], truth.shape[0]), layers, legend, top_confusion)


def build_overlay_layers(
    masks: Mapping[str, bytes], classes: Sequence[str]
) -> tuple[list[OverlayLayer], list[LegendEntry]]:
    """A layer for each of the named PNG `masks` of one image, and their common legend."""
    decoded = {name: decode_image(png) for name, png in masks.items()}
    layers = [
        OverlayLayer(name, _render_mask(mask, classes), list(_iter_region_labels(mask)))
        for name, mask in decoded.items()
    ]
    present = set(np.unique(list(decoded.values())).tolist())
    return layers, [entry for index, entry in enumerate(build_class_legend(classes)) if index in present]


def _render_mask(mask: Pixels, classes: Sequence[str]) -> bytes:
    """A PNG with white class boundaries, in which ignored pixels are transparent."""
    indices = mask.copy()
    colours = [(*colour, _OPACITY) for colour in assign_class_colours(classes)]
    if len(classes) < IGNORE_INDEX:  # otherwise the palette has no entry left for boundaries
        indices[:-1][mask[:-1] != mask[1:]] = indices[:, :-1][mask[:, :-1] != mask[:, 1:]] = len(classes)
        colours.append((255, 255, 255, 190))
    return _encode_palette_png(np.minimum(indices, len(colours)), [*colours, (0, 0, 0, 0)])


def _encode_palette_png(indices: Pixels, colours: Sequence[Sequence[int]]) -> bytes:
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes(), "RGBA")
    return encode_image(image, "PNG")


def _iter_region_labels(mask: Pixels) -> Iterator[RegionLabel]:
    """A label for each of the largest regions, at the point that is farthest from its boundary."""
    regions, min_area = [], _MIN_LABELLED_REGION_FRACTION * mask.size
    for class_index in np.flatnonzero(np.bincount(mask.ravel())[:IGNORE_INDEX] >= min_area).tolist():
        _, components, stats, _ = cv2.connectedComponentsWithStats(
            np.pad(mask == class_index, 1).view(np.uint8)
        )
        areas = stats[1:, cv2.CC_STAT_AREA]
        large = np.flatnonzero(areas >= min_area)
        regions += [(areas[component], class_index, components, component + 1) for component in large]
    regions.sort(key=lambda region: -region[0])
    for _, class_index, components, component in regions[:_MAX_REGION_LABEL_COUNT]:
        distances = cv2.distanceTransform((components == component).view(np.uint8), cv2.DIST_L2, 3)
        farthest = np.argwhere(distances == distances.max())
        top, left = 100 * (farthest[len(farthest) // 2] - 0.5) / mask.shape
        yield RegionLabel(class_index, round(left, 1), round(top, 1))
