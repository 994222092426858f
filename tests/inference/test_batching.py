"""Batched prediction: equal to single images, ordered, in bounded memory, with one GPU synchronisation."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count, islice
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_model, make_synthetic_pair, perturb_weights, write_file
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import dgseg
from dgseg import DgsegError
from dgseg.data.classes import assign_class_colours
from dgseg.hardware import Hardware, resolve_hardware
from dgseg.inference import folding, runners, strips, transfers
from dgseg.inference.batching import Batcher, InferenceSample
from dgseg.inference.predictor import Predictor

SIZES = [(48, 64), (70, 50), (48, 64), (96, 128), (70, 50), (48, 64)]
IMAGES = [make_synthetic_pair(np.random.default_rng(seed), size)[0] for seed, size in enumerate(SIZES)]
SMALL_MIT = {"mit": {"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)}}
SPCNET_METHODS = {"style_projection": True, "semantic_clustering": True}
OPTION_SETS = [{}, {"flip": True, "scales": [1, 1.5]}, {"window": 40}]
NETWORKS = [
    ("mit", "segformer", SMALL_MIT),
    ({"name": "resnet10t", "output_stride": 16}, "deeplab", {"methods": SPCNET_METHODS, "domains": 2}),
    ("test_vit", "detail", {}),
]


def build_model(encoder="mit", head="segformer", options=SMALL_MIT):
    model = make_model(encoder, {"kind": head, "width": 16}, **options)
    perturb_weights(model.network).eval()
    return model


@pytest.fixture
def model():
    return Predictor.from_model(build_model(), resolve_hardware("cpu", "fp32"))


@pytest.fixture
def batch_shapes(monkeypatch):
    """The shape of each batch that goes through a PyTorch network."""
    shapes, forward = [], runners.TorchRunner.__call__
    monkeypatch.setattr(
        runners.TorchRunner, "__call__", lambda self, x: shapes.append(tuple(x.shape)) or forward(self, x)
    )
    return shapes


def assert_predictions_close(predictions, expected, agreement=0.999, trust=1e-5, confidence=1):
    for actual, reference in zip(predictions, expected, strict=True):
        assert (actual.mask == reference.mask).mean() >= agreement
        assert actual.trust == pytest.approx(reference.trust, abs=trust)
        assert np.abs(actual.confidence.astype(int) - reference.confidence).max() <= confidence


@pytest.mark.parametrize("options", [*OPTION_SETS, {"ensemble": "product"}], ids=str)
def test_assess_batch_matches_single_predictions(tmp_path, revt_run, options, batch_shapes):
    model = dgseg.load(revt_run, "cpu", **options)
    mixed = [write_file(tmp_path / "a.png", IMAGES[0]), Image.fromarray(IMAGES[1]), *IMAGES[2:]]
    predictions = model.assess_batch(mixed, confidence=True)
    max_batch_size = (
        2 if "window" in options else 4
    )  # a row of tiles; or the downsampled 96×128 image and three others
    assert max(shape[0] for shape in batch_shapes) == max_batch_size
    assert_predictions_close(predictions, [model.assess(image, confidence=True) for image in IMAGES])
    assert [mask.tolist() for mask in model.predict_batch(iter(mixed))] == [
        prediction.mask.tolist() for prediction in predictions
    ]
    assert model.predict_batch([]) == []


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network[1])
def test_assess_batch_keeps_images_independent(network):
    model, images = (
        Predictor.from_model(build_model(*network), resolve_hardware("cpu", "fp32")),
        [IMAGES[0], ~IMAGES[2]],
    )
    assert_predictions_close(
        model.assess_batch(images, True), [model.assess(image, True) for image in images]
    )


def test_predict_batch_groups_only_small_images_on_cpu(model, batch_shapes):
    model.predict_batch([np.zeros((side, side, 3), np.uint8) for side in (64, 64, 256, 256, 64)])
    assert [shape[::2] for shape in batch_shapes] == [(2, 64), (1, 256), (1, 256), (1, 64)]


@pytest.mark.parametrize("single", ["a.png", IMAGES[0], Image.fromarray(IMAGES[0])], ids=type)
def test_predict_batch_rejects_single_image(model, single):
    with pytest.raises(DgsegError, match="into a list"):
        model.predict_batch(single)


def test_preprocess_converts_grey_rgba_and_16_bit_to_rgb(tmp_path, model):
    rgb = IMAGES[0]
    grey, rgb12 = rgb[..., 1], rgb.astype(np.uint16) * 16 + 9
    predictor12, file = dgseg.load(model, bit_depth=12), write_file(tmp_path / "deep.png", rgb12)
    for predictor, image, expected in [
        (model, grey, np.dstack([grey] * 3)),
        (model, np.dstack([rgb, grey | 1]), rgb),
        (model, rgb[::-1, :, ::-1], rgb[::-1, :, ::-1]),
        (model, rgb // 8, rgb // 8),
        (model, rgb12 * 16, rgb),
        (predictor12, rgb12, rgb),
        (predictor12, file, rgb),
        (predictor12, rgb, rgb),
    ]:
        np.testing.assert_allclose(
            predictor.preprocess(image)[0][0].permute(1, 2, 0), expected / 255, atol=1e-6
        )
    for image in (rgb12, file, Image.fromarray(rgb12[..., 0])):
        with pytest.raises(DgsegError, match=r"fit into 12 bits.*bit.depth"):
            model.predict(image)
    for image in (rgb / 255, rgb.transpose(2, 0, 1), rgb[:0], None):
        with pytest.raises(DgsegError, match="uint8"):
            model.predict(image)


def test_batcher_halves_batch_after_out_of_memory(model, monkeypatch, batch_shapes):
    expected, forward, max_batch_size = model.assess(IMAGES[0], True), runners.TorchRunner.__call__, 6

    def forward_with_memory_limit(self, images):
        logits = forward(self, images)
        if len(images) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits

    monkeypatch.setattr(runners.TorchRunner, "__call__", forward_with_memory_limit)
    assert_predictions_close(model.assess_batch([IMAGES[0]] * 30, True), [expected] * 30)
    assert [shape[0] for shape in batch_shapes[1:]] == [21, 10, 5, 5, 11, 5, 6, 5, 4]
    max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.predict_batch(IMAGES)


def stream_numbers(items, prefetch, invalid_image=None, invalid_result=None):
    """Stream numbers as images of 100 pixels, in batches of four. Each result is its image's number."""

    def prepare(number):
        if number == invalid_image:
            raise DgsegError(f"image {number}")
        return InferenceSample([np.full((10, 10, 3), number)], (10, 10))

    def run(samples):
        numbers = [sample.scaled_images[0].max() for sample in samples]
        return [DgsegError(f"result {number}") if number == invalid_result else number for number in numbers]

    return Batcher(run, 400).stream(items, prepare, 3, "prefetch" if prefetch else "sequential")


