"""With DGSEG_ALL_TABLES=1, every table is reproduced, and one under torchrun. That takes minutes."""

import csv
import json
import os
import shutil
from statistics import fmean, pstdev

import numpy as np
import pytest
from support import (
    have_same_weights,
    make_dataset,
    make_synthetic_pair,
    run_before_step,
    run_cli,
    run_torchrun,
    snapshot_files,
    write_file,
)

import dgseg
from dgseg import DgsegError
from dgseg.evaluation.scoring import Evaluator
from dgseg.experiments import directory
from dgseg.experiments.published.registry import PAPER_TABLES
from dgseg.experiments.published.schema import MeanColumn
from dgseg.inference.folded_parts import FoldedVit
from dgseg.recipes.shipped import BUILTIN_RECIPES
from dgseg.recipes.tables import merge_tables

requires_all_tables = pytest.mark.skipif(
    not os.environ.get("DGSEG_ALL_TABLES"), reason="set DGSEG_ALL_TABLES=1"
)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*No pixel has the class")]
CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}
TINY_VIT = """base = "revt-small"
steps = 4
batch_size = 2
encoder = { name = "test_vit", weights = "random" }
augment = { crop = 32, resize = { size = "native" } }
optimizer = { lr = 3e-3, head_lr = 3e-2 }
"""


@pytest.fixture(scope="module")
def public_datasets(tmp_path_factory):
    """The eight datasets in their download layout. Every image shows road, car and sky."""
    root, rng = tmp_path_factory.mktemp("public"), np.random.default_rng(0)
    train_ids, ids, synthia, mapillary = np.uint8([[0, 13, 10], [7, 26, 23], [3, 8, 1], [13, 55, 27]])

    def write_samples(image_path, label_path, values, numbers=(1,)):
        for number in numbers:
            image, label = make_synthetic_pair(rng)
            write_file(root / image_path.format(number), image)
            if label_path:
                write_file(
                    root / label_path.format(number),
                    values[label] if isinstance(values, np.ndarray) else values,
                )

    road = {"label": "road", "polygon": [[0, 0], [40, 0], [40, 47], [0, 47]]}
    car = {"label": "car", "polygon": [[41, 0], [63, 0], [63, 47], [41, 47]]}
    polygons = {"imgWidth": 64, "imgHeight": 48, "objects": [road, car]}
    for split, numbers in (("train", (1, 2)), ("val", (3,))):
        city = f"{split}/ulm/ulm_000001_00000{{}}"
        write_samples(
            f"cityscapes/leftImg8bit/{city}_leftImg8bit.png",
            f"cityscapes/gtFine/{city}_gtFine_labelIds.png",
            ids,
            numbers,
        )
        drive = f"{split}/7/00000{{}}"
        write_samples(
            f"idd/leftImg8bit/{drive}_leftImg8bit.png",
            f"idd/gtFine/{drive}_gtFine_polygons.json",
            polygons,
            numbers,
        )
        write_samples(f"gta5/images/{split}/0000{{}}.png", f"gta5/labels/{split}/0000{{}}.png", ids, numbers)
        synthia_lut = np.uint16(synthia)[:, None] * np.uint16([1, 0, 0])
        write_samples("synthia/RGB/000000{}.png", "synthia/GT/LABELS/000000{}.png", synthia_lut, numbers)
        for name, digits in (("gtav", 5), ("synthia", 7)):
            write_file(
                root / f"lists/{name}_split_{split}.txt",
                "".join(f"{number:0{digits}}.png\n" for number in numbers),
            )
    write_samples("bdd100k/images/10k/val/{}.jpg", "bdd100k/labels/sem_seg/masks/val/{}.png", train_ids)
    write_samples(
        "mapillary/validation/images/{:022}.jpg", "mapillary/validation/labels/{:022}.png", mapillary
    )
    frame = "fog/val/GOPR0475/GOPR0475_frame_00000{}"
    write_samples(f"acdc/rgb_anon/{frame}_rgb_anon.png", f"acdc/gt/{frame}_gt_labelTrainIds.png", train_ids)
    write_samples("kitti/training/image_2/00000{}_10.png", "kitti/training/semantic/00000{}_10.png", ids)
    write_samples("imagenet/{}.jpg", "", None, (1, 2))
    return {path.name: path for path in root.iterdir()}


