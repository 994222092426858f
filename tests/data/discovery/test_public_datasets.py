"""The eight public datasets, on synthetic directory trees in all their layouts."""

import numpy as np
import pytest
from cityscapesscripts.helpers.labels import labels as CITYSCAPES_LABELS
from PIL import Image
from scipy.io import savemat
from support import make_black_image, read_labels, snapshot_files, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset

MV, BDD, CITY = "-A_3fakeMapillaryName0", "0a1b2c3d-4e5f6a7b", "ulm/ulm_000001_000019"
EXPECTED = [[0, 7, 13, 255]]  # road, traffic sign, car, ignored


def make_palette_image(values):
    image = Image.fromarray(np.uint8(values))
    image.putpalette([(level * 90 + 17) % 256 for level in range(768)])
    return image


def make_synthia_mask(values):
    return np.dstack([values, np.full_like(values, 1234), np.zeros_like(values)]).astype(np.uint16)


IDS, TRAIN_IDS = np.uint8([[7, 20, 26, 0]]), np.uint8(EXPECTED)
GTA, SYNTHIA = make_palette_image([[7, 20, 26, 34]]), make_synthia_mask([[3, 9, 8, 22]])
MV_1, MV_2 = make_palette_image([[13, 50, 55, 65]]), make_palette_image([[21, 100, 108, 13]])
DECOY = np.uint8([[1, 1, 1, 1]])
"""The content of the files that must not be read as the label."""


def make_idd_document(*objects, size=(4, 1)):
    """An object is a name, and the first and last column that it covers."""
    shapes = [
        {"label": name, "polygon": [[first, -1], [last, -1], [last, 5], [first, 5]], **dict(extra)}
        for name, first, last, *extra in objects
    ]
    return {"imgWidth": size[0], "imgHeight": size[1], "objects": shapes}


IDD = make_idd_document(("road", 0, 3), ("traffic sign", 1, 3), ("car", 2, 3), ("autorickshaw", 3, 4))
ACDC = "GOPR0475/GOPR0475_frame_000041"

