"""Datasets that a `dataset.toml` describes."""

import base64
import io
import os
import re
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from support import make_black_image, make_dataset, read_labels, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset

DATA_PAGE = Path(__file__).parents[3] / "docs" / "data.md"
COLOURS = np.uint8([[(128, 64, 128), (0, 0, 142), (0, 0, 70), (0, 0, 0)]])
BY_COLOUR = """format = "colours"
ignore = [0, 0, 0]
[classes]
road = [128, 64, 128]
vehicle = ["#00008E", [0, 0, 70]]
"""
BY_VALUE = "ignore = [0]\n[classes]\nroad = 7\nvehicle = [26, 300]\n"
IN_GREEN = np.dstack([[[9] * 4], [[7, 26, 26, 0]], [[1, 2, 3, 4]]])


def write_pair(root, toml, mask):
    write_file(root / "images/a.png", make_black_image(mask))
    write_file(root / "labels/a.png", mask)
    write_file(root / "dataset.toml", toml)
    return root


@pytest.mark.parametrize(
    ("toml", "mask"),
    [
        (BY_VALUE, np.uint8([[7, 26, 26, 255]])),
        (BY_VALUE, np.uint16([[7, 26, 300, 0]])),
        ('channel = "green"\n' + BY_VALUE, IN_GREEN.astype(np.uint8)),
        ('channel = "green"\n' + BY_VALUE, IN_GREEN.astype(np.uint16)),
        ('unlisted = "ignore"\n' + BY_VALUE, np.uint8([[7, 26, 26, 99]])),
        (BY_COLOUR, COLOURS),
        (BY_COLOUR, np.dstack([COLOURS[:, [0, 1, 2, 0]], np.uint8([[255, 255, 9, 0]])])),
        (BY_COLOUR, Image.fromarray(COLOURS).convert("RGBA")),
        (BY_COLOUR, Image.fromarray(COLOURS).quantize(4)),
        ('classes = ["void", "road", "vehicle"]\nignore = 0', np.uint8([[1, 2, 2, 0]])),
        (
            'classes = ["road", "car", "bus", "x"]\n[rename]\ncar = "vehicle"\nBus = "vehicle"\nx = "ignore"',
            np.uint8([[0, 1, 2, 3]]),
        ),
        ("\ufeff" + BY_COLOUR.replace("\n", "\r\n\r\n"), COLOURS),
    ],
)
def test_mask_formats_give_same_label(tmp_path, toml, mask):
    assert read_labels(write_pair(tmp_path, toml, mask)) == {"a": [[0, 1, 1, 255]]}
    assert open_dataset(tmp_path).classes == ("road", "vehicle")


def test_dataset_toml_accepts_255_as_class(tmp_path):
    write_pair(tmp_path, "[classes]\nbackground = 0\ncrack = 255", np.uint8([[0, 255]]))
    assert read_labels(tmp_path) == {"a": [[0, 1]]}


