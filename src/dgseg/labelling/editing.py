"""Edits of an image's labels, with conflict detection, undo and redo."""

from collections import OrderedDict
from dataclasses import dataclass, field, replace

import numpy as np

from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.labelling.image_source import ImageSource
from dgseg.labelling.label_file import LabelFile, decode_label_file, encode_prediction
from dgseg.labelling.records import BoolMask, CorruptImageError, RevisionConflictError
from dgseg.labelling.store import LabelStore
from dgseg.media.images import Pixels

_MAX_HISTORY_BYTES = 256 * 2**20


@dataclass
class _History:
    """Each state is the content of a label file, or empty for an image without labels."""

    revision: int
    undo_states: list[bytes] = field(default_factory=list)
    redo_states: list[bytes] = field(default_factory=list)

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.undo_states + self.redo_states))


class LabelEditor:
    """Each edit takes the `revision` that the caller last saw, or None, and returns the new one."""

    def __init__(self, store: LabelStore, images: ImageSource) -> None:
        self._store, self._images = store, images
        self._histories: OrderedDict[str, _History] = OrderedDict()

    def read_labels(self, image_id: str) -> LabelFile:
        size = self._images.get_size(image_id)
        labels = self._store.read_labels(image_id)
        if labels and labels.mask.shape != size:
            raise CorruptImageError(
                f"{self._store.get_label_path(image_id)} has the shape {labels.mask.shape}, but its image "
                f"has {size}. Restore or delete it."
            )
        return labels or _build_empty_labels(size)

    def paint(
        self, image_id: str, region: BoolMask, index: int, revision: int | None, shown: Pixels | None
    ) -> int:
        """Set `region` to the class `index`, or to undecided. `shown` is the prediction on the screen."""
        region = self._validate_shape(image_id, "region", np.asarray(region))
        if region.dtype != bool:
            raise DgsegError(f"'region' must be a boolean array, got {region.dtype}. Pass 'region > 0'.")
        with self._store.lock():
            labels = self._read_current(image_id, revision)
            mask = labels.mask.copy()
            mask[region] = index
            return self._commit(image_id, labels, mask, labels.is_accepted & ~region, shown)

    def accept(self, image_id: str, prediction: Pixels, revision: int | None) -> int:
        """Fill the undecided pixels from the H×W `prediction`."""
        prediction = self._validate_shape(image_id, "prediction", np.asarray(prediction))
        is_predicted = prediction != IGNORE_INDEX
        class_count = len(self._store.classes)
        is_valid = prediction.dtype.kind in "iu" and prediction.min() >= 0
        if not is_valid or prediction.max(initial=0, where=is_predicted) >= max(class_count, 1):
            raise DgsegError(f"'prediction' must hold class indices below {class_count}, or {IGNORE_INDEX}.")
        prediction = prediction.astype(np.uint8, copy=False)
        with self._store.lock():
            labels = self._read_current(image_id, revision)
            is_filled = is_predicted & (labels.mask == IGNORE_INDEX)
            mask = np.where(is_filled, prediction, labels.mask)
            return self._commit(image_id, labels, mask, labels.is_accepted | is_filled, prediction)

    def restore(self, image_id: str, revision: int | None, is_undo: bool) -> int:
        """Undo or redo one edit."""
        with self._store.lock():
            labels = self._read_current(image_id, revision)
            history = self._get_history(image_id, labels.revision)
            stacks = history.undo_states, history.redo_states
            source, destination = stacks if is_undo else stacks[::-1]
            if source:
                restored = (
                    decode_label_file(source[-1]) if source[-1] else _build_empty_labels(labels.mask.shape)
                )
                destination.append(
                    self._write(image_id, replace(restored, revision=labels.revision), history)
                )
                source.pop()
            return history.revision

    def get_history_depth(self, image_id: str) -> tuple[int, int]:
        with self._store.lock():
            labels = self._store.read_labels(image_id)
            history = self._get_history(image_id, labels.revision if labels else 0)
            return len(history.undo_states), len(history.redo_states)

    def _validate_shape[ArrayT: np.ndarray](self, image_id: str, name: str, array: ArrayT) -> ArrayT:
        if array.shape != (size := self._images.get_size(image_id)):
            raise DgsegError(f"'{name}' has the shape {array.shape}, but the image {image_id} has {size}.")
        return array

    def _read_current(self, image_id: str, revision: int | None) -> LabelFile:
        labels = self.read_labels(image_id)
        if revision is not None and revision != labels.revision:
            error = RevisionConflictError(
                f"The labels of {image_id} were changed elsewhere: their revision is {labels.revision}, not "
                f"{revision}. Reload them, and repeat the edit."
            )
            error.revision = labels.revision
            raise error
        return labels

    def _get_history(self, image_id: str, revision: int) -> _History:
        """An edit by another process ends the history, since an undo would discard that edit."""
        if image_id not in self._histories or self._histories[image_id].revision != revision:
            self._histories[image_id] = _History(revision)
        self._histories.move_to_end(image_id)
        return self._histories[image_id]

    def _commit(
        self, image_id: str, labels: LabelFile, mask: Pixels, is_accepted: BoolMask, shown: Pixels | None
    ) -> int:
        if np.array_equal(mask, labels.mask) and np.array_equal(is_accepted, labels.is_accepted):
            return labels.revision
        edited = replace(labels, mask=mask, is_accepted=is_accepted)
        if not labels.revision and shown is not None and shown.min() != IGNORE_INDEX:
            edited = replace(edited, initial_prediction=encode_prediction(shown))
        history = self._get_history(image_id, labels.revision)
        history.undo_states.append(self._write(image_id, edited, history))
        history.redo_states.clear()
        excess = sum(other.byte_count for other in self._histories.values()) - _MAX_HISTORY_BYTES
        for oldest in self._histories.values():
            while excess > 0 and (states := oldest.redo_states or oldest.undo_states):
                excess -= len(states.pop(0))
        return history.revision

    def _write(self, image_id: str, labels: LabelFile, history: _History) -> bytes:
        """Store `labels`, and return the state that they replace."""
        path = self._store.get_label_path(image_id)
        previous = path.read_bytes() if path.exists() else b""
        history.revision = self._store.write_labels(image_id, labels, lambda: self._images.read(image_id))
        return previous


def _build_empty_labels(size: tuple[int, ...]) -> LabelFile:
    return LabelFile(np.full(size, IGNORE_INDEX, np.uint8), np.zeros(size, bool), 0)
