"""Running a training in a subprocess, which reports its progress as JSON lines on standard output."""

import json
import os
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Thread
from typing import Literal

from dgseg.errors import DgsegError
from dgseg.messages import get_cli_text
from dgseg.progress import AdvanceCallback, Progress
from dgseg.web.redaction import describe_error, redact_paths

_EVENT_PREFIX = "dgseg-progress "
_TERMINATE_TIMEOUT_SECONDS = 10


class JsonProgress(Progress):
    """The subprocess's end of the protocol."""

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[AdvanceCallback]:
        start_time, completed = time.monotonic(), done

        def advance(_status: str) -> None:
            nonlocal completed
            completed += 1
            remaining_seconds = (time.monotonic() - start_time) / (completed - done) * (total - completed)
            _print_event(task=title, completed=completed, total=total, remaining_seconds=remaining_seconds)

        _print_event(task=title, completed=completed, total=total, remaining_seconds=None)
        yield advance

    def warn(self, message: str) -> None:
        _print_event(warning=get_cli_text(message))


def _print_event(**fields: object) -> None:
    print(_EVENT_PREFIX + json.dumps(fields), flush=True)


def terminate_with_parent() -> None:
    """Raise SIGTERM in this process when its standard input closes, as it does when the server is killed."""

    def wait_for_end_of_input() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    Thread(target=wait_for_end_of_input, daemon=True).start()


@dataclass(frozen=True)
class TrainingStatus:
    state: Literal["idle", "running", "cancelled", "failed", "finished"] = "idle"
    task: str = ""
    completed: int = 0
    total: int = 0
    remaining_seconds: float | None = None
    warnings: tuple[str, ...] = ()
    error: str | None = None


class TrainingJob:
    """Starts `command`, which trains into the new `run_directory`, and calls `on_success` when it succeeds.

    A run that ends without a model is deleted.
    """

    def __init__(self, command: Sequence[str], run_directory: Path, on_success: Callable[[], None]) -> None:
        self.status = TrainingStatus("running")
        self._run_directory, self._on_success = run_directory, on_success
        self._is_cancelled = False
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches only the server, which then cancels the job
        )
        self._monitor = Thread(target=self._monitor_process, name="dgseg-training", daemon=True)
        self._monitor.start()

    def cancel(self) -> None:
        """Return when the process has exited."""
        self._is_cancelled = True
        self._process.terminate()
        try:
            self._process.wait(_TERMINATE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._monitor.join()

    def _monitor_process(self) -> None:
        output_tail: deque[str] = deque(maxlen=8)
        with self._process as process:
            for line in process.stdout or ():
                if line.startswith(_EVENT_PREFIX):
                    self._record_event(line.removeprefix(_EVENT_PREFIX))
                else:
                    output_tail.append(line)
            exit_status = process.wait()  # before standard input is closed
        if exit_status == 0:
            try:
                self._on_success()
                self.status = replace(self.status, state="finished")
            except (DgsegError, OSError) as error:
                self.status = replace(self.status, state="failed", error=describe_error(error))
            return
        if not any(self._run_directory.glob("*.safetensors")):
            shutil.rmtree(self._run_directory, ignore_errors=True)
        if self._is_cancelled:
            self.status = TrainingStatus("cancelled")
        else:
            self.status = replace(self.status, state="failed", error=_describe_exit(exit_status, output_tail))

    def _record_event(self, event_json: str) -> None:
        event, _ = json.JSONDecoder().raw_decode(event_json)
        if "warning" in event:
            event = {"warnings": (*self.status.warnings, redact_paths(event["warning"]))}
        else:
            event["task"] = redact_paths(event["task"])
        self.status = replace(self.status, **event)


def _describe_exit(exit_status: int, output_tail: Sequence[str]) -> str:
    if exit_status < 0:
        return f"The training process was killed by signal {-exit_status}. Check the free memory."
    _, prefix, message = "".join(("\n", *output_tail)).rpartition("\nError: ")
    if not prefix:
        last_line = output_tail[-1] if output_tail else ""
        message = f"The training process exited with status {exit_status}. {last_line}"
    return redact_paths(message.strip())
