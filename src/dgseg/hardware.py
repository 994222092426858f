"""Selecting the device and the precision, and diagnosing a GPU that PyTorch cannot use."""

import os
import shutil
import subprocess
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dgseg import launch
from dgseg.errors import DgsegError, DgsegWarning
from dgseg.messages import format_option

_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}
"""The oldest NVIDIA driver for each major version of CUDA."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        """Compute in this precision. On a GPU, fp32 is not rounded to TF32."""
        if self.precision == "fp32":
            return _TF32_DISABLER if self.device.type == "cuda" else nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def use_device(self) -> AbstractContextManager[object]:
        """Make the device current, so that implicit work such as pinning memory touches no other GPU."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def move_to_device[ModuleT: torch.nn.Module](self, module: ModuleT) -> ModuleT:
        """Move a module to the device, in the memory layout in which convolutions are fastest."""
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"


class _Tf32Disabler(AbstractContextManager[None]):
    """Disables TF32. The flags are process-wide, so the last thread to exit restores them."""

    def __init__(self) -> None:
        self._lock, self._entry_count = threading.Lock(), 0
        self._restore_callbacks: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            if self._entry_count == 1:
                self._restore_callbacks = _disable_tf32()

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                for restore in self._restore_callbacks:
                    restore()


def _disable_tf32() -> list[Callable[[], None]]:
    """Set CUDA's fp32 precision to "ieee", and return the calls that restore the host's settings.

    An operator's `fp32_precision` inherits from the backend's, which inherits from the global one. Getters
    return the inherited value, so an operator's flag is written only if the host has set it explicitly.
    """
    backends: Any = torch.backends
    restore: list[Callable[[], None]] = []

    def override(owner: Any, explicit_value: str) -> None:
        restore.append(partial(setattr, owner, "fp32_precision", explicit_value))
        owner.fp32_precision = "ieee"

    global_value, backends.fp32_precision = backends.fp32_precision, "none"
    backend_value, cpu_matmul_value = backends.cudnn.fp32_precision, backends.mkldnn.matmul.fp32_precision
    matmul_value = backends.cuda.matmul.fp32_precision
    backends.fp32_precision = global_value
    with suppress(RuntimeError):  # raised if the host has overruled this legacy flag with a newer one
        if (legacy_value := torch.get_float32_matmul_precision()) != "highest":  # PyTorch checks both
            restore.append(partial(torch.set_float32_matmul_precision, legacy_value))
            torch.set_float32_matmul_precision("highest")
            override(backends.cuda.matmul, matmul_value)
            override(backends.mkldnn.matmul, cpu_matmul_value)
    override(backends.cudnn, backend_value)  # this flag covers cuBLAS too
    for operator in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
        if operator.fp32_precision != "ieee":
            override(operator, operator.fp32_precision)
    return restore


_TF32_DISABLER = _Tf32Disabler()


def resolve_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """Resolve "auto" to the fastest choice that is safe, and reject what this machine lacks."""
    resolved_device = _resolve_device(str(device))  # it may be a torch.device
    if precision == "auto":
        precision = get_default_precision(resolved_device)
    elif precision not in ("fp32", "bf16", "fp16"):
        raise DgsegError(f"Unknown precision '{precision}'. Choose from: auto, fp32, bf16, fp16.")
    elif precision == "fp16" and resolved_device.type != "cuda":
        raise DgsegError(
            f"The precision fp16 needs a CUDA device, not '{resolved_device}'. Use ",
            format_option("precision", "auto"),
            ".",
        )
    elif precision == "bf16" and not supports_bf16(resolved_device):
        raise DgsegError(
            f"The device '{resolved_device}' has no bf16 instructions, and emulating them is 7 to 100 "
            "times slower. Use ",
            format_option("precision", "fp32"),
            ".",
        )
    return Hardware(resolved_device, precision)


def get_default_precision(device: torch.device) -> str:
    return "bf16" if supports_bf16(device) else "fp32"


def supports_bf16(device: torch.device) -> bool:
    """Whether the device computes bf16 natively. PyTorch's own checks also accept emulation."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        features = torch.cpu.get_capabilities()
        return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return False


def list_devices() -> list[str]:
    """The names of the devices that PyTorch finds, the fastest type first."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [f"cuda:{index}" for index in range(gpu_count)]
    if torch.backends.mps.is_available():
        names.append("mps")
    return [*names, "cpu"]


def get_default_device() -> torch.device:
    """The device that "auto" selects in a single process."""
    name = next(
        name for name in list_devices() if not (name.startswith("cuda") and diagnose_cuda_device(name))
    )
    return torch.device("cuda" if name == "cuda:0" else name)  # "cuda" follows the host's set_device


