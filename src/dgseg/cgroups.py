"""The CPU and memory limits that Linux control groups put on this process, as in a container or a job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def get_cpu_limit() -> float:
    """The smallest CPU quota of this process's cgroup and its ancestors, in cores, or infinity."""
    limit = math.inf
    for directory in _iter_directories("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # cgroup v2, v1
            if (values := _read_integers(directory, names)) and values[0] > 0:
                limit = min(limit, values[0] / values[1])
    return limit


def get_memory_limit() -> float:
    """The smallest memory limit of this process's cgroup and its ancestors, in bytes, or infinity."""
    limits = (
        limit
        for directory in _iter_directories("memory")
        for name in ("memory.max", "memory.limit_in_bytes")  # cgroup v2, v1
        for limit in _read_integers(directory, (name,))
    )
    return min(limits, default=math.inf)


def _iter_directories(controller: str) -> Iterator[Path]:
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = PurePosixPath(group.lstrip("/"))
                yield from (_MOUNT / controllers / ancestor for ancestor in (path, *path.parents))


def _read_integers(directory: Path, names: tuple[str, ...]) -> list[int]:
    """The files' numbers. The list is empty if a file is absent or holds "max"."""
    try:
        return [int(word) for name in names for word in (directory / name).read_text().split()]
    except (OSError, ValueError):
        return []
