"""An output directory that concurrent processes may share, and that survives a kill at any moment.

A process writes each input's files to a staging directory, and one rename marks them as complete. The next
holder of the directory lock moves complete files to their final paths, and appends their rows to journals.
Those are merged into the summary and the measurements whenever a process starts or ends.
"""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dgseg.errors import DgsegError, format_list
from dgseg.files import check_overwrite, parse_json, remove_partial_files
from dgseg.media.inputs import InputFile
from dgseg.media.signature import has_predict_signature
from dgseg.messages import format_command, format_option
from dgseg.outputs.formats import (
    MASKS,
    MEASUREMENTS,
    OUTPUT_FORMATS,
    OutputFormat,
    OutputWriter,
    get_written_formats,
)
from dgseg.outputs.measurement_table import (
    MEASUREMENTS_FILENAME,
    is_measurement_file,
    merge_measurements,
    read_measurements,
)
from dgseg.outputs.naming import PredictJob, plan_jobs
from dgseg.outputs.provenance import check_same_origin
from dgseg.outputs.summary import (
    SUMMARY_FILENAME,
    SummaryRow,
    is_summary_file,
    read_summary,
    remove_frame_index,
    write_summary,
)
from dgseg.progress import Progress
from dgseg.signals import defer_signals

_POLL_SECONDS = 0.005


def _iter_journal(path: Path) -> Iterator[Any]:
    for line in path.read_text().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a truncated line is followed by its complete repetition
            yield parse_json(line)


