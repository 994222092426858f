"""Distributed initialisation: two machines as network namespaces, and an existing process group."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from support import make_model
from torch import distributed as dist

import dgseg
from dgseg import processes
from dgseg.modelfile.storage import save_model

ADDRESSES = ("10.99.0.1", "10.99.0.2")

EXISTING_GROUP_SCRIPT = """
import sys, torch, torch.distributed as dist
from dgseg import processes

def compute_total():
    return processes.total(torch.tensor(1.0 + int(sys.argv[1]))).item()

dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[1]), world_size=2)
processes.init_distributed(torch.device("cpu"))
before_adopt = compute_total()
processes.adopt()
adopted = compute_total(), processes.all_gather_int(5 + processes.get_rank())
dist.destroy_process_group()
print(before_adopt, *adopted, compute_total())
"""


def run_concurrently(commands):
    """The standard output of each command."""
    with ExitStack() as stack:
        started = []
        for command in commands:
            started.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            stack.callback(started[-1].terminate)
        outputs = [process.communicate(timeout=200)[0] for process in started]
    assert [process.returncode for process in started] == [0] * len(started)
    return outputs


@pytest.fixture
def two_machines():
    """A command prefix for each network namespace. Both have the host name localhost."""
    if not (shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0):
        pytest.skip("needs root and iproute2")
    names = [f"dgseg-{os.getpid()}-{index}" for index in range(2)]

    def run_ip(arguments):
        return subprocess.run(["ip", *arguments.split()], capture_output=True).returncode == 0

    with ExitStack() as stack:
        for name in names:
            if not run_ip(f"netns add {name}"):
                pytest.skip("may not make network namespaces")
            stack.callback(run_ip, f"netns delete {name}")
        assert run_ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for step in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                assert run_ip(f"-n {name} {step}")
        renamed = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
        yield [["ip", "netns", "exec", name, *renamed] for name in names]


@pytest.mark.slow
def test_eval_on_two_hosts_with_loopback_names_matches_one_process(two_machines, tmp_path, target):
    save_model(make_model(), model := tmp_path / "model.safetensors")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command = ["-m", "dgseg", "eval", model, target, "--json", "--device", "cpu"]
    masters = "localhost", ADDRESSES[0]  # what the master's name means to each
    first, second = run_concurrently(
        [*machine, *torchrun, f"--node-rank={rank}", f"--master-addr={masters[rank]}", *command]
        for rank, machine in enumerate(two_machines)
    )
    assert (json.loads(first), second) == (dgseg.evaluate(model, target, device="cpu"), "")


@pytest.mark.slow
def test_existing_group_is_used_only_after_adopt(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    outputs = run_concurrently(
        [sys.executable, "-c", EXISTING_GROUP_SCRIPT, str(rank), store] for rank in range(2)
    )
    assert outputs == ["1.0 3.0 [5, 6] 1.0\n", "2.0 3.0 [5, 6] 2.0\n"]


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpu_backend_is_nccl_if_available(monkeypatch, has_nccl, expected):
    def raise_backend(backend, **_):
        raise LookupError(backend)

    monkeypatch.setattr("dgseg.launch.is_distributed_launch", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", raise_backend)
    with pytest.raises(LookupError, match=expected):
        processes.init_distributed(torch.device("cuda"))
