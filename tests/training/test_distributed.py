"""Several ranks on loopback, and gradient accumulation, give the results of a single process."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    CLASSES,
    SPCNET_OVERRIDES,
    TINY_OVERRIDES,
    have_same_weights,
    make_dataset,
    make_synthetic_pair,
    run_cli,
    run_torchrun,
    to_set_options,
    write_file,
)

import dgseg

MODEL = "model.safetensors"
DETERMINISTIC = TINY_OVERRIDES | {
    **{"encoder.name": "resnet10t", "head.kind": "deeplab", "head.auxiliary": True, "batch_size": 5},
    **{"freeze_batch_norm": True, "dropout": False, "encoder.drop_path": 0.1},
    **{"optimizer.kind": "sgd", "optimizer.lr": 1e-3, "optimizer.head_lr": 1e-3},
    **{"loss.mean_over": "labelled", "loss.auxiliary_labels": "shrunk"},
}
SPCNET = DETERMINISTIC | SPCNET_OVERRIDES | {"methods.semantic_clustering.momentum": 0.5}
SPCNET |= {"loss.dice": 1, "loss.thin_recall": 1}
ACCUMULATION = SPCNET | {"methods.semantic_clustering.discrimination_weight": 0}
ACCUMULATION |= {"loss.dice": 0, "loss.thin_recall": 0}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A source that lacks a class, so that crops differ in labelled pixels, and seven other images."""
    root, rng = tmp_path_factory.mktemp("processes"), np.random.default_rng(0)
    make_dataset(root / "fewer", count=4, seed=2, classes=CLASSES[1:])
    for index in range(7):
        for part, pixels in zip(
            ("images", "labels"), make_synthetic_pair(rng, (44 + 7 * index, 90 - 4 * index)), strict=True
        ):
            write_file(root / "seven" / part / f"{index}.png", pixels)
    write_file(root / "seven/classes.txt", "\n".join(CLASSES))
    write_file(shutil.copytree(root / "seven", root / "broken") / "images/1.png", "junk")
    return root


def build_train_command(root, source, name, overrides, *extra_arguments):
    arguments = ["train", "baseline-b2", "--source", source, "--source", root / "fewer", "--out", root / name]
    return [
        *arguments,
        "--steps",
        3,
        "--precision",
        "fp32",
        "--device",
        "cpu",
        *to_set_options(overrides),
        *extra_arguments,
    ]


@pytest.fixture(scope="module")
def two_rank_outcomes(root, source, revt_run):
    revt = TINY_OVERRIDES | {"members.presets": [1, 4], "dev_every": 2}
    commands = {
        "spcnet": build_train_command(root, source, "two", SPCNET),
        "accumulated": build_train_command(root, source, "two accumulated", ACCUMULATION | {"accumulate": 2}),
        "revt": build_train_command(root, source, "revt", revt, "--dev", root / "seven", "--json"),
        "signalled": build_train_command(root, source, "resumed", revt),
        "resumed": build_train_command(root, source, "resumed", revt),
        "scoring callback": build_train_command(
            root, source, "called", SPCNET, f"{revt_run}|{root / 'seven'}"
        ),
        "too small": build_train_command(root, source, "small", TINY_OVERRIDES | {"accumulate": 2}),
        "eval": ["eval", revt_run, root / "seven", "--json", "--device", "cpu"],
        "broken": ["eval", revt_run, root / "broken", "--device", "cpu"],
        "predict": ["predict", revt_run, root / "broken", "--measure", "--out", root / "shared"],
    }
    return run_torchrun(root / "2", 2, commands)


def assert_close(root, first, second):
    first, second = (load_file(root / name / MODEL) for name in (first, second))
    assert any("bases.values" in name for name in first)
    torch.testing.assert_close(first, second, rtol=1e-4, atol=2e-6)


def test_two_ranks_match_one_with_spcnet_bases(root, source, two_rank_outcomes):
    assert run_cli(*build_train_command(root, source, "one", SPCNET)) == 0
    assert_close(root, "one", "two")


def test_accumulation_matches_full_batch(root, source, two_rank_outcomes):
    for name, micro_batch_count in (("full", 1), ("accumulated", 3)):
        assert (
            run_cli(
                *build_train_command(root, source, name, ACCUMULATION | {"accumulate": micro_batch_count})
            )
            == 0
        )
    assert_close(root, "full", "accumulated")
    assert_close(root, "full", "two accumulated")


def test_signal_to_one_rank_saves_and_stops_all(root, two_rank_outcomes):
    assert [status for status, _ in two_rank_outcomes["signalled"] + two_rank_outcomes["resumed"]] == [
        143,
        143,
        0,
        0,
    ]
    assert have_same_weights(root / "revt" / MODEL, root / "resumed" / MODEL)


def test_only_rank_zero_prints_results(root, two_rank_outcomes):
    (status, output), other = two_rank_outcomes["revt"]
    assert (status, other) == (0, [0, ""])
    assert json.loads(output) == json.loads((root / "revt/results.json").read_text())


def test_callback_can_evaluate_while_other_rank_trains(two_rank_outcomes):
    assert [status for status, _ in two_rank_outcomes["scoring callback"]] == [0, 0]


def test_error_on_any_rank_gives_one_message(two_rank_outcomes):
    assert (
        "1.png cannot be read" in two_rank_outcomes["broken"][0][0] and two_rank_outcomes["broken"][1][0] == 1
    )
    assert (
        "too small for 2 process(es)" in two_rank_outcomes["too small"][0][0]
        and two_rank_outcomes["too small"][1][0] == 1
    )


def test_predict_shares_inputs_and_writes_files_of_single_process(root, revt_run, two_rank_outcomes):
    """The images and the labels are inputs, of which one is corrupt."""
    message = run_cli("predict", revt_run, root / "broken", "--measure", "--out", root / "single")
    assert "1 of 14 files" in message and [status for status, _ in two_rank_outcomes["predict"]] == [
        message,
        1,
    ]
    shared, single = (
        {path.relative_to(root / name): path.read_bytes() for path in (root / name).rglob("*.*")}
        for name in ("shared", "single")
    )
    assert shared.keys() == single.keys() and len(shared) == 2 * 13 + 2
    assert all(shared[path] == single[path] for path in shared if path.name != "summary.csv")


def test_evaluate_is_independent_of_world_size(root, revt_run, two_rank_outcomes):
    three_rank_outcomes = run_torchrun(
        root / "3", 3, {"eval": ["eval", revt_run, root / "seven", "--json", "--device", "cpu"]}
    )
    expected = dgseg.evaluate(revt_run, root / "seven", device="cpu")
    assert (
        json.loads(two_rank_outcomes["eval"][0][1])
        == json.loads(three_rank_outcomes["eval"][0][1])
        == expected
    )