# The kind, the requested split, the image, and the label followed by its decoy files.
LAYOUTS = {
    "cityscapes": (
        "cityscapes", "", f"leftImg8bit/val/{CITY}_leftImg8bit.png",
        {f"gtFine/val/{CITY}_gtFine_labelIds.png": IDS, f"gtFine/val/{CITY}_gtFine_color.png": DECOY,
         f"gtFine/val/{CITY}_gtFine_instanceIds.png": DECOY, f"gtFine/val/{CITY}_gtFine_polygons.json": IDD,
         f"gtFine/val/{CITY}_gtFine_labelTrainIds.png": DECOY},
    ),
    "cityscapes, each zip in its directory": (
        "cityscapes", "", f"leftImg8bit_trainvaltest/leftImg8bit/val/{CITY}_leftImg8bit.png",
        {f"gtFine_trainvaltest/gtFine/val/{CITY}_gtFine_labelIds.png": IDS},
    ),
    "cityscapes, converted": (
        "cityscapes", "", f"leftImg8bit/val/{CITY}_leftImg8bit.png",
        {f"gtFine/val/{CITY}_gtFine_labelTrainIds.png": TRAIN_IDS},
    ),
    "gta5": ("gta5", "@all", "images/00001.png", {"labels/00001.png": GTA}),
    "gta5, each zip in its directory": (
        "gta5", "@all", "01_images/images/00001.png", {"01_labels/labels/00001.png": GTA},
    ),
    "gta5, RobustNet": ("gta5", "", "images/valid/part1/00001.png", {"labels/valid/other/00001.png": GTA}),
    "gta5, DAFormer": (
        "gta5", "@all", "images/00001.png",
        {"labels/00001.png": GTA, "labels/00001_labelTrainIds.png": DECOY},
    ),
    "gta5, converted": ("gta5", "@all", "images/00001.png", {"labels/00001_labelTrainIds.png": TRAIN_IDS}),
    "synthia": (
        "synthia", "@all", "RAND_CITYSCAPES/RGB/0000000.png",
        {"RAND_CITYSCAPES/GT/LABELS/0000000.png": SYNTHIA, "RAND_CITYSCAPES/GT/COLOR/0000000.png": DECOY},
    ),
    "synthia, RobustNet": ("synthia", "", "RGB/val/0000000.png", {"GT/LABELS/val/0000000.png": SYNTHIA}),
    "synthia, DAFormer": (
        "synthia", "@all", "RGB/0000000.png",
        {"GT/LABELS/0000000.png": SYNTHIA, "GT/LABELS/0000000_labelTrainIds.png": DECOY},
    ),
    "synthia, ReVT": (
        "synthia", "@all", "RGB/0000000.png", {"GT/LABELS/LABELS/0000000_labelTrainIds.png": TRAIN_IDS},
    ),
    "bdd100k": (
        "bdd100k", "", f"bdd100k/images/10k/val/{BDD}.jpg",
        {f"bdd100k/labels/sem_seg/masks/val/{BDD}.png": TRAIN_IDS,
         f"bdd100k/labels/sem_seg/colormaps/val/{BDD}.png": DECOY, "bdd100k/images/100k/val/x.jpg": DECOY},
    ),
    "bdd100k, 2018": (
        "bdd100k", "", f"seg/images/val/{BDD}.jpg",
        {f"seg/labels/val/{BDD}_train_id.png": TRAIN_IDS,
         f"seg/color_labels/val/{BDD}_train_color.png": DECOY},
    ),
    "bdd100k, present archives": (
        "bdd100k", "", f"10k/val/{BDD}.jpg",
        {f"labels/val/{BDD}_train_id.png": TRAIN_IDS, f"color_labels/val/{BDD}_train_color.png": DECOY},
    ),
    "bdd100k, each present archive in its directory": (
        "bdd100k", "", f"bdd100k_images_10k/10k/val/{BDD}.jpg",
        {f"bdd100k_seg_maps/labels/val/{BDD}_train_id.png": TRAIN_IDS,
         f"bdd100k_drivable_maps/labels/val/{BDD}_drivable_id.png": DECOY},
    ),
    "bdd100k, inside seg": (
        "bdd100k", "", f"images/val/{BDD}.jpg", {f"labels/val/{BDD}_train_id.png": TRAIN_IDS},
    ),
    "mapillary v1.2": (
        "mapillary", "", f"validation/images/{MV}.jpg",
        {f"validation/labels/{MV}.png": MV_1, f"validation/instances/{MV}.png": DECOY},
    ),
    "mapillary, both label sets": (
        "mapillary", "", f"validation/images/{MV}.jpg",
        {f"validation/v1.2/labels/{MV}.png": MV_1, f"validation/v2.0/labels/{MV}.png": DECOY},
    ),
    "mapillary v2.0": (
        "mapillary", "", f"validation/images/{MV}.jpg", {f"validation/v2.0/labels/{MV}.png": MV_2},
    ),
    "mapillary, HRDA": (
        "mapillary", "", f"validation/images/{MV}.jpg",
        {f"validation/labels/{MV}.png": MV_1, f"validation/labels/{MV}_labelTrainIds.png": DECOY},
    ),
    "mapillary, ReVT": (
        "mapillary", "", f"validation/ColorImage/{MV}.jpg",
        {f"segmentation_trainid/validation/Segmentation/{MV}.png": TRAIN_IDS},
    ),
    "mapillary, Rein": ("mapillary-b", "", f"half/val_img/{MV}.jpg", {f"half/val_label/{MV}.png": TRAIN_IDS}),
    "acdc": (
        "acdc", "", f"rgb_anon/fog/val/{ACDC}_rgb_anon.png",
        {f"gt/fog/val/{ACDC}_gt_labelTrainIds.png": TRAIN_IDS, f"gt/fog/val/{ACDC}_gt_invIds.png": DECOY,
         f"rgb_anon/fog/val_ref/{ACDC}_rgb_ref_anon.png": DECOY,
         f"gt/fog/val_ref/{ACDC}_gt_ref_labelTrainIds.png": DECOY,
         f"rgb_anon/val/{ACDC}_rgb_anon.png": DECOY, f"gt/val/{ACDC}_gt_labelTrainIds.png": DECOY},
    ),
    "acdc, each zip in its directory": (
        "acdc", "", f"rgb_anon_trainvaltest/rgb_anon/night/val/{ACDC}_rgb_anon.png",
        {f"gt_trainval/gt/night/val/{ACDC}_gt_labelIds.png": IDS},
    ),
    "acdc, flattened": (
        "acdc", "", f"rgb_anon/val/{ACDC}_rgb_anon.png", {f"gt/val/{ACDC}_gt_labelTrainIds.png": TRAIN_IDS},
    ),
    "kitti": (
        "kitti", "", "training/image_2/000000_10.png",
        {"training/semantic/000000_10.png": IDS, "training/semantic_rgb/000000_10.png": DECOY,
         "testing/image_2/000001_10.png": DECOY},
    ),
    "kitti, ReVT": (
        "kitti", "", "images/validation/000000_10.png",
        {"labels/validation/000000_10_labelTrainIds.png": TRAIN_IDS},
    ),
    "idd": (
        "idd", "", "IDD_Segmentation/leftImg8bit/val/3/005506_leftImg8bit.png",
        {"IDD_Segmentation/gtFine/val/3/005506_gtFine_polygons.json": IDD,
         "IDD_Segmentation/gtFine/val/3/005506_gtFine_labelids.png": DECOY},
    ),
    "idd, part II": (
        "idd", "", "leftImg8bit/val/205/frame0014_leftImg8bit.jpg",
        {"gtFine/val/205/frame0014_gtFine_polygons.json": IDD},
    ),
}  # fmt: skip


