"""Label readers for the output of `dgseg pick`, in which corrections take precedence over pre-labels."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dgseg.data.classes import IGNORE_INDEX, Colour, normalise_class_name
from dgseg.data.dataset import FilePair, NoteCallback
from dgseg.data.digests import hash_pixels
from dgseg.data.formats.coco import CocoImage, CocoReader
from dgseg.data.formats.coco_runs import Runs
from dgseg.data.formats.masks import MaskReader
from dgseg.data.label_map import LabelValue
from dgseg.data.palettes import PaletteUsage
from dgseg.data.prelabels import CVAT_COLOURS_KEY, compute_prelabel_id
from dgseg.data.rle import count_values
from dgseg.errors import DgsegError
from dgseg.media.images import Pixels, open_pillow_image, read_image


def compute_mask_id(category: str, runs: Runs) -> str:
    """Hash one COCO annotation, independently of its run-length encoding."""
    nonempty_runs = runs[runs[:, 1] > runs[:, 0]].astype("<i8")
    return hashlib.sha256(
        ascii(normalise_class_name(category)).encode() + nonempty_runs.tobytes()
    ).hexdigest()[:16]


@dataclass(frozen=True)
class PickedCocoReader(CocoReader):
    """Draws unchanged pre-labels first, then edited ones, and then the annotator's new shapes."""

    mask_ids: frozenset[str] = field(default=frozenset(), repr=False)
    """They change only together with the annotation file, which invalidates cached statistics."""

    def sort_shapes(self, image: CocoImage, regions: Sequence[Runs]) -> list[int]:
        # `pick` writes one run-length mask per class, and tools append new shapes after those.
        leading_categories: set[str] = set()
        for category, segmentation in image.shapes:
            if isinstance(segmentation, list) or category in leading_categories:
                break
            leading_categories.add(category)

        def get_layer(index: int) -> tuple[int, int]:
            if compute_mask_id(image.shapes[index][0], regions[index]) in self.mask_ids:
                return 0, index
            return (1, index) if index < len(leading_categories) else (2, 0)

        return sorted(super().sort_shapes(image, regions), key=get_layer)


@dataclass(frozen=True)
class PickedCvatReader(MaskReader):
    """CVAT exports no mask for a frame without shapes, so unpacking leaves that frame's earlier mask."""

    colours: tuple[tuple[str, Colour], ...] = ()
    """The normalised name and the colour of every class in the current labelmap.txt."""
    empty_frames: tuple[str, ...] = ()
    """The frames that an export lists without having written their mask."""
    outdated_frames: tuple[str, ...] = ()
    """The frames whose mask is from an earlier export than the one that lists them."""
    prelabel_ids: frozenset[str] = field(default=frozenset(), repr=False)

    def read_with_palette(self, pair: FilePair, note: NoteCallback) -> tuple[Pixels, PaletteUsage]:
        if pair.name in self.outdated_frames:
            raise DgsegError(
                f"{pair.label_path} is older than the CVAT export that lists it. If all its shapes were "
                "deleted, delete it or fill it with the background colour, and delete its instance mask in "
                "SegmentationObject/. Otherwise unpack the latest export again."
            )
        label, palette = self.read_file_with_palette(pair.label_path)
        if pair.name in self.empty_frames and self._is_prelabel(pair, label):
            note("Frames that CVAT exported without shapes are background, instead of their pre-label")
            background = dict(self.colours).get("background", (0, 0, 0))
            label = np.full_like(label, self.label_map.indices.get(background, IGNORE_INDEX))
        return label, palette

    def map_to_classes(self, values: list[LabelValue], path: Path) -> list[int]:
        current_colours: dict[str, Colour] = dict(self.colours)
        replacements: dict[LabelValue, LabelValue] = {}
        with open_pillow_image(path) as image, suppress(AttributeError, KeyError, TypeError, ValueError):
            for name, (red, green, blue) in json.loads(image.info[CVAT_COLOURS_KEY]).items():
                replacements[red, green, blue] = current_colours.get(normalise_class_name(name), name)
        return super().map_to_classes([replacements.get(value, value) for value in values], path)

    def _is_prelabel(self, pair: FilePair, label: Pixels) -> bool:
        classes = self.label_map.classes
        image_digest = hash_pixels(read_image(pair.image_path))
        pixel_counts = count_values(label)[: len(classes)]
        return compute_prelabel_id(image_digest, pixel_counts, classes) in self.prelabel_ids
