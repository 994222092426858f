"""Opening a model or an ONNX export as a predictor."""

import hashlib

from dgseg.exports.onnx_file import read_export
from dgseg.exports.runtimes import create_export_runner
from dgseg.files import expand_path
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.parsing import is_onnx_path


def open_predictor(name: str, device: str, precision: str, runtime: str = "auto") -> Predictor:
    """`runtime` applies only to an ONNX export."""
    if not is_onnx_path(path := expand_path(name)):
        from dgseg.hardware import resolve_hardware
        from dgseg.modelfile.loading import open_model

        hardware = resolve_hardware(device, precision)
        return Predictor.from_model(open_model(name), hardware)
    graph, config, int8 = read_export(path, "openvino" if runtime == "openvino" else "onnx")
    runner = create_export_runner(graph, int8, runtime, device, precision)
    with path.open("rb") as file:
        runner.file_digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Predictor(runner, config)
