"""Converting every architecture to ONNX, and verifying the graph."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import make_model, perturb_weights

import dgseg
from dgseg import DgsegError
from dgseg.exports import onnx_export
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.modelfile.storage import save_model

SPCNET_METHODS = {"style_projection": True, "semantic_clustering": {"logits": "layer-norm"}}
SMALL_MIT = {"mit": {"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)}}
CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "head", "options", "size"),
    [
        ("mit", "segformer", SMALL_MIT | {"methods": {"style_projection": {"mode": "substitution"}}}, None),
        ({"name": "resnet10t", "output_stride": 16}, "deeplab", {"methods": SPCNET_METHODS}, None),
        ("test_vit", "linear", {"methods": SPCNET_METHODS}, None),
        ({"name": "test_vit", "blocks": 4, "shrink": 2}, "detail", {}, None),
        ("mobilenetv2_100", "deeplab-separable", {}, "53x70"),
        ("shufflenet_v2_x1_0", "deeplab", {"methods": SPCNET_METHODS}, "53x70"),
    ],
)
@torch.no_grad()
def test_onnx_export_matches_pytorch_in_both_runtimes(tmp_path, encoder, head, options, size):
    model, file = (
        make_model(encoder, {"kind": head, "width": 16}, domains=2, **options),
        tmp_path / "model.onnx",
    )
    perturb_weights(model.network).eval()
    save_model(model, tmp_path / "model.safetensors")
    assert dgseg.export(tmp_path / "model.safetensors", file, size=size)["error"] < 1e-3

    graph = onnx.load(file)
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    assert str(Path(dgseg.__file__).parent).encode() not in file.read_bytes()
    images = torch.rand(1 if size else 3, 3, 70, 53)
    (logits,) = create_onnxruntime_session(file.read_bytes(), CPU).run(["logits"], {"images": images.numpy()})
    expected = model.network(images)
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-3 * expected.abs().max())
    image = (images[0].permute(1, 2, 0) * 255).byte().numpy()
    mask = dgseg.load(tmp_path / "model.safetensors").predict(image)
    for runtime in ("onnxruntime", "openvino"):
        masks = dgseg.load(file, runtime=runtime).predict_batch([image, ~image, image])
        assert (np.array(masks[::2]) == mask).mean() > 0.999


@pytest.mark.slow
def test_onnx_export_is_not_written_if_verification_fails(tmp_path, monkeypatch):
    save_model(make_model("mit", **SMALL_MIT), tmp_path / "model.safetensors")
    monkeypatch.setattr(onnx_export, "fold_network", lambda *_: make_model("mit", **SMALL_MIT).network.eval())
    with pytest.raises(DgsegError, match="differ from PyTorch's"):
        dgseg.export(tmp_path / "model.safetensors", tmp_path / "model.onnx", size="32x32")
    assert not (tmp_path / "model.onnx").exists()