@pytest.fixture
def _tiny_networks(monkeypatch):
    for name in {row.recipe for table in PAPER_TABLES.values() for row in table.rows} - {""}:
        encoder_name = (
            "mit_b0" if BUILTIN_RECIPES[name]["encoder"]["name"].startswith("mit") else "test_resnet"
        )
        overrides = {
            "encoder": {"name": encoder_name, "weights": "random"},
            "head": {"width": 16},
            "batch_size": 6,
        }
        overrides |= {"augment": {"crop": 32, "resize": {"size": "64x48"}}}
        if "wildnet" in name:
            overrides["methods"] = {"wildnet": {"queue": 64, "grid": 4, "wild_grid": 2}}
        monkeypatch.setitem(BUILTIN_RECIPES, name, merge_tables(BUILTIN_RECIPES[name], overrides))


@pytest.fixture(scope="module")
def substitute_run(tmp_path_factory, source, target):
    """Figure 4 on custom datasets, as two jobs. The second starts while the first trains member 0."""
    root, second = tmp_path_factory.mktemp("reproduce"), []
    arguments = {"data": {"gta5": source, "cityscapes": target}, "out": root / "out", **CPU_OPTIONS}
    arguments["recipes"] = {"revt-b5": write_file(root / "tiny.toml", TINY_VIT)}
    with pytest.MonkeyPatch.context() as patch:
        steps = run_before_step(
            patch, 0, lambda: steps.append(0) or second.append(dgseg.reproduce("revt-fig4", **arguments))
        )
        first = dgseg.reproduce("revt-fig4", **arguments)
    members = [root / f"out/tiny/gta5-preset-1/members/{index}/model.safetensors" for index in range(7)]
    return {"arguments": arguments, "jobs": (first, *second), "steps": len(steps) - 1, "members": members}


def get_our_values(table, column="CS dev"):
    return {row["title"]: row["ours"].get(column) for row in table["rows"]}


def compute_expected_value(models, data, **options):
    scores = [dgseg.evaluate(model, data, **options)["results"][0]["miou"] for model in models]
    return pytest.approx(
        {"value": fmean(scores), "deviation": pstdev(scores) if scores[1:] else None}, abs=0.01
    )


def test_reproduce_divides_work_between_two_jobs(substitute_run):
    (first, second), out = substitute_run["jobs"], substitute_run["arguments"]["out"]
    assert (second["tables"], second["runs"][0]["trained"], substitute_run["steps"]) == ([], 6, 7 * 4)
    assert json.loads((out / "revt-fig4.json").read_text()) == first["tables"][0]
    assert (out / "revt-fig4.pdf").read_bytes().startswith(b"%PDF")
    assert "product ensemble" in (out / "revt-fig4.svg").read_text("utf-8")


def test_reproduce_scores_match_average_and_evaluate(substitute_run, target):
    (table,), members = substitute_run["jobs"][0]["tables"], substitute_run["members"]
    actual, four = get_our_values(table), members[:4]
    assert actual["ReVT, 4 models"] == compute_expected_value(
        [dgseg.average(four, decoder=index) for index in range(4)], target
    )
    encoders = [dgseg.load(four, ensemble="encoder", decoder=index) for index in range(4)]
    assert actual["encoder ensemble, 4 models"] == compute_expected_value(encoders, target)
    for kind in ("mean", "product"):
        assert actual[f"{kind} ensemble, 7 models"] == compute_expected_value(
            [members], target, ensemble=kind
        )
    assert len({cell["value"] for cell in actual.values()}) > 20
    notes = " ".join(table["notes"])
    assert "tiny, on test_vit, replaces revt-b5" in notes and "own resize rule" in notes
    assert "source replaces GTA5 train: 12 images" in notes


def test_reproduce_runs_encoder_once_per_image(substitute_run, source, tmp_path, monkeypatch):
    sizes, forward = [], FoldedVit.forward
    monkeypatch.setattr(FoldedVit, "forward", lambda self, x: sizes.append(x.shape[-1]) or forward(self, x))
    out = shutil.copytree(substitute_run["arguments"]["out"], tmp_path / "out")
    data = {"gta5": source, "cityscapes": make_dataset(tmp_path / "new", count=1, seed=9)}
    dgseg.reproduce("revt-fig4", **substitute_run["arguments"] | {"data": data, "out": out})
    assert sizes.count(64) == 7 + 6  # the members, and the six averages


