"""Detecting the exports of labelling tools, and suggesting a dataset.toml for an unknown layout."""

import numpy as np
import pytest
from PIL import Image
from support import read_labels, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset

IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
CLASSES = ("background", "no", "tile")
LABEL = np.zeros((12, 16), np.uint8)
LABEL[2:10, 2:14], LABEL[4:6, 5:9] = 1, 2
COLOURS = np.uint8([(0, 0, 0), (250, 50, 83), (0, 9, 200)])

# The small shape comes first. YOLO and LabelMe include a polygon's last pixel, and COCO does not.
YOLO = "".join(
    f"{number} "
    + " ".join(f"{x / 16:.6f} {y / 12:.6f}" for x, y in [(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    + "\n"
    for number, x0, y0, x1, y1 in [(1, 5, 4, 8, 5), (0, 2, 2, 13, 9)]
)
NAMES = "names:\n  0: no\n  1: tile\n"
LABELME = {
    "imageWidth": 16,
    "imageHeight": 12,
    "shapes": [
        {"label": "no", "shape_type": "rectangle", "points": [[2, 2], [13, 9]]},
        {"label": "tile", "shape_type": "polygon", "points": [[5, 4], [8, 4], [8, 5], [5, 5]]},
    ],
}
SMALL, LARGE = [5, 4, 9, 4, 9, 6, 5, 6], [2, 2, 14, 2, 14, 10, 2, 10]
LABELMAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nno:250,50,83::\ntile:0,9,200::\n"
CSV = "Pixel Value, Class\n0, background\n1, no\n2, tile\n"


def make_coco(name, *extra_annotations, size=(16, 12), shapes=([SMALL], [LARGE])):
    annotations = [
        {"category_id": 2, "segmentation": shapes[0]},
        {"category_id": 1, "segmentation": shapes[1]},
    ]
    return {
        "categories": [
            {"id": 0, "name": "yard", "supercategory": "none"},
            {"id": 1, "name": "no", "supercategory": "yard"},
            {"id": 2, "name": "tile", "supercategory": "yard"},
        ],
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [{"image_id": 7, **annotation} for annotation in (*annotations, *extra_annotations)],
    }


def make_palette_image(label):
    image = Image.fromarray(label)
    image.putpalette(COLOURS.ravel().tolist())
    return image


def write_tree(root, files):
    """A name with placeholders expands to a training sample `a` and a validation sample `b`."""
    for name, content in files.items():
        for split, stem in (("train", "a"), ("valid", "b")) if "{" in name else [("", "")]:
            path = name.format(stem, split=split, short=split.removesuffix("id"))
            is_validation_image = content is IMAGE and stem == "b"  # `check` rejects duplicates
            if callable(content):
                write_file(root / path, content(stem))
            else:
                write_file(root / path, ~content if is_validation_image else content)
    return root


ULTRALYTICS = {"images/{short}/{}.png": IMAGE, "labels/{short}/{}.txt": YOLO}
VOC = {"JPEGImages/{}.jpg": IMAGE, "ImageSets/Segmentation/{short}.txt": lambda stem: stem}
WITH_SPLITS = {
    "yolo of Ultralytics": ULTRALYTICS
    | {"pets.yaml": f"path: ../pets\ntrain: images/train\nval: images/val\ntest:\n{NAMES}download: exit"},
    "yolo of Roboflow": {
        "{split}/images/{}.jpg": IMAGE,
        "{split}/labels/{}.txt": YOLO,
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        "nc: 2\nnames: [no, tile]",
        "README.roboflow.txt": "2 images",
    },
    "yolo of CVAT": ULTRALYTICS
    | {
        "data.yaml": f"path: .\nTrain: train.txt\nValidation: val.txt\n{NAMES}",
        "train.txt": "data/images/train/a.png",
        "val.txt": "./images/val/b.png",
    },
    "yolo from another machine": ULTRALYTICS
    | {"data.yaml": f"train: [D:/pets/images/train]\nval: D:\\pets\\images\\val\n{NAMES}"},
    "yolo with masks": {
        "images/{short}/{}.png": IMAGE,
        "masks/{short}/{}.png": LABEL,
        "data.yaml": "path: pets\ntrain: images/train\nval: images/val\nnames: [background, no, tile]",
    },
    "yolo below its path": {f"sets/pets/{name}": content for name, content in ULTRALYTICS.items()}
    | {"data.yaml": f"path: sets/pets\ntrain: images/train\nval: images/val\n{NAMES}"},
    "yolo with labels next to images": {
        "{short}/{}.png": IMAGE,
        "{short}/{}.txt": YOLO,
        "{short}/classes.txt": "no\ntile",
        "data.yaml": f"train: train\nval: val\n{NAMES}",
    },
    "coco of Roboflow": {
        "{split}/{}.jpg": IMAGE,
        "{split}/_annotations.coco.json": lambda stem: make_coco(f"{stem}.jpg"),
    },
    "coco of CVAT": {
        "images/{split}/{}.jpg": IMAGE,
        "annotations/instances_{split}.json": lambda stem: make_coco(f"{stem}.jpg"),
    },
    "coco itself": {
        "{short}2017/{}.jpg": IMAGE,
        "annotations/instances_{short}2017.json": lambda stem: make_coco(f"{stem}.jpg"),
        "annotations/instances_{short}2014.json": make_coco("old.jpg"),
        "annotations/person_keypoints_{short}2017.json": make_coco("other.jpg"),
    },
    "coco of a CVAT task for each split": {
        "{split}/images/{}.jpg": IMAGE,
        "{split}/annotations/instances_default.json": lambda stem: make_coco(f"{stem}.jpg"),
    },
    "coco with directories named after its files": {
        "{short}_images/{}.jpg": IMAGE,
        "annotations/{short}.json": lambda stem: make_coco(f"{stem}.jpg"),
    },
    "coco with shared images": {
        "images/{}.jpg": IMAGE,
        "{short}.json": lambda stem: make_coco(f"{stem}.jpg"),
    },
    "voc of a CVAT project": VOC | {"SegmentationClass/{}.png": COLOURS[LABEL], "labelmap.txt": LABELMAP},
    "voc with grey masks": VOC | {"SegmentationClass/{}.png": LABEL, "labelmap.txt": LABELMAP},
    "roboflow": {"{split}/{}.jpg": IMAGE, "{split}/{}_mask.png": LABEL, "{split}/_classes.csv": CSV},
    "labelme": {"{short}/{}.jpg": IMAGE, "{short}/{}.json": LABELME, "settings.json": {}},
}
WITHOUT_SPLITS = {
    "yolo of Label Studio": {"images/{}.png": IMAGE, "labels/{}.txt": YOLO, "classes.txt": "no\ntile"},
    "coco of Label Studio": {
        "images/caf\u0065\u0301.jpg": IMAGE,
        "result.json": make_coco("..\\up\\4\\caf\u00e9.jpg"),
    },
    "coco of a CVAT task": {
        "images/default/a.jpg": IMAGE,
        "annotations/instances_default.json": make_coco("a.jpg"),
    },
    "voc of a CVAT task": {
        "task/JPEGImages/{}.jpg": IMAGE,
        "task/SegmentationClass/{}.png": make_palette_image(LABEL),
        "task/ImageSets/Segmentation/default.txt": "a\nb",
        "task/labelmap.txt": LABELMAP,
    },
    "roboflow through a spreadsheet": {
        "{}.jpg": IMAGE,
        "{}_mask.png": LABEL,
        "_classes.csv": "\ufeff" + CSV.replace(", ", ";").replace("\n", ";\r\n"),
    },
    "voc of LabelMe": {
        "JPEGImages/{}.jpg": IMAGE,
        "SegmentationClass/{}.png": make_palette_image(LABEL),
        "class_names.txt": "_background_\nno\ntile",
    },
    "labelme": {"{}.jpg": IMAGE, "{}.json": LABELME, "labels.txt": "__ignore__\n_background_\nno\n\ntile"},
}


@pytest.mark.slow
@pytest.mark.parametrize("export", WITH_SPLITS)
def test_export_with_splits_is_detected(tmp_path, export):
    write_tree(tmp_path, WITH_SPLITS[export])
    for split, stem in (("train", "a"), ("val", "b")):
        dataset = open_dataset(tmp_path, split)
        (pair,) = dataset.pairs
        assert (dataset.kind, dataset.classes, pair.image_path.stem) == (export.split()[0], CLASSES, stem)
        assert np.array_equal(dataset.read(pair)[1], LABEL)
    (check,) = dgseg.check(tmp_path)["results"]
    assert (check["splits"], check["problems"], check["notes"]) == ({"train": 1, "val": 1}, [], [])


@pytest.mark.parametrize("export", WITHOUT_SPLITS)
def test_export_without_splits_is_detected(tmp_path, export):
    dataset = open_dataset(write_tree(tmp_path, WITHOUT_SPLITS[export]))
    assert (dataset.kind, dataset.split, dataset.classes) == (export.split()[0], "all", CLASSES)
    assert all(np.array_equal(dataset.read(pair)[1], LABEL) for pair in dataset.pairs)


@pytest.mark.slow
@pytest.mark.parametrize("files", [*WITH_SPLITS.values(), *WITHOUT_SPLITS.values()])
def test_dataset_toml_overrides_export_settings(tmp_path, files):
    write_file(write_tree(tmp_path, files) / "dataset.toml", 'bit_depth = 12\n[rename]\nno = "background"')
    dataset = open_dataset(tmp_path)
    assert (dataset.value_range, dataset.classes) == ((0, 4095), ("background", "tile"))
    assert np.array_equal(dataset.read(dataset.pairs[0])[1], LABEL == 2)


def test_holdout_samples_from_training_split_of_export(tmp_path):
    write_tree(
        tmp_path, WITH_SPLITS["yolo of CVAT"] | {"images/train/c.png": IMAGE, "train.txt": "a.png\nc.png"}
    )
    write_file(tmp_path / "dataset.toml", "[holdout]")
    for data in (tmp_path, tmp_path / "data.yaml"):
        assert sorted([*read_labels(data, "train"), *read_labels(data)]) == ["train/a", "train/c"]


def test_yolo_image_without_label_file_is_background(tmp_path):
    write_tree(
        tmp_path,
        WITH_SPLITS["yolo of Roboflow"] | {"train/images/c.png": IMAGE, "test/images/d.png": IMAGE},
    )
    assert read_labels(tmp_path, "train")["train/c"] == np.zeros_like(LABEL).tolist()
    assert list(open_dataset(f"{tmp_path}@all").skipped) == ["test/images/d.png"]
    write_file(tmp_path / "train/labels/C.jpg.txt", YOLO)
    with pytest.raises(DgsegError, match=r"No image .* for .*C\.jpg\.txt"):
        open_dataset(tmp_path, "train")


def test_yolo_polygons_align_with_exif_rotated_image(tmp_path):
    write_tree(tmp_path, WITHOUT_SPLITS["yolo of Label Studio"])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "images/a.png", exif=exif)
    assert read_labels(tmp_path)["a"] == LABEL.tolist()


@pytest.mark.parametrize(
    ("export", "file", "content", "message"),
    [
        ("yolo of Roboflow", "valid/labels/b.txt", "0 0.5 0.5 0.2 0.2", r"Line 1 of .*b\.txt is a box"),
        ("yolo of Roboflow", "valid/labels/b.txt", "0 .5 .5 .2 .2 .4 .4 2 .6 .6 2", "perhaps a pose"),
        ("yolo of Roboflow", "valid/labels/b.txt", "0 2 2 13 2 13 9", "from 0 to 1"),
        ("yolo of Roboflow", "valid/labels/b.txt", "2 0 0 1 0 1 1", r"b\.txt contains the value\(s\) 2"),
        ("yolo of Roboflow", "valid/images/c.heic", "", r"c\.heic is in a format"),
        ("yolo of Roboflow", "data.yaml", f"val: valid/images\nkpt_shape: [2, 3]\n{NAMES}", "pose labels"),
        ("yolo of Roboflow", "data.yaml", f"val: valid/images\nnc: 3\n{NAMES}", "'nc' is 3"),
        ("yolo of Roboflow", "data.yaml", f"val: gone/images\n{NAMES}", "no images that exist"),
        ("yolo of Roboflow", "data.yaml", "names: [a", "not valid YAML"),
        ("roboflow", "valid/_classes.csv", CSV.replace("1, no", "1, yes"), "'yes', but it is 'no'"),
        ("roboflow", "valid/_classes.csv", "filename, no, tile\nb.jpg, 0, 1", "Pixel Value, Class"),
        ("voc of a CVAT project", "labelmap.txt", LABELMAP + "car:::", r"Line 5 of .*labelmap\.txt"),
        ("voc of a CVAT project", "labelmap.txt", LABELMAP + "car:0,9,200::", "Both 'tile' and 'car'"),
        (
            "coco of Roboflow",
            "valid/_annotations.coco.json",
            make_coco("b.jpg", {"category_id": 1, "segmentation": [[]], "bbox": [1, 1, 2, 2]}),
            "a box without a segmentation",
        ),
    ],
)
def test_export_error_names_invalid_file(tmp_path, export, file, content, message):
    write_file(write_tree(tmp_path, WITH_SPLITS[export]) / file, content)
    with pytest.raises(DgsegError, match=message):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        make_coco("a.jpg", {"category_id": 1, "segmentation": [], "bbox": [20, 20, 0, 0], "area": 0}),
        make_coco("a.jpg", size=(None, None)),
        make_coco("a.jpg", shapes=(SMALL, np.reshape(LARGE, (-1, 2)).tolist())),
    ],
)
def test_coco_reader_accepts_tool_variants(tmp_path, content):
    assert read_labels(write_tree(tmp_path, {"a.jpg": IMAGE, "all.json": content})) == {"a": LABEL.tolist()}


