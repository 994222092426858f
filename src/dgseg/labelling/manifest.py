"""`project.json`: a labelling project's inputs, test set, colours and models."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dgseg.errors import DgsegError
from dgseg.files import parse_json, read_text
from dgseg.labelling.records import TestScores

MANIFEST_FILENAME = "project.json"
FORMAT_VERSION = 1

_Byte = Annotated[int, Field(ge=0, le=255)]
_ImageId = Annotated[str, Field(pattern=r"^[^./\\:]+$")]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ImageEntry(_Record):
    path: str
    """The absolute path of the input file."""
    name: str
    """The path below its input directory."""
    byte_count: int
    """With `name`, it identifies an input that has been moved."""
    mtime_ns: int = 0
    """With `byte_count`, it shows that the input has not been written since it was added."""
    content_digest: str = ""
    """Only for a video or stack, whose frames' copies cannot be compared with the file."""
    frame_index: int | None = None
    is_test: bool = False
    is_replaced: bool = False
    """The input has been overwritten, so only the project's copy has this image."""

    def is_input_unmodified(self) -> bool:
        return not self.is_replaced and read_file_stamp(Path(self.path)) == (self.byte_count, self.mtime_ns)


class ModelEntry(_Record):
    path: str
    """A Hub name, an absolute path, or a path in the project's directory that starts with "./"."""
    class_indices: list[_Byte]
    """The project's index for each class of the model. It stays valid when a class is renamed."""


class Manifest(_Record):
    version: int
    colours: list[tuple[_Byte, _Byte, _Byte]] = []
    """In the order of classes.txt, which alone defines the classes."""
    initial_model: ModelEntry | None = None
    """The model from which every training starts."""
    model: ModelEntry | None = None
    """The model that predicts."""
    test_scores: TestScores | None = None
    requested_classes: list[str] = []
    """The names that were given when the project was opened, which may have been renamed since."""
    imported_datasets: list[str] = []
    images: dict[_ImageId, ImageEntry] = {}

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(exclude_defaults=True), indent=1).encode()


def read_file_stamp(path: Path) -> tuple[int, int] | None:
    """The byte count and the modification time in nanoseconds, or None if `path` is inaccessible."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def read_manifest(path: Path) -> Manifest:
    try:
        document = parse_json(read_text(path))
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DgsegError(
                f"{path} has format version {version}, but this dgseg reads up to {FORMAT_VERSION}. "
                "Upgrade dgseg."
            )
        return Manifest.model_validate(document)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise DgsegError(
            f"{path} is not a valid labelling project file ({reason}). Restore it, or load {path.parent} "
            "as the input of a new project."
        ) from None
