"""Running an export in ONNX Runtime or OpenVINO. On a CPU, this imports no torch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from dgseg.errors import DgsegError, validate_choice
from dgseg.exports.onnx_file import COARSE_LOGITS_NAME, INPUT_NAME, get_fixed_size
from dgseg.inference.arrays import NUMPY_DEVICE, Array, Device, get_namespace
from dgseg.inference.base_runner import NumpyHardware, Runner
from dgseg.inference.transfers import copy_to_host
from dgseg.messages import format_option
from dgseg.optional import import_optional
from dgseg.progress import DEFAULT_PROGRESS
from dgseg.threads import get_compute_thread_count, import_torch

if TYPE_CHECKING:
    from dgseg.hardware import Hardware

RUNTIMES = ("auto", "onnxruntime", "openvino")

_CUDA_PROVIDER = "CUDAExecutionProvider"
_MAX_STATIC_SHAPE_COUNT = 3


class ExportRunner(Runner):
    def __init__(self, model: Any, int8: bool, hardware: "Hardware | NumpyHardware") -> None:
        """Removes the last node, which upsamples the logits, from the onnx.ModelProto `model`."""
        super().__init__(hardware)
        self.int8 = int8
        graph = model.graph
        mode = next(
            attribute.s
            for attribute in graph.node[-1].attribute
            if attribute.name == "coordinate_transformation_mode"
        )
        self.align_corners = mode == b"align_corners"
        self.fixed_size = get_fixed_size(model)
        del graph.node[-1]
        graph.output[0].name = COARSE_LOGITS_NAME
        graph.output[0].type.tensor_type.ClearField("shape")

    @property
    def max_batch_pixels(self) -> int:
        return 0 if self.fixed_size else super().max_batch_pixels

    @property
    def protocol(self) -> dict[str, Any]:
        mixed = "int8" if self.precision == "fp32" else f"int8 and {self.precision}"
        return super().protocol | ({"precision": mixed} if self.int8 else {})


class OnnxRuntimeRunner(ExportRunner):
    runtime = "onnxruntime"

    def __init__(self, model: Any, int8: bool, hardware: "Hardware | NumpyHardware") -> None:
        super().__init__(model, int8, hardware)
        self.session = create_onnxruntime_session(model.SerializeToString(), hardware.device)
        # ONNX Runtime falls back to the CPU if CUDA's libraries do not load.
        if _CUDA_PROVIDER not in self.session.get_providers():
            self.device = NUMPY_DEVICE

    def __call__(self, images: Array) -> Array:
        (host_images,) = copy_to_host([images], images.device)
        (logits,) = self.session.run([COARSE_LOGITS_NAME], {INPUT_NAME: np.ascontiguousarray(host_images)})
        return get_namespace(images.device).asarray(logits, device=images.device)


def create_onnxruntime_session(model: bytes, device: Device = NUMPY_DEVICE) -> Any:
    runtime = import_optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_compute_thread_count()
    options.log_severity_level = 3
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # postprocessing needs the cores next
    # By default, the CUDA provider rounds fp32 convolutions and matrix products to TF32.
    cuda_providers = (
        [(_CUDA_PROVIDER, {"device_id": device.index or 0, "use_tf32": 0})]
        if not isinstance(device, str) and device.type == "cuda"
        else []
    )
    session = runtime.InferenceSession(model, options, [*cuda_providers, "CPUExecutionProvider"])
    session.disable_fallback()  # otherwise a failed run would move it to the CPU permanently
    return session


class OpenVinoRunner(ExportRunner):
    runtime = "openvino"

    def __init__(self, model: Any, int8: bool, precision: str) -> None:
        """`precision` is "fp32", "bf16", or "auto" for bf16 if the processor computes it natively."""
        self._core = import_optional("openvino", "openvino").Core()
        has_bf16 = precision != "fp32" and "BF16" in self._core.get_property(
            "CPU", "OPTIMIZATION_CAPABILITIES"
        )
        if precision not in ("auto", "fp32") and not (precision == "bf16" and has_bf16):
            _resolve_hardware("cpu", precision)  # raises the same error as for a PyTorch model
        super().__init__(model, int8, NumpyHardware("bf16" if has_bf16 else "fp32"))
        self._model = self._core.read_model(model.SerializeToString())
        self._compiled: dict[tuple[int, ...] | None, Any] = {}

    @property
    def max_batch_pixels(self) -> int:
        """No batching, since every batch size would be another shape to compile."""
        return 0

    def __call__(self, images: Array) -> Array:
        """A static shape is twice as fast, so the first few shapes are compiled separately."""
        shape = tuple(images.shape)
        key = shape if shape in self._compiled or len(self._compiled) < _MAX_STATIC_SHAPE_COUNT else None
        if key not in self._compiled:
            model = self._model.clone()
            if key:
                model.reshape(list(key))
            settings = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": get_compute_thread_count(),
                "INFERENCE_PRECISION_HINT": "f32" if self.precision == "fp32" else "bf16",
                "ENABLE_CPU_PINNING": False,
            }
            self._compiled[key] = self._core.compile_model(model, "CPU", settings)
        return self._compiled[key](np.ascontiguousarray(images))[0]


def create_export_runner(model: Any, int8: bool, runtime: str, device: str, precision: str) -> Runner:
    """For `runtime="auto"`: ONNX Runtime if it can use the GPU, and otherwise OpenVINO if installed."""
    validate_choice("runtime", runtime, RUNTIMES)
    gpu = None
    if runtime != "openvino" and device != "cpu" and (device != "auto" or _has_cuda_provider()):
        hardware = _resolve_hardware(device, "fp32")
        gpu = hardware if hardware.device.type == "cuda" and _has_cuda_provider() else None
    if device not in ("auto", "cpu") and not gpu:
        raise DgsegError(
            f"An export runs on '{device}' only in ONNX Runtime's CUDA build. Use ",
            format_option("device", "cpu"),
            ".",
        )
    if runtime == "openvino" or (runtime == "auto" and not gpu and find_spec("openvino")):
        return OpenVinoRunner(model, int8, "fp32" if int8 and precision == "auto" else precision)
    if precision not in ("auto", "fp32"):
        raise DgsegError(
            f"ONNX Runtime does not run an export in {precision}. Use ",
            format_option("precision", "fp32"),
            ".",
        )
    runner = OnnxRuntimeRunner(model, int8, gpu or NumpyHardware("fp32"))
    if gpu and runner.device_type == "cpu":
        reason = "ONNX Runtime could not start on the GPU: it needs the CUDA and cuDNN that it was built for."
        if device != "auto":
            raise DgsegError(f"{reason} Install those, or use ", format_option("device", "cpu"), ".")
        DEFAULT_PROGRESS.warn(f"{reason} The export runs on the CPU.")
    return runner


def _resolve_hardware(device: str, precision: str) -> "Hardware":
    import_torch()
    from dgseg.hardware import resolve_hardware

    return resolve_hardware(device, precision)


def _has_cuda_provider() -> bool:
    if not find_spec("onnxruntime"):
        return False
    return _CUDA_PROVIDER in import_optional("onnxruntime", "onnx").get_available_providers()
