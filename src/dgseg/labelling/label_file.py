"""One image's label file: a greyscale PNG of class indices, with its metadata in private chunks.

A single rename therefore replaces the labels and their origin together. The chunks are marked as unsafe to
copy, so an image editor drops them, and all pixels of the edited file count as a person's.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.formats.masks import read_mask
from dgseg.data.rle import count_values
from dgseg.errors import DgsegError
from dgseg.labelling.records import ImageLabels
from dgseg.media.images import Pixels, decode_image, encode_image, open_pillow_image

_SUMMARY_CHUNK, _ACCEPTED_CHUNK, _PREDICTION_CHUNK = b"dgSM", b"dgAC", b"dgPR"
_MAX_PREDICTION_SIDE = 1024


@dataclass(frozen=True)
class LabelSummary:
    revision: int
    pixel_counts: list[int]
    """For each class, up to the last one that occurs."""
    undecided_count: int
    accuracy: float | None = None


@dataclass(frozen=True)
class LabelFile(ImageLabels):
    initial_prediction: bytes = b""
    """The result of `encode_prediction` for the prediction that was shown before the first edit."""

    def encode(self) -> bytes:
        chunks = PngInfo()
        chunks.add(_SUMMARY_CHUNK, json.dumps(asdict(self.summarise())).encode())
        chunks.add(_ACCEPTED_CHUNK, zlib.compress(np.packbits(self.is_accepted).tobytes(), 1))
        chunks.add(_PREDICTION_CHUNK, self.initial_prediction)
        return encode_image(self.mask, "PNG", pnginfo=chunks, compress_level=1)

    def summarise(self) -> LabelSummary:
        counts, accuracy = count_values(self.mask), None
        if self.initial_prediction and not counts[IGNORE_INDEX]:
            accuracy = _compute_miou(decode_image(self.initial_prediction), _subsample(self.mask))
        class_counts = np.trim_zeros(counts[:IGNORE_INDEX], "b").tolist()
        return LabelSummary(self.revision, class_counts, int(counts[IGNORE_INDEX]), accuracy)


def encode_prediction(mask: Pixels) -> bytes:
    return encode_image(_subsample(mask), "PNG", compress_level=1)


def read_label_file(path: Path) -> LabelFile:
    mask = read_mask(path)
    if mask.ndim != 2 or mask.dtype != np.uint8:
        raise DgsegError(f"{path} is not an 8-bit image of class indices. Save it as a greyscale PNG.")
    with open_pillow_image(path) as image:
        return _build_label_file(mask, image, path.stat().st_mtime_ns // 10**6)


def decode_label_file(content: bytes) -> LabelFile:
    """The inverse of `LabelFile.encode`."""
    with Image.open(BytesIO(content), formats=["PNG"]) as image:
        return _build_label_file(np.asarray(image), image, 0)


def read_label_summary(path: Path) -> LabelSummary:
    """Decodes the pixels only if another program has written the file."""
    with open_pillow_image(path) as image:
        if summary := _get_chunks(image).get(_SUMMARY_CHUNK):
            return LabelSummary(**json.loads(summary))
    return read_label_file(path).summarise()


def _build_label_file(mask: Pixels, image: Image.Image, default_revision: int) -> LabelFile:
    chunks = _get_chunks(image)
    if _SUMMARY_CHUNK not in chunks:
        return LabelFile(mask, np.zeros(mask.shape, bool), default_revision)
    bits = np.frombuffer(zlib.decompressobj().decompress(chunks[_ACCEPTED_CHUNK], mask.size), np.uint8)
    is_accepted = np.unpackbits(bits, count=mask.size).reshape(mask.shape).view(bool)
    revision = json.loads(chunks[_SUMMARY_CHUNK])["revision"]
    return LabelFile(mask, is_accepted, revision, chunks[_PREDICTION_CHUNK])


def _get_chunks(image: Image.Image) -> dict[bytes, bytes]:
    return {chunk[0]: chunk[1] for chunk in getattr(image, "private_chunks", ())}


def _subsample(mask: Pixels) -> Pixels:
    stride = -(-max(mask.shape) // _MAX_PREDICTION_SIDE)
    return np.ascontiguousarray(mask[::stride, ::stride])


def _compute_miou(prediction: Pixels, label: Pixels) -> float:
    """The mean IoU over the classes that occur in either mask."""
    intersections = np.bincount(label[prediction == label], minlength=256)[:IGNORE_INDEX]
    unions = (count_values(prediction) + count_values(label))[:IGNORE_INDEX] - intersections
    return float(np.mean(intersections[unions > 0] / unions[unions > 0]))
