"""Interrupted runs lose no progress, and resume to the weights of an uninterrupted run."""

import os
import shutil
import signal
import sys

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from support import (
    SMALLEST_OVERRIDES,
    have_same_weights,
    run_before_step,
    run_cli,
    snapshot_files,
    to_set_options,
    train_tiny,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dgseg
from dgseg import DgsegError
from dgseg.data.dataset import LabelledDataset
from dgseg.inference.runners import TorchRunner
from dgseg.signals import STOP_SIGNALS
from dgseg.training.step import NetworkTrainer

MODEL = "model.safetensors"
TWO_MEMBERS = SMALLEST_OVERRIDES | {"members.presets": [1, 6]}
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


@pytest.fixture(scope="module")
def expected_model(tmp_path_factory, source):
    run = tmp_path_factory.mktemp("uninterrupted")
    train_tiny(source, run, TWO_MEMBERS, steps=5)
    return run / MODEL


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_resume_matches_uninterrupted_run_and_reads_no_skipped_image(
    tmp_path, source, monkeypatch, optimizer
):
    overrides = TWO_MEMBERS | {"checkpoint_every": 2, "optimizer.kind": optimizer}
    train_tiny(source, tmp_path / "uninterrupted", overrides, steps=5)
    run_before_step(monkeypatch, 8, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(source, tmp_path / "resumed", overrides, steps=5)
    with pytest.raises(DgsegError, match="not finished"):
        dgseg.load(tmp_path / "resumed")
    monkeypatch.undo()
    read, reads = LabelledDataset.read, []
    monkeypatch.setattr(LabelledDataset, "read", lambda *args: reads.append(args) or read(*args))
    train_tiny(source, tmp_path / "resumed", overrides | {"checkpoint_every": 3}, steps=5)
    assert len(reads) == 3 * 2
    assert have_same_weights(tmp_path / "uninterrupted" / MODEL, tmp_path / "resumed" / MODEL)
    assert not list((tmp_path / "resumed").glob("checkpoints/*"))


@pytest.mark.parametrize("workers", [1, 2])
def test_loader_workers_do_not_change_weights(tmp_path, source, expected_model, workers):
    train_tiny(source, tmp_path, TWO_MEMBERS | {"workers": workers}, steps=5)
    assert have_same_weights(expected_model, tmp_path / MODEL)


@pytest.mark.parametrize(("number", "status"), [(number, 128 + number) for number in STOP_SIGNALS])
@pytest.mark.parametrize(("call", "remaining_steps"), [(2, [3, 4, 0, 1, 2, 3, 4]), (4, [0, 1, 2, 3, 4])])
def test_signal_saves_current_step(
    tmp_path, source, expected_model, monkeypatch, capsys, number, status, call, remaining_steps
):
    command = (
        "train",
        "baseline-b2",
        "--source",
        source,
        "--out",
        tmp_path,
        "--steps",
        5,
        *to_set_options(TWO_MEMBERS),
    )
    command += ("--device", "cpu", "--precision", "fp32")
    handler = signal.getsignal(number)
    trained_steps = run_before_step(monkeypatch, call, lambda: signal.raise_signal(number))
    assert run_cli(*command) == status
    assert "Run the same command again" in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    assert run_cli(*command) == 0
    assert trained_steps[call + 1 :] == remaining_steps
    assert have_same_weights(expected_model, tmp_path / MODEL)


@requires_posix
def test_full_disk_keeps_last_valid_checkpoint(tmp_path, source, expected_model, monkeypatch):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    trained_steps = run_before_step(
        monkeypatch, 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    )
    try:
        with pytest.raises(DgsegError, match="Free some space"):
            train_tiny(source, tmp_path, TWO_MEMBERS | {"checkpoint_every": 2}, steps=5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints") == ["member-0.safetensors"]  # noqa: PTH208
    train_tiny(source, tmp_path, TWO_MEMBERS, steps=5)
    assert trained_steps[:5] == [0, 1, 2, 3, 2]
    assert have_same_weights(expected_model, tmp_path / MODEL)


@pytest.mark.parametrize("workers", [0, 1])
def test_missing_file_stops_run_with_checkpoint(tmp_path, source, expected_model, monkeypatch, workers):
    data, run = shutil.copytree(source, tmp_path / "data"), tmp_path / "run"
    trained_steps = run_before_step(monkeypatch, 0, lambda: (data / "images").rename(data / "away"))
    with pytest.raises(
        DgsegError, match=r"^\S+\.png (does not exist|cannot be opened)[^\n]*same command again"
    ):
        train_tiny(data, run, TWO_MEMBERS | {"workers": workers}, steps=5)
    (data / "away").rename(data / "images")
    train_tiny(data, run, TWO_MEMBERS, steps=5)
    assert len(trained_steps) == 10
    assert have_same_weights(expected_model, run / MODEL)


@pytest.mark.slow
def test_non_finite_loss_error_names_step_and_files(tmp_path, source, monkeypatch):
    train_step, files = NetworkTrainer.train_step, []

    def train_step_with_nan(self, step, batch):
        if step == 6:
            files.extend(self.samples.get_image_path(12 + row) for row in range(2))
            batch.images[0] = torch.nan
        return train_step(self, step, batch)

    monkeypatch.setattr(NetworkTrainer, "train_step", train_step_with_nan)
    with pytest.raises(DgsegError, match="loss is NaN or infinite at step 7 ") as caught:
        train_tiny(source, tmp_path, SMALLEST_OVERRIDES | {"checkpoint_every": 4}, steps=20)
    assert f"{files[0]}, {files[1]})." in str(caught.value)
    assert all(
        tensor.isfinite().all()
        for tensor in load_file(tmp_path / "checkpoints/member-0.safetensors").values()
    )


def test_non_finite_final_weights_are_not_saved(tmp_path, source):
    overrides = {"optimizer.lr": 3e38, "optimizer.kind": "sgd", "optimizer.weight_decay": 1e3}
    with pytest.raises(DgsegError, match="weight is NaN or infinite at step 1 "):
        train_tiny(source, tmp_path, SMALLEST_OVERRIDES | overrides, steps=1)
    assert not (tmp_path / MODEL).exists()


@pytest.mark.slow
def test_out_of_memory_error_names_resumable_setting(tmp_path, source, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DgsegError, match=r"set={'accumulate': 2}"):
        run_before_step(patch, 0, lambda: torch.empty(2**58))
        train_tiny(source, tmp_path)
    train_tiny(source, tmp_path, {"accumulate": 2}, steps=3)
    assert (tmp_path / MODEL).exists()


def test_failed_evaluation_keeps_model(tmp_path, source, target, expected_model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DgsegError, match="is trained and saved"):
        patch.setattr(TorchRunner, "__call__", lambda *_: torch.empty(2**58))
        train_tiny(source, tmp_path, TWO_MEMBERS | {"dev_every": 2}, steps=5, dev=target)
    assert have_same_weights(expected_model, tmp_path / MODEL)


def test_dev_curves_keep_weights_and_end_at_reported_score(tmp_path, source, target, expected_model):
    report = train_tiny(source, tmp_path, TWO_MEMBERS | {"dev_every": 2}, steps=5, dev=target)
    curve = EventAccumulator(str(tmp_path / "logs/member-1")).Reload().Scalars(f"dev mIoU/{target}")
    assert [point.step for point in curve] == [2, 4, 5]
    assert curve[-1].value == pytest.approx(report["results"][1]["miou"])
    assert have_same_weights(expected_model, tmp_path / MODEL)
    with pytest.raises(DgsegError, match="shares 12 image"):
        train_tiny(source, tmp_path, TWO_MEMBERS, steps=5, dev=source)


def test_members_train_as_separate_jobs_and_are_averaged(tmp_path, source, expected_model, monkeypatch):
    run = tmp_path / "run"
    run.mkdir()
    with FileLock(run / ".lock-member-0"):  # simulates a running job
        assert train_tiny(source, run, TWO_MEMBERS, steps=5, member=1) == {"results": []}
        for member in (0, None):
            with pytest.raises(DgsegError, match="Another command"):
                train_tiny(source, run, TWO_MEMBERS, steps=5, member=member)
    for directory, seed in (("elsewhere", 0), ("other", 1)):
        train_tiny(source, tmp_path / directory, TWO_MEMBERS, steps=5, member=0, seed=seed)
    monkeypatch.delattr(NetworkTrainer, "train_step")
    shutil.copytree(tmp_path / "other/members", run / "members", dirs_exist_ok=True)
    with pytest.raises(DgsegError, match="is not member 0 of this run: seed is 1"):
        train_tiny(source, run, TWO_MEMBERS, steps=5)
    shutil.copytree(tmp_path / "elsewhere/members", run / "members", dirs_exist_ok=True)
    train_tiny(source, run, TWO_MEMBERS, steps=5)
    assert have_same_weights(expected_model, run / MODEL)
    before = snapshot_files(run)
    for options, message in (
        ({"member": 2}, "from 0 to 1"),
        ({"member": 0, "overwrite": True}, "other jobs"),
    ):
        with pytest.raises(DgsegError, match=message):
            train_tiny(source, run, TWO_MEMBERS, steps=5, **options)
    assert snapshot_files(run) == before


FRAME_CACHE_OVERRIDES = SMALLEST_OVERRIDES | {
    "augment.resize.size": "40x40",
    "augment.scale": [0.8, 1.2],
    "members.presets": [4, "robustnet"],
}


@pytest.mark.slow
def test_frame_cache_keeps_weights_and_is_never_stale(tmp_path, source, monkeypatch):
    data, cache = shutil.copytree(source, tmp_path / "data"), tmp_path / "cache"
    read, reads = LabelledDataset.read, []
    monkeypatch.setattr(LabelledDataset, "read", lambda *args: reads.append(args[1].name) or read(*args))

    def train_model(name, **overrides):
        reads.clear()
        train_tiny(data, tmp_path / name, FRAME_CACHE_OVERRIDES | overrides, steps=6)
        return tmp_path / name / MODEL

    uncached = train_model("uncached")
    assert have_same_weights(uncached, train_model("cold", frame_cache=str(cache)))
    damaged = next(cache.rglob("*.frame"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x07")
    assert have_same_weights(uncached, train_model("warm", frame_cache=str(cache))) and len(reads) == 1
    assert str(cache).encode() not in (tmp_path / "warm" / MODEL).read_bytes()
    shutil.copy(data / "labels/0.png", data / "labels/1.png")
    changed = train_model("changed", frame_cache=str(cache))
    assert reads == ["1", "1"] and have_same_weights(changed, train_model("changed, uncached"))
    with pytest.raises(DgsegError, match="Choose a directory outside"):
        train_model("inside", frame_cache=str(data / "cache"))


def test_foreign_member_file_keeps_checkpoint(tmp_path, source, expected_model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_before_step(patch, 3, interrupt)
        train_tiny(source, tmp_path / "run", TWO_MEMBERS | {"checkpoint_every": 2}, steps=5, seed=7)
    for directory in ("run", "gathered"):
        shutil.copytree(expected_model.parent / "members", tmp_path / directory / "members")
    with pytest.raises(DgsegError, match="is not member 0"):
        train_tiny(source, tmp_path / "run", TWO_MEMBERS, steps=5, seed=7, member=0)
    assert (tmp_path / "run/checkpoints/member-0.safetensors").exists()
    monkeypatch.delattr(NetworkTrainer, "train_step")
    train_tiny(source, tmp_path / "gathered", TWO_MEMBERS, steps=5)
    assert have_same_weights(expected_model, tmp_path / "gathered" / MODEL)


def test_changed_input_files_are_detected(tmp_path, source, target, monkeypatch):
    data, mixing = (
        shutil.copytree(source, tmp_path / "data"),
        shutil.copytree(target / "images", tmp_path / "mixing"),
    )
    overrides = SMALLEST_OVERRIDES | {"augment.pixmix.pictures": str(mixing)}
    run_before_step(
        monkeypatch, 0, lambda: [shutil.copy(target / "labels/0.png", file) for file in data.glob("labels/*")]
    )
    with pytest.raises(DgsegError, match="has changed since training began"):
        train_tiny(data, tmp_path / "run", overrides)
    (mixing / "0.png").unlink()
    with pytest.raises(DgsegError, match=r"the files in 'augment\.pixmix\.pictures' or .* differ"):
        train_tiny(source, tmp_path / "run", overrides)
