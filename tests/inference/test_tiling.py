"""Tiling and stitching, compared with reference implementations that hold all scores in memory."""

import json
from itertools import pairwise

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSES, make_model, make_synthetic_pair, perturb_weights, run_cli
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.inference.base_runner import NumpyHardware, Runner
from dgseg.inference.predictor import Predictor

CPU = resolve_hardware("cpu", "fp32")
CONFIG = make_model().config
images = st.tuples(st.integers(32, 150), st.integers(32, 150)).map(
    lambda size: np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)
)


class MeanCentringRunner(Runner):
    """Returns coarse logits that depend on the entire input, and change under a horizontal flip."""

    runtime = "test"

    def __init__(self, fixed_size=None):
        super().__init__(CPU)
        self.shapes, self.fixed_size = [], fixed_size

    def __call__(self, images):
        self.shapes += [tuple(images.shape[2:])] * len(images)
        return 9 * (images - images.mean((2, 3), keepdim=True))[..., ::3, ::4]


def build_predictor(runner=None, encoder="mit_b0", **options):
    layout = CONFIG.architecture.encoder.model_copy(update={"name": encoder})
    architecture = CONFIG.architecture.model_copy(update={"encoder": layout})
    return Predictor(
        runner or MeanCentringRunner(), CONFIG.model_copy(update={"architecture": architecture})
    ).with_options(options)


def compute_reference_logits(image, windows, compute_weights):
    batch = torch.tensor(image.copy()).permute(2, 0, 1)[None] / 255
    total, weights = torch.zeros_like(batch), torch.zeros_like(batch)
    for window_slices in windows:
        tile = batch[..., *window_slices]
        total[..., *window_slices] += compute_weights(*tile.shape[2:]) * F.interpolate(
            MeanCentringRunner()(tile), tile.shape[2:], mode="bilinear"
        )
        weights[..., *window_slices] += compute_weights(*tile.shape[2:])
    return (total / weights)[0]


def compute_triangular_weights(height, width):
    row_weights, column_weights = (
        torch.tensor([min(index, side - 1 - index) + 0.5 for index in range(side)])
        for side in (height, width)
    )
    return row_weights[:, None] * column_weights


