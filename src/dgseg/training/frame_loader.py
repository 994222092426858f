"""Loading labelled frames at the largest size that a recipe uses, through the memory and disk caches."""

import hashlib
import shutil
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from dgseg.augment.pipeline import Augmentation
from dgseg.data.digests import hash_pixels
from dgseg.data.stats import DatasetStats
from dgseg.data.stats_cache import get_pair_signature
from dgseg.errors import DgsegError
from dgseg.files import write_atomically
from dgseg.media.images import Pixels
from dgseg.training.memory_cache import MemoryCache

_MIN_FREE_DISK_BYTES = 10 * 2**30


class FrameLoader:
    """Reads frames. The caches hold the decoded and downsampled pixels losslessly, so they change no result.

    The cache key contains the digests of the decoded image and label, so a changed file is a cache miss.
    """

    def __init__(
        self, augmentation: Augmentation, cache_directory: Path | None, memory_cache: MemoryCache
    ) -> None:
        self.augmentation = augmentation
        self.cache_directory = cache_directory
        self._version = version("dgseg")
        self._memory_cache = memory_cache

    def read(self, stats: DatasetStats, index: int) -> tuple[Pixels, Pixels]:
        """Return the H×W×3 image and the H×W label of the pair at `index`."""
        key = stats.pair_stats[index].image_digest, stats.pair_stats[index].label_digest
        image, label = self._memory_cache.get(key, lambda: self._read_from_disk(stats, index))
        return image, label

    def _read_from_disk(self, stats: DatasetStats, index: int) -> tuple[Pixels, Pixels]:
        pair, pair_stats = stats.dataset.pairs[index], stats.pair_stats[index]
        size, file = self.augmentation.compute_max_size(pair_stats.size), None
        if self.cache_directory:
            resize_key = repr((self._version, size, self.augmentation.resampling)).encode()
            name = hashlib.sha256(pair_stats.image_digest + pair_stats.label_digest + resize_key).hexdigest()
            file = self.cache_directory / name[:2] / f"{name[2:40]}.frame"
            if cached := _load_cached_frame(file, size):
                return cached
        image, label = stats.dataset.read(pair)
        must_verify = file is not None or get_pair_signature(pair) != pair_stats.signature
        expected_digests = pair_stats.image_digest, pair_stats.label_digest
        if must_verify and (hash_pixels(image), hash_pixels(label)) != expected_digests:
            raise DgsegError(f"{pair.image_path} or its label has changed since training began. Restore it.")
        image, label = self.augmentation.downsample(image, label)
        if file:
            _store_cached_frame(file, image, label)
        return image, label


def _load_cached_frame(file: Path, size: tuple[int, int]) -> tuple[Pixels, Pixels] | None:
    """The file holds a CRC-32, the image and the label. Return None if it is missing or corrupt."""
    area = size[0] * size[1]
    with suppress(OSError):
        content = np.fromfile(file, np.uint8)
        if len(content) == 4 + 4 * area and content[:4].tobytes() == zlib.crc32(content[4:].data).to_bytes(4):
            return content[4:-area].reshape(*size, 3), content[-area:].reshape(size)
    return None


def _store_cached_frame(file: Path, image: Pixels, label: Pixels) -> None:
    with suppress(OSError):  # a failed write only causes a later cache miss
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        disk = shutil.disk_usage(file.parent)
        if disk.free > min(_MIN_FREE_DISK_BYTES, disk.total // 20):
            content = image.tobytes() + label.tobytes()
            with write_atomically(file, durable=False) as temporary_path:
                temporary_path.write_bytes(zlib.crc32(content).to_bytes(4) + content)
