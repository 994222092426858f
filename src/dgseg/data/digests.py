"""Content hashes of decoded images, which identify an image independently of its file name and format."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dgseg.media.images import Pixels, read_image, resolve_file_value_range
from dgseg.media.value_range import ValueRange
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.threads import get_io_thread_count, map_with_prefetch


def hash_pixels(pixels: Pixels) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()


def compute_image_digests(
    files: Sequence[Path], progress: Progress = DEFAULT_PROGRESS, value_range: ValueRange | None = None
) -> list[bytes]:
    """Decode `files` and return their digests. If `value_range` is None, it is measured on `files`."""
    if not files:
        return []
    value_range = value_range or resolve_file_value_range(files)
    digests = []
    with progress.task("Checking images", len(files)) as advance:
        for digest in map_with_prefetch(
            lambda file: hash_pixels(read_image(file, value_range)), files, get_io_thread_count()
        ):
            digests.append(digest)
            advance("")
    return digests
