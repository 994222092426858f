"""Writing pre-labels in the formats of labelling tools. dgseg reads each format back as a dataset."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL.PngImagePlugin import PngInfo
from pycocotools import mask as coco_masks

from dgseg.data.classes import (
    IGNORE_INDEX,
    LABELME_IGNORE,
    Colour,
    normalise_class_name,
    validate_known_classes,
)
from dgseg.data.discovery.picked import CVAT_DEFAULT_LIST, read_exported_lists
from dgseg.data.formats.class_tables import read_labelmap
from dgseg.data.formats.coco_runs import compute_runs
from dgseg.data.formats.picked import compute_mask_id
from dgseg.data.formats.polygons import translate_parse_errors
from dgseg.data.prelabels import COCO_MASK_IDS, CVAT_COLOURS_KEY, CVAT_LABELMAP_MARKER, CVAT_UPLOAD
from dgseg.errors import DgsegError, format_list
from dgseg.files import read_lines, read_text, write_bytes, write_text
from dgseg.labelling.contours import draw_polygons, polygonise_mask
from dgseg.labelling.cvat_upload import write_upload
from dgseg.labelling.settings import LabelFormat
from dgseg.media.images import Pixels, encode_image
from dgseg.messages import format_option

_VOID_COLOUR = (224, 224, 192)
"""The colour of ignored pixels in Pascal VOC's masks."""

README_TEMPLATE = """Written by dgseg pick. \
The labels here started as a model's predictions, and picked.csv names the model.

{}

Afterwards, pass this directory to 'dgseg adapt' as a --source. 'dgseg check' lists the unchanged labels.
To exclude a frame, list it under 'skip' in dataset.toml. Run 'dgseg pick' again to add new frames.
"""


class PrelabelWriter:
    """The base class of the label formats. Adding a pre-label never changes an existing label."""

    image_directory: ClassVar[str]
    """The subdirectory that holds the images."""
    instructions: ClassVar[str]
    """How to correct the labels, for README.txt."""

    def __init__(
        self, root: Path, classes: Sequence[str], colours: Sequence[Colour], model_name: str
    ) -> None:
        """`model_name` identifies the model that predicts the masks."""
        self.root, self.classes, self.colours, self.model_name = root, classes, colours, model_name
        self.staging_directory = root / ".staging"
        """Holds a round's new files, at their relative paths, until picked.csv lists them."""
        keys = list(map(normalise_class_name, classes))
        self.background_index = keys.index("background") if "background" in keys else None

    def build_dataset_settings(self) -> dict[str, Any]:
        """Return the content of dataset.toml."""
        raise NotImplementedError

    def initialise_directory(self) -> None:
        """Write the files that a new directory needs."""

    def migrate(self) -> None:
        """Update a directory of an earlier release, before a round is added to it."""

    def list_image_names(self) -> list[str]:
        """The image names in the shared annotation file, including those of deleted images."""
        return []

    def add(self, image_name: str, mask: Pixels) -> Pixels:
        """Stage the H×W `mask` of an image, and return the label as it will be read. 255 gets no class."""
        raise NotImplementedError

    def write_shared_files(self) -> None:
        """Write the files that describe all images together."""

    @property
    def _uncovered_class(self) -> str:
        return "ignore" if self.background_index is None else self.classes[self.background_index]


