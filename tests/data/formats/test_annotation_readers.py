"""The pixels that annotation readers produce for the exports of labelling tools."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_masks
from support import read_labels, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.formats.coco_runs import compute_runs


def make_random_image(seed=0, height=32, width=48):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def build_coco(file_names, segmentation=((8, 8, 24, 8, 24, 24, 8, 24),), size=(48, 32)):
    return {
        "categories": [{"id": 1, "name": "tile"}],
        "images": [
            {"id": name, "file_name": name, "width": size[0], "height": size[1]} for name in file_names
        ],
        "annotations": [
            {"image_id": name, "category_id": 1, "segmentation": segmentation} for name in file_names
        ],
    }


def run_check(path):
    (result,) = dgseg.check(path)["results"]
    return result


def decode_runs(runs, height, width):
    """Return the number of runs that cover every pixel, as an H×W array."""
    coverage = np.zeros(height * width, np.uint8)
    for start, stop in runs:
        coverage[start:stop] += 1
    return coverage.reshape(width, height).T


@pytest.mark.parametrize("seed", range(20))
def test_compute_runs_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 300, 2).tolist()
    polygons = [rng.uniform(-20, 320, 2 * rng.integers(3, 9)).tolist() for _ in range(1 + seed % 4)]
    encoded = coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))
    run_length_mask = {"size": [height, width], "counts": encoded["counts"].decode()}
    for segmentation in (polygons, run_length_mask):
        actual = decode_runs(compute_runs(segmentation, height, width), height, width)
        assert np.array_equal(actual, coco_masks.decode(encoded))


def test_compute_runs_depends_on_polygon_extent_only():
    runs = compute_runs([[10, 20, 13, 20, 13, 25, 10, 25]], 12_000, 16_000)
    assert runs.tolist() == [[x * 12_000 + 20, x * 12_000 + 25] for x in (10, 11, 12)]


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[0, 0, 999_999, 999_999] * 100], "perimeter"),
        ({"size": [2, 3], "counts": [8, -2]}, "does not cover"),
        ({"size": [2, 3], "counts": "34"}, "does not cover"),
        ({"size": [2, 3], "counts": "6o"}, "malformed"),
        ({"size": [2, 3], "counts": ""}, "malformed"),
    ],
)
def test_compute_runs_rejects_invalid_segmentation(segmentation, message):
    with pytest.raises(ValueError, match=message):
        compute_runs(segmentation, 2, 3)


def write_label_studio_export(root, orientation, info):
    """Return the expected label. As Label Studio does, scale relative coordinates by the stored size."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    (root / "images").mkdir()
    Image.fromarray(make_random_image()).save(root / "images/a.jpg", exif=exif)
    with Image.open(root / "images/a.jpg") as image:
        width, height = ImageOps.exif_transpose(image).size
    polygon = np.array([(4, 8), (12, 8), (12, 28), (4, 28)]) / (width, height) * (48, 32)
    write_file(
        root / "result.json", build_coco(["images/a.jpg"], [polygon.ravel().tolist()]) | {"info": info}
    )
    expected = np.zeros((height, width), np.uint8)
    expected[8:28, 4:12] = 1
    return expected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_label_studio_coco_aligns_with_upright_image(tmp_path, orientation):
    expected = write_label_studio_export(tmp_path, orientation, {"contributor": "Label Studio"})
    assert read_labels(tmp_path) == {"a": expected.tolist()}


@pytest.mark.parametrize("orientation", [3, 6])
def test_label_studio_coco_rejects_drawn_on_stored(tmp_path, orientation):
    write_label_studio_export(tmp_path, orientation, {"contributor": "Label Studio"})
    write_file(tmp_path / "dataset.toml", 'drawn_on = "stored"')
    with pytest.raises(DgsegError, match='Remove drawn_on = "stored"'):
        read_labels(tmp_path)


