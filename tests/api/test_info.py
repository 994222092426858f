"""`dgseg --version` and `dgseg info`."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from support import CLASSES, count_parameters, make_model, run_cli

import dgseg
from dgseg.api.info import info
from dgseg.media.value_range import ValueRange
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.storage import save_model


@pytest.mark.slow
def test_version_option_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "dgseg", "--version"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout == f"dgseg {version('dgseg')}\n"
    assert " typer\n" in process.stderr
    assert " torch\n" not in process.stderr and " numpy\n" not in process.stderr


def test_info_describes_machine(capsys):
    assert run_cli("info", "--json") == 0
    machine = json.loads(capsys.readouterr().out)
    assert machine == info() and machine["devices"][-1]["device"] == "cpu"
    assert torch.__version__.startswith(machine["versions"]["torch"])
    assert machine["optional"]["onnx"] == version("onnx") and "onnxruntime-gpu" not in machine["optional"]
    assert run_cli("info") == 0
    assert "Default       {device} in {precision}\n".format_map(machine) in capsys.readouterr().out


def test_info_is_equal_for_run_file_and_predictor(revt_run, capsys):
    predictor, model_info = dgseg.load(revt_run), info(revt_run)
    assert model_info == info(revt_run / "model.safetensors") == info(predictor)
    assert (model_info["classes"], model_info["parameters"]) == (
        list(CLASSES),
        count_parameters(predictor.network),
    )
    assert model_info["history"]["sources"] == [
        {"name": "source", "kind": "folder", "split": "all", "images": 12}
    ]
    assert run_cli("info", revt_run) == 0
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("test_mit", "3 members, each 30 steps", "source: 12 images", "2 bar")
    )


def test_info_reports_external_training_of_predictor(revt_run):
    predictor = dgseg.load(revt_run)
    assert info(predictor)["history"]["unknown_training"] is None
    with torch.no_grad():
        next(predictor.network.parameters()).add_(1)
    assert info(predictor)["history"]["unknown_training"]


@pytest.mark.slow
def test_info_describes_exports_and_imports(tmp_path, capsys):
    model, file = make_model(), tmp_path / "model.safetensors"
    provenance = model.config.provenance.model_copy(update={"unknown_training": "a [b]loop"})
    save_model(
        ConfiguredModel(
            model.network,
            model.config.model_copy(update={"value_range": ValueRange(0, 4095), "provenance": provenance}),
        ),
        file,
    )
    dgseg.export(file, tmp_path / "model.onnx", size="64x32")
    dgseg.export(file, tmp_path / "segformer", format="transformers")

    export = info(tmp_path / "model.onnx")
    assert (export["resize"], export["bit_depth"]) == ("stretched to 64x32", 12)
    assert export["parameters"] == pytest.approx(count_parameters(model.network), rel=0.03)
    assert info(dgseg.load(tmp_path / "model.onnx")) == export | {"parameters": None}
    assert run_cli("info", tmp_path / "model.onnx") == run_cli("info", tmp_path / "segformer") == 0
    exported, imported = capsys.readouterr().out.split("Network")[1:]
    assert "unknown images: a [b]loop" in exported
    assert "imported by dgseg" in imported and "Trained on   unknown images" in imported


def test_info_names_missing_model(tmp_path):
    assert "nothing does not exist" in run_cli("info", tmp_path / "nothing")