@pytest.mark.parametrize("prefetch", [False, True])
def test_batcher_preserves_order_bounds_prefetch_and_joins_threads(prefetch):
    thread_count, counter = threading.active_count(), count()
    stream = stream_numbers(counter, prefetch)
    assert list(islice(stream, 100)) == [(number, number) for number in range(100)]
    assert next(counter) == 100 + 3 + 4 * prefetch
    stream.close()
    assert threading.active_count() == thread_count


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize(
    ("failures", "message", "yielded_count"),
    [
        ({}, "items", 7),
        ({"invalid_image": 6}, "image", 6),
        ({"invalid_image": 6, "invalid_result": 5}, "result", 5),
    ],
)
def test_batcher_raises_error_after_earlier_items(prefetch, failures, message, yielded_count):
    def iter_items():
        yield from range(7)
        raise DgsegError("items")

    yielded = []
    with pytest.raises(DgsegError, match=message):
        yielded.extend(item for item, _ in stream_numbers(iter_items(), prefetch, **failures))
    assert yielded == list(range(yielded_count))


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_stream_raises_at_image_with_non_finite_output(model, monkeypatch, value):
    monkeypatch.setattr(runners.TorchRunner, "__call__", lambda _, x: torch.where(x == 1, value, x))
    white, black = (np.full((32, 32, 3), level, np.uint8) for level in (255, 0))
    stream = model.stream([black, white], lambda image: image)
    assert not next(stream)[1].mask.any()  # the first of equal scores wins
    for call in (lambda: next(stream), lambda: model.predict(white)):
        with pytest.raises(DgsegError, match="not finite"):
            call()


class UploadRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.copied = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_copy = func.overloadpacket.__name__ in ("to", "_to_copy", "copy_")
        if is_copy and result.is_meta:
            self.copied += [
                (argument.dtype, *argument.shape) for argument in args if getattr(argument, "is_cpu", False)
            ]
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "options"),
    [*((network, {}) for network in NETWORKS), *((NETWORKS[0], options) for options in OPTION_SETS[1:])],
)
def test_assess_batch_uploads_uint8_and_downloads_once(monkeypatch, network, options):
    """A meta tensor has no values, so any other operation that would synchronise with a GPU raises."""
    download = mock.Mock(
        side_effect=lambda tensors, _: [np.zeros(tensor.shape, np.uint8) for tensor in tensors]
    )
    monkeypatch.setattr(runners, "copy_to_host", download)
    monkeypatch.setattr("dgseg.inference.base_runner.copy_to_host", download)
    monkeypatch.setattr(folding, "compute_relative_error", lambda *_: 0)
    monkeypatch.setattr(Hardware, "autocast", lambda _: nullcontext())
    cpu_predictor = Predictor.from_model(build_model(*network), resolve_hardware("cpu", "fp32"))
    cpu_predictor.network.to("meta")
    runner = runners.TorchRunner(cpu_predictor.runner.tracker, Hardware(torch.device("meta"), "fp32"))
    model, images = (
        Predictor(runner, cpu_predictor.config).with_options(options),
        [IMAGES[0], IMAGES[1], IMAGES[2]],
    )
    model.assess_batch(images, confidence=True)
    with UploadRecorder() as uploads:
        predictions = model.assess_batch(images, confidence=True)
    assert [prediction.confidence.shape for prediction in predictions] == SIZES[:3]
    assert download.call_count == 2
    shapes = [(2, 48, 64), (1, 70, 50)]
    if "flip" in options:
        shapes = [shape for shape in [(2, 72, 96), (2, 48, 64), (1, 105, 75), (1, 70, 50)] for _ in "lr"]
    if "window" in options:
        shapes = [(2, 32, 40)] * 4 + [(2, 40, 32)] * 3
    assert [shape for shape in uploads.copied if len(shape) == 5] == [
        (torch.uint8, *shape, 3) for shape in shapes
    ]


