import json
import os
import subprocess
import sys
import tomllib
import warnings

import pytest
import torch
from support import TINY_OPTIONS, make_dataset, run_cli

from dgseg import DgsegError
from dgseg.cli.commands import app
from dgseg.errors import DgsegWarning
from dgseg.messages import format_option


@pytest.mark.slow
def test_cli_trains_averages_evaluates_and_predicts(tmp_path, source, capsys):
    run, average_path = tmp_path / "run", tmp_path / "average.safetensors"
    target = make_dataset(tmp_path / "[red]", seed=3)
    options = ["--source", source, "--eval", target, "--out", run, "--steps", 2, *TINY_OPTIONS]
    assert run_cli("train", "revt-b2", *options) == 0
    table = capsys.readouterr().out
    assert all(text in table for text in ("member 2 (preset 6)", "average", "mean of members", "[red]"))

    members = sorted(run.glob("members/*/model.safetensors"))
    assert (
        run_cli(
            "average", *members[:2], "--out", average_path, "--scope", "mix-ffn", "--weight", 1, "--weight", 3
        )
        == 0
    )
    capsys.readouterr()
    assert run_cli("eval", average_path, target, "--json", "--size", "64x64") == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result)[:7] == ["model", "dataset", "images", "skipped", "miou", "iou", "protocol"]
    assert (result["images"], result["protocol"]["resize"]) == (2, "64x64")

    assert run_cli("eval", average_path, target, "--ensemble", "mean", "--with", run) == 0
    assert "mIoU" in capsys.readouterr().out
    assert run_cli("predict", run, target / "images", "--out", tmp_path / "out", "--ensemble", "product") == 0
    assert (tmp_path / "out" / "overlays" / "1.jpg").exists()


def test_recipes_lists_names_and_prints_toml(capsys):
    assert run_cli("recipes") == 0
    assert "revt-small" in capsys.readouterr().out
    assert run_cli("recipes", "revt-b3") == 0
    assert tomllib.loads(capsys.readouterr().out)["encoder"]["name"] == "mit_b3"


def test_main_prints_error_as_one_line_and_fails():
    process = subprocess.run(
        [sys.executable, "-m", "dgseg", "recipes", "revt-smal"], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert (
        process.stderr
        == "Error: 'revt-smal' is neither a shipped recipe nor a file. Did you mean 'revt-small'?\n"
    )


def test_cli_errors_name_invalid_paths(tmp_path, revt_run, target):
    (tmp_path / "file").touch()
    assert "neither a shipped recipe nor a file" in run_cli("recipes", "~nobody-at-all/r.toml")
    assert "nothing does not exist" in run_cli("eval", tmp_path / "nothing", target)
    assert "does not exist" in run_cli("predict", revt_run, tmp_path / "nothing", "--out", tmp_path)
    assert str(tmp_path / "file") in run_cli(
        "predict", revt_run, target / "images", "--out", tmp_path / "file"
    )


def test_help_fits_command_summaries_in_80_columns(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_cli("--help") == 0
    lines = capsys.readouterr().out.partition("Commands:\n")[2].splitlines()
    assert len(lines) == len(app.registered_commands)
    assert [line for line in lines if line.endswith("...") or len(line) > 80] == []


def test_main_names_settings_when_out_of_memory(monkeypatch):
    monkeypatch.setattr("dgseg.average", lambda *_, **__: torch.empty(2**58))
    assert "'batch_size'" in run_cli("average", "a", "--out", "b")


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["recipes"], ["recipes", "fast"]], ids=["table", "text"])
def test_main_ignores_closed_pipe(arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    process = subprocess.run(
        [sys.executable, "-m", "dgseg", *arguments], stdout=write_end, stderr=subprocess.PIPE
    )
    os.close(write_end)
    assert process.stderr == b"" and process.returncode in (0, 1)


def test_main_prints_dgseg_warning_once_as_note(monkeypatch, capsys):
    def warn_and_fail(*_, **__):
        warnings.warn("Check [this].", DgsegWarning, stacklevel=1)
        warnings.warn("Check [this].", DgsegWarning, stacklevel=2)
        warnings.warn("Another library's.", stacklevel=1)
        raise DgsegError("Pass ", format_option("overwrite", True), ".")

    monkeypatch.setattr("dgseg.average", warn_and_fail)
    with pytest.warns(UserWarning, match="Another library's"):
        assert run_cli("average", "a", "--out", "b") == "Error: Pass --overwrite."
    assert capsys.readouterr().err == "Note: Check [this].\n"