def write_layout(root, layout):
    _, split, image, files = LAYOUTS[layout]
    for path, content in {image: make_black_image(EXPECTED), **files}.items():
        write_file(root / path, content)
    return f"{root}{split}"


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_public_layout_is_detected_and_left_unmodified(tmp_path, layout):
    data, kind = write_layout(tmp_path, layout), LAYOUTS[layout][0]
    before = snapshot_files(tmp_path)
    assert list(read_labels(data).values()) == list(read_labels(f"{kind}={data}").values()) == [EXPECTED]
    (check,) = dgseg.check(tmp_path)["results"]
    assert (check["kind"], check["images"], check["problems"]) == (kind, 1, [])
    assert snapshot_files(tmp_path) == before


def map_mask(root, layout, mask, kind=""):
    """Replace the label of `layout` by `mask`, and return the class indices of its first row."""
    data = write_layout(root, layout)
    _, _, image, files = LAYOUTS[layout]
    write_file(root / image, make_black_image(mask))
    write_file(root / next(iter(files)), mask)
    return next(iter(read_labels(kind + data).values()))[0]


def test_cityscapes_ids_match_cityscapesscripts(tmp_path):
    official = [label for label in CITYSCAPES_LABELS if label.id >= 0]
    classes = map_mask(tmp_path, "cityscapes", np.uint8([[label.id for label in official]]))
    assert classes == [label.trainId for label in official]
    assert open_dataset(tmp_path).classes == tuple(label.name for label in official if label.trainId < 255)


def test_synthia_ids_map_to_train_ids(tmp_path):
    ids = [3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11, 0, 13, 14, 22]
    assert map_mask(tmp_path, "synthia", make_synthia_mask([ids])) == [*range(19), *[255] * 4]


def test_mapillary_defaults_to_mapping_a(tmp_path):
    first = [13, 2, 17, 6, 3, 45, 48, 50, 30, 29, 27, 19, 20, 55, 61, 54, 58, 57, 52]
    both = {**{value: index for index, value in enumerate(first)}, 24: 0, 15: 1, 47: 5, 21: 12, 22: 12}
    only_b = {7: 0, 8: 0, 10: 0, 14: 0, 23: 0, 9: 1, 11: 1, 44: 5, 46: 7, 49: 7}
    for kind, table in (("", both | {41: 0}), ("mapillary-b=", both | only_b)):
        classes = map_mask(tmp_path, "mapillary v1.2", make_palette_image([range(66)]), kind)
        assert classes == [table.get(value, 255) for value in range(66)]


@pytest.mark.parametrize(
    ("layout", "mask", "message"),
    [
        ("mapillary v1.2", MV_2, r"100, 108, but Mapillary v1\.2 ids .* end at 65"),
        ("bdd100k", IDS, "20, 26, but train ids are"),
        ("gta5", np.uint8([[0, 2, 7, 255]]), "train ids instead of Cityscapes ids"),
        ("gta5", np.uint8([[90, 7, 7, 7]]), r"value\(s\) 90"),  # a palette that was converted to grey
        ("gta5", np.asarray(GTA.convert("RGB")), "colours, not class indices"),
    ],
)
def test_public_reader_rejects_other_label_encoding(tmp_path, layout, mask, message):
    with pytest.raises(DgsegError, match=message):
        map_mask(tmp_path, layout, mask)