def test_coco_annotated_supercategory_is_class_in_every_split(tmp_path):
    write_tree(tmp_path, WITH_SPLITS["coco of Roboflow"])
    write_file(
        tmp_path / "train/_annotations.coco.json",
        make_coco("a.jpg", {"category_id": 0, "segmentation": [SMALL]}),
    )
    assert open_dataset(tmp_path).classes == ("background", "yard", "no", "tile")


@pytest.mark.parametrize("stem", ["2007_000032", "000032"])
def test_voc_class_names_apply_only_to_pascal_voc(tmp_path, stem):
    files = {
        f"JPEGImages/{stem}.jpg": IMAGE[:1, :3],
        "JPEGImages/2007_000027.jpg": IMAGE,
        f"SegmentationClass/{stem}.png": np.uint8([[0, 15, 255]]),
        "ImageSets/Segmentation/val.txt": stem,
    }
    write_tree(tmp_path / "VOCdevkit/VOC2012", files)
    if "_" in stem:
        assert (read_labels(tmp_path), open_dataset(tmp_path).classes[15]) == (
            {stem: [[0, 15, 255]]},
            "person",
        )
    else:
        with pytest.raises(DgsegError, match=r"No class names are defined.*classes\.txt"):
            open_dataset(tmp_path)


RED = np.dstack([LABEL, 0 * LABEL, 0 * LABEL])


