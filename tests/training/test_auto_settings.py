"""Resolving "auto" settings from the data, and keeping them when a run resumes."""

import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import make_black_image, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.rle import compute_boundary_lengths
from dgseg.data.stats import DatasetStats
from dgseg.training.auto_settings import resolve_auto_settings
from dgseg.training.data import TrainingSource

SMALL_VIT = {"encoder.name": "test_vit.r160_in1k", "encoder.weights": "random", "tuning.rank": 2}
TINY_AUTO_OVERRIDES = SMALL_VIT | {"auto.size": "0.002MP", "auto.crop": 32, "auto.steps": 2, "head.width": 8}


def make_source(size, widths, count=600, gap_classes=()):
    """A mock source of `count` images, whose classes are `widths` pixels wide."""
    boundary_lengths = np.full(len(widths), 4e6 / np.pi)
    pair_stats = SimpleNamespace(
        size=size, boundary_lengths=boundary_lengths, pixel_counts=np.multiply(widths, 1e6 / 2)
    )
    dataset = SimpleNamespace(classes=list(map(str, range(len(widths)))))
    return TrainingSource(DatasetStats(dataset, (pair_stats,) * count), gap_classes)


def resolve_geometry(*sources, on_cpu=True, **overrides):
    recipe = resolve_auto_settings(dgseg.Recipe.named("fast", overrides), sources, on_cpu)
    rule = recipe.inference.resolve_rule(
        recipe.augment, [pair_stats.size for source in sources for pair_stats in source.stats.pair_stats]
    )
    return recipe.augment.resize.size, recipe.augment.crop, rule.size, rule.window


STREET_CLASS_WIDTHS = [90, 85, 12, 330, 65, 25, 17, 3, 57, 15, 18]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (make_source((3000, 4000), [500, 2]), ("native", 308, "native", 448)),
        (make_source((3000, 4000), [500, 8]), ("50%", 308, "50%", 448)),
        (make_source((3000, 4000), [500, 16]), ("0.75MP", 308, "0.75MP", 448)),
        (make_source((3000, 4000), [500, 100]), ("0.22MP", 308, "0.2201MP", 0)),
        (make_source((3000, 4000), [500, 100, 90, 80, 70, 4]), ("50%", 308, "50%", 448)),
        (make_source((3000, 4000), [np.nan, np.nan]), ("0.22MP", 308, "0.2201MP", 0)),
        (make_source((1000, 2000), STREET_CLASS_WIDTHS, gap_classes=["7"]), ("0.22MP", 308, "0.2201MP", 0)),
        (make_source((800, 1200), [60, 3]), ("0.96MP", 308, "0.96MP", 448)),
        (make_source((3000, 4000), [500, 100, 0.64]), ("0.22MP", 308, "0.2201MP", 0)),  # stray pixels
        (make_source((500, 800), [100, 1]), ("0.4MP", 308, "0.4MP", 0)),
        (make_source((50, 60), [20, 9]), ("0.012MP", 112, "0.012MP", 0)),
    ],
)
def test_resolve_auto_settings_preserves_thin_objects_and_fits_crop(data, expected):
    assert resolve_geometry(data) == expected


def test_resolve_auto_settings_follows_source_with_thinnest_objects():
    assert (
        resolve_geometry(make_source((3000, 4000), [500, 100]), make_source((3000, 4000), [500, 2]))[0]
        == "native"
    )


@pytest.mark.parametrize("counts", [(50, 60), (60, 50)])
def test_resolve_auto_settings_preserves_thin_objects_at_every_image_size(counts):
    large, small = make_source((3000, 4000), [500, 8], counts[0]), make_source((320, 480), [90, 5], counts[1])
    mixed = TrainingSource(
        DatasetStats(large.stats.dataset, large.stats.pair_stats + small.stats.pair_stats), ()
    )
    assert resolve_geometry(large, small) == resolve_geometry(mixed) == ("80%", 308, "80%", 448)


