"""A labelling server on a real project, with a tiny model and a mock of SAM."""

import sys
from contextlib import ExitStack, closing
from threading import Event

import httpx2
import numpy as np
import pytest
from support import make_model, make_synthetic_pair, write_file

import dgseg
from dgseg.modelfile.storage import save_model
from dgseg.web.access import AccessGuard
from dgseg.web.label_app import create_label_app
from dgseg.web.label_service import LabelService
from dgseg.web.server import open_listener, serve_app

MOCK_TRAINING_SCRIPT = """
import shutil, sys, time
model, run, steps = sys.argv[1:]
print('dgseg-progress {"task": "Training", "completed": 1, "total": 4}', flush=True)
time.sleep(600 if steps == "1000" else 0)
shutil.copy(model, run + "/model.safetensors")
"""


class MockRegionModel:
    """Proposes squares of side 9 and 17 around each included point, cut off at an excluded point's column."""

    cache_key = "mock"

    def __init__(self):
        self.is_released = Event()
        self.is_released.set()

    def embed(self, image):
        self.is_released.wait()  # `LabelServer.stop` sets it
        return {"size": np.array(image.shape[:2])}

    def decode(self, embedding, points, is_positive):
        size = embedding["size"]
        logits = np.full((2, *size), -10, np.float32)
        for (x, y), is_included in zip((points * size[::-1]).astype(int), is_positive, strict=True):
            for mask, radius in zip(logits, (4, 8), strict=True):
                if is_included:
                    mask[y - radius : y + radius + 1, x - radius : x + radius + 1] = 10
                else:
                    mask[:, x:] = -10
        return logits, np.float32([0.9, 0.8])


class LabelServer:
    def __init__(self, root):
        self.root, self.region_model, self.port = root, MockRegionModel(), 0
        self.images_directory, self.model_path = root / "my images", root / "model.safetensors"
        rng = np.random.default_rng(0)
        for index in range(4):
            write_file(self.images_directory / f"{index}.png", make_synthetic_pair(rng)[0])
        save_model(make_model("test_resnet"), self.model_path)
        self._stack = ExitStack()

    def start(self, **options):
        """After `stop`, it restarts on the same port. `options` are `LabelProject`'s."""
        enter = self._stack.enter_context
        options = {"model": self.model_path, "sam": self.region_model} | options
        self.project = enter(dgseg.LabelProject(self.root / "labels", self.images_directory, **options))
        self.service = enter(closing(LabelService(self.project, self._build_training_command)))
        self.guard = AccessGuard(create_label_app(self.service, [str(self.images_directory)]))
        listener = enter(open_listener(self.port, 0))
        self.port = listener.getsockname()[1]
        self.origin = enter(serve_app(self.guard, listener))
        self.url = f"{self.origin}/{self.guard.token}/"
        self.client = enter(httpx2.Client(base_url=f"{self.url}api/", trust_env=False))
        return self

    def stop(self):
        self.region_model.is_released.set()
        self._stack.close()

    def read_labels(self, image_id):
        return self.project.read_labels(image_id).mask

    def _build_training_command(self, run_directory, steps):
        return [sys.executable, "-c", MOCK_TRAINING_SCRIPT, self.model_path, run_directory, str(steps)]


@pytest.fixture
def unstarted_server(tmp_path):
    server = LabelServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def server(unstarted_server):
    return unstarted_server.start()