@pytest.mark.parametrize(
    ("keys", "image", "label"),
    [
        ('images = "."\nlabels = "."\nlabel_suffix = "_mask"', "s/a.JPG", "s/a_mask.PNG"),
        ('images = "."\nlabels = "."\nimage_suffix = "_rgb"', "s/a_rgb.png", "s/a.png"),
        ('images = "."\nlabels = "."\nimage_suffix = ".jpg"\nlabel_suffix = ".png"', "s/a.jpg", "s/a.png"),
        ('images = "."\nlabels = "."\nimage_prefix = "v_"\nlabel_prefix = "t_"', "s/v_a.png", "s/t_a.png"),
        ('images = "."\nlabels = "."\nlabel_prefix = "mask_"', "s/a.png", "s/mask_a.png"),
        ('images = "{folder}/rgb"\nlabels = "{folder}/seg"', "s/rgb/a.png", "s/seg/a.png"),
        ('images = "caf\u00e9"\nlabels = "gt"', "cafe\u0301/s/a.png", "gt/s/a.png"),
        ('images = "."\nlabels = "masks"', "s/a.png", "masks/s/a.png"),
        ("images = 'x [1]\\rgb'\nlabels = 'x [1]\\gt'", "x [1]/rgb/s/a.png", "x [1]/gt/s/a.png"),
        ('images = "{split}/img"\nlabels = "{split}/gt"', "valid/img/s/a.png", "valid/gt/s/a.png"),
    ],
)
def test_dataset_toml_pairs_by_directories_and_affixes(tmp_path, keys, image, label):
    write_file(tmp_path / "data" / image, make_black_image([[0, 1]]))
    write_file(tmp_path / "data" / label, np.uint8([[0, 1]]))
    file = write_file(tmp_path / "elsewhere.toml", f'root = "data"\nclasses = ["a", "b"]\n{keys}')
    assert read_labels(file) == {"s/a": [[0, 1]]}


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('lables = "labels"', r"dataset\.toml: Unknown setting 'lables'. Did you mean 'labels'"),
        ("[holdout]\nshear = 0.2", "Did you mean 'holdout.share'"),
        ('format = "colour"', "'format' cannot be 'colour'.*'colours'"),
        ('images = "imgs"', "imgs does not exist. Correct 'images'"),
        ("[classes]\na = 0\nb = [1, 0]", "Both 'a' and 'b' list 0"),
        ("ignore = 1\n[classes]\na = 0\nb = 1", "Both 'ignore' and 'b' list 1"),
        ("[classes]\na = 0\nb = 1\nignore = [2]", "Move it above"),
        ('[classes]\na = "#ff0000"\nb = 1', 'set format = "colours"'),
        ('format = "colours"\n[classes]\na = [1, 2]\nb = [0, 0, 300]', "'classes.a' cannot be"),
        ('format = "colours"', r"Add a \[classes\] table"),
        ("[classes]\na = 0", r"1 class\(es\)"),
        ('[rename]\nboxe = "x"', "Did you mean 'box'"),
        ('[predicted_as]\nbox = "x"\nbar = ["X"]', "twice"),
        ('kind = "kitty"', "Did you mean 'kitti'"),
        ('kind = "kitti"\nimages = "x"', "Remove 'images'"),
        ('[splits]\nval = "none.txt"', r"none\.txt does not exist"),
        ('skip = ["9"]', "'skip' of .* lists 9"),
        ('[classes]\na = 0\nb = 1\nchannel = "red"', "Move it above"),
        ("holdout = 0.2", r"write \[holdout\]"),
        ('labels = "images"', "label_suffix"),
        ("images = images", "not valid TOML"),
    ],
)
def test_dataset_toml_error_names_invalid_setting(tmp_path, toml, message):
    write_file(make_dataset(tmp_path) / "dataset.toml", toml)
    with pytest.raises(DgsegError, match=message):
        open_dataset(tmp_path)


def test_colour_mask_error_names_unlisted_colour(tmp_path):
    write_pair(tmp_path, BY_COLOUR, np.uint8([[(128, 64, 128), (1, 2, 3)]]))
    with pytest.raises(
        DgsegError, match=r"a\.png contains the colour\(s\) \[1, 2, 3\], which .*dataset\.toml"
    ):
        read_labels(tmp_path)


def list_names(data, default="val"):
    return [pair.name for pair in open_dataset(data, default).pairs]


def test_holdout_is_seeded_and_disjoint(tmp_path):
    make_dataset(tmp_path, count=20)
    samples_by_seed = []
    for seed in (0, 0, 1):
        write_file(tmp_path / "dataset.toml", f"[holdout]\nshare = 0.25\nseed = {seed}\nby = 'image'")
        samples_by_seed.append(list_names(tmp_path))
        assert len(samples_by_seed[-1]) == 5
        assert sorted(samples_by_seed[-1] + list_names(tmp_path, "train")) == list_names(f"{tmp_path}@all")
    assert samples_by_seed[0] == samples_by_seed[1] != samples_by_seed[2]
    assert set(samples_by_seed[0]) == set(
        sorted(map(str, range(20)), key=lambda n: sha256(f"0:{n}".encode()).digest())[:5]
    )
    assert open_dataset(tmp_path).split == "val (holdout 0.25, seed 1, by image)"


@pytest.mark.slow
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_drawn_on_aligns_label_for_every_exif_orientation(tmp_path, orientation, drawn_on):
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3)
    displayed = [
        *(stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]),
        *(stored.T, np.rot90(stored, -1), stored.T[::-1, ::-1], np.rot90(stored)),
    ][orientation - 1]
    mask = np.ascontiguousarray(displayed) if drawn_on == "upright" else stored
    write_pair(tmp_path, f'drawn_on = "{drawn_on}"\nclasses = {list("abcdef")}', mask)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "images/a.png", exif=exif)
    dataset = open_dataset(tmp_path)
    image, label = dataset.read(dataset.pairs[0])
    assert image[..., 0].tolist() == label.tolist() == displayed.tolist()
    if drawn_on == "stored" and orientation > 4:
        write_file(tmp_path / "dataset.toml", f"classes = {list('abcdef')}")
        assert 'drawn_on = "stored"' in dgseg.check(tmp_path)["results"][0]["problems"][0]["message"]