def test_reproduce_reuses_members_and_scores_across_tables(
    substitute_run, source, target, tmp_path, monkeypatch
):
    arguments, three = substitute_run["arguments"], substitute_run["members"][:3]
    steps, scored, score = run_before_step(monkeypatch, -1, None), [], Evaluator.score_dataset
    monkeypatch.setattr(Evaluator, "score_dataset", lambda *args: scored.append(1) or score(*args))
    scopes, parts = map(get_our_values, dgseg.reproduce(["revt-3", "revt-5"], **arguments)["tables"])
    # Members, decoder and full; then three more scopes.
    # For a ViT, the other two scopes select the same tensors as earlier ones.
    assert (steps, len(scored)) == ([], 3 + 3 + 1 + 3 * 3)
    monkeypatch.setattr(directory, "score_variant_group", None)
    assert get_our_values(dgseg.reproduce("revt-5", **arguments)["tables"][0]) == parts
    assert scopes["B5, no averaging"] == parts["no averaging"] == compute_expected_value(three, target)
    assert scopes["B5, full"] == compute_expected_value(
        [dgseg.average(three, scope="full", decoder=2)], target
    )
    averages = [dgseg.average(three, scope="fully-connected", decoder=index) for index in range(3)]
    assert parts["fully connected"] == compute_expected_value(averages, target)
    dgseg.train(
        arguments["recipes"]["revt-b5"],
        source,
        tmp_path,
        member=2,
        set={"members.presets": [4, 6, 1]},
        **CPU_OPTIONS,
    )
    assert have_same_weights(tmp_path / "members/2/model.safetensors", three[2])


def test_reproduce_never_replaces_run_with_other_settings(substitute_run):
    before = snapshot_files(substitute_run["arguments"]["out"])
    with pytest.raises(DgsegError, match=r"steps is 4 \(requested: 5\).*delete that directory"):
        dgseg.reproduce("revt-5", steps=5, overwrite=True, **substitute_run["arguments"])
    assert snapshot_files(substitute_run["arguments"]["out"]) == before


@pytest.mark.usefixtures("_tiny_networks")
def test_reproduce_fills_table_from_public_datasets(public_datasets, tmp_path, capsys):
    data = [part for kind, path in public_datasets.items() for part in ("--data", f"{kind}={path}")]
    assert run_cli("reproduce", "spcnet-5", *data, "--out", tmp_path, "--steps", 1, "--size", "64x48") == 0
    output = capsys.readouterr().out
    assert "steps=1" in output and "size 64x48" in output and "The paper's has 2000" in output
    table = csv.DictReader((tmp_path / "spcnet-5.csv").read_text("utf-8").splitlines())
    lines = {(line["row"], line["figures"]): line for line in table}
    targets = [public_datasets[kind] for kind in ("cityscapes", "bdd100k", "mapillary")]
    scores = dgseg.evaluate(tmp_path / "spcnet-r50/gta5+synthia", targets, protocol="spcnet", size="64x48")
    expected = [result["miou"] for result in (*scores["results"], *scores["averages"])]
    assert [float(lines["both", "ours"][title]) for title in ("CS", "BDD", "MV", "Avg-T")] == pytest.approx(
        expected, abs=1e-3
    )
    assert (lines["both", "published"]["Avg-T"], lines["baseline", "published"]["Avg-T"]) == (
        "45.92",
        "32.26",
    )
    assert ("baseline with the effects", "ours") in lines and len(lines) == 9
    assert r"& \textit{published} & \textit{46.36} &" in (tmp_path / "spcnet-5.tex").read_text("utf-8")


def test_reproduce_dry_run_counts_common_members_once_and_writes_nothing(public_datasets, tmp_path, capsys):
    section = [name for name in PAPER_TABLES if name.startswith("revt") and "comparators" not in name]
    data = [f"--data=gta5={public_datasets['gta5']}", f"--data=synthia={public_datasets['synthia']}"]
    assert run_cli("reproduce", *section, *data, "--out", tmp_path / "out", "--dry-run") == 0
    output = capsys.readouterr().out
    assert f"47 of 47 members, in {41 * 40_000 + 6 * 60_000:,} steps" in output
    assert "hours" not in output  # a dry run measures no step
    assert "Missing: acdc@val. Pass --data acdc=PATH." in output and "--data lists=PATH" in output
    assert not (tmp_path / "out").exists()


