"""Tensor names are a file format: renaming a module attribute breaks stored models and checkpoints.

The snapshot was written by release 0.8.0, and must never be regenerated. Each case has a recipe, its
overrides, and the shape of every tensor in its model file and in its checkpoint.
"""

import json
import lzma
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import run_before_step

import dgseg

SNAPSHOT = Path(__file__).parents[1] / "stored/tensor-names-0.8.0.json.xz"
CASES = json.loads(lzma.decompress(SNAPSHOT.read_bytes()))
# The architecture of `realtime` in that release.
CASES["realtime"]["overrides"] = {
    "encoder.attention_fraction": 1,
    "encoder.mlp_fraction": 1,
    "head.width": 48,
    "head.bottleneck": 0,
} | CASES["realtime"]["overrides"]


def read_shapes(path):
    return {name: list(tensor.shape) for name, tensor in load_file(path).items()}


def record_shapes(case, source, target, run_directory, monkeypatch):
    """Train for three steps, and return the tensor shapes of the last checkpoint and of the model file."""
    shapes, checkpoint = {}, run_directory / "checkpoints/member-0.safetensors"
    run_before_step(monkeypatch, 2, lambda: shapes.update(checkpoint=read_shapes(checkpoint)))
    options = {"steps": 3, "set": case["overrides"], "device": "cpu", "precision": "fp32"}
    unlabelled = [target / "images"] if "methods.teaching" in case["overrides"] else []
    dgseg.train(case["recipe"], [source, source], run_directory, unlabelled=unlabelled, **options)
    return shapes | {"model": read_shapes(run_directory / "model.safetensors")}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_tensor_names_match_snapshot(name, source, target, tmp_path, monkeypatch):
    assert record_shapes(CASES[name], source, target, tmp_path, monkeypatch) == CASES[name]["shapes"]
