"""Batching a stream of images: in order, in bounded memory, and with each error raised at its item."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.errors import is_out_of_memory
from dgseg.media.images import Pixels
from dgseg.media.sizing import Size
from dgseg.threads import map_with_prefetch

BatchSchedule = Literal["sequential", "prefetch", "concurrent"]
"""Batches run on demand, one batch in advance of the consumer, or two at a time on a CPU."""

_MAX_BATCH_SIZE = 32
_SEQUENTIAL_BATCH_COUNT = 4
"""The number of initial batches that run on all threads, which keeps the latency of short inputs low."""
_MAX_CONCURRENT_BATCH_PIXELS = 2**19
"""A larger batch runs alone, to bound the memory."""


class InferenceSample(NamedTuple):
    scaled_images: list[Pixels]
    """The resized h×w×3 image at each scale, largest first."""
    original_size: Size
    """The size of the image before resizing, and of its mask."""
    nodata: NDArray[np.bool_] | None = None
    """The pixels of the mask that get no class."""

    @property
    def input_size(self) -> Size:
        return len(self.scaled_images[0]), self.scaled_images[0].shape[1]

    @property
    def pixel_cost(self) -> int:
        """Its cost in a batch's pixel budget. A downsampled image also counts for its full-size outputs."""
        return max(
            self.input_size[0] * self.input_size[1], self.original_size[0] * self.original_size[1] // 8
        )


@dataclass
class Batcher[ResultT]:
    run_batch: Callable[[list[InferenceSample]], list[ResultT | Exception]]
    max_batch_pixels: int
    """The pixel budget of a batch. It is lowered after an out-of-memory error."""

    def stream[ItemT](
        self,
        items: Iterable[ItemT],
        prepare: Callable[[ItemT], InferenceSample],
        thread_count: int,
        schedule: BatchSchedule,
    ) -> Iterator[tuple[ItemT, ResultT]]:
        """Yield each of `items` with its result. `prepare` runs in `thread_count` threads."""
        errors: list[Exception] = []

        def iter_until_error[ValueT](values: Iterable[ValueT]) -> Iterator[ValueT]:
            """Defer an error until pending items are done. The last one recorded is the earliest item's."""
            try:
                yield from values
            except Exception as error:
                errors.append(error)

        def run(batch: list[tuple[ItemT, InferenceSample]]) -> Iterable[tuple[ItemT, ResultT | Exception]]:
            batch_items, samples = zip(*batch, strict=True)
            return zip(batch_items, self.run_with_oom_retry(list(samples)), strict=True)

        prepared = map_with_prefetch(
            lambda item: (item, prepare(item)), iter_until_error(items), thread_count
        )
        batches = self.iter_batches(iter_until_error(prepared))
        if schedule == "concurrent":
            outputs = _map_concurrently(
                run, batches, lambda batch: is_small_batch(sample for _, sample in batch)
            )
        elif schedule == "prefetch":
            outputs = map_with_prefetch(run, batches, 1)
        else:
            outputs = (run(batch) for batch in batches)
        with closing(outputs):
            for item, result in chain.from_iterable(outputs):
                if isinstance(result, Exception):
                    raise result
                yield item, result
        if errors:
            raise errors[-1]

    def iter_batches[ItemT](
        self, prepared: Iterable[tuple[ItemT, InferenceSample]]
    ) -> Iterator[list[tuple[ItemT, InferenceSample]]]:
        batch: list[tuple[ItemT, InferenceSample]] = []
        pixel_count = 0
        for item, sample in prepared:
            if batch and pixel_count + sample.pixel_cost > self.max_batch_pixels:
                yield batch
                batch, pixel_count = [], 0
            batch.append((item, sample))
            pixel_count += sample.pixel_cost
            # Do not wait for the next sample if another of this size would not fit.
            if pixel_count + sample.pixel_cost > self.max_batch_pixels or len(batch) == _MAX_BATCH_SIZE:
                yield batch
                batch, pixel_count = [], 0
        if batch:
            yield batch

    def run_with_oom_retry(self, samples: list[InferenceSample]) -> list[ResultT | Exception]:
        try:
            return self.run_batch(samples)
        except Exception as error:
            if len(samples) == 1 or not is_out_of_memory(error):
                return [error] * len(samples)
        # Retry outside the `except` block, where the traceback no longer holds the batch's tensors.
        self.max_batch_pixels = min(self.max_batch_pixels, sum(sample.pixel_cost for sample in samples) // 2)
        half = len(samples) // 2
        return self.run_with_oom_retry(samples[:half]) + self.run_with_oom_retry(samples[half:])


def is_small_batch(samples: Iterable[InferenceSample]) -> bool:
    """Whether a CPU may run this batch concurrently with another."""
    return sum(sample.pixel_cost for sample in samples) <= _MAX_CONCURRENT_BATCH_PIXELS


def create_half_executors() -> list[ThreadPoolExecutor]:
    """Two single-thread executors that each run PyTorch on half of its CPU threads. None for one thread."""
    import torch

    thread_count = torch.get_num_threads()
    executors = [ThreadPoolExecutor(1, "dgseg-network") for _ in range(2 if thread_count > 1 else 0)]
    for executor in executors:
        executor.submit(torch.get_num_threads)  # a thread's first call resets its count to the default
        executor.submit(torch.set_num_threads, thread_count // 2).result()
    torch.set_num_threads(thread_count)  # restores the default of new threads
    return executors


def _map_concurrently[BatchT, ResultT](
    run: Callable[[BatchT], ResultT], batches: Iterator[BatchT], is_small: Callable[[BatchT], bool]
) -> Generator[ResultT, None, None]:
    """Like `map`, but runs two small batches at a time, each on half of PyTorch's CPU threads.

    A small network's operators parallelise poorly, and all their threads stall when decoding or writing
    preempts one. PyTorch's thread count is restored afterwards.
    """
    import torch

    thread_count = torch.get_num_threads()

    def run_on_half(batch: BatchT) -> ResultT:
        if torch.get_num_threads() != thread_count // 2:
            torch.set_num_threads(thread_count // 2)  # for this thread, and as the default of new ones
        return run(batch)

    yield from map(run, islice(batches, _SEQUENTIAL_BATCH_COUNT))
    for is_concurrent, group in groupby(batches, lambda batch: thread_count > 1 and is_small(batch)):
        if not is_concurrent:
            yield from map(run, group)
            continue
        try:
            with closing(map_with_prefetch(run_on_half, group, 2)) as results:
                yield from results
        finally:
            torch.set_num_threads(thread_count)