def test_copy_to_host_synchronizes_once_after_all_copies(monkeypatch):
    gpu = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: gpu.stream)
    transfers.copy_to_host([gpu.mask, gpu.trust], torch.device("cuda"))
    assert gpu.mock_calls[:3] == [
        mock.call.mask.to("cpu", non_blocking=True),
        mock.call.trust.to("cpu", non_blocking=True),
        mock.call.stream.synchronize(),
    ]
    assert gpu.stream.synchronize.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTION_SETS, ids=str)
@pytest.mark.parametrize("exposed", [False, True])
def test_assess_batch_on_gpu_matches_cpu_and_synchronizes_once(revt_run, options, exposed):
    model = dgseg.load(revt_run, "cuda", **options)
    assert not exposed or next(model.network.parameters()).is_cuda
    model.assess_batch(IMAGES, True)
    strips.compute_row_weights.cache_clear()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            predictions = model.assess_batch(IMAGES, True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
    assert_predictions_close(
        predictions, dgseg.load(revt_run, "cpu", **options).assess_batch(IMAGES, True), 0.99, 1e-2, 5
    )


@torch.no_grad()
def test_probabilities_match_unfolded_network(revt_run, monkeypatch):
    monkeypatch.setattr(strips, "_MAX_SCORES_PER_STRIP", 3000)
    model, image = dgseg.load(revt_run, "cpu"), IMAGES[3]
    logits = F.interpolate(model.network(model.preprocess(image)[0]), SIZES[3], mode="bilinear")
    np.testing.assert_allclose(model.probabilities(image), logits[0].softmax(0), atol=1e-4)


def test_overlay_blends_image_and_colour_equally(model):
    mask = np.arange(48 * 64).reshape(48, 64) % 3
    expected = (IMAGES[0] + np.array(model.colours)[mask]) / 2
    assert np.abs(model.overlay(IMAGES[0], mask) - expected).max() <= 0.5
    assert np.array_equal(model.overlay(IMAGES[0]), model.overlay(IMAGES[0], model.predict(IMAGES[0])))
    with pytest.raises(DgsegError, match=r"\(48, 64\)"):
        model.overlay(IMAGES[0], mask.T)


def test_predictor_refolds_once_under_concurrent_calls(revt_run, monkeypatch):
    model, reference = dgseg.load(revt_run, "cpu"), dgseg.load(revt_run, "cpu")
    for predictor in (model, reference):
        predictor.network.head.norm.weight.data.neg_()
    expected = [reference.assess(image, True) for image in IMAGES]
    monkeypatch.setattr(runners, "fold_network", fold := mock.Mock(wraps=runners.fold_network))
    with ThreadPoolExecutor(6) as pool:
        assert_predictions_close(
            pool.map(lambda image: model.assess(image, True), IMAGES * 2), expected * 2, 1, 0, 0
        )
    assert fold.call_count == 1


def test_class_colours_contrast_with_black_background():
    background, building, road = assign_class_colours(["_background_", "building", "road"])
    assert (background, road) == ((0, 0, 0), (128, 64, 128)) and max(building) > 150
    assert assign_class_colours(["building", "road"])[0] == (70, 70, 70)


@pytest.mark.slow
def test_concurrent_stream_matches_predict_and_restores_thread_count(monkeypatch):
    model = make_model()
    perturb_weights(model.network)
    predictor = Predictor.from_model(model, resolve_hardware("cpu", "fp32"))
    rng, thread_counts, call = np.random.default_rng(0), [], runners.TorchRunner.__call__
    images = [make_synthetic_pair(rng, (48, 64 + 64 * (index == 7)))[0] for index in range(12)]
    expected = [predictor.predict(image) for image in images]
    monkeypatch.setattr("dgseg.inference.base_runner._CPU_BATCH_PIXELS", 0)
    monkeypatch.setattr("dgseg.inference.batching._MAX_CONCURRENT_BATCH_PIXELS", 48 * 64)
    monkeypatch.setattr(
        runners.TorchRunner,
        "__call__",
        lambda *args: thread_counts.append(torch.get_num_threads()) or call(*args),
    )
    initial_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        masks = [
            prediction.mask for _, prediction in predictor.stream(images, lambda image: image, in_pairs=True)
        ]
        with ThreadPoolExecutor(1) as pool:
            assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(initial_thread_count)
    assert thread_counts == [2] * 4 + [1] * 3 + [2] + [1] * 4
    assert min((a == b).mean() for a, b in zip(masks, expected, strict=True)) > 0.999
