"""The files to upload to CVAT.

CVAT converts the masks of "Segmentation mask 1.1" to polygons on upload by default, which erodes thin
objects and fills holes. It imports the masks of its native XML format unchanged.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from dgseg.data.classes import IGNORE_INDEX, normalise_class_name
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.discovery.picked import apply_corrections
from dgseg.data.discovery.recognition import detect_dataset
from dgseg.data.formats.class_tables import read_labelmap
from dgseg.data.prelabels import CVAT_UPLOAD
from dgseg.data.rle import compute_row_runs
from dgseg.files import write_bytes, write_text
from dgseg.media.images import Pixels

_FIRST_IMAGE_ID = 1_000_000
"""CVAT takes the id of an image with an unknown name as a frame number. Out of range, that is an error."""


def write_upload(root: Path) -> None:
    """Write the class definitions, and the current label of every frame, including corrected ones."""
    labels: list[dict[str, Any]] = [
        {"name": name, "color": f"#{bytes(colours[0]).hex()}", "type": "any", "attributes": []}
        for name, colours in read_labelmap(root / "labelmap.txt", False).items()
        if normalise_class_name(name) != "background"
    ]
    write_text(root / CVAT_UPLOAD / "labels.json", json.dumps(labels, indent=2, ensure_ascii=False))
    reader = apply_corrections(detect_dataset(root, "voc")).layout.reader  # without dataset.toml's [rename]
    document = ElementTree.Element("annotations")
    ElementTree.SubElement(document, "version").text = "1.1"
    task = ElementTree.SubElement(ElementTree.SubElement(document, "meta"), "task")
    label_list = ElementTree.SubElement(task, "labels")
    for definition in labels:
        ElementTree.SubElement(ElementTree.SubElement(label_list, "label"), "name").text = definition["name"]
    for image_id, pair in enumerate(list_dataset(f"{root}@all", "train")[0].pairs, _FIRST_IMAGE_ID):
        label = reader.read(pair, lambda _: None)
        size = {"width": str(label.shape[1]), "height": str(len(label))}
        image = ElementTree.SubElement(document, "image", size, id=str(image_id), name=pair.image_path.name)
        image.extend(_iter_mask_elements(label, reader.label_map.classes))
    write_bytes(root / CVAT_UPLOAD / "annotations.xml", ElementTree.tostring(document, "utf-8"))


def _iter_mask_elements(label: Pixels, classes: tuple[str, ...]) -> Iterator[ElementTree.Element]:
    """Yield a mask for each class of an H×W label: row-major runs in its bounding box, zeros first."""
    for class_index in np.unique(label).tolist():
        if class_index == IGNORE_INDEX or normalise_class_name(classes[class_index]) == "background":
            continue
        mask = (label == class_index).view(np.uint8)
        left, top, width, height = cv2.boundingRect(mask)
        values, _, lengths = compute_row_runs(mask[top : top + height, left : left + width].reshape(1, -1))
        run_lengths = [0, *lengths.tolist()] if values[0] else lengths.tolist()
        attributes = {"label": classes[class_index], "source": "auto", "occluded": 0, "z_order": 0}
        attributes |= {"left": left, "top": top, "width": width, "height": height}
        attributes["rle"] = ", ".join(map(str, run_lengths))
        yield ElementTree.Element("mask", {key: str(value) for key, value in attributes.items()})
