"""A persistent cache of per-pair statistics, so that unchanged files are decoded only once."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgseg.data.cache import compute_cache_key, evict_entries, get_entry_path, write_cache_file
from dgseg.data.dataset import FilePair, LabelledDataset
from dgseg.data.palettes import PaletteUsage
from dgseg.files import parse_json
from dgseg.media.value_range import SampleStats, ValueRange


@dataclass(frozen=True)
class PairStats:
    signature: str
    """The `get_pair_signature` from before the files were read."""
    size: tuple[int, int]
    """Height and width."""
    pixel_counts: NDArray[np.int64]
    """The number of pixels per class."""
    boundary_lengths: NDArray[np.int64]
    """The boundary length per class, in pixel edges."""
    image_digest: bytes
    label_digest: bytes
    centroids: NDArray[np.float32]
    """The K×3 result of `compute_class_centroids`."""
    notes: tuple[str, ...]
    palette: PaletteUsage
    sample_stats: SampleStats | None
    """None unless the image has 16 bits."""
    value_range: ValueRange | None
    """The range with which a 16-bit image was read for its digest."""
    annotation_digest: bytes
    """`label_digest` before the image's nodata pixels are ignored."""

    @property
    def ignored_pixel_count(self) -> int:
        return self.size[0] * self.size[1] - int(self.pixel_counts.sum())


def get_pair_signature(pair: FilePair) -> str:
    """Return a value that changes when either file does, even if its size and mtime are restored."""
    return f"{get_file_signature(pair.image_path)} {get_file_signature(pair.label_path)}"


def get_file_signature(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


class StatsCache:
    """The `PairStats` of one dataset root and label reader. An unreadable cache is treated as empty."""

    def __init__(self, dataset: LabelledDataset) -> None:
        key_components = (
            version("dgseg"),
            dataset.root.resolve(),
            dataset.reader,
            dataset.labels_ignore_exif,
        )
        self._file = get_entry_path("checks", f"{compute_cache_key(*key_components)}.json")
        self._prefix = f"{dataset.root}{os.sep}"
        self._is_dirty = False
        self._records: dict[str, Any] = {}
        with suppress(OSError, TypeError, ValueError):
            self._records = dict(parse_json(self._file.read_bytes()))
            os.utime(self._file)  # eviction deletes the least recently used entries first

    def get(self, pair: FilePair) -> PairStats | None:
        with suppress(KeyError, OSError, TypeError, ValueError):
            record = self._records[self._get_key(pair)]
            signature, height, width, pixel_counts, boundary_lengths, *blobs = record[:8]
            notes, palette, sample_stats, value_range, annotation_digest = record[8:]
            if signature == get_pair_signature(pair):
                image_digest, label_digest, centroids = map(bytes.fromhex, blobs)
                return PairStats(
                    signature,
                    (height, width),
                    np.array(pixel_counts),
                    np.array(boundary_lengths),
                    image_digest,
                    label_digest,
                    np.frombuffer(centroids, np.float32).reshape(-1, 3),
                    tuple(notes),
                    PaletteUsage(*palette),
                    sample_stats and SampleStats(*sample_stats),
                    value_range and ValueRange(*value_range),
                    bytes.fromhex(annotation_digest),
                )
        return None

    def put(self, pair: FilePair, stats: PairStats | None) -> None:
        """Store `stats`, or delete the record of `pair` if `stats` is None."""
        self._is_dirty = True
        if stats is None:
            self._records.pop(self._get_key(pair), None)
        else:
            blobs = (stats.image_digest, stats.label_digest, stats.centroids.tobytes())
            self._records[self._get_key(pair)] = [
                stats.signature,
                *stats.size,
                stats.pixel_counts.tolist(),
                stats.boundary_lengths.tolist(),
                *map(bytes.hex, blobs),
                stats.notes,
                stats.palette,
                stats.sample_stats,
                stats.value_range,
                stats.annotation_digest.hex(),
            ]

    def save(self) -> None:
        if self._is_dirty:
            with suppress(OSError):  # the home directory may be read-only or full
                write_cache_file(self._file, json.dumps(self._records).encode())
                evict_entries()

    def _get_key(self, pair: FilePair) -> str:
        return pair.image_file.removeprefix(self._prefix)
