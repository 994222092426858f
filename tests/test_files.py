"""Atomic writes."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from dgseg.files import remove_partial_files, replace_files, write_atomically, write_text
from dgseg.modelfile.tensors import read_tensors, write_tensors

LATIN_1 = "caf\udce9"
NAMES = [
    "plain",
    "run[1]",
    "🙂" * 60,
    *([LATIN_1, "a*b?"] if sys.platform == "linux" else []),
]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_write_accepts_any_file_name(tmp_path, name):
    text, tensors = tmp_path / name / name, tmp_path / name / f"{name}.safetensors"
    write_text(text, f"é,{LATIN_1}\r\nb\n")
    write_tensors(tensors, {"weight": torch.arange(3)}, {})
    assert text.read_bytes() == b"\xc3\xa9,caf\\udce9\r\nb\n"
    assert read_tensors(tensors)["weight"].tolist() == [0, 1, 2]
    assert set(text.parent.iterdir()) == {text, tensors}


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_remove_partial_files_keeps_other_targets(tmp_path, name):
    with write_atomically(tmp_path / "run1") as other, write_atomically(tmp_path / "axby") as another:
        for path in (other, another):
            path.touch()
        with pytest.raises(FileNotFoundError), write_atomically(tmp_path / name) as temporary_path:
            temporary_path.touch()
            remove_partial_files(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["axby", "run1"]  # noqa: PTH208


def test_temporary_directory_has_default_permissions(tmp_path):
    (tmp_path / "default").mkdir()
    with write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.touch()
        assert temporary_path.parent.stat().st_mode == (tmp_path / "default").stat().st_mode


def test_write_names_and_keeps_a_locked_file(tmp_path, monkeypatch):
    def deny_access(temporary_path, _target):
        raise PermissionError(13, "Access is denied", str(temporary_path))

    write_text(summary := tmp_path / "summary.csv", "old")
    monkeypatch.setattr(Path, "replace", deny_access)
    with pytest.raises(PermissionError, match=r"another program has it open.*summary\.csv'$"):
        write_text(summary, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("failing_move", [0, 1, 2, 3, 4, None])
def test_replace_files_replaces_all_or_none(tmp_path, monkeypatch, failing_move):
    previous, staged = {"a": "old", "c": "old", "unrelated": "old"}, {"a": "new", "b": "new", "c": "new"}
    for name, text in previous.items():
        (tmp_path / name).write_text(text)
    replace, sources = Path.replace, []

    def replace_or_fail(source, destination):
        sources.append(source)
        if len(sources) - 1 == failing_move:
            raise PermissionError(13, "Access is denied")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    outcome = nullcontext() if failing_move is None else pytest.raises(PermissionError)
    with outcome, replace_files(tmp_path) as staging_directory:
        for name, text in staged.items():
            (staging_directory / name).write_text(text)
    expected = previous | staged if failing_move is None else previous
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected
