"""Progress on standard error."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.table import Column

from dgseg import launch
from dgseg.messages import get_cli_text
from dgseg.progress import AdvanceCallback, Progress
from dgseg.signals import raise_on_signals

_LOG_INTERVAL_SECONDS = 30


class _SafeStderr:
    """A wrapper of stderr that discards output once its pipe or terminal is closed, instead of raising."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def create_console(stderr: bool = False) -> Console:
    """Create a console that prints text literally, so that file and class names are not parsed as markup."""
    file = cast(IO[str], _SafeStderr()) if stderr else None
    return Console(file=file, markup=False, emoji=False, highlight=False)


def _round_duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


class ConsoleProgress(Progress):
    """Shows a progress bar in a terminal, and otherwise logs a line every `_LOG_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self.console = create_console(stderr=True)
        self.console.quiet = not launch.is_global_rank_zero()
        self._shown_warnings: set[str] = set()
        self._is_brief = False

    def brief(self) -> Progress:
        progress = copy(self)
        progress._is_brief = True
        return progress

    def note(self, message: str) -> None:
        if not self._is_brief:
            self.console.print(get_cli_text(message), soft_wrap=True)

    def warn(self, message: str) -> None:
        if message not in self._shown_warnings:
            self._shown_warnings.add(message)
            self.console.print(f"Note: {get_cli_text(message)}", soft_wrap=True)

    def alert(self, message: str) -> None:
        console = create_console(stderr=True) if self.console.quiet else self.console
        console.print(get_cli_text(message), soft_wrap=True)

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[AdvanceCallback]:
        from rich import progress as bars  # imported lazily to keep --help fast

        start_time = last_log_time = time.monotonic()
        display = bars.Progress(
            bars.TextColumn("{task.description}", markup=False, table_column=Column(ratio=3, no_wrap=True)),
            bars.BarColumn(None, table_column=Column(ratio=1)),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[status]}", markup=False),
            bars.TimeRemainingColumn(),
            console=self.console,
            transient=True,
            expand=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not self.console.is_terminal,
        )
        bar = display.add_task(title, total=total, completed=done, status="")
        state = display.tasks[0]

        def advance(status: str) -> None:
            nonlocal last_log_time
            display.update(bar, advance=1, status=status)
            if display.disable and (now := time.monotonic()) - last_log_time >= _LOG_INTERVAL_SECONDS:
                last_log_time = now
                remaining = (now - start_time) / (state.completed - done) * max(total - state.completed, 0)
                parts = [f"{state.completed:.0f}/{total}", status, f"{_round_duration(remaining)} left"]
                self.console.print(f"{title}: {', '.join(filter(None, parts))}", soft_wrap=True)

        with display:
            yield advance
        self.note(f"{title}: done in {_round_duration(time.monotonic() - start_time)}")


@contextmanager
def open_resumable_progress(
    output_directory: Path, overwritten_run: Path | None = None
) -> Iterator[ConsoleProgress]:
    """Yield the progress of a resumable command. A termination signal raises, and prints how to resume.

    Args:
        overwritten_run: the run directory that --overwrite replaces. Once its `run.json` has been rewritten,
            repeating that option would discard the new checkpoints.
    """

    def get_modification_time() -> int | None:
        if overwritten_run and (path := overwritten_run / "run.json").exists():
            return path.stat().st_mtime_ns
        return None

    progress, initial_time = ConsoleProgress(), get_modification_time()
    try:
        with raise_on_signals():
            yield progress
    except (KeyboardInterrupt, SystemExit):
        qualifier = "" if get_modification_time() in (None, initial_time) else "without --overwrite "
        progress.note(f"Stopped. Run the same command again {qualifier}to resume {output_directory}.")
        raise
