"""The interface through which a predictor runs a network. It imports no torch."""

from collections.abc import Callable
from threading import RLock
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import NUMPY_DEVICE, Array, Device, get_device_type
from dgseg.inference.transfers import copy_to_host
from dgseg.threads import get_io_thread_count, import_torch

if TYPE_CHECKING:
    from dgseg.cuda_graphs import GraphCache
    from dgseg.hardware import Hardware
    from dgseg.inference.weight_tracking import WeightTracker

InferenceFunction = Callable[[], list[Array]]
"""Calls a runner any number of times, and returns arrays on its device."""

_CPU_BATCH_PIXELS = 2**16
"""On a CPU, batching helps only while the operator overhead exceeds the arithmetic."""
_GPU_BATCH_PIXELS = 2**22


class NumpyHardware(NamedTuple):
    """Replaces `Hardware` for a runner that takes and returns NumPy arrays."""

    precision: str
    device: Literal["cpu"] = NUMPY_DEVICE


class Runner:
    """Maps B×3×H×W RGB in [0, 1] to B×classes×h×w logits, which are yet to be upsampled to H×W."""

    runtime: str
    align_corners: bool = False
    fixed_size: tuple[int, int] | None = None
    """The input height and width, if the network accepts only one size."""
    tracker: "WeightTracker | None" = None
    """The tracker of the PyTorch network. None for an export."""
    file_digest: str | None = None
    """The SHA-256 of an export's file."""
    graphs: "GraphCache | None" = None
    """Present if the network can be replayed from CUDA graphs."""
    class_count: int = 0
    """The number of output classes. It is set only together with `graphs`."""

    def __init__(self, hardware: "Hardware | NumpyHardware") -> None:
        self.device: Device = hardware.device
        self.precision = hardware.precision
        self._lock = RLock()

    def __call__(self, images: Array) -> Array:
        raise NotImplementedError

    def __str__(self) -> str:
        return "{device} in {precision} ({runtime})".format_map(self.protocol)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())

    @property
    def device_type(self) -> str:
        return get_device_type(self.device)

    @property
    def hardware(self) -> "Hardware":
        """The device and precision as PyTorch objects. This imports torch, unlike `device_type`."""
        import_torch()
        import torch

        from dgseg.hardware import Hardware

        return Hardware(torch.device(self.device), self.precision)

    @property
    def max_batch_pixels(self) -> int:
        """The maximum number of input pixels in a batch. With 0, every batch is one image."""
        return _CPU_BATCH_PIXELS if self.device_type == "cpu" else _GPU_BATCH_PIXELS

    @property
    def input_thread_count(self) -> int:
        """The number of threads that decode and resize inputs. On a CPU, the network needs the cores."""
        return 1 if self.device_type == "cpu" else get_io_thread_count()

    @property
    def is_stateless(self) -> bool:
        """Whether two threads may run it at once. A method may keep state; an exposed network may change."""
        return False

    @property
    def protocol(self) -> dict[str, Any]:
        return {
            "precision": self.precision,
            "device": self.device_type,
            "runtime": self.runtime,
        }

    def run(self, function: InferenceFunction) -> list[NDArray[Any]]:
        """Call `function` under the lock with the caller's autocast disabled, and return host arrays."""
        if isinstance(self.device, str):
            with self._lock, np.errstate(all="ignore"):  # the caller reports scores that are not finite
                return self._run(function)
        import torch

        from dgseg.models.ops import disable_autocast

        with self._lock, self.hardware.use_device(), disable_autocast(torch.empty(0, device=self.device)):
            return self._run(torch.inference_mode()(function))

    def _run(self, function: InferenceFunction) -> list[NDArray[Any]]:
        return copy_to_host(function(), self.device)
