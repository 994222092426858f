"""An in-memory cache of decoded frames, with a size limit."""

from collections.abc import Callable, Hashable
from typing import Any

from torch.utils.data import get_worker_info

from dgseg import launch
from dgseg.media.images import Pixels
from dgseg.threads import get_available_memory

_MAX_BYTES = 16 * 2**30
_MEMORY_FRACTION = 0.25
"""The fraction of the available memory that all training processes on a machine may use for caches."""


class MemoryCache:
    """Keeps the first entries that fit. Forked loader workers read them, and add no entries."""

    def __init__(self, budget_bytes: float | None = None) -> None:
        if budget_bytes is None:
            budget_bytes = min(
                _MAX_BYTES, _MEMORY_FRACTION * get_available_memory() / launch.get_local_world_size()
            )
        self.free_bytes = budget_bytes
        self._entries: dict[Hashable, tuple[Pixels, ...]] = {}

    def __reduce__(self) -> Any:
        return MemoryCache, (0,)  # a spawned worker would receive a copy of every entry

    def get(self, key: Hashable, load: Callable[[], tuple[Pixels, ...]]) -> tuple[Pixels, ...]:
        """Return the arrays for `key`, calling `load` on a miss. Callers must not modify them."""
        if (arrays := self._entries.get(key)) is None:
            arrays = load()
            if self.free_bytes > 0 and get_worker_info() is None:
                self._entries[key] = arrays
                self.free_bytes -= sum(array.nbytes for array in arrays)
        return arrays