def test_resolve_auto_settings_tiles_large_images():
    recipe = resolve_auto_settings(
        dgseg.Recipe.named("best"), [make_source((1500, 2000), [500, 3])], on_cpu=False
    )
    assert (recipe.augment.resize.size, recipe.inference.window) == ("native", 658)


def test_resolve_auto_settings_keeps_explicit_values():
    thin, thick = make_source((3000, 4000), [500, 2]), make_source((3000, 4000), [500, 100])
    assert resolve_geometry(thin, **{"augment.resize.size": "0.12MP"}) == ("0.12MP", 308, "0.12MP", 0)
    assert resolve_geometry(thick, **{"augment.resize.size": "native"}) == ("native", 308, "native", 448)
    assert resolve_geometry(thin, **{"auto.crop": 224}) == ("native", 224, "native", 448)
    assert resolve_geometry(thin, **{"auto.crop": 140}) == ("native", 140, "native", 280)
    assert resolve_geometry(thin, **{"augment.crop": 280, "inference.window": 0}) == (
        "native",
        280,
        "12MP",
        0,
    )


@pytest.mark.parametrize(
    ("count", "on_cpu", "steps"),
    [(2, True, 600), (24, True, 630), (600, True, 1800), (600, False, 3200), (25_000, False, 14_000)],
)
def test_resolve_auto_settings_scales_steps_within_device_limit(count, on_cpu, steps):
    data = make_source((500, 800), [100, 50], count)
    assert resolve_auto_settings(dgseg.Recipe.named("fast"), [data], on_cpu).steps == steps


def test_recipe_auto_requires_base_value_and_round_trips(tmp_path):
    with pytest.raises(DgsegError, match=r"its base value 'auto\.steps'"):
        dgseg.Recipe.named("baseline-small", {"steps": "auto"})
    for key in ("steps", "augment.crop", "inference.window"):
        with pytest.raises(DgsegError, match=f"'{key}' cannot be -1"):
            dgseg.Recipe.named("fast", {key: -1})
    fast = dgseg.Recipe.named("fast")
    assert 'steps = "auto"' in fast.to_toml()
    assert dgseg.Recipe.named(write_file(tmp_path / "fast.toml", fast.to_toml())) == fast


def test_boundary_lengths_count_both_sides_but_not_image_border():
    assert compute_boundary_lengths(np.uint8([[0, 0, 1], [0, 255, 1]]))[[0, 1, 255]].tolist() == [3, 2, 3]


def write_dataset(root, label, count=2):
    for index in range(count):
        write_file(
            root / f"images/{index}.png",
            make_black_image(label) + 200 * label[..., None] // label.max() + np.uint8(index),
        )
        write_file(root / f"labels/{index}.png", label)
    write_file(root / "classes.txt", "\n".join(["background", "line", "disc"][: label.max() + 1]))
    return root


def test_check_measures_line_width_and_disc_radius(tmp_path):
    label = np.zeros((300, 300), np.uint8)
    for radius, value in ((106, 1), (100, 0), (40, 2)):
        cv2.circle(label, (150, 150), radius, value, -1)
    widths = dgseg.check(write_dataset(tmp_path, label))["results"][0]["widths"]
    assert (widths["line"], widths["disc"]) == pytest.approx((6, 40), rel=0.03)


