"""Thread and worker counts within the CPU and memory limits, and a prefetching map. It imports no torch."""

import math
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache

from dgseg import cgroups, launch

_SHORT_SPIN_WAIT_VARIABLES = {"GOMP_SPINCOUNT": "500", "KMP_BLOCKTIME": "0"}
"""By default, GNU OpenMP spins 300,000 times, and Intel and LLVM OpenMP spin for 200 ms."""
_MAX_WORKER_COUNT = _MAX_IO_THREAD_COUNT = 16
_SPAWNED_WORKER_BYTES = 600 * 2**20


def limit_spin_wait() -> AbstractContextManager[None]:
    """Set OpenMP defaults for a PyTorch that is imported within the block. The user's variables win.

    Idle threads sleep early, because a spinning thread wastes its time slice on a shared core, and the other
    threads then wait for it.
    """
    defaults = {} if "OMP_WAIT_POLICY" in os.environ else dict(_SHORT_SPIN_WAIT_VARIABLES)
    if count_usable_cores() < _count_allowed_cores():  # OpenMP ignores a cgroup's CPU quota
        defaults["OMP_NUM_THREADS"] = str(count_usable_cores())
    return launch.use_environment_defaults(defaults)


def import_torch() -> None:
    """Import PyTorch with `limit_spin_wait`, and leave the environment as it was."""
    if "torch" not in sys.modules:
        with limit_spin_wait():
            import torch

            torch.get_num_threads()  # Intel and LLVM OpenMP read these at the first call


@cache
def _get_cpu_quota() -> float:
    return cgroups.get_cpu_limit()


def _count_allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_usable_cores() -> int:
    """The number of cores that the CPU affinity and the cgroup quota allow this process."""
    return math.ceil(min(_count_allowed_cores(), _get_cpu_quota()))


def get_compute_thread_count() -> int:
    """The number of threads for a network on the CPU: PyTorch's if it is imported, else its default."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    if (requested_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(requested_count):
        return int(requested_count)
    import psutil

    return min(count_usable_cores(), psutil.cpu_count(logical=False) or sys.maxsize)


def get_io_thread_count() -> int:
    """The number of threads with which this process reads, decodes or writes files."""
    return max(1, min(_MAX_IO_THREAD_COUNT, count_usable_cores() // launch.get_local_world_size()))


def get_available_memory() -> int:
    """The bytes that this process can still allocate, within its cgroup's limit."""
    import psutil

    headroom = cgroups.get_memory_limit() - psutil.Process().memory_info().rss
    return int(max(0, min(psutil.virtual_memory().available, headroom)))


def get_start_method() -> str:
    """How loader workers start. Forked ones share the decoded frames, and do not rerun the main script."""
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn":
        return "fork"
    return "spawn"


def get_default_worker_count(device_type: str) -> int:
    """The number of loader workers for one training process. Training on the CPU needs the cores itself."""
    if device_type == "cpu":
        return 0
    process_count = launch.get_local_world_size()
    worker_count = min(_MAX_WORKER_COUNT, count_usable_cores() // process_count - 1)
    if get_start_method() != "fork":  # spawned workers import PyTorch, and may use half of the free memory
        worker_count = min(
            worker_count, get_available_memory() // 2 // process_count // _SPAWNED_WORKER_BYTES
        )
    return max(1, worker_count)


def map_with_prefetch[ItemT, ResultT](
    function: Callable[[ItemT], ResultT], items: Iterable[ItemT], thread_count: int
) -> Generator[ResultT, None, None]:
    """Like `map`, with up to `thread_count` calls running while the caller handles one result."""
    pending: deque[Future[ResultT]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