def test_coco_of_unknown_tool_with_stored_size_names_both_causes(tmp_path):
    write_label_studio_export(tmp_path, 6, {})
    with pytest.raises(DgsegError, match=r"without its EXIF rotation, set drawn_on.*Label Studio"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    "extra_files",
    [
        ["valid/images/preview.jpg"],
        ["images/train/preview.jpg"],
        ["runs/plot.jpg"],
        ["train/images/a.jpg", "valid/images/b.jpg"],
    ],
)
@pytest.mark.parametrize("kind", ["coco", "roboflow"])
def test_roboflow_export_skips_extra_directory(tmp_path, kind, extra_files):
    for seed, (split, stem) in enumerate([("train", "a"), ("valid", "b")]):
        write_file(tmp_path / split / f"{stem}.jpg", make_random_image(seed))
        if kind == "coco":
            write_file(tmp_path / split / "_annotations.coco.json", build_coco([f"{stem}.jpg"]))
        else:
            write_file(
                tmp_path / split / f"{stem}_mask.png", np.pad(np.ones((16, 16), np.uint8), ((8, 8), (8, 24)))
            )
            write_file(tmp_path / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, tile")
    for name in extra_files:
        write_file(tmp_path / name, make_random_image(9, 8, 8))
    result = run_check(tmp_path)
    assert (result["kind"], result["problems"], result["pixels"]["tile"]) == (kind, [], 2 * 256)
    assert [pair.image_path for pair in open_dataset(tmp_path).pairs] == [tmp_path / "valid/b.jpg"]


def test_coco_image_directory_is_chosen_by_listed_names(tmp_path):
    write_file(tmp_path / "images/logo.png", make_random_image(1))
    write_file(tmp_path / "data/a.jpg", make_random_image())
    write_file(tmp_path / "labels.json", build_coco(["a.jpg"]))
    assert [pair.image_path for pair in open_dataset(tmp_path).pairs] == [tmp_path / "data/a.jpg"]


@pytest.mark.parametrize(
    ("subsets", "expected_splits"),
    [(["Train", "Validation", "Test"], {"train": 1, "val": 1, "test": 1}), (["default"], {})],
)
@pytest.mark.parametrize("background_line", ["", "0 0 0 background\n"])
def test_camvid_export_has_all_subsets_and_class_names(tmp_path, subsets, expected_splits, background_line):
    write_file(tmp_path / "label_colors.txt", f"{background_line}140 120 240 road\n250 50 83\ttraffic sign\n")
    mask = np.uint8([[(0, 0, 0), (140, 120, 240), (250, 50, 83), (250, 50, 83)]])
    for seed, subset in enumerate(subsets):
        write_file(tmp_path / subset / "frame.jpg", make_random_image(seed, 1, 4))
        write_file(tmp_path / f"{subset}annot/frame.png", mask)
        write_file(tmp_path / f"{subset}.txt", f"/{subset}/frame.jpg {subset}annot/frame.png\n")
    result, count = run_check(tmp_path), len(subsets)
    assert (result["splits"], result["problems"], result["notes"]) == (expected_splits, [], [])
    assert result["pixels"] == {"background": count, "road": count, "traffic sign": 2 * count}
    assert read_labels(tmp_path, "train") == {"frame": [[0, 1, 2, 2]]}


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_rows"),
    [
        ("rectangle", [[1, 0], [3, 0], [3, 1], [1, 1]], ["01110", "01110", "00000", "00000", "00000"]),
        ("rotation", [[2, 0], [4, 2], [2, 4], [0, 2]], ["00100", "01110", "11111", "01110", "00100"]),
        ("quadrilateral", [[0, 0], [4, 0], [3, 1], [0, 1]], ["11111", "11110", "00000", "00000", "00000"]),
        (
            "cuboid",
            [[0, 2], [2, 2], [2, 4], [0, 4], [2, 0], [4, 0], [4, 2], [2, 2]],
            ["00111", "01111", "11111", "11110", "11100"],
        ),
    ],
)
def test_labelme_reader_draws_x_anylabeling_shape(tmp_path, shape_type, points, expected_rows):
    write_file(tmp_path / "a.png", make_random_image(0, 5, 5))
    write_file(
        tmp_path / "a.json", {"shapes": [{"label": "plate", "shape_type": shape_type, "points": points}]}
    )
    assert ["".join(map(str, row)) for row in read_labels(tmp_path)["a"]] == expected_rows


def write_yolo_dataset(root, polygons):
    """Write one 48×32 image per polygon. The vertices are in pixels."""
    write_file(root / "data.yaml", "train: images/train\nnames: [ship]")
    for index, polygon in enumerate(polygons):
        write_file(root / f"images/train/{index}.png", make_random_image(index))
        coordinates = " ".join(f"{value:.6g}" for value in np.divide(polygon, (48, 32)).ravel())
        write_file(root / f"labels/train/{index}.txt", f"0 {coordinates}")
    return root


