"""Detecting the exports of labelling tools. A detector returns the equivalent dataset.toml keys, or None."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dgseg.data.classes import normalise_class_name, read_class_names
from dgseg.data.discovery.layout import find_split_name, match_path_template
from dgseg.data.discovery.yolo_config import YAML_SUFFIXES, read_data_yaml
from dgseg.data.formats.class_tables import ClassTable, read_label_colors, read_labelmap, read_pixel_values
from dgseg.data.formats.coco import is_coco_file, sample_file_names
from dgseg.data.formats.polygons import LabelMeReader, read_file_head
from dgseg.data.formats.yolo import YoloReader
from dgseg.data.name_matching import normalise_nfc
from dgseg.errors import DgsegError, format_list
from dgseg.media.images import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    is_hidden,
    open_pillow_image,
    walk_files,
)

DatasetTable = dict[str, Any]

_VOC_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
_VOC_VOID = [224, 224, 192]
SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(train(ing)?|val(id|idation)?|test(ing)?)(?![a-z])", re.IGNORECASE
)
_MAX_SNIFFED_FILE_COUNT = 50
_ROBOFLOW_COCO_NAME = "_annotations.coco.json"


def list_children(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if not is_hidden(path.name)) if directory.is_dir() else ()
    return sorted(paths, key=str)


def iter_files(directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files below `directory` that have one of `suffixes`, in arbitrary order."""
    paths = walk_files(directory) if directory.is_dir() else ()
    return (directory / path for path in paths if path.lower().endswith(suffixes))


def _detect_yolo(root: Path) -> DatasetTable | None:
    configs = [
        file
        for file in list_children(root)
        if file.suffix.lower() in YAML_SUFFIXES
        and file.is_file()
        and (file.stem == "data" or re.search(rb"(?m)^(\xef\xbb\xbf)?names *:", read_file_head(file)))
    ]
    if configs := [file for file in configs if file.stem == "data"] or configs:
        if len(configs) > 1:
            raise DgsegError(
                f"{root} contains {format_list(file.name for file in configs)}. Pass the path of one."
            )
        return read_data_yaml(configs[0])
    labels = list(islice(iter_files(root / "labels", (".txt",)), _MAX_SNIFFED_FILE_COUNT))
    # The label file of a negative is empty.
    if (root / "images").is_dir() and any(
        YoloReader.is_label_file(file) or (file.is_file() and not file.stat().st_size) for file in labels
    ):
        for list_path in (root / "classes.txt", root / "labels/classes.txt"):  # Label Studio, labelImg
            if list_path.is_file():
                classes = {name: index for index, name in enumerate(read_class_names(list_path, min_count=1))}
                return {"format": "yolo", "classes": classes, "unlabelled": "skip"}
    return None


def _detect_voc(root: Path) -> DatasetTable | None:
    """Detect Pascal VOC's layout, which CVAT's mask export and LabelMe's converter also use."""
    labels = "SegmentationClassPNG" if (root / "SegmentationClassPNG").is_dir() else "SegmentationClass"
    if not (mask := next(iter_files(root / labels, IMAGE_SUFFIXES), None)):
        return None
    if not (root / "JPEGImages").is_dir():
        raise DgsegError(f"{root} has masks in {labels}/, but no JPEGImages/. Export it with its images.")
    # Only some of VOC's images have a mask.
    table: DatasetTable = {"images": "JPEGImages", "labels": labels, "unlabelled": "skip"}
    lists = [file for file in list_children(root / "ImageSets/Segmentation") if file.suffix == ".txt"]
    if [file.stem for file in lists] != ["default"]:
        table["splits"] = {
            file.stem: f"ImageSets/Segmentation/{file.name}" for file in lists if read_file_head(file).strip()
        }
    if (root / "labelmap.txt").is_file():
        return table | _read_cvat_classes(root / "labelmap.txt", mask)
    if (root / "class_names.txt").is_file():
        names = read_class_names(root / "class_names.txt")
        table["classes"] = [
            "background" if normalise_class_name(name) == "background" else name for name in names
        ]
    elif not (root / "classes.txt").is_file() and (
        # Many datasets use VOC's layout with other classes.
        re.fullmatch(r"20(0[789]|1[012])_\d{6}", mask.stem)
        or (root / "ImageSets/Main/aeroplane_val.txt").is_file()
    ):
        table["classes"] = list(_VOC_CLASSES)
    return table


