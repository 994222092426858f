"""`DynamicBatcher`, with a network that the test releases batch by batch."""

from queue import SimpleQueue
from threading import Barrier, Event

import numpy as np
import pytest
import torch
from support import make_model, make_synthetic_pair

from dgseg import DgsegError, Predictor
from dgseg.hardware import resolve_hardware
from dgseg.inference.dynamic_batching import DynamicBatcher, InferenceError
from dgseg.inference.runners import TorchRunner
from dgseg.media.raster import DecodedImage

TIMEOUT_SECONDS = 30


@pytest.fixture
def predictor():
    return Predictor.from_model(make_model("test_resnet"), resolve_hardware("cpu", "fp32"))


class GatedBatcher:
    """Its network is busy with a first image until `release`. It fails on a batch with a black image."""

    def __init__(self, predictor, monkeypatch):
        self.batch_sizes, self.is_released, is_started = [], Event(), Event()
        self.rng, self._prepared, run_network = np.random.default_rng(0), SimpleQueue(), TorchRunner.__call__
        prepare_sample = DynamicBatcher._prepare_sample

        def run_when_released(runner, images):
            is_started.set()
            assert self.is_released.wait(TIMEOUT_SECONDS)
            if not images.flatten(1).any(1).all():
                raise RuntimeError("/secret/path")
            return run_network(runner, images)

        monkeypatch.setattr(TorchRunner, "__call__", run_when_released)
        monkeypatch.setattr(
            DynamicBatcher, "_prepare_sample", lambda *args: self._prepared.put(prepare_sample(*args))
        )
        self.batcher = DynamicBatcher(predictor, lambda size, _: self.batch_sizes.append(size))
        self.submit(self.make_image())
        assert is_started.wait(TIMEOUT_SECONDS)

    def make_image(self):
        return make_synthetic_pair(self.rng)[0]

    def submit(self, image):
        """Return when the image is decoded."""
        future = self.batcher.submit(image if callable(image) else lambda: DecodedImage(image))
        self._prepared.get(timeout=TIMEOUT_SECONDS)
        return future


@pytest.fixture
def gated(predictor, monkeypatch):
    gated = GatedBatcher(predictor, monkeypatch)
    yield gated
    gated.is_released.set()


def test_batcher_runs_lone_image_at_once_and_batches_the_waiting_ones(gated, predictor):
    images = [gated.make_image() for _ in range(5)]
    futures = list(map(gated.submit, images))
    assert futures[2].cancel()
    gated.is_released.set()
    for index in (0, 1, 3, 4):
        actual, expected = futures[index].result(TIMEOUT_SECONDS), predictor.assess(images[index])
        assert (actual.mask == expected.mask).mean() > 0.999
        assert actual.trust == pytest.approx(expected.trust, abs=1e-5)
    assert gated.batch_sizes == [1, 4]


def test_batcher_confines_errors_to_their_image(gated):
    def fail_to_decode():
        raise DgsegError("corrupt")

    images = [gated.make_image(), fail_to_decode, np.zeros((48, 64, 3), np.uint8), gated.make_image()]
    first, corrupt, black, last = map(gated.submit, images)
    gated.is_released.set()
    assert first.result(TIMEOUT_SECONDS).mask.shape == last.result(TIMEOUT_SECONDS).mask.shape == (48, 64)
    assert str(corrupt.exception()) == "corrupt"
    assert isinstance(black.exception(), InferenceError)
    assert str(black.exception()) == "The model failed on this image: RuntimeError."


def test_batcher_pauses_decoding_and_never_decodes_cancelled_image(gated):
    large = gated.submit(np.ones((1024, 1024, 3), np.uint8))
    decoded_indices, image = [], DecodedImage(gated.make_image())
    futures = [gated.batcher.submit(lambda i=i: decoded_indices.append(i) or image) for i in range(2)]
    assert futures[0].cancel() and large.cancel()
    gated.is_released.set()
    futures[1].result(TIMEOUT_SECONDS)
    assert decoded_indices == [1]


def test_batcher_splits_cpu_threads_only_under_load(predictor, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(4)
    monkeypatch.setattr(TorchRunner, "max_batch_pixels", 0)
    gated = GatedBatcher(predictor, monkeypatch)
    thread_counts, barrier, run_network = [], Barrier(2), TorchRunner.__call__

    def run_in_pairs(runner, images):
        thread_counts.append(torch.get_num_threads())
        if len(thread_counts) <= 2:
            barrier.wait(TIMEOUT_SECONDS)
        return run_network(runner, images)

    monkeypatch.setattr(TorchRunner, "__call__", run_in_pairs)
    futures = [gated.submit(gated.make_image()) for _ in range(2)]
    gated.is_released.set()
    for future in futures:
        future.result(TIMEOUT_SECONDS)
    gated.submit(gated.make_image()).result(TIMEOUT_SECONDS)
    assert thread_counts == [2, 2, 4]
