"""The value range of 16-bit images: measuring it, recording it, and using it for prediction."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from support import TINY_CNN_OVERRIDES, have_same_weights, make_model, run_before_step, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.media.images import read_image, resolve_file_value_range
from dgseg.media.value_range import ValueRange
from dgseg.modelfile.parsing import parse_config
from dgseg.modelfile.storage import read_config, save_model

pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")

THERMAL_RANGE = ValueRange(50_875, 52_125)
"""51,000 to 52,000, with a margin of an eighth on each side."""
LABEL = np.repeat(np.uint8([[0] * 24 + [1] * 24]), 32, axis=0)
TRAINING_OPTIONS = {"set": TINY_CNN_OVERRIDES, "steps": 3, "precision": "fp32", "device": "cpu"}


def draw_frame(low=51_000, high=52_000):
    return np.where(LABEL, high, low).astype(np.uint16)


def write_dataset(root, *frames):
    for index, frame in enumerate(frames):
        write_file(root / f"images/{index}.png", frame)
        write_file(root / f"labels/{index}.png", LABEL)
    return write_file(root / "classes.txt", "cold\nwarm\n").parent


def read_levels(dataset, index):
    return np.unique(np.rint(dataset[index][0].numpy() * 255)).tolist()


@pytest.fixture
def model_path(tmp_path):
    model = make_model("test_resnet")
    config = model.config.model_copy(update={"value_range": THERMAL_RANGE})
    save_model(type(model)(model.network, config), path := tmp_path / "model.safetensors")
    return path


def test_scale_samples_is_linear_and_clips():
    samples = np.uint16([0, 1000, 1003, 1004, 1512, 2023, 65535])
    assert ValueRange(1000, 2023).scale_samples(samples).tolist() == [0, 0, 0, 1, 128, 255, 255]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (51_000, 52_000, THERMAL_RANGE),
        (7_000, 7_800, (6_900, 7_900)),
        (7_000, 7_010, (6_877, 7_132)),
        (65_000, 65_533, (64_869, 65_535)),
        (3_000, 4_024, (0, 4_095)),  # exactly 64 levels
        (100, 110, (0, 255)),
        (4_000, 4_000, (0, 4_095)),
        (200 * 257, 205 * 257, (0, 65_535)),
    ],
)
def test_resolve_value_range_narrows_only_low_contrast(tmp_path, low, high, expected):
    assert resolve_file_value_range([write_file(tmp_path / "a.png", draw_frame(low, high))]) == expected


def test_resolve_value_range_ignores_defective_pixels_and_blank_frames(tmp_path):
    frame = draw_frame()
    frame[5, 5], frame[:, 30] = 65_535, 0
    paths = [
        write_file(tmp_path / "blank.png", np.full_like(frame, 65_535)),
        write_file(tmp_path / "a.png", frame),
    ]
    assert resolve_file_value_range(paths) == THERMAL_RANGE
    assert np.unique(read_image(paths[1], THERMAL_RANGE)).tolist() == [0, 25, 230, 255]


@pytest.mark.parametrize("nodata_value", [65_535, 9_999])
def test_resolve_value_range_ignores_nodata(tmp_path, nodata_value):
    tile = np.random.default_rng(0).integers(0, 1024, (32, 48, 3), dtype=np.uint16)
    tile[:8, :8], tile[0, 20, 1] = nodata_value, nodata_value
    tifffile.imwrite(path := tmp_path / "a.tif", tile, extratags=[(42113, "s", 0, str(nodata_value))])
    assert resolve_file_value_range([path]) == (0, 1023)
    assert np.array_equal(read_image(path, ValueRange(0, 1023)), np.minimum(tile >> 2, 255))


def test_dataset_has_one_narrow_range(tmp_path):
    root = write_dataset(tmp_path, draw_frame(), draw_frame(high=51_500))
    for _ in range(2):  # the second pass reads the cached statistics
        dataset = dgseg.SegDataset(root)
        assert [read_levels(dataset, index) for index in (0, 1)] == [[25, 230], [25, 127]]
    (result,) = dgseg.check(root)["results"]
    assert (result["bit_depth"], result["value_range"]) == (None, list(THERMAL_RANGE))
    assert read_levels(dgseg.SegDataset(root, value_range=(50_000, 52_559)), 0) == [100, 200]
    write_file(root / "dataset.toml", "value_range = [51200, 51711]")
    assert read_levels(dgseg.SegDataset(root), 1) == [0, 150]


@pytest.mark.parametrize(
    "options",
    [{"value_range": bounds} for bounds in ((5, 5), (0, 70_000), (1, 2, 3), 12)]
    + [{"value_range": (0, 9), "bit_depth": 12}],
)
def test_load_rejects_invalid_value_range(model_path, options):
    with pytest.raises(DgsegError, match="value_range"):
        dgseg.load(model_path, **options)


def test_prediction_uses_recorded_range(tmp_path, model_path):
    frame, model = draw_frame(51_500, 60_000)[:, :40], dgseg.load(model_path, "cpu")
    expected = np.dstack([np.where(LABEL[:, :40], 255, 127).astype(np.uint8)] * 3)
    (result,) = dgseg.stream(model, path := write_file(tmp_path / "input/a.png", frame))
    assert np.array_equal(result.image, expected)
    assert np.array_equal(model.probabilities(frame), model.probabilities(expected))
    dgseg.predict(model, path, tmp_path / "output")
    assert "values 50875 to 52125" in (tmp_path / "output/summary.csv").read_text()


def test_prediction_rejects_images_outside_recorded_range(tmp_path, model_path):
    path = write_file(tmp_path / "input/a.png", draw_frame(7_000, 7_800))
    for predict in (dgseg.load(model_path).predict, lambda path: dgseg.stream(model_path, path)):
        with pytest.raises(DgsegError, match=r"a\.png has the median value 7400.*50875 to 52125"):
            predict(path)
    (result,) = dgseg.stream(dgseg.load(model_path, value_range=(7_700, 7_955)), path)
    assert np.unique(result.image).tolist() == [0, 100]
    assert (
        run_cli("predict", model_path, path, "--out", tmp_path / "output", "--value-range", 6900, 7900) == 0
    )


def test_stored_bit_depth_keeps_its_mapping(tmp_path):
    stored = json.loads(make_model("test_resnet").config.model_dump_json(exclude={"value_range"}))
    config = parse_config(json.dumps(stored | {"bit_depth": 16}), Path("model.safetensors"))
    assert (config.bit_depth, config.value_range) == (16, (0, 65_535))
    path = write_file(tmp_path / "a.png", draw_frame())
    value_range = resolve_file_value_range([path], trained_range=config.value_range)
    assert np.array_equal(read_image(path, value_range)[..., 0], draw_frame() >> 8)


@pytest.mark.slow
def test_sources_share_the_range_that_model_and_export_record(tmp_path):
    onnx = pytest.importorskip("onnx")
    sources = [
        write_dataset(tmp_path / "night", draw_frame(high=51_400)),
        write_dataset(tmp_path / "day", draw_frame(low=51_600)),
    ]
    dgseg.train("realtime", sources, tmp_path / "run", **TRAINING_OPTIONS)
    assert read_config(tmp_path / "run/model.safetensors").value_range == THERMAL_RANGE
    dgseg.export(tmp_path / "run", path := tmp_path / "model.onnx", size="64x32")
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["value_range"]) == list(THERMAL_RANGE) and "bit_depth" not in metadata
    assert dgseg.load(path, "cpu").config.value_range == THERMAL_RANGE


@pytest.mark.slow
def test_run_with_stored_bit_depth_resumes_with_it(tmp_path, monkeypatch):
    source = write_dataset(tmp_path / "source", draw_frame(), draw_frame(high=51_500))
    options = TRAINING_OPTIONS | {"set": TINY_CNN_OVERRIDES | {"checkpoint_every": 1}}
    settings_path = write_file(source / "dataset.toml", "bit_depth = 16")
    dgseg.train("realtime", source, tmp_path / "expected", **options)

    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_before_step(patch, 2, interrupt)
        dgseg.train("realtime", source, tmp_path / "run", **options)
    settings_path.unlink()
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["sources"][0]["value_range"]
    write_file(tmp_path / "run/run.json", record)
    for _ in range(2):  # the first call rewrites run.json
        dgseg.train("realtime", source, tmp_path / "run", **options)
    assert have_same_weights(tmp_path / "run/model.safetensors", tmp_path / "expected/model.safetensors")
    assert read_config(tmp_path / "run/model.safetensors").bit_depth == 16
