"""The values and errors that a labelling project returns to its callers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dgseg.errors import DgsegError

BoolMask = NDArray[np.bool_]
Point = tuple[float, float]
"""(x, y) in pixels of the full-resolution image, after its EXIF orientation."""
ImageState = Literal["unlabelled", "partial", "complete", "corrupt"]
LoadState = Literal["disabled", "idle", "loading", "ready", "failed"]

DEFAULT_SAM = "facebook/sam2.1-hiera-tiny"


class UnknownImageError(DgsegError):
    """The project has no image with this id."""


class CorruptImageError(DgsegError):
    """An image or its label file cannot be decoded."""


class SaveError(DgsegError):
    """An edit could not be written. The stored project is as it was before the edit."""


class RevisionConflictError(DgsegError):
    """An edit was based on labels that have changed since. `revision` is the current one."""

    revision: int = 0


@dataclass(frozen=True)
class ImageInfo:
    id: str
    name: str
    """The path below the input directory, followed by `#` and the index for a frame."""
    state: ImageState
    is_test: bool
    revision: int
    """Changes with every edit. It is 0 for an image without labels."""
    labelled_fraction: float
    accuracy: float | None
    """For a complete image, the mIoU from 0 to 1 of the prediction before its first edit."""
    error: str | None


@dataclass(frozen=True)
class ImageLabels:
    mask: NDArray[np.uint8]
    """H×W class indices, with 255 for undecided pixels."""
    is_accepted: BoolMask
    """H×W: true where the class is an accepted prediction, and was not assigned by a person."""
    revision: int


@dataclass(frozen=True)
class Proposal:
    """A region, cropped to its bounding box."""

    source: Literal["sam", "model"]
    score: float
    box: tuple[int, int, int, int]
    """Left, top, right and bottom. The last two are exclusive."""
    crop: BoolMask
    size: tuple[int, int]
    """The image's height and width."""

    @property
    def window(self) -> tuple[slice, slice]:
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def to_mask(self) -> BoolMask:
        mask = np.zeros(self.size, bool)
        mask[self.window] = self.crop
        return mask


@dataclass(frozen=True)
class ProjectStatus:
    sam: LoadState
    sam_error: str | None
    model: LoadState
    model_error: str | None
    model_revision: int
    """Changes whenever the predictions do."""
    is_embedding_ready: bool
    is_prediction_ready: bool
    class_pixel_counts: tuple[int, ...]
    """The labelled pixels of each class, without the test set."""


@dataclass(frozen=True)
class TestScores:
    """A trained model's score on the test set, in percent, with 95% intervals over images."""

    __test__ = False  # pytest would collect it by its name

    run: str
    metric: str
    image_count: int
    score: float
    interval: tuple[float, float] | None
    gain: float | None
    """The difference to the project's initial model, if it has one."""
    gain_interval: tuple[float, float] | None
