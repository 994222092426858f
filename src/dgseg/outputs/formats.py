"""The output formats of `predict`, and one writer for each.

To add a format, list its `OutputFormat` in `OUTPUT_FORMATS`, and return its writer from `build_writers`.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dgseg.data.classes import IGNORE_INDEX, Colour, assign_class_colours, normalise_class_name
from dgseg.data.formats.street_labels import CITYSCAPES_ID_BY_CLASS
from dgseg.errors import DgsegError, format_list
from dgseg.files import parse_json
from dgseg.inference.overlay import draw_overlay
from dgseg.inference.predictor import Predictor
from dgseg.media.georeference import Georeference
from dgseg.media.images import Pixels, decode_image, encode_image, open_pillow_image
from dgseg.media.raster import iter_row_strips
from dgseg.media.signature import PREDICT_SIGNATURE
from dgseg.messages import format_option
from dgseg.outputs.components import MaskSource
from dgseg.outputs.geotiff import write_geotiff
from dgseg.outputs.legend import Legend
from dgseg.outputs.measurement_table import MEASUREMENTS_FILENAME, append_measurements
from dgseg.outputs.measurements import compute_measurements
from dgseg.outputs.pixel_geometry import PixelGeometry, build_pixel_geometry
from dgseg.outputs.polygons import write_polygons

CLASSES_KEY = "dgseg classes"
"""The key of a mask's JSON object from each label value to its class name.

It names a text chunk in a PNG. A TIFF's description is "KEY=JSON".
"""

_JPEG_TOLERANCE = 2


class FrameResult(NamedTuple):
    """What a writer gets for one image, page or video frame."""

    name: str
    """The value of the tables' column `file`."""
    image: Pixels
    """h×w×3. It is downsampled if the input is read in windows."""
    overlay_mask: Pixels
    """The h×w mask of `image`."""
    mask: MaskSource
    """H×W, at the input's size."""
    confidence: MaskSource | None
    georeference: Georeference | None = None


WriteFunction = Callable[[Path, FrameResult], object]
"""Writes one result to a path. Several threads call it at once."""


class OutputFormat(NamedTuple):
    subdirectory: str
    suffix: str
    video_suffix: str | None = None
    """If set, a video has one file with this suffix instead of one file per frame."""
    geotiff_suffix: str | None = None
    """If set, it replaces `suffix` for an image that is georeferenced or read in windows."""
    is_table: bool = False
    """Whether all results are appended to one file, which is named `subdirectory` + `suffix`."""


MASKS = OutputFormat("masks", ".png", geotiff_suffix=".tif")
OVERLAYS = OutputFormat("overlays", ".jpg", ".mp4")
CONFIDENCE = OutputFormat("confidence", ".png", geotiff_suffix=".tif")
POLYGONS = OutputFormat("polygons", ".geojson")
MEASUREMENTS = OutputFormat(Path(MEASUREMENTS_FILENAME).stem, ".csv", is_table=True)
OUTPUT_FORMATS = (POLYGONS, CONFIDENCE, OVERLAYS, MASKS)
"""The formats with a subdirectory, in commit order.

Masks come last, so that a failed commit leaves them consistent with their rows.
"""


class OutputWriter(NamedTuple):
    format: OutputFormat
    write: WriteFunction
    writes_video_frames: bool
    """Whether each frame of a video is written. Images and the pages of a stack always are."""


def build_writers(
    predictor: Predictor,
    legend: Legend | None,
    *,
    cityscapes_ids: bool,
    frame_masks: bool,
    confidence: bool,
    polygons: bool,
    simplify: float,
    measure: bool,
    pixel_geometry: PixelGeometry,
) -> list[OutputWriter]:
    """The writers that the options of `predict` request. `open_video_writer` writes a video's overlay."""
    classes, colours = predictor.classes, predictor.colours

    def write_overlay(path: Path, result: FrameResult) -> None:
        path.write_bytes(encode_overlay(result.image, result.overlay_mask, colours, legend))

    def build_geometry(result: FrameResult) -> PixelGeometry:
        return build_pixel_geometry(result.mask.shape, result.georeference, pixel_geometry)

    def write_geojson(path: Path, result: FrameResult) -> None:
        write_polygons(path, result.mask, classes, build_geometry(result), simplify)

    def write_measurements(path: Path, result: FrameResult) -> None:
        append_measurements(
            path, result.name, compute_measurements(result.mask, classes, build_geometry(result))
        )

    writers = [
        OutputWriter(MASKS, _build_mask_writer(classes, colours, cityscapes_ids), frame_masks),
        OutputWriter(OVERLAYS, write_overlay, False),
    ]
    if confidence:
        writers.append(OutputWriter(CONFIDENCE, _write_confidence, True))
    if polygons:
        writers.append(OutputWriter(POLYGONS, write_geojson, True))
    if measure:
        writers.append(OutputWriter(MEASUREMENTS, write_measurements, True))
    return writers


