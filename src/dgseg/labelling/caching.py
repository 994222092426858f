"""Caches of a labelling project: recently used values in memory, and arrays in the user's cache."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from dgseg.data.cache import evict_entries, get_entry_path, write_cache_file

Arrays = dict[str, NDArray[Any]]

_EVICTION_INTERVAL = 16
"""The number of writes between two checks of the cache's size limit."""
_write_counter = count()


class LruCache[ValueT]:
    """Thread-safe. It keeps the `capacity` most recently used values."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._values: OrderedDict[Hashable, ValueT] = OrderedDict()

    def get(self, key: Hashable) -> ValueT | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, key: Hashable, value: ValueT) -> ValueT:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value

    def get_or_compute(self, key: Hashable, compute: Callable[[], ValueT]) -> ValueT:
        value = self.get(key)
        return self.put(key, compute()) if value is None else value


class ArrayCache:
    """Named arrays by `compute_cache_key`. Recent ones are also in memory, so a full disk only costs time."""

    def __init__(self, memory_capacity: int) -> None:
        self._memory = LruCache[Arrays](memory_capacity)

    def contains(self, key: str) -> bool:
        return self._memory.get(key) is not None or _get_path(key).is_file()

    def get(self, key: str) -> Arrays | None:
        if (arrays := self._memory.get(key)) is not None:
            return arrays
        with suppress(OSError, SafetensorError):
            arrays = load(_get_path(key).read_bytes())
            os.utime(_get_path(key).parent)
            return self._memory.put(key, arrays)
        return None

    def put(self, key: str, arrays: Arrays) -> Arrays:
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with suppress(OSError):
            if next(_write_counter) % _EVICTION_INTERVAL == 0:
                evict_entries()
            write_cache_file(_get_path(key), save(arrays))
        return self._memory.put(key, arrays)


def _get_path(key: str) -> Path:
    return get_entry_path("arrays", key) / "arrays.safetensors"
