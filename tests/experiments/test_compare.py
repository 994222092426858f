import csv
import json
import shutil
from statistics import mean, stdev

import numpy as np
import pytest
from support import (
    SMALLEST_OVERRIDES,
    TINY_OVERRIDES,
    make_dataset,
    make_model,
    run_before_step,
    run_cli,
    snapshot_files,
    to_set_options,
    write_file,
)

import dgseg
from dgseg import DgsegError
from dgseg.evaluation.cost import count_flops
from dgseg.evaluation.scoring import Evaluator
from dgseg.experiments.comparison import compute_miou_statistics, resolve_common_protocol
from dgseg.experiments.comparison_tables import format_comparison_notes
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.inference.runners import TorchRunner
from dgseg.recipes.resolve import resolve_recipe

SPECIAL_NAME = "=two & 50%_members"
OPTIONS = {"steps": 2, "set": SMALLEST_OVERRIDES, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def finished_comparison(tmp_path_factory, source, target):
    root = tmp_path_factory.mktemp("compare")
    recipes = [
        "baseline-b2",
        write_file(root / f"{SPECIAL_NAME}.toml", 'base = "baseline-b2"\nmembers.presets = [1, 2]\n'),
    ]
    dgseg.compare(recipes[0], source, root / "out", eval=target, seeds=2, **OPTIONS)
    return (
        recipes,
        root / "out",
        dgseg.compare(recipes, source, root / "out", eval=target, seeds=1, **OPTIONS),
    )


def test_compare_row_has_scores_and_costs_of_runs(finished_comparison, target):
    _, out, comparison = finished_comparison
    first, second = comparison["rows"]
    scores = [dgseg.evaluate(out / f"baseline-b2/seed-{n}", target)["results"][0]["miou"] for n in (0, 1)]
    assert first["miou"][str(target)] == {"mean": mean(scores), "deviation": stdev(scores), "by_seed": scores}
    assert (second["seeds"], second["miou"][str(target)]["deviation"]) == ([0], None)
    network = dgseg.load(out / "baseline-b2/seed-0").network
    assert (
        first["parameters"] == second["parameters"] == sum(tensor.numel() for tensor in network.parameters())
    )
    assert (
        first["flops"] == second["flops"] > 0 and first["inference_seconds"] > 0 < second["training_seconds"]
    )
    assert json.loads((out / "comparison.json").read_text()) == comparison


def test_compare_escapes_names_in_csv_and_latex(finished_comparison):
    _, out, comparison = finished_comparison
    first, second = csv.DictReader((out / "comparison.csv").read_text("utf-8").splitlines())
    (score,) = comparison["rows"][0]["miou"].values()
    assert float(first["target"]) == round(score["mean"], 3)
    assert (second["recipe"], second["target deviation"]) == (f"'{SPECIAL_NAME}", "")
    latex = (out / "comparison.tex").read_text("utf-8")
    assert r"=two \& 50\%\_members & 1 & " in latex and rf"{score['mean']:.1f} $\pm$ " in latex


def test_compare_reuses_scores_until_label_changes(
    finished_comparison, source, tmp_path, monkeypatch, capsys
):
    out, target = (
        shutil.copytree(finished_comparison[1], tmp_path / "out"),
        make_dataset(tmp_path / "new", seed=5),
    )
    command = [
        "compare",
        finished_comparison[0][1],
        "--source",
        source,
        "--eval",
        target,
        "--out",
        out,
        "--seeds",
        1,
    ]
    command += ["--steps", 2, *to_set_options(SMALLEST_OVERRIDES)]
    steps, scored, score = run_before_step(monkeypatch, -1, None), [], Evaluator.score_dataset
    monkeypatch.setattr(Evaluator, "score_dataset", lambda *args: scored.append(1) or score(*args))
    assert (run_cli(*command), run_cli(*command), steps, scored) == (0, 0, [], [1])
    assert "GFLOP" in capsys.readouterr().out
    shutil.copy(target / "labels/0.png", target / "labels/1.png")
    assert (run_cli(*command), scored) == (0, [1, 1])


@pytest.mark.slow
def test_compare_scores_shifted_and_listed_columns(source, target, tmp_path):
    out, subset = tmp_path / "out", f"{target}@{write_file(tmp_path / 'dusk.txt', '1.png')}"
    options = OPTIONS | {"set": TINY_OVERRIDES, "steps": 20, "seeds": 1}
    comparison = dgseg.compare("baseline-b2", source, out, eval=[target, subset], shifted=target, **options)
    full, dusk, shifted = (score["mean"] for score in comparison["rows"][0]["miou"].values())
    model = dgseg.load(out / "baseline-b2/seed-0")
    curves = dgseg.sweep(model, target)["results"][0]["corruptions"]
    assert shifted == pytest.approx(mean(curves["fog"]["miou"][2:] + curves["darkness"]["miou"][2:]))
    assert [full, dusk] == [result["miou"] for result in dgseg.evaluate(model, [target, subset])["results"]]
    assert shifted < full != dusk
    header = (out / "comparison.csv").read_text("utf-8").split(",")
    assert header[2:8:2] == ["target", "dusk.txt", "target shifted"]
    assert any(
        "target shifted is the mean of fog and darkness" in note
        for note in format_comparison_notes(comparison)
    )


def test_compare_never_replaces_run_with_other_settings(finished_comparison, source, target):
    recipes, out, _ = finished_comparison
    before = snapshot_files(out)
    with pytest.raises(DgsegError, match=r"steps is 2 \(requested: 3\).*delete that directory"):
        dgseg.compare(recipes, source, out, eval=target, overwrite=True, **OPTIONS | {"steps": 3})
    assert snapshot_files(out) == before


@pytest.mark.slow
def test_compare_rejects_different_protocols(tmp_path, source, target):
    files = [
        write_file(
            tmp_path / f"{size}.toml",
            resolve_recipe("baseline-b2", SMALLEST_OVERRIDES | {"inference.size": size}).to_toml(),
        )
        for size in ("native", "64x64")
    ]
    options = {"eval": target, "seeds": 1, "steps": 1}
    with pytest.raises(DgsegError, match=r"native would be scored at native.* 64x64 at 64x64"):
        dgseg.compare(files, source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    comparison = dgseg.compare(files, source, tmp_path / "out", size="48x48", **options)
    assert comparison["protocols"][str(target)]["resize"] == "48x48"
    with pytest.raises(DgsegError, match="flip is True against False"):
        resolve_common_protocol(
            {str(flip): {"dataset": "d", "protocol": {"flip": flip}} for flip in (True, False)}, []
        )


def test_resolve_common_protocol_excludes_absent_predicted_class():
    classes_by_run = {"a": ["road", "car"], "b": ["road", "train", "car"]}
    protocol = resolve_common_protocol(
        {
            run: {"protocol": {"classes": names, "classes_averaged": len(names)}}
            for run, names in classes_by_run.items()
        },
        ["road", "car"],
    )
    assert protocol == {"classes": ["road", "car"], "classes_averaged": 2, "stray_classes": ["train"]}
    assert (
        "has no train"
        in format_comparison_notes({"rows": [], "protocols": {"d": protocol}, "cost_measured_on": ""})[-1]
    )
    runs = [{"iou": {"road": 80, "train": stray, "car": 40}} for stray in (None, 0)]
    assert compute_miou_statistics(runs, protocol["classes"]) == {
        "mean": 60,
        "deviation": 0,
        "by_seed": [60, 60],
    }


@pytest.mark.parametrize(
    ("recipes", "options", "message"),
    [
        (["fast", "fast"], {}, "Two recipes are called 'fast'"),
        (["fast"], {"seeds": 0}, "'seeds' must be from 1 to 100, got 0"),
        (["fast"], {"set": {"seed": 4}}, "with 'seeds'"),
        (["fast"], {}, "did not write .*comparison\\.csv"),
    ],
)
def test_compare_rejects_invalid_arguments(tmp_path, source, target, recipes, options, message):
    write_file(tmp_path / "comparison.csv", "mine")
    with pytest.raises(DgsegError, match=message):
        dgseg.compare(recipes, source, tmp_path, eval=target, **options)


def test_count_flops_matches_hand_calculation_for_vit():
    model = make_model("test_vit", {"kind": "linear"})  # 6 blocks of width 64, with an MLP of 192
    predictor = Predictor(TorchRunner(model.network, resolve_hardware("cpu", "fp32")), model.config)
    patches, tokens = 6, 7
    block = tokens * 64 * (4 * 64 + 2 * 192) + 2 * tokens**2 * 64
    expected = 2 * (patches * 64 * (3 * 16**2 + 3) + 6 * block)
    assert count_flops(predictor, np.zeros((32, 48, 3), np.uint8)) == expected
    full = count_flops(predictor, np.zeros((32, 32, 3), np.uint8))
    assert (
        count_flops(predictor.with_options({"window": 32, "stride": 16}), np.zeros((32, 64, 3), np.uint8))
        == 3 * full
    )


@pytest.mark.slow
def test_compare_applies_method_settings_only_to_recipes_with_method(tmp_path, source, target):
    write_file(tmp_path / "wild/a.png", np.zeros((9, 9, 3), np.uint8))
    overrides = SMALLEST_OVERRIDES | {"methods.fsdr.lowest": 1, "augment.references": str(tmp_path / "wild")}
    options = {"eval": target, "seeds": 1, "steps": 1, "set": overrides}
    comparison = dgseg.compare(["baseline-b2", "fsdr-small"], source, tmp_path, protocol="spcnet", **options)
    baseline_recipe, method_recipe = (
        resolve_recipe(tmp_path / f"{row['recipe']}/seed-0/recipe.toml") for row in comparison["rows"]
    )
    assert (baseline_recipe.methods, method_recipe.methods["fsdr"].lowest) == ({}, 1)
    assert [row["reference_pictures"] for row in comparison["rows"]] == [None, "1 from wild"]
    with pytest.raises(DgsegError, match=r"None of the recipes .* methods\.fsdr\.lowest"):
        dgseg.compare("baseline-b2", source, tmp_path, **options)


def test_compare_detects_changed_sources_before_training(finished_comparison, target, tmp_path):
    recipes, out, _ = finished_comparison
    with pytest.raises(DgsegError, match="the sources or their files differ"):
        dgseg.compare(
            ["ibn-small", *recipes],
            make_dataset(tmp_path / "other", seed=8),
            out,
            eval=target,
            size="48x48",
            **OPTIONS,
        )
    assert not (out / "ibn-small").exists()