ROTATED_BOX = [(18, 3), (34, 19), (26, 27), (10, 11)]
ROUNDED_BOX = [(18, 3), (34, 19), (27, 27), (10, 12)]
CLIPPED_BOX = [(18, 0), (34, 19), (26, 27), (10, 11)]
AXIS_ALIGNED_BOX = [(4, 4), (20, 4), (20, 12), (4, 12)]


@pytest.mark.parametrize("polygons", [[ROTATED_BOX], [AXIS_ALIGNED_BOX, CLIPPED_BOX, ROUNDED_BOX]])
def test_yolo_reader_rejects_oriented_boxes(tmp_path, polygons):
    with pytest.raises(DgsegError, match=rf'{len(polygons) - 1}\.txt, are oriented boxes.*= "fill"'):
        open_dataset(write_yolo_dataset(tmp_path, polygons), "train")


def test_yolo_reader_fills_oriented_boxes_on_request(tmp_path):
    write_file(write_yolo_dataset(tmp_path, [ROTATED_BOX]) / "dataset.toml", 'oriented_boxes = "fill"')
    assert run_check(tmp_path)["pixels"]["ship"] == 256 + 48 // 2 + 1  # Pick's theorem


@pytest.mark.parametrize(
    "polygons",
    [
        [AXIS_ALIGNED_BOX],
        [ROTATED_BOX, [(6, 4), (40, 8), (34, 27), (10, 22)]],
        [ROTATED_BOX, ROTATED_BOX[:3]],
    ],
)
def test_yolo_reader_accepts_four_vertex_polygons(tmp_path, polygons):
    assert run_check(write_yolo_dataset(tmp_path, polygons))["problems"] == []


def test_yolo_reader_accepts_only_empty_label_files(tmp_path):
    write_file(tmp_path / "images/a.png", make_random_image(0, 1, 2))
    write_file(tmp_path / "labels/a.txt", "")
    write_file(tmp_path / "classes.txt", "ship")
    assert read_labels(tmp_path) == {"a": [[0, 0]]}


@pytest.mark.parametrize(
    ("yaml_name", "additional_keys", "ignored_value"),
    [
        ("configs/roads.yaml", "path: ../roads", 255),
        ("roads.yaml", "path: roads\nmasks_dir: null", 255),
        ("roads/data.yaml", "path:\nmasks_dir:\nlabel_mapping:\nnc:\ntest: ~", 255),
        *[("roads/data.yaml", f"label_mapping:\n  9: {null}", 9) for null in ("null", "~", "")],
    ],
)
def test_semantic_yaml_finds_masks(tmp_path, yaml_name, additional_keys, ignored_value):
    write_file(tmp_path / "roads/images/val/a.png", make_random_image(0, 1, 3))
    write_file(tmp_path / "roads/masks/val/a.png", np.uint8([[0, 1, ignored_value]]))
    yaml_path = write_file(tmp_path / yaml_name, f"val: images/val\nnames: [road, null]\n{additional_keys}")
    assert read_labels(yaml_path) == {"val/a": [[0, 1, 255]]}
    assert open_dataset(yaml_path).classes == ("road", "null")


def test_yolo_path_with_doubled_slash_stays_inside_dataset(tmp_path):
    root = write_yolo_dataset(tmp_path / "dataset", [AXIS_ALIGNED_BOX])
    other = write_yolo_dataset(tmp_path / "other", [AXIS_ALIGNED_BOX])
    write_file(root / "data.yaml", f"val: missing/{other}/images/train\nnames: [ship]")
    assert open_dataset(root).pairs[0].image_path == root / "images/train/0.png"


def test_yaml_reader_resolves_small_alias(tmp_path):
    write_yolo_dataset(tmp_path, [AXIS_ALIGNED_BOX])
    write_file(tmp_path / "data.yaml", "train: &images images/train\nval: *images\nnames: [ship]")
    assert list(read_labels(tmp_path)) == ["0"]


def test_yaml_reader_rejects_alias_expansion(tmp_path):
    lines = [f"n{level}: &n{level} [{', '.join([f'*n{level - 1}'] * 9)}]" for level in range(1, 12)]
    write_file(tmp_path / "data.yaml", "\n".join(["n0: &n0 []", *lines, "path: *n11"]))
    with pytest.raises(DgsegError, match=r"data\.yaml .* aliases expand"):
        open_dataset(tmp_path)
