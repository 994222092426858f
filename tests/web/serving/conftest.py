"""An inference server on a loopback port, with a tiny model."""

from contextlib import ExitStack
from threading import Event

import httpx2
import numpy as np
import pytest
import torch
from support import make_model, make_synthetic_pair

import dgseg
from dgseg.inference.runners import TorchRunner
from dgseg.media.images import encode_image
from dgseg.modelfile.storage import save_model
from dgseg.web.server import open_listener, serve_app


@pytest.fixture(autouse=True)
def _clear_secrets(monkeypatch):
    for variable in ("DGSEG_SERVE_TOKEN", "LABEL_STUDIO_API_KEY"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def model_path(tmp_path, image):
    """Its logits are standardised on the test image, so that the mask has every class."""
    model, path = make_model("test_resnet"), tmp_path / "model.safetensors"
    (head,) = (module for module in model.network.head.modules() if getattr(module, "out_channels", 0) == 3)
    with torch.no_grad():
        logits = model.network.eval()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
        deviations, means = torch.std_mean(logits, (0, 2, 3))
        head.weight /= deviations[:, None, None, None]
        head.bias.sub_(means).div_(deviations)
    save_model(model, path)
    return path


@pytest.fixture
def image():
    return make_synthetic_pair(np.random.default_rng(0))[0]


@pytest.fixture
def png(image):
    return encode_image(image, "PNG")


@pytest.fixture
def expected(model_path, image):
    prediction = dgseg.load(model_path).assess(image)
    assert len(np.unique(prediction.mask)) == 3
    return prediction


@pytest.fixture
def run_app():
    """Serve an ASGI application, and return a client of it."""
    with ExitStack() as stack:

        def run(app):
            origin = stack.enter_context(serve_app(app, stack.enter_context(open_listener(0, 0))))
            return stack.enter_context(
                httpx2.Client(base_url=origin, trust_env=False, timeout=60, verify=False)
            )

        yield run


@pytest.fixture
def start_server(run_app, model_path):
    return lambda **options: run_app(dgseg.create_app(model_path, **{"precision": "fp32"} | options))


@pytest.fixture
def client(start_server):
    return start_server()


class NetworkGate:
    def __init__(self):
        self.is_open, self.is_reached = Event(), Event()
        self.is_open.set()

    def close(self):
        self.is_open.clear()
        self.is_reached.clear()


@pytest.fixture
def gate(monkeypatch):
    """While it is closed, the network waits."""
    gate, run_network = NetworkGate(), TorchRunner.__call__

    def run_when_open(runner, images):
        gate.is_reached.set()
        assert gate.is_open.wait(60)
        return run_network(runner, images)

    monkeypatch.setattr(TorchRunner, "__call__", run_when_open)
    yield gate
    gate.is_open.set()
