"""Experiment trackers, on local stores, read back with each library's own reader."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import TINY_CNN_OVERRIDES, run_before_step, run_cli, to_set_options, write_file

import dgseg
from dgseg import processes
from dgseg.optional import import_optional
from dgseg.runs import tracking
from dgseg.runs.directory import RunDirectory
from dgseg.training.curves import read_curves
from dgseg.training.loop import TrainingLog

pytestmark = pytest.mark.slow

OVERRIDES = TINY_CNN_OVERRIDES | {"checkpoint_every": 1}
MOCK_WANDB = """
import os, time

def fail():
    raise ConnectionError("mock failure")

class Run:
    id = "mock"
    def define_metric(self, *_, **__): pass
    def log(self, _): {log}
    def finish(self, exit_code): {finish}

def init(**_):
    {init}
    return Run()

Settings = dict
"""


@pytest.fixture(autouse=True)
def server_socket(tmp_path, monkeypatch):
    """Stands for W&B's server and for any proxied host. A connection to it fails the test."""
    monkeypatch.chdir(tmp_path)
    for status in tracking._FINISH_TIMEOUT_SECONDS:
        monkeypatch.setitem(tracking._FINISH_TIMEOUT_SECONDS, status, 600)
    with socket.create_server(("127.0.0.1", 0)) as listener, mock.patch.dict(os.environ):
        for name in list(os.environ):
            if name.upper().startswith(("MLFLOW_", "WANDB_", "NO_PROXY", "HTTP_PROXY", "HTTPS_PROXY")):
                del os.environ[name]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        os.environ |= dict.fromkeys(("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"), url)
        os.environ |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
        os.environ["WANDB_MODE"] = "offline"
        yield
        assert select.select([listener], [], [], 0)[0] == []


def train(source, tracker, changes=None, **options):
    options = {"steps": 3, "precision": "fp32", "set": OVERRIDES | (changes or {})} | options
    return dgseg.train("realtime", source, "run", tracker=tracker, **options)


def train_with_interruption(source, target, tracker, monkeypatch):
    """Return the result, and TensorBoard's steps and losses."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        run_before_step(patch, 1, lambda: 1 / 0)
        train(source, tracker)
    (result,) = train(source, tracker, {"dev_every": 7}, eval=target)["results"]
    return result, *read_curves(RunDirectory(Path("run")).get_log_directory(0))["loss/total"]


@pytest.mark.filterwarnings("error:.*Logging to")
def test_mlflow_run_is_resumed_and_has_settings_curves_and_scores(source, target, tmp_path, monkeypatch):
    target = shutil.copytree(target, "night (rain)")
    result, steps, losses = train_with_interruption(source, target, "mlflow", monkeypatch)
    client = import_optional("mlflow", "mlflow").MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("dgseg").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["encoder.name"], run.data.params["steps"]) == ("test_resnet", "3")
    history = client.get_metric_history(run.info.run_id, "loss/total")
    assert [point.step for point in history] == steps == [1, 2, 3]
    assert [point.value for point in history] == pytest.approx(losses)
    assert run.data.metrics["mIoU/night _rain_"] == result["miou"]
    assert run.data.metrics["class IoU/night _rain_/box"] == result["iou"]["box"]
    assert get_id_path("mlflow") in RunDirectory(Path("run")).list_files()  # `overwrite` deletes it


def get_id_path(name):
    return RunDirectory(Path("run")).get_tracker_id_path(name, None)


@pytest.mark.filterwarnings("error:.*Logging to")
def test_wandb_run_is_resumed_and_has_settings_curves_and_scores(source, target, monkeypatch):
    result, steps, losses = train_with_interruption(source, target, "wandb", monkeypatch)
    files = sorted(Path("run/logs/wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{get_id_path('wandb').read_text()}.wandb"] * 2

    records, environment = [], os.environ | {"WANDB_ERROR_REPORTING": "false"}
    for file in files:
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        records += map(json.loads, subprocess.check_output(command, env=environment).splitlines())

    def find_records(record_type):
        return [record[record_type] for record in records if record["type"] == record_type]

    assert [run["config"]["update"]["encoder.name"] for run in find_records("run")] == ["test_resnet"] * 2
    assert [row["item"]["step"] for row in find_records("history")] == steps == [1, 2, 3]
    assert [row["item"]["loss/total"] for row in find_records("history")] == pytest.approx(losses)
    assert result["miou"] in [summary["update"].get(f"mIoU/{target}") for summary in find_records("summary")]
    assert [record.get("exit_code", 0) for record in find_records("exit")] == [1, 0]
    assert find_records("stats") == find_records("environment") == []


@pytest.mark.parametrize(
    ("method", "statement", "reason"),
    [
        ("init", "fail()", "ConnectionError: mock failure"),
        ("log", "fail()", "ConnectionError: mock failure"),
        ("log", "os._exit(3)", "exited with status 3"),
        ("init", "time.sleep(600)", "did not finish within 0 s"),
        ("finish", "fail()", "ConnectionError: mock failure"),
    ],
)
def test_tracker_failure_gives_one_warning_and_a_model(
    method, statement, reason, source, tmp_path, monkeypatch
):
    statements = dict.fromkeys(("init", "log", "finish"), "pass") | {method: statement}
    write_file(tmp_path / "site/wandb.py", MOCK_WANDB.format(**statements))
    monkeypatch.syspath_prepend(tmp_path / "site")
    if "sleep" in statement:
        monkeypatch.setitem(tracking._FINISH_TIMEOUT_SECONDS, "FINISHED", 0)

    def fill_pipe(log):
        log.metrics.update({f"metric {index}": 0.0 for index in range(10_000)})

    monkeypatch.setattr("dgseg.runs.training.TensorBoardWriter", lambda _directory: fill_pipe)
    with pytest.warns(dgseg.DgsegWarning, match=f"Logging to wandb failed.*{reason}") as caught:
        train(source, "wandb", steps=2)
    assert sum("wandb" in str(warning.message) for warning in caught) == 1
    assert dgseg.load("run").classes


def test_missing_tracker_library_is_rejected_before_training(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    command = ["train", "realtime", "--source", source, "--out", "run", *to_set_options({"steps": 1})]
    assert 'pip install "dgseg[mlflow]"' in run_cli(*command, "--tracker", "mlflow")
    assert "--tracker to be mlflow or wandb, got 'comet'" in run_cli(*command, "--tracker", "comet")
    assert not Path("run").exists()


def test_tracker_names_members_and_starts_only_on_rank_zero(tmp_path, monkeypatch):
    run = RunDirectory(tmp_path / "revt")
    plan = mock.Mock(recipe=dgseg.Recipe.named("revt-b2"), **{"data.sources": []})
    monkeypatch.setattr(tracking, "_Worker", worker_type := mock.Mock())
    with tracking.open_tracker("wandb", run, plan, 2) as tracker:
        tracker(TrainingLog(2, 10, 30, {"loss/total": 0.5}))
    start, curves = (call.args for call in worker_type.return_value.send.call_args_list)
    assert start[1:3] == ("revt/member 2", str(tmp_path / "revt/logs/member-2/wandb.run-id"))
    assert curves == ("log_curves", {"loss/total/member 2": 0.5}, 10)
    monkeypatch.setattr(processes, "is_main_process", lambda: False)
    with tracking.open_tracker("wandb", run, plan, 2):
        assert worker_type.call_count == 1
