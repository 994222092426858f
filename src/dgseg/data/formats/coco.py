"""COCO annotations: one JSON file with the polygons and run-length masks of many images."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from dgseg.data.classes import normalise_name
from dgseg.data.dataset import FilePair, NoteCallback
from dgseg.data.formats.coco_runs import Runs, compute_runs
from dgseg.data.formats.polygons import (
    BOXES_ONLY_HINT,
    UNCOVERED_NAME,
    ShapeReader,
    read_file_head,
    translate_parse_errors,
)
from dgseg.data.name_matching import SampleNameIndex, normalise_nfc, strip_image_suffix
from dgseg.errors import DgsegError
from dgseg.files import read_text
from dgseg.media.images import Pixels, read_exif_orientation, read_image_size

_MAX_FILE_BYTES = 2**30
_SAMPLED_NAME_COUNT = 100
_FORMAT_DESCRIPTION = "a COCO annotation file"


@dataclass(frozen=True)
class CocoImage:
    file_name: str
    size: tuple[Any, Any]
    """The width and height in the file, not yet validated."""
    shapes: list[tuple[str, Any]]
    """The category name and segmentation of every annotation."""
    from_label_studio: bool = False


@dataclass(frozen=True)
class CocoFile:
    categories: list[str]
    supercategories: set[str]
    """The categories that are named as the parent of another one."""
    images: list[CocoImage]


def is_coco_file(path: Path) -> bool:
    head = read_file_head(path) if path.is_file() else b""
    return b'"category_id"' in head or (b'"images"' in head and b'"file_name"' in head)


def sample_file_names(path: Path) -> set[str]:
    """Return the base names of some images that a COCO file lists, without parsing all of it."""
    literals = re.findall(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*+")', read_file_head(path))
    with translate_parse_errors(path, _FORMAT_DESCRIPTION):
        names = map(json.loads, literals[:_SAMPLED_NAME_COUNT])
        return {normalise_nfc(re.split(r"[/\\]", name)[-1]) for name in names}


def collect_coco_classes(files: Collection[CocoFile]) -> list[str]:
    """Return the categories of all `files`, except unannotated supercategories such as Roboflow's first."""
    used = {name for file in files for image in file.images for name, _ in image.shapes}
    names = (
        name for file in files for name in file.categories if name in used or name not in file.supercategories
    )
    return list({normalise_name(name): name for name in names}.values())


def read_coco(path: Path) -> CocoFile:
    with translate_parse_errors(path, _FORMAT_DESCRIPTION):
        content = json.loads(read_text(path, _MAX_FILE_BYTES))
        categories = {category["id"]: str(category["name"]) for category in content["categories"]}
        info = content.get("info")
        from_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
        images = {
            image["id"]: CocoImage(
                str(image["file_name"]), (image.get("width"), image.get("height")), [], from_label_studio
            )
            for image in content["images"]
        }
        if len(images) < len(content["images"]):
            raise ValueError("two images have the same id")
        for annotation in content["annotations"]:
            if annotation["image_id"] not in images or annotation["category_id"] not in categories:
                raise ValueError(
                    f"annotation {annotation.get('id')} names an image or category that is not listed"
                )
            segmentation = annotation.get("segmentation")
            if segmentation == [[]]:
                segmentation = None
            if segmentation or _has_area(annotation):  # a fully occluded object has neither
                images[annotation["image_id"]].shapes.append(
                    (categories[annotation["category_id"]], segmentation)
                )
        # A category that is its own supercategory, such as COCO's "person", is a class.
        parents = [
            (str(category["name"]), str(category.get("supercategory"))) for category in content["categories"]
        ]
        supercategories = {parent for _, parent in parents} - {
            name for name, parent in parents if name == parent
        }
        return CocoFile(
            [categories[key] for key in sorted(categories)], supercategories, list(images.values())
        )


def _has_area(annotation: dict[str, Any]) -> bool:
    box = annotation.get("bbox")
    return bool(float(box[2]) * float(box[3]) if box else annotation.get("area"))


@dataclass(frozen=True)
class CocoReader(ShapeReader):
    """COCO's annotations have no order, so smaller shapes cover larger ones."""

    files: dict[Path, CocoFile] = field(default_factory=dict, repr=False)
    """The annotation files that are already parsed."""
    _images: dict[tuple[Path, str], CocoImage] = field(default_factory=dict, repr=False)

    def match_sample_names(self, path: Path, image_paths: Mapping[str, str]) -> list[str]:
        """Return the sample name of every image in the file `path`. `image_paths` is keyed by sample name."""
        name_index, sample_names = SampleNameIndex(image_paths.items()), list(image_paths)
        names = []
        for image in (self.files.pop(path, None) or read_coco(path)).images:
            index = name_index.find(image.file_name, path)
            names.append(strip_image_suffix(image.file_name) if index is None else sample_names[index])
            self._images[path, names[-1]] = image
        return names

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        image = self._images[pair.label_path, pair.name]
        origin = f"The entry for {image.file_name} in {pair.label_path}"
        uncovered_index, *class_indices = self.label_map.map_values(
            [UNCOVERED_NAME, *(name for name, _ in image.shapes)], origin
        )
        if not image.shapes:
            note("Images without any annotation are entirely the 'uncovered' class")
        if not all(segmentation for _, segmentation in image.shapes):
            raise DgsegError(f"{origin} has a box without a segmentation. {BOXES_ONLY_HINT}")
        with translate_parse_errors(origin, "valid COCO"):
            width, height = self.get_canvas_size(pair, image.size)
            scale = (1.0, 1.0)
            if image.from_label_studio and self._has_swapped_size(pair, width, height):
                width, height, scale = height, width, (height / width, width / height)
            regions = [compute_runs(segmentation, height, width, scale) for _, segmentation in image.shapes]
        pixels = np.full(width * height, uncovered_index, np.uint8)
        for index in self.sort_shapes(image, regions):
            for start, stop in regions[index].tolist():
                pixels[start:stop] = class_indices[index]
        return np.asarray(cv2.transpose(pixels.reshape(width, height)), np.uint8)

    def sort_shapes(self, image: CocoImage, regions: Sequence[Runs]) -> list[int]:
        """Return the indices of the image's shapes in drawing order."""
        return sorted(range(len(regions)), key=lambda index: -int(np.diff(regions[index]).sum()))

    def _has_swapped_size(self, pair: FilePair, width: int, height: int) -> bool:
        """Label Studio displays images upright, but scales its relative coordinates by the stored size."""
        orientation = read_exif_orientation(pair.image_path)
        if orientation > 1 and self.ignores_exif:
            raise DgsegError(
                f"{pair.label_path} is from Label Studio, which displays {pair.image_path} with its EXIF "
                'orientation applied. Remove drawn_on = "stored" from dataset.toml.'
            )
        return orientation > 4 and read_image_size(pair.image_path) == (width, height)
