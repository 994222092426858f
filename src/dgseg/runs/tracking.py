"""Logging a run's settings, curves and scores to an experiment tracker.

The tracker's library runs in a child process, so it cannot block, crash or reconfigure the training process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dgseg import processes
from dgseg.errors import DgsegError, escape_non_utf8
from dgseg.evaluation.records import EvalResults, get_foreground_scores
from dgseg.messages import format_option
from dgseg.optional import check_installed
from dgseg.progress import Progress
from dgseg.runs.directory import RunDirectory
from dgseg.runs.tracking_worker import BACKENDS, RunStatus
from dgseg.settings import flatten_table
from dgseg.training.loop import TrainingLog
from dgseg.training.plan import TrainingPlan

_FINISH_TIMEOUT_SECONDS: dict[RunStatus, float] = {"FINISHED": 60, "FAILED": 60, "KILLED": 10}


def validate_tracker(name: str | None) -> None:
    if name is None:
        return
    if name not in BACKENDS:
        raise DgsegError(
            "Expected ", format_option("tracker"), f" to be {' or '.join(BACKENDS)}, got {name!r}."
        )
    check_installed(name, name)


class _Worker:
    """A `tracking_worker` process. Only `finish` blocks, and a failure of the process is a warning."""

    def __init__(self, name: str, progress: Progress) -> None:
        self._name, self._progress, self._has_warned = name, progress, False
        with ExitStack() as resources:
            directory = resources.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            self._errors_path = Path(directory) / "errors.txt"
            with self._errors_path.open("wb") as errors_file:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "dgseg.runs.tracking_worker", name],
                    stdin=subprocess.PIPE,
                    stdout=errors_file,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"},
                    start_new_session=True,  # Ctrl-C must not reach the library's own child processes
                )
            self._resources = resources.pop_all()
        self._writer = ThreadPoolExecutor(1, "dgseg-tracker")

    def send(self, method: str, *arguments: object) -> None:
        self._writer.submit(self._write_line, json.dumps([method, *arguments]))
        self._report_failure()

    def _write_line(self, line: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()

    def finish(self, status: RunStatus) -> None:
        timeout = _FINISH_TIMEOUT_SECONDS[status]
        try:
            self.send("finish", status)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            self._report_failure()
            if self._process.returncode is None:
                self._warn(f"It did not finish within {timeout} s.")
        finally:
            self._process.kill()
            self._writer.shutdown(cancel_futures=True)
            with self._resources, suppress(OSError), self._process:  # closes the pipe, which may be broken
                pass

    def _report_failure(self) -> None:
        exit_status = self._process.poll()
        with suppress(OSError), self._errors_path.open(encoding="utf-8", errors="replace") as errors_file:
            if error := errors_file.readline().strip():
                self._warn(error)
        if exit_status:
            self._warn(f"Its process exited with status {exit_status}.")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._progress.alert(_describe_failure(self._name, reason))


def _describe_failure(name: str, reason: object) -> str:
    return f"Logging to {name} failed, so its run is incomplete. The training is not affected. {reason}"


class Tracker:
    """A training callback, like `TensorBoardWriter`, that also logs the scores. `worker` may be None."""

    def __init__(self, worker: _Worker | None, plan: TrainingPlan) -> None:
        self._worker, self._recipe = worker, plan.recipe

    def __call__(self, log: TrainingLog) -> None:
        suffix = f"/member {log.member}" if self._recipe.member_count > 1 else ""
        self._send("log_curves", {name + suffix: value for name, value in log.metrics.items()}, log.step)

    def log_scores(self, scores: EvalResults, final_model_name: str) -> None:
        metrics: dict[str, float | None] = {}
        for result in scores["results"]:
            dataset, model = result["dataset"], result["model"]
            is_final = model == final_model_name
            for metric, value in ({"mIoU": result["miou"]} | get_foreground_scores(result)).items():
                metrics[f"{metric}/{dataset}" if is_final else f"{metric}/{dataset}/{model}"] = value
            if is_final:
                metrics |= {f"class IoU/{dataset}/{name}": value for name, value in result["iou"].items()}
        self._send("log_scores", metrics, 0)

    def _send(self, method: str, metrics: Mapping[str, float | None], step: int) -> None:
        values = {escape_non_utf8(name): value for name, value in metrics.items() if value is not None}
        if self._worker and values:
            self._worker.send(method, values, step)


@contextmanager
def open_tracker(
    name: str | None, run: RunDirectory, plan: TrainingPlan, member: int | None
) -> Iterator[Tracker]:
    """Start or continue the tracker's run. A job that trains only `member` has a run of its own."""
    worker = None
    if name and processes.is_main_process():
        try:
            worker = _Worker(name, plan.progress)
        except OSError as error:
            plan.progress.alert(_describe_failure(name, error))
    if not (name and worker):
        yield Tracker(None, plan)
        return
    status: RunStatus = "KILLED"
    try:
        member = member if plan.recipe.member_count > 1 else None
        title = run.root.resolve().name + ("" if member is None else f"/member {member}")
        settings = dict(flatten_table(plan.recipe.model_dump(mode="json")))
        settings["sources"] = [escape_non_utf8(source.stats.dataset.name) for source in plan.data.sources]
        worker.send("start", escape_non_utf8(title), str(run.get_tracker_id_path(name, member)), settings)
        yield Tracker(worker, plan)
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        worker.finish(status)
