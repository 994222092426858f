"""Writing and reading training curves as TensorBoard event files.

`SummaryWriter` is not used: its background thread ends the run with a traceback when the disk is full.
"""

import io
import shutil
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dgseg import processes
from dgseg.errors import escape_non_utf8
from dgseg.training.loop import TrainingLog


class TensorBoardWriter:
    """A callback that appends a member's metrics to an event file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"events.out.tfevents.{time.time_ns()}.dgseg"
        self._has_started = False
        self._append_event(Event(file_version="brain.Event:2"))

    def __call__(self, log: TrainingLog) -> None:
        if not self._has_started:  # TensorBoard then drops what an earlier attempt logged from this step on
            self._append_event(Event(step=log.step, session_log=SessionLog(status=SessionLog.START)))
            self._has_started = True
        values = [
            Summary.Value(tag=escape_non_utf8(name), simple_value=value)
            for name, value in log.metrics.items()
        ]
        self._append_event(Event(step=log.step, summary=Summary(value=values)))

    def _append_event(self, event: Event) -> None:
        if not processes.is_main_process():
            return
        records = io.BytesIO()
        event.wall_time = time.time()
        RecordWriter(records).write(event.SerializeToString())
        with suppress(OSError):  # a logging failure must not stop the training
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(records.getvalue())


def read_curves(directory: Path) -> dict[str, tuple[list[float], list[float]]]:
    """Map the scalar tags in `directory` to their steps and values, as TensorBoard shows them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not directory.is_dir():
        return {}
    with TemporaryDirectory() as temporary_directory:  # TensorBoard opens only UTF-8 paths
        log = EventAccumulator(
            shutil.copytree(directory, f"{temporary_directory}/logs"), {"scalars": 0}
        ).Reload()
    events_by_tag = {tag: log.Scalars(tag) for tag in log.Tags()["scalars"]}
    return {
        tag: ([event.step for event in events], [event.value for event in events])
        for tag, events in events_by_tag.items()
        if events
    }
