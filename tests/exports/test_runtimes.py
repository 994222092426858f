"""The precision and telemetry settings of ONNX Runtime and OpenVINO."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import torch
from onnx import helper
from support import write_file

from dgseg.exports.onnx_file import COARSE_LOGITS_NAME, INPUT_NAME, OUTPUT_NAME
from dgseg.exports.runtimes import OpenVinoRunner, create_onnxruntime_session
from dgseg.optional import import_optional


def test_cuda_provider_disables_tf32():
    with mock.patch.object(import_optional("onnxruntime", "onnx"), "InferenceSession") as session_class:
        create_onnxruntime_session(b"", torch.device("cuda", 1))
    assert session_class.call_args.args[2][0] == ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})


def test_openvino_runner_requests_fp32():
    """Without the hint, OpenVINO takes bf16 or fp16 on processors that have it."""
    nodes = [
        helper.make_node("Mul", [INPUT_NAME, INPUT_NAME], [COARSE_LOGITS_NAME]),
        helper.make_node(
            "Resize", [COARSE_LOGITS_NAME], [OUTPUT_NAME], coordinate_transformation_mode="half_pixel"
        ),
    ]
    images, logits = (helper.make_tensor_value_info(name, 1, "NCYX") for name in (INPUT_NAME, OUTPUT_NAME))
    graph = helper.make_graph(nodes, "square", [images], [logits])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    runner = OpenVinoRunner(model, int8=False, precision="fp32")
    runner._core = core = mock.Mock(wraps=runner._core)
    values = np.full((1, 3, 4, 4), 1 + 2**-11, np.float32)  # neither bf16 nor fp16 can represent it
    assert np.array_equal(runner(values), values * values)
    assert core.compile_model.call_args.args[2]["INFERENCE_PRECISION_HINT"] == "f32"


def test_runtime_telemetry_is_disabled_before_import(tmp_path):
    """The mocks of both runtimes fail if telemetry is enabled at import."""
    write_file(
        tmp_path / "onnxruntime.py",
        "import os\nassert os.environ['ORT_DISABLE_TELEMETRY']\ndisable_telemetry_events = int",
    )
    write_file(tmp_path / "openvino_telemetry.py", "raise SystemExit(1)")
    write_file(tmp_path / "openvino.py", "try:\n    import openvino_telemetry\nexcept ImportError:\n    pass")
    script = (
        "from dgseg.optional import import_optional as o; o('onnxruntime', 'onnx'); o('openvino', 'openvino')"
    )
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment).returncode == 0
