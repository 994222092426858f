"""Mutated annotation, settings and metadata files are read, or rejected with a DgsegError."""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
from fuzzing import mutate_text, run_fuzz_loop
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.findings import Findings
from dgseg.modelfile import transformers_import
from dgseg.runs.directory import RunDirectory

pytestmark = pytest.mark.slow

IMAGE = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
MASK = np.eye(6, 8, dtype=np.uint8)
TRIANGLE = [[1, 1], [6, 1], [6, 5]]
COCO = {
    "info": {"contributor": "Label Studio"},
    "categories": [{"id": 1, "name": "tile", "supercategory": "none"}],
    "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}],
    "annotations": [
        {
            "id": 1,
            "image_id": 1,
            "category_id": 1,
            "bbox": [1, 1, 5, 4],
            "area": 9,
            "segmentation": segmentation,
        }
        for segmentation in (
            [[1, 1, 6, 1, 6, 5], [0, 0, 3, 0, 3, 3]],
            {"size": [6, 8], "counts": [7, 2, 39]},
            {"size": [6, 8], "counts": "72W1"},
            [],
        )
    ],
}
COCO["annotations"][-1] |= {"bbox": [], "area": 0}
ONE_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
LABELME = {
    "imageWidth": 8,
    "imageHeight": 6,
    "shapes": [
        {"label": "tile", "shape_type": shape_type, "points": points}
        | ({"mask": ONE_PIXEL_PNG} if shape_type == "mask" else {})
        for shape_type, points in {
            **dict.fromkeys(["polygon", "linestrip"], TRIANGLE),
            **dict.fromkeys(["rectangle", "circle", "mask"], TRIANGLE[:2]),
            "point": TRIANGLE[:1],
            "cuboid": (TRIANGLE * 3)[:8],
        }.items()
    ],
}
IDD = {"imgWidth": 8, "imgHeight": 6, "objects": [{"label": "road", "deleted": 0, "polygon": TRIANGLE}]}
DATASET_TOML = """
root = "."
images = "images"
labels = "labels"
image_prefix = ""
label_suffix = ".png"
format = "values"
ignore = [7]
bit_depth = 12
skip = ["b"]
splits = {train = "train.txt"}
classes = {ground = 0, tile = [1, 2], car = 3}
rename = {car = "tile"}
predicted_as = {tile = ["van"]}
holdout = {share = 0.5, seed = 1, by = "sequence", among = "all"}
"""
DEFAULT_LAYOUT = {"classes.txt": "ground\ntile # a comment\n", "train.txt": "images/a.png\nc\n"}
DEFAULT_LAYOUT |= {
    f"{side}/{stem}.png": pixels for stem in "abc" for side, pixels in [("images", IMAGE), ("labels", MASK)]
}
YOLO = {
    "images/train/a.png": IMAGE,
    "labels/train/a.txt": "0 0.1 0.1 0.6 0.1 0.6 0.6 0.2 0.9\n1 .5 .1 .9 .5 .5 .9 .1 .5\n",
    "masks/train/a.png": MASK,
    "train.txt": "./images/train/a.png\n",
    "data.yaml": "path: .\ntrain: train.txt\nval: [images/train]\nnc: 2\nnames: {0: ground, 1: tile}\n",
}
VOC = {"JPEGImages/a.png": IMAGE, "SegmentationClass/a.png": MASK, "ImageSets/Segmentation/train.txt": "a"}
ROBOFLOW = {"a.png": IMAGE, "a_mask.png": MASK, "_classes.csv": "Pixel Value, Class\n0, ground\n1, tile\n"}
CAMVID = {"train/a.png": IMAGE, "trainannot/a.png": MASK, "label_colors.txt": "0 0 0 ground\n1 1 1 tile\n"}
COLOURS_TOML = 'format = "colours"\nignore = [9, 9, 9]\n[classes]\nground = [0, 0, 0]\ntile = ["#010101"]'
SHAPES_TOML = (
    'kind = "coco"\nclasses = ["tile", "car"]\nuncovered = "ground"\nignore = "van"\nunlisted = "ignore"'
)
IDD_FILE = "gtFine/train/0/1_gtFine_polygons.json"