@pytest.mark.parametrize(
    "files",
    [
        {"images/{}.png": IMAGE, "labels/{}.png": LABEL},
        {"img/{split}/{}.jpg": IMAGE, "masks/{split}/{}_gt.png": LABEL},
        {"{split}_images/{}.jpg": IMAGE, "{split}_masks/{}.png": LABEL, "classes.txt": "x\ny\nz"},
        {"{split}/rgb/{}.jpg": IMAGE, "{split}/ann/{}.png": COLOURS[[0, 2, 1]][LABEL]},
        {"run_{}/rgb/001.png": IMAGE, "run_{}/depth/001.png": IMAGE[..., 0], "run_{}/seg/001.png": RED},
        {"rgb_{}1.png": IMAGE, "semantic_segmentation_{}1.png": LABEL},
        {"{}.jpg": IMAGE, "{}.png": LABEL},
        {"photos/{}.jpg": IMAGE, "drawn/{}.json": LABELME},
    ],
)
def test_suggested_dataset_toml_reads_unknown_layout(tmp_path, files):
    with pytest.raises(DgsegError, match="closest guess") as error:
        open_dataset(write_tree(tmp_path, files))
    assert "Cityscapes" not in str(error.value)
    write_file(tmp_path / "dataset.toml", str(error.value).partition("\n\n")[2])
    dataset = open_dataset(f"{tmp_path}@all")
    assert len(dataset.pairs) == 2
    assert all(np.array_equal(dataset.read(pair)[1], LABEL) for pair in dataset.pairs)


