"""Exports for embedded devices: the mask output, opset 17, TensorRT's limits and the example programs."""

import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from PIL import Image
from support import make_model, make_synthetic_pair, perturb_weights, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.augment.geometry import resize_image
from dgseg.exports.mask_graph import add_pre_and_postprocessing
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.hardware import resolve_hardware
from dgseg.media.sizing import ResizeRule

CPU = resolve_hardware("cpu", "fp32")
EXAMPLES = Path(__file__).parents[2] / "examples"
FRAME = cv2.resize(make_synthetic_pair(np.random.default_rng(0))[0], (150, 110))
# The required subset of docs/operators.md in github.com/onnx/onnx-tensorrt, for TensorRT 10.15.
TENSORRT_OPERATORS = {
    *("Abs", "Add", "ArgMax", "AveragePool", "Cast", "Ceil", "Clip", "Concat", "Constant", "Conv"),
    *("DepthToSpace", "DequantizeLinear", "Div", "Erf", "Expand", "Floor", "Gather", "Gemm", "Greater"),
    *("LayerNormalization", "Less", "MatMul", "Max", "MaxPool", "Min", "Mul", "Pow", "QuantizeLinear"),
    *("Range", "Reciprocal", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize", "Shape", "Slice"),
    *("Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"),
}


def run_graph(model, frames, output="mask"):
    return create_onnxruntime_session(model.SerializeToString(), CPU.device).run(
        [output], {"frames": frames}
    )[0]


@given(
    st.tuples(st.integers(8, 300), st.integers(8, 300)),
    st.sampled_from(["native", "0.004MP", "90x50", "37%"]),
    st.booleans(),
    st.booleans(),
)
def test_mask_graph_resize_matches_opencv(size, rule, antialias, fixed):
    images, logits = (helper.make_tensor_value_info(name, 1, "NCYX") for name in ("images", "logits"))
    graph = helper.make_graph([helper.make_node("Identity", ["images"], ["logits"])], "", [images], [logits])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    rule = ResizeRule(size=rule, antialias=antialias)
    add_pre_and_postprocessing(model, rule, size if fixed else None)
    model.graph.output.append(images)
    frame = np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
    actual = 255 * run_graph(model, frame[None], "images")[0].transpose(1, 2, 0)
    np.testing.assert_allclose(actual, resize_image(frame, rule.compute_size(*size), antialias), atol=1)


def build_predictor(encoder, head, **options):
    model = make_model(encoder, {"kind": head, "width": 16}, **options)
    perturb_weights(model.network).eval()
    with torch.no_grad():  # so that every class wins somewhere
        images = torch.tensor(FRAME).permute(2, 0, 1)[None] / 255
        model.network.head.classifier.bias -= model.network(images).mean((0, 2, 3))
    return dgseg.Predictor.from_model(model, CPU).with_options({"size": "0.005MP"})


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, file = build_predictor("test_vit", "detail"), tmp_path_factory.mktemp("mask") / "model.onnx"
    assert (
        run_cli(
            "export",
            model.save(file.with_suffix(".safetensors")),
            "--output",
            "mask",
            "--opset",
            17,
            "--out",
            file,
        )
        == 0
    )
    return model, file


def assert_tensorrt_compatible(graph):
    onnx.checker.check_model(graph, full_check=True)
    assert ([opset.version for opset in graph.opset_import], graph.ir_version) == ([17], 8)
    assert {node.op_type for node in graph.graph.node} - TENSORRT_OPERATORS == set()
    nodes, types = graph.graph.node, onnx.TensorProto
    assert [(node.op_type, node.attribute[0].i) for node in nodes if "frames" in node.input] == [
        ("Cast", types.FLOAT)
    ]
    assert [(node.op_type, node.attribute[0].i) for node in nodes[-2:]] == [
        ("Cast", types.FLOAT),
        ("Cast", types.UINT8),
    ]


def test_mask_graph_matches_predictor_at_any_size(exported):
    model, file = exported
    assert_tensorrt_compatible(graph := onnx.load(file))
    assert len(np.unique(model.predict(FRAME))) == 3
    for frames in (np.stack([FRAME, ~FRAME]), FRAME[None, :50, :33], FRAME.repeat(5, 0).repeat(4, 1)[None]):
        masks, expected = run_graph(graph, frames), model.predict_batch(list(frames))
        assert masks.dtype == np.uint8 and (masks == expected).mean() > 0.98


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_mask_export_loads_in_both_runtimes(exported, runtime):
    model, file = exported
    actual, expected = dgseg.load(file, runtime=runtime).assess(FRAME), model.assess(FRAME)
    assert (actual.mask == expected.mask).mean() > 0.999 and actual.trust == pytest.approx(
        expected.trust, abs=1e-4
    )


@pytest.mark.slow
def test_fixed_symmetric_int8_export_is_tensorrt_compatible(tmp_path):
    model = build_predictor("mit", "segformer", mit={"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)})
    tiled, model, file = (
        model.with_options({"window": 64}),
        model.with_options({"size": "0.012MP"}),
        tmp_path / "m.onnx",
    )
    for index in range(2):
        write_file(tmp_path / f"calibration/{index}.png", np.roll(FRAME, index, 1))
    dgseg.export(
        tiled,
        file,
        output="mask",
        resize="0.012MP",
        size="150x110",
        opset=17,
        int8=tmp_path / "calibration",
        symmetric=True,
    )
    assert_tensorrt_compatible(graph := onnx.load(file))
    assert [dim.dim_value for dim in graph.graph.input[0].type.tensor_type.shape.dim] == [1, 110, 150, 3]
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    zero_points = [
        values[node.input[2]] for node in graph.graph.node if node.op_type.endswith("uantizeLinear")
    ]
    assert zero_points and all(tensor.dtype == np.int8 and not tensor.any() for tensor in zero_points)
    weights = [node.input[1] for node in graph.graph.node if node.op_type in ("Conv", "Gemm")]
    assert len(weights) == len(set(weights))  # the head runs once, and not for each strip of rows
    assert (run_graph(graph, FRAME[None])[0] == model.predict(FRAME)).mean() > 0.9
    assert (dgseg.load(file, runtime="onnxruntime").predict(FRAME) == model.predict(FRAME)).mean() > 0.9


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"opset": 16}, "from 17 to 20"),
        ({}, {"output": "masks"}, "logits or mask"),
        ({}, {"symmetric": True}, "Also pass 'int8'"),
        ({"size": "5MP"}, {"output": "mask"}, "'resize' of up to 4.1MP"),
        ({}, {"resize": "large"}, "'resize.size' cannot be"),
        ({"window": 64}, {"output": "mask"}, "works in tiles"),
    ],
)
def test_export_rejects_invalid_mask_options(tmp_path, overrides, options, message):
    with pytest.raises(DgsegError, match=message):
        dgseg.export(
            dgseg.Predictor.from_model(make_model(), CPU).with_options(overrides),
            tmp_path / "a.onnx",
            **options,
        )