@given(images, st.integers(32, 64), st.integers(8, 32))
def test_sliding_window_averages_covering_grid(image, window, stride):
    def compute_spans(side):
        ends = (
            min(index * stride + window, side)
            for index in range(max(side - window + stride - 1, 0) // stride + 1)
        )
        return [slice(max(end - window, 0), end) for end in ends]

    windows = [
        (rows, columns) for rows in compute_spans(len(image)) for columns in compute_spans(image.shape[1])
    ]
    actual = build_predictor(window=window, stride=stride, blend=False).probabilities(image)
    np.testing.assert_allclose(
        actual, compute_reference_logits(image, windows, torch.ones).softmax(0), atol=1e-4
    )


@given(images, st.integers(32, 96), st.integers(12, 32), st.booleans())
def test_blended_tiles_overlap_with_triangular_weights(image, window, stride, flip):
    model = build_predictor(window=window, stride=stride, flip=flip)
    windows = model.split_into_tiles(image)[1]
    for axis in (0, 1):
        spans = sorted({(window_slices[axis].start, window_slices[axis].stop) for window_slices in windows})
        assert (spans[0][0], spans[-1][1]) == (0, image.shape[axis]) and spans[0][1] <= window
        assert all(end - start >= window - stride for (_, end), (start, _) in pairwise(spans))
    expected = compute_reference_logits(image, windows, compute_triangular_weights).softmax(0)
    if flip:
        expected = (
            expected
            + compute_reference_logits(image[:, ::-1], windows, compute_triangular_weights).flip(2).softmax(0)
        ) / 2
    np.testing.assert_allclose(model.probabilities(image), expected, atol=1e-4)
    first, second = expected.topk(2, dim=0).values
    _, trust, confidence = model.assess(image, confidence=True)
    if len(windows) > 1 or flip:  # a single pass computes trust at the head's resolution
        assert trust == pytest.approx((first - second).mean().item(), abs=1e-4)
    np.testing.assert_allclose(confidence, 255 * first, atol=0.6)


def test_trust_samples_regular_grid_across_strips():
    image = np.random.default_rng(0).integers(0, 256, (400, 390, 3), np.uint8)
    model = build_predictor(window=100)
    second, first = np.sort(model.probabilities(image)[:, ::3, ::3], axis=0)[-2:]
    assert model.assess(image).trust == pytest.approx((first - second).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("encoder", "size", "shapes"),
    [
        ("vit_small_patch14_dinov2", (1536, 1536), [(1536, 1536)]),
        ("vit_small_patch14_dinov2", (1440, 1920), [(532, 546)] * 12),
        ("vit_base_patch8_224", (800, 1000), [(296, 280)] * 12),
        ("resnet18", (2048, 2048), [(2048, 2048)]),
        ("resnet18", (1500, 3000), [(832, 864)] * 8),
    ],
)
def test_tiling_is_forced_above_encoder_limit(encoder, size, shapes):
    model = build_predictor(encoder=encoder, size="native", window=0)
    assert model.predict(np.zeros((*size, 3), np.uint8)).shape == size
    assert model.runner.shapes == shapes and model.tiling.is_tiling_forced(size) == (len(shapes) > 1)


def test_evaluate_records_forced_tiling(target, monkeypatch):
    assert "too_large" not in dgseg.evaluate(build_predictor(), target, protocol="spcnet")["results"][0]
    monkeypatch.setattr("dgseg.inference.tiling._MAX_UNTILED_PIXELS", 2000)
    monkeypatch.setattr("dgseg.inference.tiling._WINDOW_PIXELS", 40)
    (result,) = dgseg.evaluate(build_predictor(), target, protocol="spcnet")["results"]
    assert (result["too_large"], result["protocol"]["name"]) == (3, "spcnet, changed")


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("options", [{}, {"window": 48}, {"flip": True, "scales": (1, 1.5)}], ids=str)
def test_numpy_pipeline_matches_torch_pipeline(options, align_corners):
    class NumpyRunner(Runner):
        def __call__(self, images):
            return MeanCentringRunner()(torch.from_numpy(images.copy())).numpy()

    image = np.random.default_rng(0).integers(0, 256, (150, 170, 4), np.uint8)
    image[..., 3], image[:20, :30, 3] = 255, 0
    results = []
    for runner in (MeanCentringRunner(), NumpyRunner(NumpyHardware("fp32"))):
        runner.align_corners = align_corners
        model = build_predictor(runner, size="60%", **options)
        results.append((*model.assess(image, confidence=True), model.probabilities(image)))
    for expected, actual, tolerance in zip(*results, (0, 1e-6, 1, 1e-4), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def test_stitching_holds_about_one_tile_row(monkeypatch):
    chunks, live_counts, empty = [], [], torch.empty

    def record_empty(*arguments, **options):
        if (chunk := empty(*arguments, **options)).ndim == 4 and chunk.is_floating_point():
            chunks.append(StorageWeakRef(chunk.untyped_storage()))
            live_counts.append(sum(not reference.expired() for reference in chunks))
        return chunk

    monkeypatch.setattr(torch, "empty", record_empty)
    monkeypatch.setattr("dgseg.inference.strips._MAX_SCORES_PER_STRIP", 1000)
    build_predictor(window=64, stride=56).predict(np.zeros((3000, 100, 3), np.uint8))
    assert len(chunks) == 54 * 8 and 8 < max(live_counts) <= 11


def test_stitching_rejects_non_finite_tile():
    class NonFiniteRunner(MeanCentringRunner):
        def __call__(self, images):
            return super().__call__(images) / (images.amax((1, 2, 3), keepdim=True) < 1)

    image = np.zeros((300, 300, 3), np.uint8)
    image[-1, -1] = 255
    with pytest.raises(DgsegError, match="not finite"):
        build_predictor(NonFiniteRunner(), window=64).predict(image)


@pytest.mark.slow
def test_window_is_saved_exported_and_overridable(tmp_path, capsys):
    model = make_model()
    perturb_weights(model.network)
    tiled = Predictor.from_model(model, CPU).with_options({"size": "50%", "window": 64, "stride": 56})
    file, image = (
        tiled.save(tmp_path / "m.safetensors"),
        make_synthetic_pair(np.random.default_rng(0), (400, 260))[0],
    )
    expected = tiled.probabilities(image)
    assert expected.shape == (len(CLASSES), 400, 260) and tiled.split_into_tiles(image)[0].shape == (
        200,
        130,
        3,
    )
    np.testing.assert_array_equal(dgseg.load(file).probabilities(image), expected)
    assert len(dgseg.load(file, window=0).split_into_tiles(image)[1]) == 1
    assert run_cli("info", file, "--json") == 0
    assert json.loads(capsys.readouterr().out)["window"] == 64

    with pytest.raises(DgsegError, match="square 'size', such as 64x64"):
        dgseg.export(file, tmp_path / "m.onnx", size="96x64")
    dgseg.export(file, tmp_path / "m.onnx", size="64x64")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert (metadata["resize"], metadata["window"], metadata["stride"]) == ("50%", "64", "56")
    exported = dgseg.load(tmp_path / "m.onnx", runtime="onnxruntime")
    np.testing.assert_allclose(exported.probabilities(image), expected, atol=1e-3)
    assert exported.predict(image[:70, :200]).shape == (70, 200)  # less than a tile high