def test_unknown_layout_error_names_unsupported_formats(tmp_path):
    with pytest.raises(DgsegError, match=r"does not read the format of scans/a\.dcm"):
        open_dataset(write_tree(tmp_path, {"scans/{}.dcm": "", "masks/{}.png": LABEL}))


@pytest.mark.parametrize("filename", ["data.yaml", "other.YAML"])
def test_yolo_config_rejects_ambiguous_path(tmp_path, filename):
    for directory in ("here", "there"):
        write_tree(tmp_path / directory, ULTRALYTICS)
    config = tmp_path / "here" / filename
    write_file(config, f"path: {tmp_path}/there\nval: images/val\n{NAMES}")
    with pytest.raises(DgsegError, match=r"may mean .*there.* or .*here"):
        open_dataset(config)
    for path, val, directory in [
        (".", "images/val", "here"),
        ("../there", tmp_path / "there/images/val", "there"),
    ]:
        write_file(config, f"path: {path}\nval: {val}\n{NAMES}")
        assert open_dataset(config).pairs[0].image_path.samefile(tmp_path / directory / "images/val/b.png")


def test_yolo_config_does_not_relocate_split_of_other_dataset(tmp_path):
    write_file(
        tmp_path / "data.yaml", f"train: {tmp_path}/images/train\nval: /unmounted/real/images/val\n{NAMES}"
    )
    with pytest.raises(DgsegError, match="/unmounted/real/"):
        open_dataset(write_tree(tmp_path, ULTRALYTICS))