def test_holdout_by_directory_keeps_clip_in_one_split(tmp_path):
    samples = [f"{clip}/{frame}" for clip in "abc" for frame in "01"]
    write_empty_pairs(tmp_path, samples, '[holdout]\nby = "folder"')
    assert list_names(tmp_path) in ([f"{clip}/0", f"{clip}/1"] for clip in "abc")


def test_split_list_excludes_skipped_files(tmp_path):
    make_dataset(tmp_path, count=5)
    (tmp_path / "labels/3.png").unlink()
    write_file(tmp_path / "lists/a.txt", "0\n1.png\n3\n4")
    write_file(
        tmp_path / "dataset.toml",
        'unlabelled = "skip"\nskip = ["images/4.png"]\n[splits]\ntrain = "lists/a.txt"',
    )
    assert list_names(tmp_path, "train") == ["0", "1"]
    assert list(open_dataset(tmp_path, "train").skipped) == ["images/3.png", "images/4.png"]
    with pytest.raises(DgsegError, match=r"no split 'val'.*@train, @all"):
        open_dataset(tmp_path)


def read_labelme_shapes(root, shapes, toml='classes = ["cat", "dog"]'):
    write_file(root / "a.png", np.zeros((30, 40, 3), np.uint8))
    shapes = [
        {"label": name, "shape_type": kind, "points": points, **dict(extra)}
        for name, kind, points, *extra in shapes
    ]
    write_file(root / "a.json", {"shapes": shapes, "imageHeight": 30, "imageWidth": 40, "imageData": None})
    write_file(root / "dataset.toml", f'format = "labelme"\nimages = "."\n{toml}')
    return np.array(read_labels(root)["a"])


def test_labelme_reader_draws_shapes_in_order(tmp_path):
    stencil = io.BytesIO()
    Image.fromarray(np.uint8([[1, 0]])).save(stencil, "PNG")
    label = read_labelme_shapes(
        tmp_path,
        [
            ("Cat", "polygon", [[0, 0], [9.0, 0], [9, 9], [0, 9]]),
            ("dog", "rectangle", [[12, 7], [5, 5]]),
            ("__ignore__", "circle", [[30, 20], [30, 23]]),
            ("cat", "mask", [[20, 1], [21, 1]], ("mask", base64.b64encode(stencil.getvalue()).decode())),
        ],
    )
    expected = np.zeros((30, 40))
    expected[:10, :10], expected[5:8, 5:13], expected[1, 20] = 1, 2, 1
    assert open_dataset(tmp_path).classes == ("background", "cat", "dog")
    assert np.array_equal(label[:15], expected[:15])
    assert (label[20, 27:35].tolist(), label[17, 27]) == ([255] * 7 + [0], 0)


def test_labelme_reader_maps_names_and_rejects_invalid_shapes(tmp_path):
    box = [("kitten", "rectangle", [[0, 0], [1, 1]])]
    label = read_labelme_shapes(
        tmp_path, box, 'uncovered = "ignore"\n[classes]\ndog = "dog"\ncat = ["cat", "kitten"]'
    )
    assert label[0, :3].tolist() == [1, 1, 255]
    with pytest.raises(DgsegError, match=r"a\.json contains the name\(s\) 'kitten'"):
        read_labelme_shapes(tmp_path, box)
    for shape in (
        ("cat", "polygon", [[0, 0], [1e30, 0], [3, 3]]),
        ("cat", "star", []),
        ("cat", "circle", [[1, 1]]),
    ):
        with pytest.raises(DgsegError, match=r"a\.json is not a LabelMe file"):
            read_labelme_shapes(tmp_path, [shape])


def write_coco(root, annotations, file="annotations.json", directory="images", size=(8, 6)):
    for name in ("a.jpg", "b.jpg"):
        write_file(root / directory / name, np.zeros((6, 8, 3), np.uint8))
    images = [
        {"id": 5, "file_name": "C:\\data\\a.jpg", "width": size[0], "height": size[1]},
        {"id": 6, "file_name": "b.jpg", "width": 8, "height": 6},
    ]
    annotations = [
        {"image_id": 5, "category_id": category, "segmentation": shape} for category, shape in annotations
    ]
    categories = [{"id": 9, "name": "car"}, {"id": 3, "name": "road"}]
    write_file(root / file, {"images": images, "annotations": annotations, "categories": categories})
    write_file(root / "dataset.toml", 'format = "coco"\nlabels = "annotations.json"')


