"""The state that the labelling server keeps beside its project: retries, changes, refits and the training."""

import logging
import secrets
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.labelling.session import LabelSession
from dgseg.web.label_requests import AcceptEdit, PaintEdit, decode_region
from dgseg.web.redaction import describe_error
from dgseg.web.training_job import TrainingJob, TrainingStatus

TrainingCommandBuilder = Callable[[Path, int | None], Sequence[str]]
"""Maps a run directory and a step count to a command that trains, and reports through `JsonProgress`."""

_CACHED_PREDICTION_COUNT = 64


class ExpiredPredictionError(DgsegError):
    """The prediction that the user accepted is no longer cached."""


class LabelService:
    """Thread-safe. Every change to the project goes through it, so that all tabs learn of the change."""

    def __init__(self, project: LabelSession, build_training_command: TrainingCommandBuilder) -> None:
        self.project = project
        self.id = secrets.token_hex(8)
        self.refit_error: str | None = None
        self._build_training_command = build_training_command
        self._edit_lock, self._training_lock, self._lock = Lock(), Lock(), Lock()
        self._revision_by_edit_id: dict[str, int] = {}
        self._changed_image_ids: list[str] = []
        self._predictions: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._refit_executor = ThreadPoolExecutor(1, "dgseg-refit")
        self._last_refit: Future[None] | None = None
        self._training_job: TrainingJob | None = None
        project.prefetch()
        self.schedule_refit()

    def close(self) -> None:
        self.cancel_training()
        self._refit_executor.shutdown(wait=False, cancel_futures=True)

    def record_change(self, image_id: str) -> None:
        self._changed_image_ids.append(image_id)

    def get_changes(self, cursor: int | None) -> tuple[int, set[str]]:
        """The current cursor, and the images that have changed since `cursor`."""
        end = len(self._changed_image_ids)
        return end, set() if cursor is None else set(self._changed_image_ids[cursor:end])

    def get_class_name(self, class_index: int) -> str:
        classes = self.project.classes
        if not 0 <= class_index < len(classes):
            raise DgsegError(f"Expected a class index below {len(classes)}, got {class_index}.")
        return classes[class_index]

    def apply_edit(self, image_id: str, edit: PaintEdit | AcceptEdit) -> int:
        """Store `edit`, unless it is stored already, and return the image's revision after it."""
        with self._edit_lock:
            if edit.id not in self._revision_by_edit_id:
                self._revision_by_edit_id[edit.id] = self._store_edit(image_id, edit)
                self.finish_edit(image_id)
            return self._revision_by_edit_id[edit.id]

    def _store_edit(self, image_id: str, edit: PaintEdit | AcceptEdit) -> int:
        height, width = self.project.read_image(image_id).shape[:2]
        if isinstance(edit, AcceptEdit):
            if not (compressed := self._predictions.get((image_id, edit.prediction_id))):
                raise ExpiredPredictionError(
                    "That prediction has expired. Review and accept the current one."
                )
            prediction = np.frombuffer(zlib.decompress(compressed), np.uint8).reshape(height, width)
            return self.project.accept_prediction(image_id, prediction=prediction)
        region = decode_region(edit.region, height, width)
        if edit.class_index is None:
            return self.project.erase_labels(image_id, region)
        return self.project.assign_class(image_id, region, self.get_class_name(edit.class_index))

    def finish_edit(self, image_id: str) -> None:
        self.record_change(image_id)
        self.schedule_refit()

    def compute_prediction(self, image_id: str) -> tuple[str, bytes] | None:
        """The identifier and zlib-compressed pixels of the image's prediction, if there is one yet."""
        mask = self.project.predict_mask(image_id, wait=False, with_labels=False)
        if mask.min() == IGNORE_INDEX:
            return None
        prediction_id, compressed = secrets.token_hex(8), compress_mask(mask)
        with self._lock:
            self._predictions[image_id, prediction_id] = compressed
            if len(self._predictions) > _CACHED_PREDICTION_COUNT:
                self._predictions.popitem(last=False)
        return prediction_id, compressed

    @property
    def is_refitting(self) -> bool:
        return self._last_refit is not None and not self._last_refit.done()

    def schedule_refit(self) -> None:
        """At most one refit runs and one waits."""
        with self._lock:
            previous_refit, self._last_refit = (
                self._last_refit,
                self._refit_executor.submit(self._refit_model),
            )
            if previous_refit:
                previous_refit.cancel()

    def _refit_model(self) -> None:
        try:
            self.project.update_model()
            self.refit_error = None
        except Exception as error:  # labelling goes on without the quick model, and the page shows why
            self.refit_error = describe_error(error)
            if not isinstance(error, DgsegError):
                logging.getLogger("dgseg").exception("Refitting the quick model failed.")

    @property
    def training_status(self) -> TrainingStatus:
        return self._training_job.status if self._training_job else TrainingStatus()

    def start_training(self, steps: int | None) -> None:
        """Do nothing if a training is running."""
        with self._training_lock:
            if self.training_status.state != "running":
                run_directory = self.project.get_next_run_directory()
                run_directory.mkdir(parents=True)  # reserves it against another server on this project
                self.project.pause_prefetch()
                command = self._build_training_command(run_directory, steps)
                self._training_job = TrainingJob(
                    command, run_directory, partial(self._use_model, run_directory)
                )

    def cancel_training(self) -> None:
        if self._training_job:
            self._training_job.cancel()

    def _use_model(self, run_directory: Path) -> None:
        self.project.use_model(run_directory)
        self.project.prefetch()
        self.schedule_refit()


def compress_mask(mask: NDArray[np.uint8]) -> bytes:
    """For `Content-Encoding: deflate`, which the browser decodes."""
    return zlib.compress(np.ascontiguousarray(mask).data, 1)
