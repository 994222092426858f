import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import CLASSES, make_model, make_synthetic_pair, perturb_weights, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.errors import DgsegWarning
from dgseg.exports import runtimes
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.hardware import Hardware
from dgseg.modelfile.storage import save_model

SMALL_MIT = {"mit": {"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)}}
CPU = torch.device("cpu")
IMAGE, _ = make_synthetic_pair(np.random.default_rng(7), (61, 83))


@pytest.fixture(scope="module")
def exported(tmp_path_factory, revt_run):
    return Path(dgseg.export(revt_run, tmp_path_factory.mktemp("export") / "model.onnx")["file"])


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_export_scores_and_predicts_like_model(revt_run, exported, target, runtime):
    metadata = {entry.key: entry.value for entry in onnx.load(exported).metadata_props}
    assert (json.loads(metadata["classes"]), metadata["resize"]) == (
        list(CLASSES),
        dgseg.load(revt_run).options.size,
    )
    (reference,), (result,) = (
        dgseg.evaluate(revt_run, target)["results"],
        dgseg.evaluate(exported, target, runtime=runtime)["results"],
    )
    assert result["miou"] == pytest.approx(reference["miou"], abs=0.05)
    assert (result["protocol"]["runtime"], result["protocol"]["precision"]) == (runtime, "fp32")
    options = {
        "size": "native",
        "flip": True,
        "window": 56,
        "scales": [0.6, 0.7, 0.8, 1],
    }  # more shapes than OpenVINO compiles statically
    masks = [
        dgseg.load(exported, runtime=runtime, **options).predict(IMAGE),
        dgseg.load(revt_run, **options).predict(IMAGE),
    ]
    assert (masks[0] == masks[1]).mean() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_export_predictor_is_thread_safe(exported, runtime):
    model, images = dgseg.load(exported, runtime=runtime), [np.roll(IMAGE, shift, 1) for shift in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert np.array_equal(list(pool.map(model.predict, images)), list(map(model.predict, images)))


@pytest.mark.slow
def test_predict_and_serve_with_export_import_no_heavy_module(exported, target, tmp_path):
    script = """
import sys
import dgseg, dgseg.cli
model, image, out = sys.argv[1:]
dgseg.load(model, runtime="onnxruntime", window=32, flip=True).assess(image, confidence=True)
list(dgseg.stream(dgseg.load(model, runtime="onnxruntime"), image))
dgseg.cli.app(["predict", model, image, "--out", out], standalone_mode=False)
heavy_modules = {"torch", "timm", "transformers", "scipy", "sklearn", "matplotlib", "fastapi"}
print(sorted(heavy_modules & set(sys.modules)))
from pathlib import Path
from starlette.testclient import TestClient
client = TestClient(dgseg.create_app(model), "http://localhost")
response = client.post("/v1/predict", content=Path(image).read_bytes())
assert response.content == Path(out, "masks/0.png").read_bytes()
print(sorted(heavy_modules & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, exported, target / "images/0.png", tmp_path]
    assert subprocess.check_output(command, text=True).splitlines()[-2:] == ["[]", "['fastapi']"]


@pytest.mark.slow
def test_load_reports_onnxruntime_cpu_fallback(exported, monkeypatch):
    """As on a machine with a GPU, where ONNX Runtime cannot load CUDA's libraries."""

    def resolve_hardware(device, _):
        return Hardware(torch.device("cpu" if device == "cpu" else "cuda"), "fp32")

    monkeypatch.setattr(runtimes, "_resolve_hardware", resolve_hardware)
    monkeypatch.setattr(runtimes, "_has_cuda_provider", lambda: True)
    monkeypatch.setattr(
        runtimes, "create_onnxruntime_session", lambda graph, _: create_onnxruntime_session(graph, CPU)
    )
    with pytest.raises(DgsegError, match="could not start on the GPU"):
        dgseg.load(exported, "cuda")
    with pytest.warns(DgsegWarning, match="runs on the CPU"):
        model = dgseg.load(exported)
    assert model.protocol["device"] == "cpu" and model.predict(IMAGE).shape == IMAGE.shape[:2]


@pytest.mark.slow
def test_export_uses_current_weights_without_modifying_predictor(tmp_path):
    save_model(make_model("mit", **SMALL_MIT), tmp_path / "model.safetensors")
    model = dgseg.load(tmp_path / "model.safetensors", "cpu", size="64x64", bit_depth=12)
    network, rng_state = perturb_weights(model.network).double().train(), torch.get_rng_state()
    dgseg.export(model, tmp_path / "model.onnx")
    dgseg.export(model, tmp_path / "transformers", format="transformers")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert network.training and next(network.parameters()).dtype == torch.float64
    loaded = dgseg.load(tmp_path / "model.onnx", "cpu")
    assert loaded.provenance.unknown_training and loaded.config.bit_depth == 12
    for reloaded in (loaded, dgseg.load(tmp_path / "transformers", "cpu")):
        assert reloaded.config.value_range == (0, 4095)
        np.testing.assert_allclose(reloaded.probabilities(IMAGE), model.probabilities(IMAGE), atol=1e-4)


@pytest.mark.slow
def test_int8_export_reports_agreement(tmp_path, revt_run, source, target, capsys):
    file = tmp_path / "int8.onnx"
    assert run_cli("export", revt_run, "--out", file, "--size", "64x48", "--int8", source, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["compared_pictures"], 95 < report["int8_agreement"] <= 100) == (6, True)
    assert file.stat().st_size < (revt_run / "model.safetensors").stat().st_size / 2
    assert {entry.key: entry.value for entry in onnx.load(file).metadata_props}[
        "resize"
    ] == "stretched to 64x48"
    reference = dgseg.evaluate(revt_run, target)["results"][0]["miou"]
    for runtime in ("onnxruntime", "openvino"):
        (result,) = dgseg.evaluate(file, target, runtime=runtime)["results"]
        assert result["miou"] == pytest.approx(reference, abs=3)
        assert (result["protocol"]["precision"], result["protocol"]["resize"]) == (
            "int8",
            "stretched to 64x48",
        )
    assert dgseg.load(file).predict(IMAGE).shape == IMAGE.shape[:2]
    assert "fixed size" in run_cli("eval", file, target, "--protocol", "revt")


@pytest.mark.slow
def test_export_rejects_invalid_arguments(tmp_path, revt_run, exported, target):
    foreign, out = write_file(tmp_path / "foreign.onnx", "user data"), tmp_path / "new.onnx"
    (tmp_path / "truncated.onnx").write_bytes(exported.read_bytes()[:5000])
    for command, message in [
        (("export", revt_run, "--out", foreign), "--overwrite"),
        (("export", revt_run, "--out", tmp_path / "model"), "must be an .onnx file"),
        (("export", revt_run, "--out", out, "--size", "0.2MP"), "as in 1024x512"),
        (("export", revt_run, "--out", out, "--int8", tmp_path), "typical images"),
        (("export", exported, "--out", out), "can only be run"),
        (("eval", tmp_path / "truncated.onnx", target), "is truncated"),
        (("eval", revt_run, target, "--runtime", "openvino"), "dgseg export"),
        (("eval", exported, target, "--runtime", "openvion"), "Did you mean 'openvino'"),
        (("eval", exported, target, "--runtime", "onnxruntime", "--precision", "bf16"), "--precision fp32"),
    ]:
        assert message in run_cli(*command)
    assert foreign.read_text() == "user data" and not out.exists()


def test_export_names_missing_extra(tmp_path, revt_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install "dgseg[onnx]"' in run_cli("export", revt_run, "--out", tmp_path / "model.onnx")
