"""Running the parts of `gpu_check.py` as processes with timeouts, and recording their results."""

import json
import os
import signal
import subprocess
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import SkipTest

from dgseg.files import write_text

FAILURE_STATUSES = ("failed", "crashed", "timed out", "not run", "missed")
_CHECKS = "DGSEG_GPU_CHECKS"
"""The variable that names the file to which a part adds its checks, one a line."""
_STARTED = "DGSEG_GPU_STARTED"
_MESSAGE_LENGTH = 4000


def get_start_time() -> float:
    """The time at which this part's process was started."""
    return float(os.environ[_STARTED])


def record_check(name: str, status: str, **details: object) -> None:
    """Written at once, so that it outlives a crash."""
    with Path(os.environ[_CHECKS]).open("a") as file:
        print(json.dumps({"name": name, "status": status, **details}), file=file)


def record_measurement(name: str, value: float) -> None:
    record_check(name, "measured", value=_round_for_json(value))


def check_at_most(name: str, value: float, at_most: float) -> None:
    """The check fails if `value` exceeds `at_most` or is NaN."""
    status = "passed" if value <= at_most else "failed"
    record_check(name, status, value=_round_for_json(value), target=f"at most {at_most:g}")


def check_at_least(name: str, value: float, target: float | None, is_judged: bool) -> None:
    """Record a speed, with its `target` if it has one. Without `is_judged`, it cannot fail."""
    if target is None:
        record_measurement(name, value)
        return
    status = "measured" if not is_judged else "passed" if value >= target else "missed"
    record_check(name, status, value=_round_for_json(value), target=f"at least {target:g}")


def _round_for_json(value: float) -> float | str:
    """JSON has no NaN and no infinity."""
    return float(f"{value:.4g}") if abs(value) < float("inf") else str(value)


@contextmanager
def record_errors(name: str) -> Iterator[None]:
    """An error or a `SkipTest` is recorded, and ends only the block."""
    print(f"Starting: {name}", flush=True)
    try:
        yield
    except SkipTest as reason:
        record_check(name, "skipped", message=str(reason))
    except Exception:
        record_check(name, "failed", message=traceback.format_exc()[-_MESSAGE_LENGTH:])


@contextmanager
def skip_if_not_installed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SkipTest(str(error)) from None


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    seconds: float
    """The timeout."""
    environment: Mapping[str, str] = field(default_factory=dict)


class _RunningPart:
    def __init__(self, part: Part, files: Path, deadline: float) -> None:
        self.name, self.start_time = part.name, time.monotonic()
        self.deadline = min(deadline, self.start_time + part.seconds)
        self.log, self.checks = files.with_suffix(".log"), files.with_suffix(".jsonl")
        self.checks.touch()
        environment = {
            **os.environ,
            **part.environment,
            _CHECKS: str(self.checks),
            _STARTED: str(time.time()),
        }
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                part.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                process_group=0,
            )

    def has_ended(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.deadline

    def finish(self) -> dict[str, Any]:
        """Kill it with its loader and compiler processes, and return its record."""
        if (code := self.process.poll()) is None:
            self.process.send_signal(signal.SIGUSR1)  # it prints its stack
            time.sleep(0.1)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a stuck driver can block it
            self.process.wait(2)
        checks = [json.loads(line) for line in self.checks.read_text().split("\n")[:-1]]
        status = "timed out" if code is None else "crashed" if code else _summarize_status(checks)
        record = {"status": status, "seconds": round(time.monotonic() - self.start_time, 1), "checks": checks}
        if status in FAILURE_STATUSES:
            record |= {"exit_code": code, "output": self.log.read_text(errors="replace")[-_MESSAGE_LENGTH:]}
        return record


def _summarize_status(checks: list[dict[str, Any]]) -> str:
    statuses = {check["status"] for check in checks}
    for status in FAILURE_STATUSES:
        if status in statuses:
            return status
    if statuses <= {"skipped"}:
        return "skipped"
    return "partly skipped" if "skipped" in statuses else "passed"


class Results:
    """The JSON file. It lists every part from the start, and is rewritten after each."""

    def __init__(self, out: Path, temporary_directory: Path, names: Sequence[str], **details: object) -> None:
        self.out, self.temporary_directory, self.facts, self.start_time = (
            out,
            temporary_directory,
            details,
            time.monotonic(),
        )
        self.parts: dict[str, dict[str, Any]] = {name: {"status": "not run", "checks": []} for name in names}
        self.write()

    def run(self, parts: Sequence[Part], jobs: int, until: float) -> None:
        """Start them in order, up to `jobs` at a time, and end all by `until` seconds from the start."""
        pending, running, deadline = list(parts), list[_RunningPart](), self.start_time + until
        try:
            while running or (pending and time.monotonic() < deadline):
                if pending and len(running) < jobs and time.monotonic() < deadline:
                    part = pending.pop(0)
                    running.append(
                        _RunningPart(part, self.temporary_directory / f"part-{part.name}", deadline)
                    )
                for job in [job for job in running if job.has_ended()]:
                    running.remove(job)
                    self._add(job)
                time.sleep(0.02)
        finally:
            for job in running:
                self._add(job)

    def _add(self, part: _RunningPart) -> None:
        self.parts[part.name] = record = part.finish()
        self.write()
        print(f"{part.name}: {record['status']} in {record['seconds']} s", flush=True)

    def write(self) -> None:
        seconds = round(time.monotonic() - self.start_time, 1)
        summary = Counter(part["status"] for part in self.parts.values())
        content = {**self.facts, "seconds": seconds, "summary": summary, "parts": self.parts}
        write_text(self.out, json.dumps(content, indent=1) + "\n")

    def problems(self) -> Iterator[str]:
        for name, part in self.parts.items():
            for check in (entry for entry in part["checks"] if entry["status"] in FAILURE_STATUSES):
                reason = check.get("message") or "{value}, and should be {target}".format_map(check)
                yield f"{name}, {check['name']}: {reason.strip().splitlines()[-1]}"
            if part["status"] in ("crashed", "timed out", "not run"):
                yield f"{name}: {part['status']}"
