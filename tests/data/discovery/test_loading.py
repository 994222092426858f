"""Parsing the DATA argument, and the errors for a video or another single file."""

import pytest
from support import make_dataset, make_video, run_cli, write_file

from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset


def list_names(data):
    return [pair.name for pair in open_dataset(data).pairs]


def test_open_dataset_parses_kind_path_and_split(tmp_path):
    root = make_dataset(tmp_path / "set", count=3)
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf2.png\r\n\r\n0\r\n")
    assert list_names(f"folder={root}@{tmp_path / 'list.txt'}") == ["0", "2"]
    assert (
        list_names(f"{root}@all") == list_names(make_dataset(tmp_path / "a=b@c", count=3)) == ["0", "1", "2"]
    )
    for data, message in [
        (f"{root}@val", "no split 'val'"),
        (f"x={root}", "kind 'x'"),
        ("", "not an existing"),
    ]:
        with pytest.raises(DgsegError, match=message):
            open_dataset(data)


@pytest.mark.parametrize("argument", ["clips/a.MP4", "clips/a.MP4@val", "clips"])
def test_open_dataset_explains_video(argument, tmp_path):
    make_video(tmp_path / "clips/a.MP4", [0])
    with pytest.raises(DgsegError, match=r"A video has no labels.*dgseg\.predict.*dgseg\.pick"):
        open_dataset(f"{tmp_path}/{argument}")


def test_open_dataset_explains_other_file(tmp_path):
    with pytest.raises(DgsegError, match=r"export\.zip is a file, but.*Extract an archive"):
        open_dataset(write_file(tmp_path / "export.zip", "content"))


@pytest.mark.parametrize(
    "command",
    [
        "check VIDEO",
        "eval RUN VIDEO",
        "score . VIDEO",
        "sweep RUN VIDEO",
        "train fast --source VIDEO --out out",
    ],
)
def test_command_explains_video(command, revt_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_video(tmp_path / "a.mp4", [0])
    status = run_cli(*({"VIDEO": "a.mp4", "RUN": revt_run}.get(word, word) for word in command.split()))
    assert status and "a.mp4 is a video" in f"{status}{capsys.readouterr().out}"