def _read_cvat_classes(labelmap: Path, mask: Path) -> DatasetTable:
    with open_pillow_image(mask) as image:
        indexed = image.mode == "L"
    classes = read_labelmap(labelmap, indexed)
    if indexed:
        return {"classes": classes}
    if classes.get("ignored") == [_VOC_VOID]:
        del classes["ignored"]
    ignored = [] if any(_VOC_VOID in colours for colours in classes.values()) else [_VOC_VOID]
    return {"format": "colours", "classes": _add_black_background(classes), "ignore": ignored}


def _add_black_background(classes: ClassTable) -> ClassTable:
    """CVAT leaves unannotated pixels black, even if its class table does not list that colour."""
    if any(
        [0, 0, 0] in colours or normalise_class_name(name) == "background"
        for name, colours in classes.items()
    ):
        return classes
    return {"background": [[0, 0, 0]], **classes}


def _detect_camvid(root: Path) -> DatasetTable | None:
    """CVAT's CamVid export has the directories SUBSET/ and SUBSETannot/ for each subset."""
    class_file = root / "label_colors.txt"
    mask_directories = [match.path for match in match_path_template(root, "{split}annot")]
    if not (class_file.is_file() and mask_directories):
        return None
    subset = mask_directories[0].name.removesuffix("annot")
    if not (root / subset).is_dir():
        raise DgsegError(f"{root} has masks in {subset}annot/, but no {subset}/. Export it with its images.")
    subset = "{split}" if len(mask_directories) > 1 else subset
    return {
        "format": "colours",
        "images": subset,
        "labels": f"{subset}annot",
        "classes": _add_black_background(read_label_colors(class_file)),
        "unlabelled": "skip",
    }


def _detect_roboflow(root: Path) -> DatasetTable | None:
    for directory in (".", "{split}"):
        tables = [match.path / "_classes.csv" for match in match_path_template(root, directory)]
        if tables := [file for file in tables if file.is_file()]:
            classes = read_pixel_values(tables)
            layout = {"images": directory, "labels": directory, "label_suffix": "_mask"}
            return layout | {"classes": classes, "unlabelled": "skip"}
    return None


def _detect_coco(root: Path) -> DatasetTable | None:
    """Detect one COCO file, or one per split, in `root` or a subdirectory."""
    children = list_children(root)
    locations = [*children, *(path / "annotations" for path in children if find_split_name(path.name))]
    files = [file for path in locations for file in [path, *list_children(path)] if file.suffix == ".json"]
    files = (
        [file for file in files if file.name.startswith("instances_")]
        or [file for file in files if file.name == _ROBOFLOW_COCO_NAME]
        or files[:_MAX_SNIFFED_FILE_COUNT]
    )
    paths = [file.relative_to(root).as_posix() for file in files if is_coco_file(file)]
    if not paths:
        return None
    year = max(
        (match[1] for path in paths if (match := re.search(r"(?:train|val)(20\d\d)", path))), default=""
    )
    paths = [path for path in paths if year in path]
    split_pattern = SPLIT_NAME_PATTERN
    if len({Path(path).name for path in paths}) > 1 and "instances_" in paths[0]:
        split_pattern = re.compile(rf"(?<=instances_).+(?={year}\.json)")  # CVAT's subsets may have any name
    labels, *other_templates = sorted({split_pattern.sub("{split}", path) for path in paths})
    if other_templates or labels.rpartition("/")[2].count("{split}") > 1:
        raise DgsegError(
            f'{root} contains the COCO files {format_list(paths)}. In a dataset.toml, set format = "coco", '
            "'labels' to the file to use, and 'images' to its image directory."
        )
    split, parent = "{split}" + year, labels.rpartition("/")[0] or "."
    templates = (
        [f"images/{split}", f"{split}/images", split, f"{split}_images"] if "{split}" in labels else []
    )
    templates += [f"{parent}/images", "images", "JPEGImages", "data", parent, "."]
    if not (images := _find_coco_images(root, labels, templates)):
        raise DgsegError(f"{root} has {paths[0]}, but no images. Export it with its images.")
    return {"format": "coco", "images": images.removeprefix("./"), "labels": labels, "unlabelled": "skip"}