def test_python_example_runs_without_pytorch(exported, tmp_path):
    model, file = exported
    for name in ("torch", "dgseg", "cv2"):
        write_file(tmp_path / f"{name}.py", "raise ImportError")
    script = shutil.copy(EXAMPLES / "segment.py", tmp_path)
    command = [sys.executable, script, file, write_file(tmp_path / "a.png", FRAME), tmp_path / "mask.png"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert (np.asarray(Image.open(tmp_path / "mask.png")) == model.predict(FRAME)).mean() > 0.98
    assert printed.startswith("ground: ")


def test_python_example_segments_video_and_camera(exported, tmp_path, monkeypatch):
    (model, file), clip, open_capture = exported, str(tmp_path / "clip.avi"), cv2.VideoCapture
    writer = cv2.VideoWriter(clip, cv2.VideoWriter.fourcc(*"FFV1"), 10, FRAME.shape[1::-1])
    for frame in (FRAME, ~FRAME):
        writer.write(frame[..., ::-1].copy())
    writer.release()
    monkeypatch.setattr(cv2, "VideoCapture", lambda source: open_capture({0: clip, clip: clip}[source]))
    for index, source in enumerate((clip, "0")):
        monkeypatch.setattr(sys, "argv", ["segment.py", str(file), source, out := f"{tmp_path}/{index}.mp4"])
        runpy.run_path(EXAMPLES / "segment.py", run_name="__main__")
        overlays = open_capture(out)
        assert (overlays.get(cv2.CAP_PROP_FRAME_COUNT), overlays.get(cv2.CAP_PROP_FPS)) == (2, 10)
        for frame in (FRAME, ~FRAME):
            actual, expected = (
                cv2.blur(overlay, (9, 9)) for overlay in (overlays.read()[1][..., ::-1], model.overlay(frame))
            )
            assert cv2.absdiff(actual, expected).mean() < 6  # the codec is lossy


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and a compiler")
def test_cpp_example_segments_frame_stream(exported, tmp_path):
    (model, file), frames = exported, np.stack([FRAME, ~FRAME])
    openvino = Path(find_spec("openvino").origin).with_name("cmake")
    subprocess.run(["cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DOpenVINO_DIR={openvino}"], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    command = [tmp_path / "segment", file, "150", "110"]
    written = subprocess.run(command, input=frames.tobytes(), check=True, stdout=subprocess.PIPE).stdout
    masks = np.frombuffer(written, np.uint8).reshape(2, 110, 150)
    assert (masks == model.predict_batch(list(frames))).mean() > 0.97
