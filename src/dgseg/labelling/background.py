"""Networks that load on first use, and the thread that computes their results before they are needed."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from dgseg.data.cache import compute_cache_key
from dgseg.errors import DgsegError
from dgseg.labelling.caching import ArrayCache, Arrays
from dgseg.labelling.image_source import ImageSource
from dgseg.labelling.records import CorruptImageError, LoadState
from dgseg.media.images import Pixels

_NICENESS = 10
_JOIN_TIMEOUT_SECONDS = 30


class Embedder(Protocol):
    cache_key: str

    def embed(self, image: Pixels) -> Arrays: ...


class EmbeddingCache[EmbedderT: Embedder]:
    """A lazily loaded network, with its results cached by the images' pixels. A failure is not retried."""

    def __init__(self, load: Callable[[], EmbedderT] | None, images: ImageSource, capacity: int) -> None:
        self._load, self._images, self._cache = load, images, ArrayCache(capacity)
        self._lock, self._computed_ids = threading.RLock(), set[str]()
        self.embedder: EmbedderT | None = None
        self.state: LoadState = "idle" if load else "disabled"
        self.error: DgsegError | None = None

    @property
    def is_available(self) -> bool:
        return self.state not in ("disabled", "failed")

    def load_embedder(self) -> EmbedderT:
        if self.embedder is None:
            with self._lock:
                if self._load and self.state == "idle":
                    self.state = "loading"
                    try:
                        self.embedder, self.state = self._load(), "ready"
                    except Exception as error:
                        self._record_failure(error)
                    finally:
                        self.state = "idle" if self.state == "loading" else self.state
        if self.embedder is None:
            raise DgsegError(self.error or "The network is disabled.")
        return self.embedder

    def is_ready(self, image_id: str) -> bool:
        """Whether `get` returns without running the network."""
        is_known = self.embedder is not None and self._images.is_identified(image_id)
        return is_known and self._cache.contains(self.get_key(image_id))

    def get(self, image_id: str) -> Arrays:
        key = self.get_key(image_id)
        if arrays := self._cache.get(key):
            return arrays
        with self._lock:
            if arrays := self._cache.get(key):
                return arrays
            image = self._images.read(image_id, keep=False)
            try:
                return self._cache.put(key, self.load_embedder().embed(image))
            except (RuntimeError, MemoryError) as error:
                self._record_failure(error)
                raise DgsegError(self.error) from error

    def compute_next(self, image_ids: Iterable[str]) -> bool:
        """Compute the first missing result, and return whether there was one.

        A result that the cache has dropped is not computed again, so the work also ends on a full disk.
        """
        for image_id in image_ids if self.is_available else ():
            if image_id not in self._computed_ids and not self.is_ready(image_id):
                self.get(image_id)
                self._computed_ids.add(image_id)
                return True
        return False

    def request(self, image_id: str) -> None:
        """Let `compute_next` compute this result again if it is missing."""
        self._computed_ids.discard(image_id)

    def get_key(self, image_id: str) -> str:
        return compute_cache_key(self.load_embedder().cache_key, self._images.get_digest(image_id))

    def _record_failure(self, error: Exception) -> None:
        self.error = DgsegError(
            error if isinstance(error, DgsegError) else f"{type(error).__name__}: {error}"
        )
        self.embedder, self.state = None, "failed"


class BackgroundWorker:
    """A thread that calls `run_next_job` until that returns False, and again after each `wake`."""

    def __init__(self, run_next_job: Callable[[], bool]) -> None:
        self._run_next_job = run_next_job
        self._thread: threading.Thread | None = None
        self._lock, self._has_work = threading.Lock(), threading.Event()
        self._is_paused = self._is_closed = False

    @property
    def is_started(self) -> bool:
        return self._thread is not None and not self._is_closed

    def start(self) -> None:
        """Start or resume."""
        with self._lock:
            self._is_paused = False
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="dgseg-prefetch", daemon=True)
                self._thread.start()
        self.wake()

    def wake(self) -> None:
        self._has_work.set()

    def pause(self) -> None:
        self._is_paused = True

    def close(self) -> None:
        self._is_closed = True
        self.wake()
        if self._thread:
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run(self) -> None:
        if sys.platform == "linux":  # there, a priority belongs to a thread and to those that it starts
            with suppress(OSError):
                os.nice(_NICENESS)
        while self._has_work.wait() and not self._is_closed:
            self._has_work.clear()
            if not self._is_paused:
                try:
                    if self._run_next_job():
                        self.wake()
                except CorruptImageError:  # it is now marked, and the next job skips it
                    self.wake()
                except (DgsegError, OSError):  # the status or the next blocking call reports it
                    self._has_work.wait(1)
                    self.wake()
