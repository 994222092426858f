"""The environment variables of this process, such as those that torchrun sets. It imports no torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dgseg.errors import DgsegError


class OtherRankError(DgsegError):
    """Another process of the same command has failed, and reports why."""

    def __init__(self) -> None:
        super().__init__("Another process has failed. See its message.")


def is_distributed_launch() -> bool:
    """Whether torchrun or a similar launcher has started several processes."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_global_rank_zero() -> bool:
    """Whether this process shows progress and results."""
    return not is_distributed_launch() or os.environ["RANK"] == "0"


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if is_distributed_launch() else 0


def get_local_world_size() -> int:
    """The number of launched processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_distributed_launch() else 1


@contextmanager
def use_environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Within the block, the variables that the user has not set have these values."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