class OutputDirectory:
    def __init__(self, root: Path, writers: Sequence[OutputWriter]) -> None:
        self.root, self.writers = root, writers
        self._summary_path, self._work_directory = root / SUMMARY_FILENAME, root / ".predicting"
        self._journal_path = self._work_directory / "journal"
        self._measurements_path = root / MEASUREMENTS_FILENAME
        self._measurements_journal_path = self._work_directory / "measurements"
        self._commit_directory = self._work_directory / "whole"
        self._process_directory = self._work_directory / f"job-{uuid.uuid4().hex}"
        self._file_lock, self._thread_lock = FileLock(root / ".lock-predict"), threading.Lock()
        self._liveness_lock = FileLock(self._process_directory / "lock")
        """Held while the reservations are active. The OS releases it if the process is killed."""

    @contextmanager
    def reserve_outputs(
        self, inputs: Sequence[InputFile], origin: SummaryRow, overwrite: bool, progress: Progress
    ) -> Iterator[list[PredictJob]]:
        """Reserve output names for `inputs`. However the block ends, the summary then matches the masks."""
        check_overwrite([self._summary_path], is_summary_file, format_command("predict"), overwrite)
        if any(writer.format == MEASUREMENTS for writer in self.writers):
            check_overwrite(
                [self._measurements_path], is_measurement_file, format_command("predict"), overwrite
            )
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            with self._lock_directory():
                active_reservations = self._collect_active_reservations()
                earlier_rows = [*self._update_summary(), *active_reservations]
                jobs = plan_jobs(inputs, self.root, earlier_rows, progress)
                self._check_output_conflicts(jobs, overwrite)
                if not overwrite:
                    check_same_origin(self.root, jobs, earlier_rows, origin, self.writers)
                self._process_directory.mkdir(parents=True)
                reservations = [
                    origin._replace(
                        file=job.display_name,
                        output=job.output_name.primary_path,
                        input_id=job.input_file.path_digest,
                    )
                    for job in jobs
                ]
                (self._process_directory / "claims").write_text(json.dumps(reservations))
                self._liveness_lock.acquire()
            yield jobs
        finally:
            with defer_signals():
                self._liveness_lock.release()
                model_digests = {row.model_digest for row in self._release_reservations()}
        if len(model_digests) > 1:
            progress.warn(
                f"{self._summary_path} has rows of {len(model_digests)} models, whose trust values are not "
                "comparable."
            )

    @contextmanager
    def stage_outputs(self, job: PredictJob) -> Iterator[tuple[Path, list[SummaryRow]]]:
        """Yield a staging directory and a list for summary rows. Both are committed if the block succeeds."""
        staging_directory, rows = self._process_directory / uuid.uuid4().hex, list[SummaryRow]()
        try:
            yield staging_directory, rows
            if rows:
                with self._lock_directory():
                    # Earlier files in any format are outdated. A video's frame masks stay unless they are
                    # written again, since they have separate rows.
                    writes_masks = MASKS in get_written_formats(self.writers, job.input_file.is_video)
                    formats = [format for format in OUTPUT_FORMATS if writes_masks or format != MASKS]
                    existing_paths = self._find_existing_paths(job, formats)
                    outdated_paths = [
                        path for path in existing_paths if not (staging_directory / path).exists()
                    ]
                    (staging_directory / "record").write_text(json.dumps([outdated_paths, rows]))
                    staging_directory.rename(self._commit_directory)
                    self._commit_staged_outputs()
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        with self._thread_lock, self._file_lock.acquire(poll_interval=_POLL_SECONDS):
            if self._commit_directory.exists():
                self._commit_staged_outputs()
            yield

    def _commit_staged_outputs(self) -> None:
        """Move the complete files to their final paths. This is idempotent, so it may be interrupted."""
        if (record_path := self._commit_directory / "record").exists():
            outdated_paths, rows = parse_json(record_path.read_text())
            try:
                for path in outdated_paths:
                    if has_predict_signature(self.root / path):
                        (self.root / path).unlink()
                for format in OUTPUT_FORMATS:
                    for directory, _, names in os.walk(self._commit_directory / format.subdirectory):
                        target = self.root / Path(directory).relative_to(self._commit_directory)
                        target.mkdir(parents=True, exist_ok=True)
                        for name in names:
                            shutil.move(Path(directory, name), target / name)
            except OSError:  # discard the commit, which would fail in every later process too
                shutil.rmtree(self._commit_directory)
                raise
            measurements = read_measurements(self._commit_directory / MEASUREMENTS_FILENAME)
            with self._measurements_journal_path.open("a") as journal:
                journal.write("\n" + json.dumps([SummaryRow(*rows[0]).file, measurements]))
            with self._journal_path.open("a") as journal:
                journal.write("\n" + json.dumps(rows))
            record_path.unlink()  # first, so that a repetition never sees a partly deleted directory
        shutil.rmtree(self._commit_directory)

    def _update_summary(self) -> list[SummaryRow]:
        """Merge the journal into the summary, and return a row for each existing mask and video."""
        rows = read_summary(self._summary_path)
        rows += [SummaryRow(*row) for entry in _iter_journal(self._journal_path) for row in entry]
        rows = [
            row for row in {row.output: row for row in rows}.values() if (self.root / row.output).exists()
        ]
        if self._measurements_journal_path.exists():
            remove_partial_files(self._measurements_path)
            rows_by_input = {
                remove_frame_index(name): entry
                for name, entry in _iter_journal(self._measurements_journal_path)
            }
            merge_measurements(self._measurements_path, rows_by_input, {row.file for row in rows})
            self._measurements_journal_path.unlink()
        if self._journal_path.exists():
            remove_partial_files(self._summary_path)
            write_summary(self._summary_path, rows)
            self._journal_path.unlink()
        return rows

    def _collect_active_reservations(self) -> list[SummaryRow]:
        """Return the reservations of running processes, and delete the leftovers of terminated ones."""
        reservations = []
        for directory in self._work_directory.glob("job-*"):
            lock = FileLock(directory / "lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                reservations += [SummaryRow(*row) for row in parse_json((directory / "claims").read_text())]
            else:
                lock.release()
                shutil.rmtree(directory, ignore_errors=True)
        return reservations

    def _release_reservations(self) -> list[SummaryRow]:
        with self._lock_directory():
            self._collect_active_reservations()
            rows = self._update_summary()
            with suppress(OSError):  # it is not empty while other processes run
                self._work_directory.rmdir()
            with suppress(OSError):  # Windows cannot delete an open file; elsewhere, waiters recreate it
                Path(self._file_lock.lock_file).unlink()
        return rows

    def _find_existing_paths(self, job: PredictJob, formats: Iterable[OutputFormat]) -> list[str]:
        return [path for format in formats for path in job.output_name.find_existing_paths(self.root, format)]

    def _check_output_conflicts(self, jobs: Sequence[PredictJob], overwrite: bool) -> None:
        existing_paths = [
            self.root / path
            for job in jobs
            for path in self._find_existing_paths(
                job, get_written_formats(self.writers, job.input_file.is_video)
            )
        ]
        input_paths = {os.path.realpath(job.input_file.path) for job in jobs} if existing_paths else set()
        if overwritten_inputs := [path for path in existing_paths if os.path.realpath(path) in input_paths]:
            raise DgsegError(
                f"The output would replace the input {format_list(overwritten_inputs, 3)}. Choose another ",
                format_option("out"),
                ".",
            )
        check_overwrite(existing_paths, has_predict_signature, format_command("predict"), overwrite)
