"""Listing input images and videos, and the digests that identify them in later calls."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dgseg.errors import DgsegError, format_list
from dgseg.media.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, find_images
from dgseg.media.signature import is_predict_output
from dgseg.media.value_range import ValueRange
from dgseg.media.video_formats import VIDEO_SUFFIXES
from dgseg.progress import Progress

_SUPPORTED_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_UNSUPPORTED_SUFFIXES = (*UNSUPPORTED_IMAGE_SUFFIXES, ".3gp", ".flv")
_DIGEST_LENGTH = 12


@dataclass(eq=False)
class InputFile:
    path: Path
    """The absolute path."""
    relative_path: Path
    """The path relative to `directory`."""
    directory: Path
    """The input directory, or the parent directory of a file that was passed directly."""
    value_range: ValueRange | None = None

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    @property
    def bit_depth(self) -> str:
        """`value_range` as the summary's `bit_depth` column holds it."""
        return str(self.value_range.bit_depth or self.value_range) if self.value_range else ""

    @cached_property
    def real_path(self) -> Path:
        """`path` with its parent resolved. A linked file's target may change with each edit, as in DVC."""
        return Path(os.path.realpath(self.path.parent), self.path.name)

    @cached_property
    def path_digest(self) -> str:
        """A digest of `real_path`, which stays the same when the file is edited."""
        return hashlib.sha256(os.fsencode(self.real_path)).hexdigest()[:_DIGEST_LENGTH]

    def compute_content_digest(self) -> str:
        """Hash the file's name and bytes, which a move leaves unchanged. Return "" if it is unreadable."""
        with suppress(OSError), self.path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(self.path.name) + b"/"))
            return digest.hexdigest()[:_DIGEST_LENGTH]
        return ""


def find_inputs(paths: Iterable[Path], progress: Progress) -> list[InputFile]:
    """List the images and videos at `paths`, without duplicates. In directories, predictions are skipped."""
    inputs: dict[Path, InputFile] = {}
    for path in paths:
        if path.is_dir():
            directory, files = path, find_images(path, _SUPPORTED_SUFFIXES + _UNSUPPORTED_SUFFIXES)
            if unsupported := [file for file in files if not _is_supported(file)]:
                progress.warn(f"Skipped files with unsupported formats: {format_list(unsupported, 3)}")
            files = [file for file in files if not is_predict_output(file)]
        elif path.exists():
            directory, files = path.parent, [path]
        else:
            raise DgsegError(f"The input {path} does not exist. Check the path.")
        if not (files := list(filter(_is_supported, files))):
            raise DgsegError(
                f"{path} is not an image or video, and contains none. "
                f"The supported suffixes are {format_list(_SUPPORTED_SUFFIXES, 30)}."
            )
        for file in files:
            input_file = InputFile(file.absolute(), file.relative_to(directory), directory)
            inputs.setdefault(input_file.path, input_file)
    return list(inputs.values())


def _is_supported(path: Path) -> bool:
    return path.name.lower().endswith(_SUPPORTED_SUFFIXES)
