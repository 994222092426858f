"""Distributed collectives under torchrun. In a single process they are no-ops."""

import atexit
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch import distributed as dist

from dgseg import launch
from dgseg.errors import DgsegError
from dgseg.launch import OtherRankError

_groups: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""The process groups. They are weakly referenced, since one that outlives `destroy_process_group` may abort
the program at exit.

"world" is the default group. "cpu" is a Gloo group, whose collectives never wait for a GPU. "long_timeout" is
a Gloo group with a timeout of one day, for waiting while rank 0 checks a large dataset.
"""


def init_distributed(device: torch.device) -> None:
    """Join the processes that torchrun started. An existing process group is not used without `adopt`."""
    if launch.is_distributed_launch() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has none
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore("dgseg", store)
        with launch.use_environment_defaults(_resolve_gloo_interface(store, rank, world_size)):
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
            _create_cpu_groups()
        atexit.register(dist.destroy_process_group)


def adopt() -> None:
    """Make dgseg work across the process group that your own program has made, until that is destroyed.

    Call it in every process, after `torch.distributed.init_process_group`. Without a group it does nothing.
    """
    if dist.is_initialized() and not _is_initialized():
        store = _get_default_group().get_group_store()
        with launch.use_environment_defaults(
            _resolve_gloo_interface(store, dist.get_rank(), dist.get_world_size())
        ):
            _create_cpu_groups()


def _get_default_group() -> Any:
    return dist.group.WORLD


def _is_initialized() -> bool:
    return "world" in _groups and _groups["world"] is _get_default_group()


def _create_cpu_groups() -> None:
    _groups["cpu"] = dist.new_group(backend="gloo")
    _groups["long_timeout"] = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    _groups["world"] = _get_default_group()


def _resolve_gloo_interface(store: dist.Store, rank: int, world_size: int) -> dict[str, str]:
    """The variable that selects a reachable interface. By default Gloo often listens on loopback."""
    if not launch.is_distributed_launch() or world_size == launch.get_local_world_size():
        return {}
    address = _find_local_address(os.environ["MASTER_ADDR"])
    store.set(f"dgseg/address/{rank}", address)
    if _find_local_address(socket.gethostname()):
        return {}
    if not address:  # on the master, use the route to another rank
        others = (store.get(f"dgseg/address/{other_rank}").decode() for other_rank in range(world_size))
        address = next(map(_find_local_address, filter(None, others)), "")
    if not address:
        return {}
    import psutil

    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    return {"GLOO_SOCKET_IFNAME": interfaces[address]} if address in interfaces else {}


def _find_local_address(host: str) -> str:
    """This machine's address on the route to a host, or nothing if that is loopback. No packet is sent."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            if not ip_address(address := probe.getsockname()[0]).is_loopback:
                return address
    return ""


def get_world_size() -> int:
    return dist.get_world_size() if _is_initialized() else 1


@contextmanager
def suspend_distributed() -> Iterator[None]:
    """Within the block, this process acts as rank 0 of a world of size 1."""
    world = _groups.pop("world", None)
    try:
        yield
    finally:
        if world is not None:
            _groups["world"] = world


def get_rank() -> int:
    return dist.get_rank() if _is_initialized() else 0


def is_main_process() -> bool:
    """Whether this is rank 0, which alone writes files."""
    return get_rank() == 0


def all_gather_int(number: int, long_timeout: bool = False) -> list[int]:
    """Every rank's `number`, in rank order."""
    if get_world_size() == 1:
        return [number]
    numbers = torch.zeros(get_world_size(), dtype=torch.int64)
    numbers[get_rank()] = number
    dist.all_reduce(numbers, group=_groups["long_timeout" if long_timeout else "cpu"])
    return numbers.tolist()


def all_gather_json(value: Any) -> list[Any]:
    """Every rank's JSON-serialisable `value`, in rank order. Nothing is unpickled."""
    content = bytearray(json.dumps(value).encode())
    lengths = all_gather_int(len(content), long_timeout=True)
    parts = (contents := torch.zeros(sum(lengths), dtype=torch.uint8)).split(lengths)
    parts[get_rank()].copy_(torch.frombuffer(content, dtype=torch.uint8))
    all_reduce_cpu(contents)
    return [json.loads(part.numpy().tobytes()) for part in parts]


def all_reduce_cpu(values: Tensor) -> Tensor:
    """Sum a CPU tensor over the processes, in place."""
    if get_world_size() > 1:
        dist.all_reduce(values, group=_groups["cpu"])
    return values


def total(values: Tensor) -> Tensor:
    """The sum of a tensor on the training device over the processes. Gradients flow back to each."""
    return values if get_world_size() == 1 else _AllReduceSum.apply(values)


def all_gather_rows(rows: Tensor) -> Tensor:
    """All processes' rows of a tensor on the training device, in the order of their ranks."""
    lengths = all_gather_int(len(rows))
    before, after = (
        rows.new_zeros(sum(part), *rows.shape[1:])
        for part in (lengths[: get_rank()], lengths[get_rank() + 1 :])
    )
    return total(torch.cat([before, rows, after]))


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        summed = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed)
        return summed

    @staticmethod
    def backward(_context: Any, *gradients: Tensor) -> Tensor:
        return total(gradients[0])


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """A barrier at the end of the block. If any rank raises, all do, and the lowest of them reports why."""
    try:
        yield
    except (DgsegError, OSError):
        if all_gather_int(1, long_timeout=True).index(1) != get_rank():
            raise OtherRankError from None
        raise
    if any(all_gather_int(0, long_timeout=True)):
        raise OtherRankError


@contextmanager
def run_main_process_first() -> Iterator[None]:
    """Run the block on rank 0 before the other ranks, which can then reuse a cached result."""
    if not is_main_process():
        with synchronize_errors():
            pass
    with synchronize_errors():
        yield
    if is_main_process():
        with synchronize_errors():
            pass