def test_published_means_match_their_columns():
    """This detects typos in the transcribed values."""
    for table in PAPER_TABLES.values():
        for row in table.rows:
            values = table.parse_published_values(row)
            for column in table.columns:
                if isinstance(column, MeanColumn) and column.title in values:
                    mean = fmean(values[split.title]["value"] for split in column.splits)
                    published = values[column.title]["value"]
                    assert published == pytest.approx(mean, abs=1.01 * 10**-table.digits), row


def test_reproduce_does_not_score_substitute_on_its_training_images(source, target, tmp_path):
    plan = dgseg.reproduce("revt-6", {"gta5": source, "cityscapes": target}, tmp_path, dry_run=True)
    assert "no held-out split" in plan["missing"]["gta5@val"]
    plan = dgseg.reproduce("revt-6", {"gta5": source, "gta5@val": target}, tmp_path, dry_run=True)
    assert "gta5@val" not in plan["missing"] and plan["scored_pictures"] == 14 * 3 * 3


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("revt-fig", {}, "Did you mean 'revt-fig4'"),
        ("revt-5", {"data": {"gta": "."}}, "Did you mean 'gta5'"),
        ("revt-5", {"data": {"gta5": "nowhere"}}, "gta5@train: The dataset nowhere is not"),
        ("revt-5", {}, "revt-5 lacks its data.*'gta5': PATH.*'cityscapes': PATH"),
        ("revt-5", {"recipes": {"revt-b2": "fast"}}, "No row of revt-5 has the recipe 'revt-b2'"),
        ("revt-5", {"set": {"members.presets": [1]}}, "'members.presets' cannot be changed"),
        ("spcnet-8", {}, r"did not write .*spcnet-8\.csv"),
    ],
)
def test_reproduce_rejects_invalid_arguments(tmp_path, table, options, message):
    write_file(tmp_path / "spcnet-8.csv", "mine")
    with pytest.raises(DgsegError, match=message):
        dgseg.reproduce(table, out=tmp_path, **{"data": {}} | options)


@requires_all_tables
@pytest.mark.usefixtures("_tiny_networks")
def test_reproduce_completes_every_table(public_datasets, tmp_path):
    reproduction = dgseg.reproduce(
        list(PAPER_TABLES), public_datasets, tmp_path, steps=1, size="64x48", **CPU_OPTIONS
    )
    assert reproduction["missing"] == {} and all(
        run["trained"] == run["members"] for run in reproduction["runs"]
    )
    for table, layout in zip(reproduction["tables"], PAPER_TABLES.values(), strict=True):
        for actual, row in zip(table["rows"], layout.rows, strict=True):
            assert list(actual["ours"]) == (table["columns"] if row.recipe else []), actual["title"]
            uses_external_images = (
                row.recipe.startswith(("wildnet-r", "drpc", "fsdr")) and table["name"] != "spcnet-8"
            )
            assert ("Training also used: 2 from imagenet." in actual["remarks"]) == uses_external_images


@requires_all_tables
def test_reproduce_scores_match_under_torchrun(substitute_run, source, target, tmp_path):
    command = ["reproduce", "revt-3", "revt-fig4", f"--data=gta5={source}", f"--data=cityscapes={target}"]
    command += [
        f"--recipe=revt-b5={substitute_run['arguments']['recipes']['revt-b5']}",
        "--out",
        tmp_path / "out",
    ]
    (status, output), other = run_torchrun(tmp_path, 2, {"both": [*command, "--json"]})["both"]
    assert (status, other) == (0, [0, ""])
    three = [tmp_path / f"out/tiny/gta5-preset-1/members/{index}" for index in range(3)]
    scopes, curves = map(get_our_values, json.loads(output)["tables"])
    assert scopes["B5, no averaging"] == compute_expected_value(three, target)
    assert curves["mean ensemble, 3 models"] == compute_expected_value([three], target, ensemble="mean")
