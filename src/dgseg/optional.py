"""Importing the packages of the optional extras."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dgseg.errors import DgsegError


def import_optional(package: str, extra: str) -> Any:
    """Import `package`, or raise an error that names its `extra`.

    ONNX Runtime, OpenVINO, MLflow and W&B send telemetry, so it is disabled first.
    """
    if extra in ("onnx", "openvino"):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    elif extra == "mlflow":
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    elif extra == "wandb":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    try:
        module = import_module(package)
    except ImportError:
        raise _build_missing_error(package, extra) from None
    if package == "onnxruntime":
        module.disable_telemetry_events()  # for Windows builds, which ignore the variable
    return module


def check_installed(package: str, extra: str) -> None:
    """Raise the error of `import_optional` without importing `package`."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:  # a directory of logs named `wandb` is a namespace package
        raise _build_missing_error(package, extra)


def _build_missing_error(package: str, extra: str) -> DgsegError:
    return DgsegError(f'This needs {package}. Install it with: pip install "dgseg[{extra}]"')
