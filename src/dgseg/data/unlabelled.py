"""Unlabelled images, from files, directories and the frames of videos."""

import hashlib
import json
from collections.abc import Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np

from dgseg.data.cache import CacheLease, compute_cache_key, evict_entries, write_cache_file
from dgseg.data.digests import compute_image_digests, hash_pixels
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.sampling import subsample_evenly
from dgseg.data.stats import DatasetStats
from dgseg.data.stats_cache import get_file_signature
from dgseg.errors import DgsegError, escape_non_utf8
from dgseg.files import PathLike, expand_path, parse_json
from dgseg.media.frames import InputFrame, count_frames, iter_frames, subsample_frame_indices
from dgseg.media.images import Pixels, encode_image, read_raster, resolve_file_value_range
from dgseg.media.inputs import InputFile, find_inputs
from dgseg.media.raster import DecodedImage
from dgseg.media.value_range import ValueRange
from dgseg.progress import Progress

_MAX_FRAME_COUNT = 2000
"""The limit on video and stack frames per set. They are cached as files, for random access in training."""


@dataclass(frozen=True)
class UnlabelledSet:
    root: Path
    """The input directory, or the first input file."""
    name: str
    """The name that a model's provenance records. It contains no path."""
    files: list[Path]
    names: list[str]
    """Paths relative to the input directory, with `#INDEX` appended for a frame."""
    signatures: list[str]
    """Empty for a cached frame, whose path already identifies its content."""
    digests: list[bytes]
    """The pixel hash of every image. For a frame, it is computed before JPEG compression."""
    value_range: ValueRange | None
    skipped_digests: Sequence[bytes] = ()
    """The digests of the images and frames that subsampling has skipped."""
    lease: CacheLease = field(default_factory=CacheLease, compare=False)

    @classmethod
    def open(cls, paths: Sequence[Path], trained_range: ValueRange | None, progress: Progress) -> Self:
        """Decode every image and frame in `paths` once."""
        inputs = find_unlabelled_inputs(paths, progress)
        frame_counts = {file: count_frames(file) for file in inputs}
        value_range = resolve_file_value_range(
            [file.path for file in inputs if not file.is_video], None, trained_range
        )
        sequences = [file for file in inputs if file.is_video or frame_counts[file] > 1]
        images = [file for file in inputs if not file.is_video and frame_counts[file] == 1]
        files, names = [file.path for file in images], [file.relative_path.as_posix() for file in images]
        signatures = list(map(get_file_signature, files))
        digests = compute_image_digests(files, progress, value_range)
        skipped_digests: list[bytes] = []
        lease = CacheLease()
        selections = subsample_frame_indices([frame_counts[file] for file in sequences], _MAX_FRAME_COUNT)
        for file, frame_indices in zip(sequences, selections, strict=True):
            directory, frame_digests = _extract_frames(
                replace(file, value_range=value_range), frame_counts[file], frame_indices, lease, progress
            )
            for index, digest in enumerate(frame_digests):
                if index in frame_indices:
                    files.append(directory / f"{index}.jpg")
                    names.append(f"{file.relative_path.as_posix()}#{index:06}")
                    signatures.append("")
                    digests.append(digest)
                else:
                    skipped_digests.append(digest)
        if sequences:
            evict_entries()
        name = escape_non_utf8(paths[0].resolve().name)
        if len(paths) > 1:
            name += f" and {len(paths) - 1} more"
        return cls(paths[0], name, files, names, signatures, digests, value_range, skipped_digests, lease)

    @classmethod
    def from_source(cls, source: DatasetStats) -> Self:
        dataset, digests = source.dataset, [stats.image_digest for stats in source.pair_stats]
        files, names = [pair.image_path for pair in dataset.pairs], [pair.name for pair in dataset.pairs]
        signatures = list(map(get_file_signature, files))
        return cls(dataset.root, dataset.name, files, names, signatures, digests, dataset.value_range)

    def subsample(self, count: int) -> Self:
        indices = subsample_evenly(range(len(self.files)), count)
        return replace(
            self,
            files=[self.files[index] for index in indices],
            names=[self.names[index] for index in indices],
            signatures=[self.signatures[index] for index in indices],
            digests=[self.digests[index] for index in indices],
        )

    def read(self, index: int) -> Pixels:
        return self.decode(index).rgb

    def decode(self, index: int) -> DecodedImage:
        file = self.files[index]
        image = read_raster(file).decode(self.value_range, file)
        signature = self.signatures[index]
        if (
            signature
            and get_file_signature(file) != signature
            and hash_pixels(image.rgb) != self.digests[index]
        ):
            raise DgsegError(f"{file} has changed since training began. Restore it.")
        return image


def open_unlabelled_sets(
    inputs: Sequence[PathLike], trained_range: ValueRange | None, progress: Progress
) -> list[UnlabelledSet]:
    """Open one set per directory in `inputs`, and one for all its individual files."""
    paths = list(dict.fromkeys(map(expand_path, inputs)))
    groups = [[path] for path in paths if path.is_dir()] + [[path for path in paths if not path.is_dir()]]
    return [UnlabelledSet.open(group, trained_range, progress) for group in groups if group]


def _extract_frames(
    file: InputFile, frame_count: int, frame_indices: Set[int], lease: CacheLease, progress: Progress
) -> tuple[Path, list[bytes]]:
    """Cache the frames at `frame_indices` as JPEGs. Return their directory, and the digests of all frames.

    The key is the file's content, so concurrent jobs write identical files.
    """
    signature = get_file_signature(file.path)
    with file.path.open("rb") as stream:
        content_digest = hashlib.file_digest(stream, "sha256").hexdigest()
    directory = lease.open_entry(
        "frames", compute_cache_key(version("dgseg"), content_digest, file.value_range)
    )
    with suppress(OSError, TypeError, ValueError):
        digests = list(map(bytes.fromhex, parse_json((directory / "digests.json").read_bytes())))
        if all((directory / f"{index}.jpg").is_file() for index in frame_indices if index < len(digests)):
            return directory, digests
    digests = []
    with (
        progress.task(f"Reading {file.path}", frame_count) as advance,
        closing(iter_frames([file])) as frames,
    ):
        for index, frame in enumerate(frames):
            if get_file_signature(file.path) != signature:  # the frame may not belong to `content_digest`
                raise DgsegError(f"{file.path} changed while it was being read. Retry once it is complete.")
            digests.append(hash_pixels(frame.image))
            if index in frame_indices and not (path := directory / f"{index}.jpg").is_file():
                write_cache_file(path, _encode_frame(frame))
            advance("")
    write_cache_file(directory / "digests.json", json.dumps(list(map(bytes.hex, digests))).encode())
    return directory, digests


def _encode_frame(frame: InputFrame) -> bytes:
    """JPEG has no alpha channel, so a page with nodata is a PNG. The decoder ignores the file's suffix."""
    if frame.nodata is None:
        return encode_image(frame.image, "JPEG", quality=95, subsampling=0)
    alpha = np.where(frame.nodata, 0, 255).astype(np.uint8)
    return encode_image(np.dstack([frame.image, alpha]), "PNG", compress_level=1)


def find_unlabelled_inputs(paths: Sequence[Path], progress: Progress) -> list[InputFile]:
    """Call `find_inputs`, but exclude the masks of any directory that is a labelled dataset."""
    masks = set()
    for directory in filter(Path.is_dir, paths):
        with suppress(DgsegError):
            masks |= {pair.label_path.absolute() for pair in list_dataset(directory, "all")[0].pairs}
    return [file for file in find_inputs(paths, progress) if file.path not in masks]