def build_mask_encoder(
    classes: Sequence[str], colours: Sequence[Colour], cityscapes_ids: bool = False
) -> Callable[[Pixels], bytes]:
    """Return an encoder of palette PNGs of class indices, or of grey PNGs of Cityscapes ids."""
    lut, class_table = _build_label_table(classes, cityscapes_ids)
    # With fewer than 256 palette entries, Pillow would write fewer than 8 bits per pixel.
    palette = np.array(colours, np.uint8).tobytes().ljust(768, b"\0")
    png_info = _build_png_signature()
    png_info.add_text(CLASSES_KEY, class_table)

    def encode_mask(indices: Pixels) -> bytes:
        mask = Image.fromarray(lut[indices] if cityscapes_ids else indices)
        if not cityscapes_ids:
            mask.putpalette(palette)
        return encode_image(mask, "PNG", pnginfo=png_info)

    return encode_mask


def _build_label_table(classes: Sequence[str], cityscapes_ids: bool) -> tuple[Pixels, str]:
    """The label value of each of the 256 mask values, and the JSON for `CLASSES_KEY`."""
    label_values = _get_cityscapes_ids(classes) if cityscapes_ids else range(len(classes))
    lut = np.full(256, IGNORE_INDEX, np.uint8)
    lut[: len(classes)] = label_values
    return lut, json.dumps(dict(zip(label_values, classes, strict=True)))


def _build_mask_writer(
    classes: Sequence[str], colours: Sequence[Colour], cityscapes_ids: bool
) -> WriteFunction:
    encode_mask = build_mask_encoder(classes, colours, cityscapes_ids)
    lut, class_table = _build_label_table(classes, cityscapes_ids)
    table_colours, description = None if cityscapes_ids else colours, f"{CLASSES_KEY}={class_table}"

    def write_mask(path: Path, result: FrameResult) -> None:
        if path.suffix == MASKS.geotiff_suffix:
            write_geotiff(path, result.mask, result.georeference, lut, table_colours, description)
        else:
            path.write_bytes(encode_mask(result.mask[:, :]))

    return write_mask


def _write_confidence(path: Path, result: FrameResult) -> None:
    assert result.confidence is not None
    if path.suffix == CONFIDENCE.geotiff_suffix:
        write_geotiff(path, result.confidence, result.georeference)
    else:
        options = {"pnginfo": _build_png_signature(), "compress_level": 1}
        path.write_bytes(encode_image(result.confidence[:, :], "PNG", **options))


def select_writers(writers: Iterable[OutputWriter], is_video: bool) -> list[OutputWriter]:
    """The writers that write one file for each image, page or frame of an input."""
    return [writer for writer in writers if writer.writes_video_frames or not is_video]


def get_written_formats(writers: Iterable[OutputWriter], is_video: bool) -> list[OutputFormat]:
    """The formats in which an input gets any file."""
    return [
        writer.format
        for writer in writers
        if not is_video or writer.writes_video_frames or writer.format.video_suffix
    ]


def _get_cityscapes_ids(classes: Sequence[str]) -> list[int]:
    if unknown := [name for name in classes if normalise_class_name(name) not in CITYSCAPES_ID_BY_CLASS]:
        raise DgsegError(
            f"Cityscapes has no id for the model's {format_list(map(repr, unknown))}. Omit ",
            format_option("encoding"),
            ".",
        )
    return [CITYSCAPES_ID_BY_CLASS[normalise_class_name(name)] for name in classes]


def _build_png_signature() -> PngInfo:
    png_info = PngInfo()
    png_info.add_text("Software", PREDICT_SIGNATURE)
    return png_info


def encode_overlay(
    image: Pixels, mask: Pixels, colours: Sequence[Colour], legend: Legend | None = None
) -> bytes:
    overlay = Image.new("RGB", (mask.shape[1], len(mask)), None)
    for rows in iter_row_strips(*mask.shape):
        overlay.paste(Image.fromarray(draw_overlay(image[rows], mask[rows], colours)), (0, rows.start))
    if legend:
        legend.draw_on_image(overlay, mask)
    return encode_image(overlay, "JPEG", quality=90, comment=PREDICT_SIGNATURE)


def has_cityscapes_ids(mask_path: Path) -> bool:
    """Whether `predict` wrote this mask without a palette. False if the file is unreadable."""
    with suppress(DgsegError), open_pillow_image(mask_path) as mask:
        return mask.mode == "L"
    return False


def is_overlay_of(image: Pixels, mask_path: Path, overlay_path: Path) -> bool:
    """Whether drawing the stored mask over the H×W×3 `image` reproduces the stored overlay."""
    with (
        suppress(DgsegError, KeyError, ValueError),
        open_pillow_image(mask_path) as mask,
        open_pillow_image(overlay_path) as overlay,
    ):
        if not mask.size == overlay.size == image.shape[1::-1]:
            return False
        class_by_value, indices = parse_json(mask.info[CLASSES_KEY]), np.asarray(mask)
        classes = list(class_by_value.values())
        if palette := mask.getpalette():
            colours: Sequence[Colour] = [(red, green, blue) for red, green, blue in batched(palette, 3)]
        else:
            lut = np.full(256, IGNORE_INDEX, np.uint8)
            lut[list(map(int, class_by_value))] = range(len(classes))
            indices, colours = lut[indices], assign_class_colours(classes)
        for legend in (Legend(classes, colours[: len(classes)]), None):
            expected = decode_image(encode_overlay(image, indices, colours, legend))
            if np.abs(expected.astype(np.int16) - np.asarray(overlay)).max() <= _JPEG_TOLERANCE:
                return True
    return False
