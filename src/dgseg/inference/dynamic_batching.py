"""Batching the images that independent callers submit. No image waits for a batch to fill."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import NamedTuple

from dgseg.errors import DgsegError
from dgseg.inference.batching import Batcher, InferenceSample, create_half_executors, is_small_batch
from dgseg.inference.postprocessing import InferenceOutput
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.media.raster import DecodedImage

_MIN_PREFETCH_PIXELS = 2**20


class InferenceError(DgsegError):
    """The network failed on an image that was decoded. `__cause__` is its exception."""


class _Worker(NamedTuple):
    executor: ThreadPoolExecutor
    batcher: Batcher[InferenceOutput]


class DynamicBatcher:
    """Decodes images in threads. Whenever the network is idle, it runs on the oldest decoded ones.

    Decoding pauses while about two batches are ready, so that a long queue holds only encoded images.
    A CPU under load runs two small batches concurrently, as `dgseg predict` does. Idle threads exit when the
    batcher is garbage-collected.

    Args:
        record_batch: receives the size and the duration in seconds of each batch.
    """

    def __init__(self, predictor: Predictor, record_batch: Callable[[int, float], None]) -> None:
        runner = predictor.runner
        self._predictor, self._record_batch = predictor, record_batch
        self._max_prefetch_pixels = max(2 * runner.max_batch_pixels, _MIN_PREFETCH_PIXELS)
        self._idle_decoder_count = max(2, runner.input_thread_count)
        self._decoders = ThreadPoolExecutor(self._idle_decoder_count, "dgseg-decode")
        self._full_worker = _Worker(ThreadPoolExecutor(1, "dgseg-network"), predictor.create_batcher("trust"))
        can_split = runner.device_type == "cpu" and runner.is_stateless
        self._half_workers = [
            _Worker(executor, predictor.create_batcher("trust", concurrent=True))
            for executor in (create_half_executors() if can_split else ())
        ]
        self._lock = Lock()
        self._busy_workers: list[_Worker] = []
        # Both queues are in order of arrival.
        self._encoded: dict[Future[Prediction], Callable[[], DecodedImage]] = {}
        self._decoded: dict[Future[Prediction], InferenceSample] = {}

    def submit(self, decode: Callable[[], DecodedImage]) -> Future[Prediction]:
        """Queue an image. Cancelling the future removes it, unless the network has started on it.

        The future's exception is that of `decode`, or an `InferenceError`.
        """
        future = Future[Prediction]()
        future.add_done_callback(self._discard_cancelled)
        with self._lock:
            self._encoded[future] = decode
            self._dispatch()
        return future

    def _discard_cancelled(self, future: Future[Prediction]) -> None:
        if future.cancelled():
            with self._lock:
                self._encoded.pop(future, None)
                self._decoded.pop(future, None)
                self._dispatch()

    def _dispatch(self) -> None:
        """Start all work for which a thread is idle. The caller holds the lock."""
        while self._decoded and self._start_batch():
            pass
        if sum(sample.pixel_cost for sample in self._decoded.values()) < self._max_prefetch_pixels:
            while self._encoded and self._idle_decoder_count:
                future = next(iter(self._encoded))
                self._idle_decoder_count -= 1
                self._decoders.submit(self._prepare_sample, future, self._encoded.pop(future))

    def _prepare_sample(self, future: Future[Prediction], decode: Callable[[], DecodedImage]) -> None:
        sample = None
        try:
            sample = self._predictor.prepare_sample(decode())
        except Exception as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        with self._lock:
            self._idle_decoder_count += 1
            if sample and not future.cancelled():
                self._decoded[future] = sample
            self._dispatch()

    def _start_batch(self) -> bool:
        """Return whether a worker was available for the oldest samples."""
        if self._full_worker in self._busy_workers:
            return False
        batch = dict(next(self._full_worker.batcher.iter_batches(self._decoded.items())))
        is_alone = not self._busy_workers and len(batch) == len(self._decoded)
        if self._half_workers and not is_alone and is_small_batch(batch.values()):
            worker = next((worker for worker in self._half_workers if worker not in self._busy_workers), None)
        else:
            worker = None if self._busy_workers else self._full_worker
        if worker:
            for future in batch:
                del self._decoded[future]
            self._busy_workers.append(worker)
            worker.executor.submit(self._run_batch, worker, batch)
        return worker is not None

    def _run_batch(self, worker: _Worker, batch: dict[Future[Prediction], InferenceSample]) -> None:
        futures = [future for future in batch if future.set_running_or_notify_cancel()]
        samples, start_time = [batch[future] for future in futures], time.perf_counter()
        results = worker.batcher.run_with_oom_retry(samples) if samples else []
        for index, result in enumerate(results):
            if isinstance(result, Exception) and len(samples) > 1:  # another sample may have caused it
                (results[index],) = worker.batcher.run_with_oom_retry([samples[index]])
        if samples:
            self._record_batch(len(samples), time.perf_counter() - start_time)
        with self._lock:
            self._busy_workers.remove(worker)
            self._dispatch()
        for future, result in zip(futures, results, strict=True):
            if isinstance(result, Exception):
                # Another library's message may hold local paths.
                reason = result if isinstance(result, DgsegError) else f"{type(result).__name__}."
                error = InferenceError("The model failed on this image: ", reason)
                error.__cause__ = result
                future.set_exception(error)
            else:
                future.set_result(Prediction(*result))
