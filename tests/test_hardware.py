"""Device selection on mock machines, and exact fp32 on a GPU."""

import multiprocessing
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from dgseg.api.info import info
from dgseg.errors import DgsegError, DgsegWarning
from dgseg.hardware import Hardware, resolve_hardware

PYPI_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
V100, A100 = ("Tesla V100", (7, 0)), ("A100", (8, 0))

pytestmark = pytest.mark.filterwarnings("error::dgseg.errors.DgsegWarning")


@pytest.fixture
def mock_machine(monkeypatch, tmp_path):
    """`gpus` are those that PyTorch finds, and `driver` is what nvidia-smi prints."""

    def configure(gpus=(), kernels=PYPI_KERNELS, cuda="13.0", driver=None):
        def get_gpu(device):
            return gpus[torch.device(device).index or 0]

        fakes = {
            "is_available": lambda: bool(gpus),
            "device_count": lambda: len(gpus),
            "get_arch_list": lambda: kernels,
            "get_device_name": lambda device: get_gpu(device)[0],
            "get_device_capability": lambda device: get_gpu(device)[1],
            "get_device_properties": lambda device: SimpleNamespace(
                name=get_gpu(device)[0], total_memory=2**34
            ),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        if driver is not None:
            if sys.platform == "win32":
                pytest.skip("the mock nvidia-smi is a shell script")
            fields = zip(("name", "driver_version", "compute_cap"), driver, strict=False)
            cases = "".join(f"--query-gpu={field}) echo '{value}';; " for field, value in fields)
            (tool := tmp_path / "nvidia-smi").write_text(
                f"#!/bin/sh\ncase $1 in {cases}*) echo No; exit 6;; esac"
            )
            tool.chmod(0o755)

    return configure


@pytest.mark.parametrize(
    ("configuration", "pattern"),
    [
        ({"gpus": [V100]}, r"no kernels for the Tesla V100, of compute capability 7\.0.*whl/cu126"),
        ({"gpus": [("RTX 5090", (12, 0))], "kernels": ["sm_50", "sm_90a"], "cuda": "12.6"}, "whl/cu130"),
        ({"gpus": [("K80", (3, 7))]}, "such an old GPU"),
        ({"cuda": None, "driver": ("RTX 4070", "581.29", "8.9")}, "without CUDA.*RTX 4070.*whl/cu130"),
        ({"cuda": None, "driver": ("GTX 1080", "581.29", "6.1")}, "without CUDA.*whl/cu126"),
        ({"driver": ("A100", "550.54.15", "8.0")}, r"driver 550.*needs 580 or newer\. Install.*whl/cu126"),
        ({"driver": ("RTX 5090", "570.1", "12.0")}, "Update NVIDIA's driver to 580.*whl/cu130"),
        ({"driver": ("T4", "470.82")}, "Update NVIDIA's driver to 525.*whl/cu126"),
        ({"driver": ("A100", "590.1", "8.0")}, "cannot start CUDA on the A100"),
    ],
)
def test_unusable_gpu_is_diagnosed_with_a_fix(mock_machine, configuration, pattern):
    mock_machine(**configuration)
    with pytest.warns(DgsegWarning, match=f"^Running on the CPU.*{pattern}"):
        assert resolve_hardware().device.type == "cpu"
    with pytest.raises(DgsegError, match=pattern) as error:
        resolve_hardware("cuda")
    assert (info()["device"], info()["unused_cards"]) == ("cpu", [str(error.value)])
    assert resolve_hardware("cpu").device.type == "cpu"


@pytest.mark.parametrize(
    ("configuration", "expected"),
    [
        ({"gpus": [("RTX 4090", (8, 9))]}, "cuda in bf16"),
        ({"gpus": [V100], "kernels": ["sm_50", "sm_70"], "cuda": "12.6"}, "cuda in fp32"),
        ({"gpus": [("future", (13, 0))], "kernels": ["sm_120", "compute_120"]}, "cuda in bf16"),
        ({"gpus": [("MI300", (9, 4))], "kernels": ["gfx942"], "cuda": None}, "cuda in bf16"),
        ({"gpus": [V100, A100]}, "cuda:1 in bf16"),
    ],
)
def test_auto_selects_first_gpu_with_kernels(mock_machine, configuration, expected):
    mock_machine(**configuration)
    assert str(resolve_hardware()) == expected == "{device} in {precision}".format_map(info())
    assert info()["devices"][0] == {"device": "cuda:0", "name": configuration["gpus"][0][0], "gigabytes": 16}


@pytest.mark.parametrize("driver", [None, ()])
def test_auto_without_gpu_does_not_warn(mock_machine, driver):
    mock_machine(driver=driver)
    assert resolve_hardware().device.type == "cpu" and not info()["unused_cards"]
    with pytest.raises(DgsegError, match=r"no device 'cuda'\. Choose from: auto, cpu\."):
        resolve_hardware("cuda")


def test_hidden_gpu_is_reported_only_by_info(mock_machine, monkeypatch):
    mock_machine(driver=("A100", "590.1", "8.0"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_hardware().device.type == "cpu"
    assert "CUDA_VISIBLE_DEVICES hides the A100" in info()["unused_cards"][0]


def test_distributed_rank_does_not_fall_back_to_cpu(mock_machine, monkeypatch):
    mock_machine([A100, V100])
    for name, value in {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "")
    assert str(resolve_hardware()) == "cuda:0 in bf16"
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(DgsegError, match="no kernels for the Tesla V100"):
        resolve_hardware()


FP32_GPU = Hardware(torch.device("cuda"), "fp32")
CONVOLUTIONS, MATMUL = torch.backends.cudnn.conv, torch.backends.cuda.matmul


def read_cuda_flags():
    return [operator.fp32_precision for operator in (CONVOLUTIONS, MATMUL, torch.backends.cudnn.rnn)]


def read_all_flags():
    def read(getter):
        try:
            return getter()
        except RuntimeError:  # PyTorch rejects an older flag that disagrees with a newer one
            return "conflict"

    older = lambda: torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision
    return [*read_cuda_flags(), torch.backends.mkldnn.matmul.fp32_precision, *map(read, older)]


HOST_ACTIONS = {
    "global ieee": lambda: setattr(torch.backends, "fp32_precision", "ieee"),
    "global tf32": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "cuda tf32": lambda: setattr(torch.backends.cudnn, "fp32_precision", "tf32"),
    "conv tf32": lambda: setattr(CONVOLUTIONS, "fp32_precision", "tf32"),
    "matmul tf32": lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    "older cudnn": lambda: setattr(torch.backends.cudnn, "allow_tf32", True),
    "older matmul": lambda: setattr(MATMUL, "allow_tf32", True),
    "older high": lambda: torch.set_float32_matmul_precision("high"),
    "older medium": lambda: torch.set_float32_matmul_precision("medium"),
    "nothing": lambda: None,
}


def trace_flags(action, enters_context, results):
    """Record the flags after `action`, and after later changes of the flags that they may inherit from."""
    HOST_ACTIONS[action]()
    if enters_context:
        with pytest.raises(ZeroDivisionError), FP32_GPU.autocast():
            assert read_cuda_flags() == ["ieee"] * 3
            raise ZeroDivisionError
    trace = [read_all_flags()]
    for later_action in ("global ieee", "global tf32"):
        HOST_ACTIONS[later_action]()
        trace.append(read_all_flags())
    results.put(trace)


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's initial flags can only be kept by forking")
@pytest.mark.parametrize("action", HOST_ACTIONS)
def test_fp32_context_disables_tf32_and_restores_flag_inheritance(action):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for enters_context in (False, True):
        (process := context.Process(target=trace_flags, args=(action, enters_context, results))).start()
        process.join()
        assert process.exitcode == 0
    expected, actual = results.get(), results.get()
    assert actual == expected


def test_fp32_context_restores_flags_after_last_thread():
    host_flags, entered, may_exit = read_cuda_flags(), threading.Event(), threading.Event()

    def predict():
        with FP32_GPU.autocast():
            entered.set()
            may_exit.wait()

    with FP32_GPU.autocast():
        (other := threading.Thread(target=predict)).start()
        assert entered.wait(600)
    inner_flags = read_cuda_flags()
    may_exit.set()
    other.join()
    assert (inner_flags, read_cuda_flags()) == (["ieee"] * 3, host_flags) and host_flags[0] == "tf32"