def test_synthia_rejects_8_bit_labels(tmp_path):
    assert map_mask(tmp_path, "synthia", (SYNTHIA >> 8).astype(np.uint8)) == [255] * 4
    (problem,) = dgseg.check(tmp_path)["results"][0]["problems"]
    assert "16-bit" in problem["message"]


def test_idd_reader_follows_official_rasterization(tmp_path):
    shapes = make_idd_document(
        ("non-drivable fallback", 1, 7),
        ("cargroup", 2, 7),
        ("polegroup", 3, 7),  # a known name, and an ignored class
        ("sky", 4, 7),
        ("bus", 4, 7, ("deleted", 1)),
        ("spaceship", 4, 7),
        size=(5, 1),
    )
    shapes["objects"].append({"label": "road", "polygon": [[0, 0], [4, 0]]})
    for drive, suffix in (("1", "png"), ("2", "jpg")):
        write_file(
            tmp_path / f"leftImg8bit/val/{drive}/frame1_leftImg8bit.{suffix}", np.zeros((1, 5, 3), np.uint8)
        )
        write_file(tmp_path / f"gtFine/val/{drive}/frame1_gtFine_polygons.json", shapes)
    assert read_labels(tmp_path) == {name: [[255, 9, 13, 255, 10]] for name in ("1/frame1", "2/frame1")}
    assert open_dataset(tmp_path).edition == "Part I and Part II"
    assert "'spaceship'" in dgseg.check(tmp_path)["results"][0]["notes"][1]


def write_gta5(root, frames):
    for frame in frames:
        write_file(root / f"images/{frame:05}.png", make_black_image(EXPECTED))
        write_file(root / f"labels/{frame:05}.png", GTA)
    return root


@pytest.mark.parametrize("layout", ["gta5", "synthia"])
@pytest.mark.parametrize("split", ["", "@train"])
def test_missing_split_does_not_fall_back_to_all_frames(tmp_path, layout, split):
    write_layout(tmp_path, layout)
    with pytest.raises(DgsegError, match=r"no split 'train'.*@all.*RobustNet"):
        open_dataset(f"{tmp_path}{split}", "train")


def test_gta5_splits_come_from_split_mat_or_a_list(tmp_path):
    root = write_gta5(tmp_path / "gta", [1, 2, 3, 4])
    columns = {"trainIds": [[1], [4]], "valIds": [[2], [20801]], "testIds": [[3], [5]]}
    savemat(tmp_path / "split.mat", {key: np.uint16(value) for key, value in columns.items()})
    assert list(read_labels(f"{root}@{tmp_path / 'split.mat'}", "train")) == ["00001", "00004"]
    (tmp_path / "split.mat").rename(root / "split.mat")
    assert list(read_labels(root, "train")) == list(read_labels(f"{root}@train")) == ["00001", "00004"]
    assert (list(read_labels(root)), list(open_dataset(root).skipped)) == (["00002"], ["20801"])
    with pytest.raises(DgsegError, match="lists 00005, which"):  # an incomplete copy
        open_dataset(f"{root}@test")
    list_path = tmp_path / "mine.txt"
    list_path.write_bytes(b"\xef\xbb\xbf00003.png\r\n\r\n00001\r\n  \r\nimages\\00002.PNG")
    assert list(read_labels(f"{root}@{list_path}")) == ["00001", "00002", "00003"]
    write_file(root / "split.mat", "junk")
    with pytest.raises(DgsegError, match=r"split\.mat is damaged"):
        open_dataset(root)


def test_gta5_skips_bad_frames_and_allows_mixed_sizes(tmp_path):
    write_gta5(tmp_path, [15188, 17705, 20800, 20801, 20860, 20861])
    write_file(tmp_path / "labels/20801.png", make_palette_image([[7, 7]]))
    write_file(tmp_path / "images/20861.png", np.zeros((2, 4, 3), np.uint8))
    write_file(tmp_path / "labels/20861.png", make_palette_image([[7] * 4] * 2))
    assert list(read_labels(f"{tmp_path}@all")) == ["20800", "20861"]
    (check,) = dgseg.check(tmp_path)["results"]
    assert check["skipped"] == [f"images/{frame}.png" for frame in (15188, 17705, 20801, 20860)]
    assert not check["problems"]