def _find_coco_images(root: Path, labels: str, templates: list[str]) -> str | None:
    """Return the first of the directory `templates` that has most of the images that `labels` lists."""
    label_matches = match_path_template(root, labels)
    names_by_file = {match.path: sample_file_names(match.path) for match in label_matches}
    if all(
        path.name == _ROBOFLOW_COCO_NAME and all(os.path.isfile(path.parent / name) for name in names)  # noqa: PTH113
        for path, names in names_by_file.items()
    ):
        templates = [labels.rpartition("/")[0] or ".", *templates]
    expected_names = set().union(*names_by_file.values())
    splits = {"", *(match.split for match in label_matches)}
    match_counts = {}
    for template in dict.fromkeys(templates):
        names = {
            normalise_nfc(path.rpartition("/")[2])
            for match in match_path_template(root, template)
            if match.split in splits and match.path.is_dir()
            for path in walk_files(match.path)
            if path.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES)
        }
        if names:
            match_counts[template] = len(expected_names & names)
            if expected_names <= names:
                break
    return max(match_counts, key=match_counts.__getitem__, default=None)


def _detect_labelme(root: Path) -> DatasetTable | None:
    """Detect JSON files next to their images. An image without one is not labelled yet."""
    directories = [root]
    for _ in range(3):
        children = [path for directory in directories for path in list_children(directory)]
        json_paths = [path for path in children if path.suffix == ".json"]
        images = (path for path in children if path.suffix.lower() in IMAGE_SUFFIXES) if json_paths else ()
        stems = {path.with_suffix("") for path in images}
        sidecars = (path for path in json_paths if path.with_suffix("") in stems)
        if any(map(LabelMeReader.is_label_file, islice(sidecars, _MAX_SNIFFED_FILE_COUNT))):
            return {"format": "labelme", "images": ".", "unlabelled": "skip"}
        directories = children
    return None


def has_masks(root: Path) -> bool:
    """Whether `root` has images/, and masks in labels/."""
    return (root / "images").is_dir() and any(iter_files(root / "labels", IMAGE_SUFFIXES))


def _detect_split_directories(root: Path) -> DatasetTable | None:
    """Detect images/ and labels/ in every split directory, with one shared classes.txt."""
    directories = [path for path in list_children(root) if find_split_name(path.name)]
    if (root / "classes.txt").is_file() and any(map(has_masks, directories)):
        return {"images": "{split}/images", "labels": "{split}/labels"}
    return None


class DatasetFormat(NamedTuple):
    title: str
    label_mapping: str
    """The label map's title, which results record."""
    detect: Callable[[Path], DatasetTable | None]


DATASET_FORMATS = {
    "folder": DatasetFormat("a plain dataset directory", "class indices", _detect_split_directories),
    "voc": DatasetFormat("Pascal VOC's layout", "VOC masks", _detect_voc),
    "camvid": DatasetFormat("CVAT's CamVid export", "CamVid masks", _detect_camvid),
    "roboflow": DatasetFormat("Roboflow's mask export", "Roboflow masks", _detect_roboflow),
    "yolo": DatasetFormat("a YOLO dataset", "YOLO polygons", _detect_yolo),
    "coco": DatasetFormat("a COCO dataset", "COCO annotations", _detect_coco),
    "labelme": DatasetFormat("a LabelMe directory", "LabelMe shapes", _detect_labelme),
}
"""The formats by kind, in detection order."""
