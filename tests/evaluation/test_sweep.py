import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALLEST_OVERRIDES, make_model, run_cli, snapshot_files, train_tiny, write_file

import dgseg
from dgseg import DgsegError
from dgseg.augment.corruptions import CORRUPTIONS, SEVERITY_LEVEL_COUNT, corrupt_image
from dgseg.data.synthetic_scenes import SOURCE_STYLE, render_scene
from dgseg.media.images import read_image
from dgseg.modelfile.storage import save_model


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_is_deterministic_and_increases_with_level(name):
    image, _ = render_scene(SOURCE_STYLE, 0)
    original = image.copy()
    distortions = [
        np.abs(corrupt_image(image, name, level + 1, 0) - image.astype(int)).mean()
        for level in range(SEVERITY_LEVEL_COUNT)
    ]
    assert (np.diff([0, *distortions]) > 0).all()
    assert np.array_equal(corrupt_image(image, name, 2, 5), corrupt_image(image, name, 2, 5))
    assert np.array_equal(image, original)


@given(
    st.sampled_from(list(CORRUPTIONS)),
    st.integers(1, SEVERITY_LEVEL_COUNT),
    st.integers(1, 70),
    st.integers(1, 70),
)
def test_corruption_preserves_shape_and_dtype(name, level, height, width):
    corrupted = corrupt_image(np.full((height, width, 3), 90, np.uint8), name, level, 0)
    assert (corrupted.shape, corrupted.dtype) == ((height, width, 3), np.uint8)


def test_sweep_level_matches_evaluate_on_corrupted_copy(tmp_path, revt_run, target):
    dark = shutil.copytree(target, tmp_path / "dark")
    for file in (dark / "images").iterdir():
        write_file(file, np.uint8(np.rint(read_image(file) * 0.25)))
    (sweep,) = dgseg.sweep(revt_run / "model.safetensors", target)["results"]
    clean, corrupted = (result["miou"] for result in dgseg.evaluate(revt_run, [target, dark])["results"])
    assert {scores["miou"][0] for scores in sweep["corruptions"].values()} == {clean}
    assert sweep["corruptions"]["darkness"]["miou"][2] == pytest.approx(corrupted, abs=0.5)
    assert abs(corrupted - clean) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"members.presets": [3]}, set()),
        ({"members.presets": [2, 5]}, {"darkness", "blur"}),
        ({"members.presets": [3], "augment.effects": {"probability": 0.5, "kinds": ["fog"]}}, {"fog"}),
        ({"members.presets": [3], "methods.mldg": True, "batch_size": 4}, {"darkness", "blur"}),
    ],
)
def test_sweep_lists_similar_training_augmentations(tmp_path, source, target, overrides, expected):
    train_tiny(source, tmp_path, SMALLEST_OVERRIDES | overrides, steps=1)
    (sweep,) = dgseg.sweep(tmp_path / "model.safetensors", target, images=1)["results"]
    assert {name for name, scores in sweep["corruptions"].items() if scores["seen_in_training"]} == expected


def test_sweep_reports_unknown_training_of_imported_model(tmp_path, target, capsys):
    save_model(make_model(), file := tmp_path / "model.safetensors")
    assert run_cli("sweep", file, target, "--images", 1) == 0
    assert capsys.readouterr().out.count("unknown") == len(CORRUPTIONS)
    assert list(snapshot_files(tmp_path)) == [file]


def test_sweep_is_stored_in_run_and_plotted(tmp_path, revt_run, target, capsys):
    run = shutil.copytree(revt_run, tmp_path / "run")
    assert "Chart: Fog" not in (run / "report.html").read_text()
    assert run_cli("sweep", run, target, "--images", 2, "--json") == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["images"] == 2
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Chart: Fog", "augmentation: none", "PixMix", 'class="example"'))
    assert (run / "results.json").read_bytes() == (revt_run / "results.json").read_bytes()


def test_sweep_rejects_invalid_arguments(revt_run, target):
    with pytest.raises(DgsegError, match="'images'"):
        dgseg.sweep(revt_run, target, images=0)
    with pytest.raises(DgsegError, match="at least one"):
        dgseg.sweep(revt_run, [])


def test_sweep_reports_unknown_training_of_fine_tuned_model(tmp_path, source, target, revt_run):
    train_tiny(source, tmp_path, init=revt_run, steps=1)
    corruptions = dgseg.sweep(tmp_path, target, images=1)["results"][0]["corruptions"]
    assert corruptions["fog"]["seen_in_training"] is None and corruptions["darkness"]["seen_in_training"]
    assert "fine-tuned from <code>revt" in (tmp_path / "report.html").read_text()