def _resolve_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    devices, process_count = list_devices(), launch.get_local_world_size()
    gpus = [device for device in devices if device.startswith("cuda")]
    choices = ["auto", "cuda", *devices] if gpus else ["auto", *devices]
    if name not in choices:
        if name.startswith("cuda") and not gpus and (diagnosis := diagnose_cuda_device()):
            raise DgsegError(diagnosis)
        raise DgsegError(f"This machine has no device '{name}'. Choose from: {', '.join(choices)}.")
    if process_count > 1 and (gpus or "mps" in devices):
        if name not in ("auto", "cuda") or process_count > len(gpus):
            raise DgsegError(
                f"Each of this machine's {process_count} processes needs its own CUDA device, and it has "
                f"{len(gpus)}. Start at most that many and pass ",
                format_option("device", "auto"),
                ", or pass ",
                format_option("device", "cpu"),
                ".",
            )
        name = gpus[launch.get_local_rank()]
    if name == "auto":
        device = get_default_device()
        if device.type == "cpu" and not are_gpus_hidden() and (diagnosis := diagnose_cuda_device()):
            warnings.warn(f"Running on the CPU. {diagnosis}", DgsegWarning, stacklevel=1)
        return device
    if name.startswith("cuda") and (diagnosis := diagnose_cuda_device(name)):
        raise DgsegError(diagnosis)
    return torch.device(name)


def are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def diagnose_cuda_device(device: str = "cuda") -> str | None:
    """Why PyTorch cannot use an NVIDIA GPU, and the fix. None if it can, or if there is no such GPU."""
    if torch.cuda.is_available():
        is_nvidia = torch.version.cuda is not None
        return _diagnose_missing_kernels(torch.device(device)) if is_nvidia else None
    if not (name := _query_nvidia_smi("name")):
        return None
    if are_gpus_hidden():
        return f"CUDA_VISIBLE_DEVICES hides the {name}. Unset it to use the GPU."
    driver = int(_query_nvidia_smi("driver_version").partition(".")[0] or 0)
    hint = _suggest_torch_build(float(_query_nvidia_smi("compute_cap") or 7.5), driver)
    if not (cuda := torch.version.cuda):
        return f"This PyTorch ({torch.__version__}) is built without CUDA, and cannot use the {name}. {hint}"
    if driver < (min_driver := _MIN_DRIVER_VERSIONS.get(cuda.partition(".")[0], 0)):
        return (
            f"The {name} has driver {driver}, and this PyTorch is built for CUDA {cuda}, which needs "
            f"{min_driver} or newer. {hint}"
        )
    return (
        f"PyTorch cannot start CUDA on the {name}. Check CUDA_VISIBLE_DEVICES, and restart the machine if "
        "its driver has been updated."
    )


def _diagnose_missing_kernels(device: torch.device) -> str | None:
    """Machine code (sm_86) runs on later GPUs of its major version, and PTX (compute_86) on any."""
    major, minor = torch.cuda.get_device_capability(device)
    for target in torch.cuda.get_arch_list():
        kind, _, number = target.partition("_")
        built_capability = divmod(int(number.rstrip("af")), 10)
        if built_capability <= (major, minor) and (kind == "compute" or built_capability[0] == major):
            return None
    return (
        f"This PyTorch ({torch.__version__}) has no kernels for the {torch.cuda.get_device_name(device)}, of "
        f"compute capability {major}.{minor}. "
        f"{_suggest_torch_build(major + minor / 10, _MIN_DRIVER_VERSIONS['13'])}"
    )


def _suggest_torch_build(capability: float, driver: int) -> str:
    """PyTorch's builds for CUDA 12.6 cover capabilities 5.0 to 9.0, and those for CUDA 13 start at 7.5."""
    if capability < 5:
        return "No PyTorch that dgseg works with supports such an old GPU. Choose the device 'cpu'."
    needs_cuda_12 = capability < 7.5 or (capability < 10 and driver < _MIN_DRIVER_VERSIONS["13"])
    min_driver = _MIN_DRIVER_VERSIONS["12" if needs_cuda_12 else "13"]
    action = (
        f"Update NVIDIA's driver to {min_driver} or newer, and install" if driver < min_driver else "Install"
    )
    return (
        f'{action} a compatible build: "pip uninstall torch torchvision", then "pip install torch '
        f'torchvision -i https://download.pytorch.org/whl/{"cu126" if needs_cuda_12 else "cu130"}".'
    )


def _query_nvidia_smi(field: str) -> str:
    """A field of the first NVIDIA GPU, or "". It works whichever PyTorch build is installed."""
    if tool := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            query = [tool, f"--query-gpu={field}", "--format=csv,noheader"]
            output = subprocess.run(query, capture_output=True, check=True, timeout=10).stdout
            value = output.decode(errors="replace").partition("\n")[0].strip()
            return "" if "N/A" in value else value
    return ""
