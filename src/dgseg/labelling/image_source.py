"""Decoding a project's images: from its own copy if there is one, and otherwise from the input."""

import threading
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from dgseg.data.cache import compute_cache_key
from dgseg.data.digests import hash_pixels
from dgseg.data.sampling import subsample_evenly
from dgseg.errors import DgsegError
from dgseg.labelling.caching import ArrayCache, LruCache
from dgseg.labelling.records import CorruptImageError
from dgseg.labelling.store import LabelStore
from dgseg.labelling.stored_models import open_stored_model
from dgseg.media.frames import InputFrame, iter_frames
from dgseg.media.images import Pixels, decode_image, encode_image, read_raster, resolve_file_value_range
from dgseg.media.inputs import InputFile
from dgseg.media.value_range import ValueRange, resolve_value_range
from dgseg.media.video_formats import VIDEO_SUFFIXES

_DECODED_IMAGE_COUNT = 3
_MAX_THUMBNAIL_DECODE_COUNT = 2
"""A page requests dozens of thumbnails at once, and each decodes a full image."""
_RANGE_SAMPLE_COUNT = 16


class _Identity(NamedTuple):
    size: tuple[int, int]
    digest: bytes


class ImageSource:
    def __init__(self, store: LabelStore) -> None:
        self._store = store
        self._decoded = LruCache[Pixels](_DECODED_IMAGE_COUNT)
        self._identities: dict[str, _Identity] = {}
        self._thumbnail_slots = threading.Semaphore(_MAX_THUMBNAIL_DECODE_COUNT)
        self._video_reader = _VideoReader()
        self.errors: dict[str, str] = {}
        """Why each image that failed to decode did so."""

    def read(self, image_id: str, keep: bool = True) -> Pixels:
        """The read-only H×W×3 RGB image. Without `keep`, it displaces no other image from memory."""
        if (image := self._decoded.get(image_id)) is not None:
            return image
        self._store.get_entry(image_id)
        try:
            image = self._decode(image_id)
        except (DgsegError, OSError) as error:
            self.errors[image_id] = str(error)
            raise CorruptImageError(error) from None
        self.errors.pop(image_id, None)
        image.flags.writeable = False
        self._identities[image_id] = _Identity((len(image), image.shape[1]), hash_pixels(image))
        return self._decoded.put(image_id, image) if keep else image

    def read_thumbnail(self, image_id: str, max_side: int) -> Pixels:
        with self._thumbnail_slots:
            image = self.read(image_id, keep=False)
            return downsample_image(image, max_side / max(image.shape[:2]))

    def get_size(self, image_id: str) -> tuple[int, int]:
        return self._get_identity(image_id).size

    def get_digest(self, image_id: str) -> bytes:
        return self._get_identity(image_id).digest

    def is_identified(self, image_id: str) -> bool:
        """Whether `get_size` and `get_digest` return without decoding."""
        return image_id in self._identities

    def close(self) -> None:
        self._video_reader.close()

    def _get_identity(self, image_id: str) -> _Identity:
        if image_id not in self._identities:
            self.read(image_id)
        return self._identities[image_id]

    def _decode(self, image_id: str) -> Pixels:
        entry, copy_path = self._store.get_entry(image_id), self._store.get_copy_path(image_id)
        try:
            if copy_path.exists():
                return self._decode_file(copy_path, None)
        except DgsegError:
            if copy_path.exists():  # otherwise an edit has just moved or removed it
                raise
        path = Path(entry.path)
        if entry.frame_index is None or path.suffix.lower() not in VIDEO_SUFFIXES:
            return self._decode_file(path, entry.frame_index)
        entries = self._store.manifest.images.values()
        indices = {other.frame_index or 0 for other in entries if other.path == entry.path}
        return self._video_reader.read(path, entry.frame_index, indices)

    def _decode_file(self, path: Path, page: int | None) -> Pixels:
        raster = read_raster(path, page)
        stats = raster.compute_sample_stats()
        requested_range = stats and self._store.read_value_range()
        default_range = None if requested_range else stats and self._default_range
        return raster.to_rgb(resolve_value_range([(path, stats)], requested_range, default_range), path)

    @cached_property
    def _default_range(self) -> ValueRange | None:
        """One range for the 16-bit images if dataset.toml sets none, so that a dark one stays dark.

        It is the model's, as in `predict`, if that suits a sample of them. Otherwise the sample decides.
        """
        manifest = self._store.manifest
        paths = dict.fromkeys(Path(entry.path) for entry in manifest.images.values())
        sampled_paths = subsample_evenly(list(paths), _RANGE_SAMPLE_COUNT)
        with suppress(DgsegError):
            if manifest.model:
                trained_range = open_stored_model(self._store, manifest.model).config.value_range
                return resolve_file_value_range(sampled_paths, None, trained_range)
        with suppress(DgsegError):
            return resolve_file_value_range(sampled_paths)
        return None


class _VideoReader:
    """Frames are identified by their index, so a video is decoded in order, and its frames are cached."""

    def __init__(self) -> None:
        self._lock, self._cache = threading.Lock(), ArrayCache(memory_capacity=2)
        self._frames: Generator[InputFrame, None, None] | None = None
        self._position: tuple[Path, int] | None = None
        """The video that `_frames` decodes, and the last index that it has yielded."""

    def read(self, path: Path, index: int, listed_indices: set[int]) -> Pixels:
        status = path.stat()

        def get_key(frame_index: int | None) -> str:
            return compute_cache_key("frame", path, status.st_size, status.st_mtime_ns, frame_index)

        if cached := self._cache.get(get_key(index)):
            return decode_image(cached["png"].tobytes())
        with self._lock:
            if cached := self._cache.get(get_key(index)):
                return decode_image(cached["png"].tobytes())
            position, self._position = self._position, None
            if not (self._frames and position and position[0] == path and position[1] < index):
                self._frames = iter_frames([InputFile(path, path, path.parent)], listed_indices.__contains__)
            for frame in self._frames:
                if not self._cache.contains(key := get_key(frame.frame_index)):
                    content = encode_image(frame.image, "PNG", compress_level=1)
                    self._cache.put(key, {"png": np.frombuffer(content, np.uint8)})
                if frame.frame_index == index:
                    self._position = path, index
                    return frame.image
        raise DgsegError(f"{path} ends before its frame {index}. Check that the video is complete.")

    def close(self) -> None:
        self._frames = None


def downsample_image(image: Pixels, scale: float) -> Pixels:
    """`image` with its sides multiplied by `scale`, if that is below 1."""
    if scale >= 1:
        return image
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