@pytest.mark.slow
def test_train_stores_resolved_settings_and_resumes_with_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dgseg.training.auto_settings._FIXED_SCALE_AREA_THRESHOLD", 8000)
    label = np.zeros((160, 200), np.uint8)
    label[:, 20::40] = 1
    data, run = write_dataset(tmp_path / "data", label), tmp_path / "run"
    target = write_dataset(tmp_path / "target", label[:100])
    arguments = ["train", "fast", "--source", data, "--out", run, "--eval", target, "--device", "cpu"]
    arguments += [part for key, value in TINY_AUTO_OVERRIDES.items() for part in ("--set", f"{key}={value}")]
    assert run_cli(*arguments) == 0
    out, err = capsys.readouterr()
    assert (
        "with line 1.3 pixels wide: 2 steps on crops of 32 at native size, predicted in tiles of 64."
        in " ".join(err.split())
    )
    assert out.index("line IoU") < out.index("line Dice")
    stored = dgseg.Recipe.named(run / "recipe.toml")
    assert (stored.unresolved_keys, stored.steps, stored.inference.window) == ([], 2, 64)
    (result,) = json.loads((run / "results.json").read_text())["results"]
    assert (result["protocol"]["resize"], result["protocol"]["window"]) == ("native", 64)
    assert "Dice of line" in (run / "report.html").read_text("utf-8")

    weights = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").unlink()
    # Another device would resolve other values.
    monkeypatch.setattr("dgseg.training.auto_settings._choose_step_count", lambda *_: 9)
    monkeypatch.setattr("dgseg.training.auto_settings._choose_size", lambda *_: "0.01MP")
    assert run_cli(*arguments) == 0
    assert dgseg.Recipe.named(run / "recipe.toml") == stored
    assert (run / "model.safetensors").read_bytes()[-9999:] == weights[-9999:]
    assert run_cli("train", run / "recipe.toml", *arguments[2:10]) == run_cli(*arguments) == 0
    message = run_cli(*arguments, "--steps", 3)
    assert "steps is 2 (requested: 3). To resume it, pass its values" in message
    assert "steps is 2 (requested: auto)" in run_cli(*arguments, "--set", "auto.steps=5")


@pytest.mark.slow
def test_train_rejects_auto_steps_for_run_with_explicit_steps(tmp_path, source):
    dgseg.train("fast", source, tmp_path, set=TINY_AUTO_OVERRIDES, steps=1)
    with pytest.raises(DgsegError, match=r"steps is 1 \(requested: auto\)"):
        dgseg.train("fast", source, tmp_path, set=TINY_AUTO_OVERRIDES)


@pytest.mark.slow
def test_compare_reuses_resolved_settings_for_new_seed(tmp_path, source, target, monkeypatch):
    dgseg.compare("fast", source, tmp_path, eval=target, seeds=1, set=TINY_AUTO_OVERRIDES)
    monkeypatch.setattr("dgseg.training.auto_settings._choose_size", lambda *_: "0.01MP")
    dgseg.compare("fast", source, tmp_path, eval=target, seeds=2, set=TINY_AUTO_OVERRIDES)
    first, second = (dgseg.Recipe.named(tmp_path / f"fast/seed-{seed}/recipe.toml") for seed in (0, 1))
    assert first == second.changed({"seed": 0})


@pytest.mark.parametrize(
    ("size", "widths", "expected"),
    [
        ((384, 544), [260, 8], (0.3, 0.5)),
        ((779, 1168), [36, 3], (0, 0)),
        ((384, 544), [260, 8, 20], (0, 0)),  # the thin class has fewer pixels than the wide one
        ((120, 120), [82, 6], (0, 0)),  # upsampled by 2
        ((3000, 4000), [500, 60], (0.3, 0.5)),  # downsampled
        ((1080, 1920), STREET_CLASS_WIDTHS, (0, 0)),
    ],
)
def test_resolve_auto_settings_enables_thin_object_settings(size, widths, expected):
    recipe = resolve_auto_settings(dgseg.Recipe.named("fast"), [make_source(size, widths)], True)
    assert (recipe.loss.thin_recall, recipe.augment.low_contrast) == expected


@pytest.mark.parametrize(("steps", "head_steps"), [(20, 200), (1800, 1000)])
def test_resolve_auto_settings_limits_head_steps(steps, head_steps):
    recipe, data = dgseg.Recipe.named("fast", {"steps": steps}), make_source((500, 800), [100, 50], 2)
    assert resolve_auto_settings(recipe, [data], True).tuning.head_steps == head_steps
