"""Settings and metadata beyond a limit are rejected with a message that names the file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import read_labels, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.files import parse_json, parse_toml
from dgseg.modelfile.parsing import parse_config
from dgseg.runs.directory import RunDirectory

NESTED_ARRAY = "[" * 5000 + "]" * 5000
DOTTED_KEY = ".".join(["a", '"b"', " 'c' "] * 20_000)
INVALID_TOML = {
    "array": f"skip = {NESTED_ARRAY}",
    "inline_table": "skip = " + "{a = " * 5000 + "1" + "}" * 5000,
    "dotted_key": f"{DOTTED_KEY} = 1",
    "table_header": f"[{DOTTED_KEY}]",
    "decimal_integer": "skip = " + "9" * 5000,
    "hexadecimal_integer": "skip = 0x" + "f" * 5000,
}


@pytest.mark.parametrize("name", INVALID_TOML)
@pytest.mark.parametrize("read", [open_dataset, dgseg.Recipe.named])
def test_toml_reader_rejects_input_beyond_limit(tmp_path, read, name):
    path = write_file(tmp_path / "settings.toml", INVALID_TOML[name])
    with pytest.raises(DgsegError, match=f"{re.escape(str(path))} is not valid TOML"):
        read(path)


def test_set_option_rejects_nested_value():
    assert "The setting 'steps' cannot be" in run_cli("recipes", "fast", "--set", f"steps={NESTED_ARRAY}")


def test_labelme_reader_rejects_huge_circle(tmp_path):
    write_file(tmp_path / "a.png", np.zeros((4, 4), np.uint8))
    write_file(
        tmp_path / "a.json",
        {"shapes": [{"label": "a", "shape_type": "circle", "points": [[0, 0], [0, 9e5]]}]},
    )
    with pytest.raises(DgsegError, match=r"a\.json .* radius of 900000"):
        read_labels(tmp_path)


def test_parsers_accept_nesting_up_to_limit():
    text = "[" * 64 + "]" * 64
    assert parse_json(text) == parse_toml(f"value = {text}")["value"] == json.loads(text)
    with pytest.raises(ValueError, match="64 levels"):
        parse_json(f"[[{text}]]")


@pytest.mark.parametrize(
    "content",
    [
        "[" * 1_000_000,
        '{"format_version": 1, "recipe": {}, "sources": [{"name": "a"}], "start": null}',
        '{"format_version": 1, "recipe": {}, "sources": []}',
    ],
    ids=["nested", "incomplete_source", "no_start"],
)
def test_run_reader_rejects_damaged_record(tmp_path, content):
    write_file(tmp_path / "run.json", content)
    with pytest.raises(DgsegError, match=r"run\.json is damaged"):
        RunDirectory(tmp_path).read_recipe()


@pytest.mark.parametrize(
    ("architecture", "provenance", "message"),
    [
        ({"mit": {"depths": [1, 1, 1, 10**9]}}, {}, "a MiT may have"),
        ({"mit": {"widths": [64, 128, 320, 2**20]}}, {}, "a MiT may have"),
        ({"mit": {"heads": [7, 2, 5, 8]}}, {}, "multiples of 'heads'"),
        ({"domains": 2**31}, {}, "architecture.domains"),
        ({}, {"labelled_digests": "abc"}, "labelled_digests"),
        ({}, {"details": {"recipe": {}, "sources": []}}, "recipe.steps"),
    ],
)
def test_model_reader_rejects_damaged_metadata(architecture, provenance, message):
    metadata = {
        "format_version": 1,
        "architecture": {"encoder": {}, "head": {}} | architecture,
        "classes": ["a", "b"],
        "colours": [[0, 0, 0], [9, 9, 9]],
        "provenance": {"made_by": "train"} | provenance,
    }
    with pytest.raises(DgsegError, match=rf"model\.safetensors.*{message}"):
        parse_config(json.dumps(metadata), Path("model.safetensors"))