class LabelMeWriter(PrelabelWriter):
    image_directory = "."
    instructions = (
        "In this directory, run: labelme . --labels labels.txt\n"
        "A later polygon covers earlier ones, so draw a new one over an error, or move the vertices."
    )

    def build_dataset_settings(self) -> dict[str, Any]:
        return {
            "format": "labelme",
            "images": ".",
            "unlabelled": "skip",
            "uncovered": self._uncovered_class,
            "classes": list(self.classes),
        }

    def initialise_directory(self) -> None:
        write_text(self.root / "labels.txt", "".join(f"{name}\n" for name in (LABELME_IGNORE, *self.classes)))

    def add(self, image_name: str, mask: Pixels) -> Pixels:
        common_fields = {
            "group_id": None,
            "description": f"pre-label by {self.model_name}",
            "shape_type": "polygon",
        }
        polygons = polygonise_mask(mask, self.background_index)
        names = dict(enumerate(self.classes)) | {IGNORE_INDEX: LABELME_IGNORE}
        shapes = [
            {"label": names[index], "points": np.array(vertices, float).tolist(), "flags": {}} | common_fields
            for index, vertices in polygons
        ]
        content: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_name,
            "imageData": None,
            "imageHeight": len(mask),
            "imageWidth": mask.shape[1],
        }
        write_text((self.staging_directory / image_name).with_suffix(".json"), json.dumps(content))
        return draw_polygons(polygons, mask, self.background_index)