def test_coco_reader_draws_small_shapes_last(tmp_path):
    dot = np.zeros((6, 8), np.uint8, order="F")
    dot[0, 7] = 1
    write_coco(
        tmp_path,
        [
            (9, [[1, 3, 3, 3, 3, 5, 1, 5]]),
            (3, [[0, 2, 8, 2, 8, 6, 0, 6]]),
            (9, {"size": [6, 8], "counts": [6, 1, 41]}),
            (9, {"size": [6, 8], "counts": coco_masks.encode(dot)["counts"].decode()}),
        ],
    )
    expected = np.zeros((6, 8), int)
    expected[2:], expected[3:5, 1:3], expected[0, [1, 7]] = 1, 2, 2
    assert open_dataset(tmp_path).classes == ("background", "road", "car")
    assert read_labels(tmp_path) == {"a": expected.tolist(), "b": np.zeros((6, 8)).tolist()}


@pytest.mark.parametrize(
    ("images", "labels"),
    [("{split}", "{split}/_annotations.coco.json"), ("images", "annotations/instances_{split}.json")],
)
def test_coco_reader_expands_split_template(tmp_path, images, labels):
    write_coco(tmp_path, [], labels.format(split="valid"), images.format(split="valid"))
    write_file(tmp_path / images.format(split="train") / "c.jpg", "")
    write_file(tmp_path / "dataset.toml", f'format = "coco"\nimages = "{images}"\nlabels = "{labels}"')
    assert list_names(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(
    ("annotation", "size", "message"),
    [
        ((4, [[0, 0, 1, 1, 2, 0]]), (8, 6), "category that is not listed"),
        ((9, [[0, 0, 1e9, 1, 2, 0]]), (8, 6), "far outside"),
        ((9, {"size": [6, 8], "counts": [100]}), (8, 6), "does not cover"),
        ((9, {"size": [6, 8], "counts": "zzzz1"}), (8, 6), "not valid COCO"),
        ((9, [[0, 0, 1, 1, 2, 0]]), (20_000, 20_000), "202 megapixels"),
    ],
)
def test_coco_reader_rejects_invalid_annotation(tmp_path, annotation, size, message):
    write_coco(tmp_path, [annotation], size=size)
    with pytest.raises(DgsegError, match=message):
        read_labels(tmp_path)


@pytest.mark.parametrize("example", re.findall(r"```toml\n(.*?)```", DATA_PAGE.read_text("utf-8"), re.DOTALL))
def test_dataset_toml_examples_in_manual_open(tmp_path, example):
    if "bit_depth" in example:
        write_file(tmp_path / "data.yaml", "train: images\nnames: [road, van, car]")
        files = ["images/{}.png", "labels/{}.txt"]
    elif "prefix" in example:
        files = ["run/rgb_{}.png", "run/semantic_{}.png"]
    elif "colours" in example:
        files = ["{}.jpg", "{}_mask.png"]
    else:
        files = [
            "CameraRGB/{}.png",
            "CameraSeg/{}.png",
            "training/image_2/{}.png",
            "training/semantic/{}.png",
        ]
    for name in (file.format(index) for file in files for index in range(2)):
        write_file(tmp_path / name, "")
    write_file(tmp_path / "dataset.toml", example.replace("/data/kitti", "."))
    assert {"road"} < set(open_dataset(tmp_path).classes)


@pytest.mark.parametrize(
    ("keys", "classes", "row"),
    [
        ("", ("background", "cat", "dog"), [1, 255, 0]),
        ('uncovered = "Ignore"', ("cat", "dog"), [0, 255, 255]),
    ],
)
def test_labelme_reader_accepts_reserved_names_in_class_list(tmp_path, keys, classes, row):
    write_file(tmp_path / "classes.txt", "__ignore__\n_background_\ncat\ndog")
    shapes = [("cat", "rectangle", [[0, 0], [1, 1]]), ("__ignore__", "rectangle", [[1, 0], [1, 1]])]
    assert read_labelme_shapes(tmp_path, shapes, keys)[0, :3].tolist() == row
    assert open_dataset(tmp_path).classes == classes


def test_split_list_overrides_directories(tmp_path):
    for side in ("images", "labels"):
        for name in ("train/a", "val/b", "val/c"):
            write_file(tmp_path / side / f"{name}.png", np.uint8([[0, 1]]))
    write_file(tmp_path / "classes.txt", "x\ny")
    write_file(tmp_path / "mine.txt", "a\nb")
    write_file(
        tmp_path / "dataset.toml",
        'images = "images/{split}"\nlabels = "labels/{split}"\n[splits]\nval = "mine.txt"',
    )
    assert list_names(tmp_path) == list_names(f"{tmp_path}@mine.txt") == ["a", "b"]
    (check,) = dgseg.check(tmp_path)["results"]
    assert check["splits"] == {"train": 1, "val": 2}
    assert "train and val both have" in check["problems"][0]["message"]
    write_file(tmp_path / "mine.txt", "b\nz")
    assert "lists z" in dgseg.check(tmp_path)["results"][0]["problems"][0]["message"]


def test_check_reports_image_without_label_in_any_split(tmp_path):
    for name in ("images/a.png", "images/b.png", "labels/val/a.png"):
        write_file(tmp_path / name, np.uint8([[0, 1]]))
    write_file(tmp_path / "dataset.toml", 'labels = "labels/{split}"\nclasses = ["x", "y"]')
    assert list_names(tmp_path) == ["a"]
    assert [problem["file"] for problem in dgseg.check(tmp_path)["results"][0]["problems"]] == [
        str(tmp_path / "images/b.png")
    ]


def test_drawn_on_stored_rotates_tagged_mask_once(tmp_path):
    write_pair(tmp_path, 'drawn_on = "stored"\nclasses = ["a", "b"]', np.uint8([[0, 1]]))
    exif = Image.Exif()
    exif[0x0112] = 3
    for side in ("images", "labels"):
        Image.fromarray(np.uint8([[0, 1]])).save(tmp_path / side / "a.png", exif=exif)
    assert read_labels(tmp_path) == {"a": [[1, 0]]}


@pytest.mark.parametrize(
    ("table", "ids"), [("carla-0.9.14", [1, 24, 2, 3, 11, 12, 22]), ("carla-0.9.13", [7, 6, 8, 1, 13, 4, 3])]
)
def test_carla_tables_map_tags_to_classes(tmp_path, table, ids):
    write_pair(tmp_path, f'classes = "{table}"', np.uint8([[(value, 0, 0) for value in ids]]))
    (*row, other), classes = read_labels(tmp_path)["a"][0], open_dataset(tmp_path).classes
    assert [classes[value] for value in row] == ["road", "road", "sidewalk", "building", "sky", "person"]
    assert other == 255


def test_labelme_reader_rounds_line_joints(tmp_path):
    points = [(4, 26), (20, 8), (36, 26)]
    ImageDraw.Draw(expected := Image.new("L", (40, 30))).line(points, fill=1, width=10, joint="curve")
    assert np.array_equal(read_labelme_shapes(tmp_path, [("cat", "linestrip", points)]), expected)


def write_empty_pairs(root, samples, toml=None, pattern="{side}/{name}.png"):
    for name in (pattern.format(side=side, name=name) for side in ("images", "labels") for name in samples):
        write_file(root / name, "")
    write_file(root / "classes.txt", "x\ny")
    if toml:
        write_file(root / "dataset.toml", toml)


@pytest.mark.parametrize("toml", [None, "bit_depth = 12"])
@pytest.mark.parametrize("prefix", ["", "day/"])
def test_listing_detects_split_subdirectories(tmp_path, toml, prefix):
    samples = [prefix + name for name in ("extra/d", "train/a", "train/b", "valid/c")]
    write_empty_pairs(tmp_path, samples, toml)
    assert (list_names(tmp_path, "train"), list_names(tmp_path)) == (samples[1:3], samples[3:])
    assert list_names(f"{tmp_path}@all") == samples
    assert re.match(r"1 \S+ are in no split", dgseg.check(tmp_path)["results"][0]["notes"][0])


def test_listing_detects_default_layout_per_split(tmp_path):
    write_empty_pairs(tmp_path, ["a", "b"], pattern="train/{side}/{name}.png")
    write_empty_pairs(tmp_path, ["a"], pattern="val/{side}/{name}.png")
    assert list_names(tmp_path, "train") == ["a", "b"]
    assert [pair.image_path for pair in open_dataset(tmp_path).pairs] == [tmp_path / "val/images/a.png"]


@pytest.mark.parametrize(
    "pattern",
    [
        "clip{video}/{frame:04}",
        "clip{video}_{frame:04}_cam0",
        "{video}0{frame:04}",
        "clip{video}_mp4-{frame}_jpg.rf.{hash}",
        "{hash:.8}-clip{video}_{frame}",
    ],
)
def test_holdout_keeps_video_in_one_split(tmp_path, pattern):
    videos = {
        pattern.format(video=video, frame=frame, hash=sha256(bytes([video, frame])).hexdigest()): video
        for video in range(1, 6)
        for frame in range(0, 80, 10)
    }
    write_empty_pairs(tmp_path, videos, "[holdout]\nshare = 0.4")
    train, val = ([videos[name] for name in list_names(tmp_path, split)] for split in ("train", "val"))
    assert (len(train), len(val), set(train) & set(val)) == (24, 16, set())


@pytest.mark.parametrize("seed", range(4))
def test_holdout_cuts_block_with_margins_from_single_video(tmp_path, seed):
    write_empty_pairs(tmp_path, range(100), f"[holdout]\nseed = {seed}")
    train, val = (sorted(map(int, list_names(tmp_path, split))) for split in ("train", "val"))
    assert val == list(range(val[0], val[0] + 10))
    assert train == [frame for frame in range(100) if not val[0] - 5 <= frame <= val[-1] + 5]


def test_holdout_cuts_long_video_to_target_size(tmp_path):
    write_empty_pairs(tmp_path, [f"{video}_{frame}" for video in "ab" for frame in range(220)], "[holdout]")
    assert len(list_names(tmp_path)) == 44


@pytest.mark.parametrize("samples", [["0", "1"], ["0", "1", "2"], ["cat", "dog"], ["a/0", "a/1", "b/0"]])
@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_holdout_leaves_both_splits_nonempty(tmp_path, samples, fraction):
    write_empty_pairs(tmp_path, samples, f"[holdout]\nshare = {fraction}")
    assert set(list_names(tmp_path)).isdisjoint(list_names(tmp_path, "train"))


def test_listing_pairs_nfc_and_nfd_names(tmp_path):
    write_file(tmp_path / "images/cafe\u0301.png", make_black_image([[0, 1]]))
    write_file(tmp_path / "labels/caf\u00e9.png", np.uint8([[0, 1]]))
    write_file(tmp_path / "classes.txt", "x\ny")
    write_file(tmp_path / "val.txt", "caf\u00e9")
    assert list(read_labels(f"{tmp_path}@val.txt").values()) == [[[0, 1]]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_listing_accepts_non_utf8_directory_names(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write_empty_pairs(tmp_path / name, [f"{name}/0", f"{name}/1"], "[holdout]")
    assert len(list_names(tmp_path / name)) == 1
    assert "4 problem(s)" in run_cli("check", tmp_path / name)


@pytest.mark.parametrize(
    ("image", "label", "expected_file"), [("a.heic", "a.png", "a.heic"), ("a.png", "a.npy", "a.npy")]
)
def test_listing_reports_unsupported_format_instead_of_missing_file(tmp_path, image, label, expected_file):
    make_dataset(tmp_path)
    for name in (f"images/{image}", f"labels/{label}", "images/0.dng", "images/spare.gif"):
        write_file(tmp_path / name, "")
    (problem,) = dgseg.check(tmp_path)["results"][0]["problems"]
    assert f"{expected_file} is in a format" in problem["message"] and "emove" not in problem["message"]


def test_holdout_among_all_samples_from_every_split(tmp_path):
    samples = [f"{'val' if frame % 2 else 'train'}/{video}_{frame}" for video in "abcd" for frame in range(5)]
    write_empty_pairs(tmp_path, samples, '[holdout]\nshare = 0.25\namong = "all"')
    assert (len(list_names(tmp_path)), len({name[-3] for name in list_names(tmp_path)})) == (5, 1)
    write_file(tmp_path / "dataset.toml", '[holdout]\nshare = 0.25\namong = "all"\nby = "image"')
    shuffled = sorted(samples, key=lambda name: sha256(f"0:{name}".encode()).digest())
    assert (list_names(tmp_path), list_names(tmp_path, "train")) == (
        sorted(shuffled[:5]),
        sorted(shuffled[5:]),
    )
    assert open_dataset(tmp_path).split == "val (holdout 0.25 of all, seed 0, by image)"