def test_yolo_config_keeps_roboflow_paths_inside_export(tmp_path):
    files = WITH_SPLITS["yolo of Roboflow"]
    write_tree(tmp_path, {"test/images/c.jpg": IMAGE, "test/labels/c.txt": YOLO})
    write_tree(tmp_path / "pets", files | {"data.yaml": files["data.yaml"] + "\nroboflow:\n  version: 1"})
    assert list(read_labels(f"{tmp_path}/pets@all")) == ["train/a", "valid/b"]


def test_yolo_split_without_labels_is_skipped(tmp_path):
    files = {f"{site}/{name}": content for site in "xy" for name, content in ULTRALYTICS.items()}
    config = f"train: [x/images/train, y/images/train]\ntest: x/images/test\n{NAMES}"
    write_tree(tmp_path, files | {"x/images/test/c.png": IMAGE, "data.yaml": config})
    assert list(open_dataset(f"{tmp_path}@all").skipped) == ["x/images/test/c.png"]


@pytest.mark.parametrize("template", ["{side}/{{short}}", "{{short}}/{side}", "set/{side}/{{short}}"])
@pytest.mark.parametrize(
    ("keys", "mask", "classes", "label"),
    [
        ("names: [no, tile]", [0, 1, 255], ("no", "tile"), [0, 1, 255]),
        ("names: [tile]", [0, 1, 255], ("background", "tile"), [0, 1, 255]),
        (
            "names: [no, tile]\nlabel_mapping: {-1: ignore_label, 0: ignore_label, 7: 1, 8: 0}",
            [0, 7, 8],
            ("no", "tile"),
            [255, 1, 0],
        ),
    ],
)
def test_yolo_config_reads_semantic_masks(tmp_path, template, keys, mask, classes, label):
    images, masks, polygons = (template.format(side=side) for side in ("images", "masks", "labels"))
    splits = "".join(f"{split}: {images.format(short=split)}\n" for split in ("train", "val"))
    files = {
        images + "/{}.png": IMAGE[:1, :3],
        masks + "/{}.png": np.uint8([mask]),
        polygons + "/{}.txt": YOLO,
    }
    dataset = open_dataset(write_tree(tmp_path, files | {"data.yaml": f"{splits}masks_dir: masks\n{keys}"}))
    (pair,) = dataset.pairs
    assert (pair.image_path.stem, dataset.classes) == ("b", classes)
    assert dataset.read_label(pair).tolist() == [label]


@pytest.mark.parametrize("export", WITHOUT_SPLITS)
def test_wrapper_directory_is_not_split(tmp_path, export):
    write_tree(tmp_path / "my-test-set", WITHOUT_SPLITS[export])
    dataset = open_dataset(tmp_path, "train")
    assert (dataset.split, dataset.classes) == ("all", CLASSES)


def test_labelme_class_list_is_found_in_wrapper_directory(tmp_path):
    write_tree(tmp_path / "project", WITHOUT_SPLITS["labelme"] | {"labels.txt": "tile\nno"})
    assert open_dataset(tmp_path).classes == ("background", "tile", "no")