class CvatWriter(PrelabelWriter):
    """CVAT's "Segmentation mask 1.1", which has the layout of Pascal VOC. Black is the background."""

    image_directory = "JPEGImages"
    instructions = (
        "1. In CVAT, create a task from all files in JPEGImages/. Paste upload/labels.json as raw labels.\n"
        '2. Upload upload/annotations.xml as "CVAT 1.1", and correct the masks.\n'
        '3. Export the task as "Segmentation mask 1.1", and unpack it into this directory.'
    )

    def __init__(
        self, root: Path, classes: Sequence[str], colours: Sequence[Colour], model_name: str
    ) -> None:
        super().__init__(root, classes, colours, model_name)
        if invalid_names := [name for name in classes if ":" in name or name.startswith("#")]:
            raise DgsegError(
                f"CVAT's label map cannot hold the class(es) {format_list(invalid_names)}, since ':' and a "
                "leading '#' are reserved. Choose another ",
                format_option("format"),
                ".",
            )
        self._colour_by_class = dict(zip(classes, colours, strict=True))
        if self.background_index is not None:
            self._colour_by_class[classes[self.background_index]] = (0, 0, 0)
        if (labelmap := root / "labelmap.txt").is_file():  # an export may have changed the colours
            stored_colours = {
                normalise_class_name(name): class_colours[0]
                for name, class_colours in read_labelmap(labelmap, False).items()
            }
            validate_known_classes(classes, list(stored_colours), "The model", str(labelmap))
            self._colour_by_class = {name: stored_colours[normalise_class_name(name)] for name in classes}

    def build_dataset_settings(self) -> dict[str, Any]:
        return {"kind": "voc"} | (
            {"rename": {"background": "ignore"}} if self.background_index is None else {}
        )

    def initialise_directory(self) -> None:
        object_colours = {
            name: colour
            for name, colour in self._colour_by_class.items()
            if normalise_class_name(name) != "background"
        }
        rows = {"background": (0, 0, 0), **object_colours}.items()
        lines = (f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in rows)
        write_text(self.root / "labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(lines))

    def migrate(self) -> None:
        """Remove the entries of `pick` from default.txt, so that only CVAT's exports list frames."""
        if (self.root / CVAT_UPLOAD).is_dir():
            return
        default_list, labelmap = self.root / CVAT_DEFAULT_LIST, self.root / "labelmap.txt"
        if exported_names := read_exported_lists(self.root).get(default_list):
            write_text(default_list, "".join(f"{name}\n" for name in exported_names))
        else:
            default_list.unlink(missing_ok=True)
        write_text(labelmap, f"{CVAT_LABELMAP_MARKER}\n{read_text(labelmap)}")
        write_text(self.root / "README.txt", README_TEMPLATE.format(self.instructions))
        (self.root / CVAT_UPLOAD).mkdir()

    def add(self, image_name: str, mask: Pixels) -> Pixels:
        colours, metadata = np.array(list(self._colour_by_class.values()), np.uint8), PngInfo()
        metadata.add_text(
            CVAT_COLOURS_KEY, json.dumps(dict(zip(self._colour_by_class, colours.tolist(), strict=True)))
        )
        path = self.staging_directory / "SegmentationClass" / f"{Path(image_name).stem}.png"
        lut = np.full((256, 3), _VOID_COLOUR, np.uint8)
        lut[: len(colours)] = colours
        write_bytes(path, encode_image(lut[mask], "PNG", pnginfo=metadata))
        return mask

    def write_shared_files(self) -> None:
        write_upload(self.root)


class CocoWriter(PrelabelWriter):
    """COCO JSON with one run-length mask for each class of an image."""

    image_directory = "images"
    instructions = (
        'Import images/ and annotations/instances_default.json, which CVAT calls "COCO 1.0".\n'
        "Export the corrected annotations to annotations/. A new shape covers the pre-labels below it."
    )

    def __init__(
        self, root: Path, classes: Sequence[str], colours: Sequence[Colour], model_name: str
    ) -> None:
        super().__init__(root, classes, colours, model_name)
        self._annotation_path = root / "annotations" / "instances_default.json"
        with translate_parse_errors(self._annotation_path, "a COCO annotation file"):
            self._content: dict[str, Any] = {
                "info": {},
                "licenses": [],
                "categories": [],
                "images": [],
                "annotations": [],
            }
            self._content |= (
                json.loads(read_text(self._annotation_path, 2**30)) if self._annotation_path.is_file() else {}
            )
            self._last_ids = {
                key: max((int(record["id"]) for record in self._content[key]), default=0)
                for key in ("categories", "images", "annotations")
            }
            self._image_names = [str(record["file_name"]) for record in self._content["images"]]
            id_by_category = {
                normalise_class_name(record["name"]): record["id"] for record in self._content["categories"]
            }
        self._mask_ids = read_lines(root / COCO_MASK_IDS) if (root / COCO_MASK_IDS).is_file() else []
        self._category_ids: dict[int, int] = {}
        for index, name in enumerate(classes):
            if index == self.background_index:
                continue
            category_id = id_by_category.get(normalise_class_name(name))
            if category_id is None:
                category_id = self._append_record("categories", name=name, supercategory="")
            self._category_ids[index] = category_id

    def build_dataset_settings(self) -> dict[str, Any]:
        return {"kind": "coco", "uncovered": self._uncovered_class}

    def add(self, image_name: str, mask: Pixels) -> Pixels:
        image_id = self._append_record("images", file_name=image_name, height=len(mask), width=mask.shape[1])
        for index in sorted(self._category_ids.keys() & set(np.unique(mask).tolist())):
            region = coco_masks.encode(np.asfortranarray(mask == index).view(np.uint8))
            segmentation = {"size": list(mask.shape), "counts": region["counts"].decode()}
            self._mask_ids.append(
                compute_mask_id(self.classes[index], compute_runs(segmentation, *mask.shape))
            )
            self._append_record(
                "annotations",
                image_id=image_id,
                category_id=self._category_ids[index],
                segmentation=segmentation,
                area=int(coco_masks.area(region)),
                bbox=coco_masks.toBbox(region).tolist(),
                iscrowd=1,
                attributes={"pre-label by": self.model_name},
            )
        return mask

    def write_shared_files(self) -> None:
        write_text(self.root / COCO_MASK_IDS, "".join(f"{mask_id}\n" for mask_id in self._mask_ids))
        write_text(self._annotation_path, json.dumps(self._content))

    def list_image_names(self) -> list[str]:
        return self._image_names

    def _append_record(self, key: str, **fields: object) -> int:
        self._last_ids[key] += 1
        self._content[key].append({"id": self._last_ids[key], **fields})
        return self._last_ids[key]


PRELABEL_WRITERS: Mapping[LabelFormat, type[PrelabelWriter]] = {
    "labelme": LabelMeWriter,
    "cvat": CvatWriter,
    "coco": CocoWriter,
}