# The mutated file, and all files of the dataset.
DATASETS = {
    "coco": ("result.json", {"a.png": IMAGE, "result.json": COCO}),
    "labelme": ("a.json", {"a.png": IMAGE, "a.json": LABELME}),
    "idd": (IDD_FILE, {"leftImg8bit/train/0/1_leftImg8bit.png": IMAGE, IDD_FILE: IDD}),
    "yolo_label": ("labels/train/a.txt", YOLO),
    "yolo_list": ("train.txt", YOLO),
    "yolo_yaml": ("data.yaml", YOLO),
    "semantic_yaml": (
        "data.yaml",
        YOLO | {"data.yaml": YOLO["data.yaml"] + "masks_dir: masks\nlabel_mapping: {1: 1, 9: ignore_label}"},
    ),
    "classes": ("classes.txt", DEFAULT_LAYOUT),
    "split_list": ("train.txt", DEFAULT_LAYOUT | {"dataset.toml": '[splits]\ntrain = "train.txt"'}),
    "values_toml": ("dataset.toml", DEFAULT_LAYOUT | {"dataset.toml": DATASET_TOML}),
    "colours_toml": ("dataset.toml", DEFAULT_LAYOUT | {"dataset.toml": COLOURS_TOML}),
    "shapes_toml": ("dataset.toml", {"a.png": IMAGE, "result.json": COCO, "dataset.toml": SHAPES_TOML}),
    "labelmap": ("labelmap.txt", VOC | {"labelmap.txt": "# label\nground:0,0,0::\ntile:9,9,9::\n"}),
    "pixel_values": ("_classes.csv", ROBOFLOW),
    "label_colors": ("label_colors.txt", CAMVID),
}


def fuzz_file(name, iteration_count, path, read):
    original = path.read_bytes()
    run_fuzz_loop(
        name, iteration_count, lambda rng: path.write_bytes(mutate_text(original, path.suffix, rng)), read
    )


@pytest.fixture
def confined_listing(tmp_path, monkeypatch):
    """A mutated path may name any directory, such as "/". Only those below `tmp_path` can be listed."""

    def confine(list_directory):
        def list_confined(path="."):
            if not Path(path).resolve().is_relative_to(tmp_path.resolve()):
                raise DgsegError(f"{path} is outside the test's directory")
            return list_directory(path)

        return list_confined

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, confine(getattr(os, name)))


@pytest.mark.usefixtures("confined_listing")
@pytest.mark.parametrize("name", DATASETS)
def test_dataset_reader_survives_mutation(tmp_path, name):
    mutated_file, files = DATASETS[name]
    for file, content in files.items():
        write_file(tmp_path / file, content)

    def read():
        dataset = open_dataset(tmp_path, "train")
        for pair in dataset.pairs:
            _, label = dataset.read(pair)
            assert set(np.unique(label)) <= {*range(len(dataset.classes)), 255}

    fuzz_file(name, 20, tmp_path / mutated_file, read)


@pytest.mark.parametrize("name", ["fast", "revt-small", "spcnet-r50"])
def test_recipe_reader_survives_mutation(tmp_path, name):
    path = write_file(tmp_path / "recipe.toml", f'base = "{name}"\n' + dgseg.Recipe.named(name).to_toml())
    fuzz_file(name, 10, path, lambda: dgseg.Recipe.named(path).resolve_auto_defaults().to_toml())


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json"])
def test_segformer_config_reader_survives_mutation(tmp_path, name):
    stage_keys = ("hidden_sizes", "depths", "num_attention_heads", "sr_ratios", "mlp_ratios")
    config = {key: [2] * 4 for key in stage_keys} | {"decoder_hidden_size": 8, "id2label": {0: "a", 1: "b"}}
    config_path = write_file(tmp_path / "config.json", transformers_import.FIXED_CONFIG | config)
    preprocessing = {"image_std": [1, 1, 1], "rescale_factor": 0.5, "size": {"height": 64, "width": 64}}
    preprocessing_path = write_file(tmp_path / "preprocessor_config.json", preprocessing)

    def read():
        transformers_import._apply_preprocessor_config(
            transformers_import._read_segformer_config(config_path), preprocessing_path
        )

    fuzz_file(name, 20, tmp_path / name, read)


@pytest.fixture
def run(tmp_path):
    with tarfile.open(Path(__file__).parent / "stored/release-0.8.0.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith("adapted/")]
        archive.extractall(tmp_path, members, filter="data")
    return RunDirectory(tmp_path / "adapted")


@pytest.mark.parametrize("name", ["run.json", "results.json", "findings.json"])
def test_run_reader_survives_mutation(run, name):
    fuzz_file(
        name,
        15,
        run.root / name,
        lambda: (run.merge_scores([], Findings(format_version=1)), run.load_findings()),
    )


def test_model_metadata_reader_survives_mutation(run):
    tensors = {name: tensor.clone() for name, tensor in load_file(run.model_path).items()}
    with safe_open(run.model_path, "pt") as file:
        original = file.metadata()["dgseg"].encode()

    def write_mutation(rng):
        metadata = mutate_text(original, ".json", rng).decode(errors="replace")
        save_file(tensors, run.model_path, {"dgseg": metadata})

    def read():
        predictor = dgseg.load(run.model_path, device="cpu")
        dgseg.info(predictor)
        predictor.predict(IMAGE)

    run_fuzz_loop("model", 10, write_mutation, read)
