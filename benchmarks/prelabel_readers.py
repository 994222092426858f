"""Per-class recall and IoU after a round trip from `dgseg pick` through the labelling tools' own code.

    python benchmarks/prelabel_readers.py DATA... [--count 10]

The labels of each DATA substitute for the model's masks. It needs `pip install labelme datumaro`.
CVAT's server is not run: Datumaro, on which its importers and exporters are built, performs its steps.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import datumaro
import numpy as np
from labelme._label_file import read_label_file
from labelme._utils import shapes_to_label

from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.confusion import compute_joint_histogram
from dgseg.files import write_bytes, write_text
from dgseg.labelling.formats import PRELABEL_WRITERS
from dgseg.labelling.settings import LabelFormat
from dgseg.media.images import Pixels, encode_image

ROUTES: dict[str, LabelFormat] = {
    "labelme": "labelme",
    "cvat": "cvat",
    "cvat, converted to polygons": "cvat",
    "coco": "coco",
}


def write_prelabels(root: Path, label_format: LabelFormat, classes: list[str], masks: list[Pixels]) -> None:
    colours = [(8 * index, 90, 200) for index in range(len(classes))]
    writer = PRELABEL_WRITERS[label_format](root, classes, colours, "labels")
    writer.staging_directory = root
    write_text(root / "picked.csv", "")
    writer.initialise_directory()
    writer.migrate()
    for index, mask in enumerate(masks):
        write_bytes(root / writer.image_directory / f"{index:04}.png", encode_image(mask, "PNG"))
        writer.add(f"{index:04}.png", mask)
    writer.write_shared_files()


def iter_labelme_labels(root: Path, classes: list[str], masks: list[Pixels]) -> Iterator[Pixels]:
    indices = {name: index for index, name in enumerate(classes)}
    for path, mask in zip(sorted(root.glob("*.json")), masks, strict=True):
        shapes = read_label_file(filename=str(path)).shapes
        yield shapes_to_label(img_shape=mask.shape, shapes=shapes, label_name_to_value=indices)[0]


def iter_datumaro_labels(root: Path, route: str, classes: list[str]) -> Iterator[Pixels]:
    """Upload, export, and unpack over the pre-labels, whose masks are deleted first."""
    if route == "coco":
        task = datumaro.Dataset.import_from(str(root), "coco_instances")
        task.export(str(root / ".export"), "coco_instances")
    else:
        shutil.copytree(root / "JPEGImages", root / "upload" / "images")  # CVAT has them in its task
        task = datumaro.Dataset.import_from(str(root / "upload" / "annotations.xml"), "cvat")
        if route != "cvat":  # the default for an upload as "Segmentation mask 1.1"
            task.transform("masks_to_polygons").transform("polygons_to_masks")
        task.transform("merge_instance_segments")
        label_map = {name: [(0, 8 * index, 0), [], []] for index, name in enumerate(classes)}
        task.export(str(root / ".export"), "voc_segmentation", apply_colormap=True, label_map=label_map)
        shutil.rmtree(root / "SegmentationClass")
    shutil.copytree(root / ".export", root, dirs_exist_ok=True)
    dataset = open_dataset(root, "train")
    return (build_class_lut(dataset.classes, classes)[dataset.read_label(pair)] for pair in dataset.pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--count", type=int, default=10)
    arguments = parser.parse_args()
    for data in arguments.data:
        dataset = open_dataset(data)
        classes = list(dict.fromkeys(["background", *dataset.classes]))
        lut = build_class_lut(dataset.classes, classes)
        lut = np.where(lut == IGNORE_INDEX, 0, lut)
        masks = [lut[dataset.read_label(pair)] for pair in dataset.pairs[: arguments.count]]
        for route, label_format in ROUTES.items():
            with tempfile.TemporaryDirectory() as directory:
                write_prelabels(root := Path(directory), label_format, classes, masks)
                if route == "labelme":
                    labels = iter_labelme_labels(root, classes, masks)
                else:
                    labels = iter_datumaro_labels(root, route, classes)
                pairs = zip(masks, labels, strict=True)
                counts = sum(compute_joint_histogram(mask, label.astype(np.uint8)) for mask, label in pairs)
            present = counts.sum(1) > 0
            intersections, pixel_counts = counts.diagonal()[present], counts.sum(1)[present]
            recall = intersections / pixel_counts
            iou = intersections / (pixel_counts + counts.sum(0)[present] - intersections)
            print(f"{data}, {route}: lowest class recall {recall.min():.2%}, IoU {iou.min():.2%}")


if __name__ == "__main__":
    main()