def test_bdd100k_skips_bad_frames_and_pairs_by_name(tmp_path):
    images, masks = tmp_path / "images/10k/val", tmp_path / "labels/sem_seg/masks/val"
    for name in (BDD, "80a9e37d-e4548ac1", "ff55861e-a06b953c", "ff7b98c7-3cb964ac"):
        write_file(masks / f"{name}.png", TRAIN_IDS)
    for name in (BDD, "ff7b98c7-3cb964ac"):
        write_file(images / f"{name}.jpg", make_black_image(EXPECTED))
    for name in ("80a9e37d-e4548ac1", "9342e334-33d167eb"):
        write_file(images / f"{name}.jpg", make_black_image(TRAIN_IDS.T))
    assert list(read_labels(tmp_path)) == [BDD, "ff7b98c7-3cb964ac"]
    skipped = [name.rpartition("/")[2][:4] for name in open_dataset(tmp_path).skipped]
    assert skipped == ["80a9", "9342", "ff55"]


def test_cityscapes_has_fixed_dev_split_and_no_test_labels(tmp_path):
    for split, count in (("train", 520), ("val", 2), ("test", 2)):
        for directory, suffix in (("leftImg8bit", "leftImg8bit"), ("gtFine", "gtFine_labelIds")):
            for index in range(count):
                write_file(
                    tmp_path / f"{directory}/{split}/{split}/{split}_{index:06}_000019_{suffix}.png", ""
                )
    train, dev = (
        {pair.name for pair in open_dataset(f"{tmp_path}@{split}").pairs} for split in ("train", "dev")
    )
    assert len(dev) == 500 and dev < train
    # The sample must never change, or scores on it would not be comparable.
    assert sorted(int(name[6:12]) for name in train - dev)[:4] == [11, 54, 63, 87]
    assert len(open_dataset(tmp_path, "all").pairs) == 522
    with pytest.raises(DgsegError, match="test split are not public"):
        open_dataset(f"{tmp_path}@test")


def test_acdc_rejects_condition_without_labels(tmp_path):
    write_layout(tmp_path, "acdc")
    write_file(tmp_path / f"rgb_anon/snow/val/{ACDC}_rgb_anon.png", make_black_image(EXPECTED))
    with pytest.raises(DgsegError, match=r"No label .*snow"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["notes.txt", "photos/a.png"], r"contains notes\.txt, photos/(?s:.*)dataset\.toml"),
        ([f"leftImg8bit/val/{CITY}_leftImg8bit.png"], "no gtFine/<split>.*gtFine_trainvaltest.zip"),
        (["images/100k/val/a.jpg", "labels/sem_seg/masks/val/a.png"], "images/100k is another set"),
        (["training/images/a.png", "training/labels/a.png"], "not a dataset in a known layout"),
        (["RGB/ap_000_01.png", "GT/ap_000_01.png"], "SYNTHIA-RAND-CITYSCAPES"),
        (["leftImg8bit/val/1/7_image.jpg", "gtFine/val/1/7_label.png"], "not a dataset in a known layout"),
    ],
)
def test_detect_dataset_error_lists_actual_and_expected_files(tmp_path, files, message):
    for file in files:
        write_file(tmp_path / file, "")
    with pytest.raises(DgsegError, match=message):
        open_dataset(tmp_path)


def test_dataset_toml_renames_public_classes(tmp_path):
    write_layout(tmp_path / "kitti", "kitti")
    file = write_file(
        tmp_path / "two.toml",
        'root = "kitti"\nkind = "kitti"\n[rename]\ncar = "Road"\nroad = "road"\nwall = "ignore"',
    )
    dataset = open_dataset(file)
    assert read_labels(file) == {"000000_10": [[0, 6, 0, 255]]}
    assert (dataset.kind, len(dataset.classes), dataset.classes[6]) == ("kitti", 17, "traffic sign")
    assert dataset.reader.label_map.title != open_dataset(tmp_path / "kitti").reader.label_map.title


def test_detect_dataset_requires_kind_for_two_datasets(tmp_path):
    write_layout(tmp_path, "bdd100k")
    write_layout(tmp_path, "idd")
    with pytest.raises(DgsegError, match="contains BDD100K, IDD"):
        open_dataset(tmp_path)
    assert open_dataset(f"idd={tmp_path}").kind == "idd"
