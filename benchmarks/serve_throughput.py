"""The throughput, latency and memory of `dgseg serve`, with `realtime` and random weights.

python benchmarks/serve_throughput.py [--only throughput|memory] [--count 200] [--clients 8] [--requests 5000]

Images are synthetic 480×360 JPEGs. The servers are subprocesses, and the clients are threads of this process.
Throughput is compared with `dgseg predict` in its steady state, and with a plain FastAPI wrapper around
`predictor.predict`. A single request is compared with `predictor.predict` of the same file, alternately.
Memory is measured with a tiny model, and every tenth request is corrupt.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.synthetic_scenes import render_scene
from dgseg.media.images import encode_image
from dgseg.progress import AdvanceCallback, Progress
from dgseg.threads import import_torch

SCENE_COUNT = 8
PERCENT_OF_PREDICT = "serve, percent of predict"
TINY_OVERRIDES = {"encoder.name": "test_vit", "encoder.blocks": 0, "head.width": 16}


def write_model(path: Path, size: str, image: np.ndarray, overrides: dict[str, object]) -> Path:
    """Random weights, with batch statistics from `image`, so that its mask has several classes."""
    import torch
    from random_models import build_random_model

    from dgseg.media.sizing import TilingRule
    from dgseg.modelfile.storage import save_model

    torch.manual_seed(0)
    model = build_random_model(dgseg.Recipe.named("realtime", overrides).resolve_auto_defaults())
    for module in model.network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        pixels = torch.tensor(np.stack([image, image[::-1]])).permute(0, 3, 1, 2) / 255
        model.network.train()(pixels)
    config = model.config.model_copy(update={"resize": TilingRule(size=size)})
    save_model(type(model)(model.network.eval(), config), path)
    return path


def run_plain_wrapper(model: str, device: str) -> None:
    """What a user would write without `dgseg serve`."""
    import uvicorn
    from fastapi import Body, FastAPI, Response

    from dgseg.web.server import open_listener

    app, predictor = FastAPI(), dgseg.load(model, device, "auto")

    @app.post("/v1/predict")
    def predict(content: bytes = Body(media_type="application/octet-stream")) -> Response:
        mask = predictor.predict(Image.open(io.BytesIO(content)))
        return Response(encode_image(mask, "PNG"), media_type="image/png")

    with open_listener(0, 0) as listener:
        port = listener.getsockname()[1]
    print(f"http://127.0.0.1:{port}", flush=True)
    uvicorn.run(app, port=port, log_level="warning")


class Server:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process, self.port = (
            psutil.Process(process.pid),
            int(process.stdout.readline().rpartition(":")[2]),
        )

    def connect(self) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        for _ in range(100):
            try:
                connection.connect()
                break
            except ConnectionRefusedError:
                time.sleep(0.1)
        return connection

    def send_all(self, requests: Sequence[tuple[bytes, int]], client_count: int) -> float:
        """Send each body, check its expected status, and return the requests per second."""
        pending = iter(requests)

        def run_client(_: int) -> None:
            with closing(self.connect()) as connection:
                for content, status in pending:
                    send_request(connection, content, status)

        start_time = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            list(pool.map(run_client, range(client_count)))
        return len(requests) / (time.perf_counter() - start_time)


def send_request(connection: HTTPConnection, content: bytes, expected_status: int = 200) -> None:
    connection.request("POST", "/v1/predict", content, {"Content-Type": "application/octet-stream"})
    response = connection.getresponse()
    body = response.read()
    assert response.status == expected_status, (response.status, body[:200])


@contextmanager
def start_server(model: Path, device: str, is_plain: bool = False) -> Iterator[Server]:
    arguments = [__file__, "--wrap", model] if is_plain else ["-m", "dgseg", "serve", model, "--port=0"]
    command = [sys.executable, *arguments, f"--device={device}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


class TimingProgress(Progress):
    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[AdvanceCallback]:
        self.times: list[float] = []
        yield lambda _: self.times.append(time.perf_counter())


def make_jpegs() -> list[bytes]:
    rng = np.random.default_rng(0)
    scenes = (render_scene("day", seed, (360, 480))[0].clip(0, 247) for seed in range(SCENE_COUNT))
    return [
        encode_image(scene + rng.integers(0, 8, scene.shape, np.uint8), "JPEG", quality=90)
        for scene in scenes
    ]


def measure_throughput(directory: Path, device: str, count: int, client_count: int) -> dict[str, float]:
    jpegs, warm_up_count = make_jpegs(), count // 4
    model = write_model(
        directory / "realtime.safetensors", "native", np.asarray(Image.open(io.BytesIO(jpegs[0]))), {}
    )
    (images := directory / "images").mkdir()
    requests = [(jpegs[index % SCENE_COUNT], 200) for index in range(warm_up_count + count)]
    for index, (content, _) in enumerate(requests):
        (images / f"{index}.jpg").write_bytes(content)
    predictor = dgseg.load(model, device, "auto")
    dgseg.predict(predictor, images, directory / "out", progress=(progress := TimingProgress()))
    results = {"predict, images/s": count / (progress.times[-1] - progress.times[-count - 1])}
    for name in ("serve", "plain wrapper"):
        with start_server(model, device, is_plain=name != "serve") as server:
            server.send_all(requests[:warm_up_count], client_count)
            results[f"{name}, images/s"] = server.send_all(requests[warm_up_count:], client_count)
            request_seconds, direct_seconds = [], []
            with closing(server.connect()) as connection:
                for _ in range(warm_up_count):
                    start_time = time.perf_counter()
                    send_request(connection, jpegs[0])
                    request_seconds.append((middle_time := time.perf_counter()) - start_time)
                    predictor.predict(images / "0.jpg")
                    direct_seconds.append(time.perf_counter() - middle_time)
        results[f"{name}, single request, ms"] = 1000 * median(request_seconds)
        results[f"{name}, added to a single request, ms"] = 1000 * (
            median(request_seconds) - median(direct_seconds)
        )
    results[PERCENT_OF_PREDICT] = 100 * results["serve, images/s"] / results["predict, images/s"]
    return results


def measure_memory(directory: Path, device: str, request_count: int, client_count: int) -> dict[str, float]:
    """The resident memory after each fifth of the requests."""
    image = render_scene("day", 0, (96, 128))[0]
    model = write_model(directory / "tiny.safetensors", "64x48", image, TINY_OVERRIDES)
    jpeg, results = encode_image(image, "JPEG"), {}
    requests = [(jpeg, 200) if index % 10 else (jpeg[:-500], 400) for index in range(request_count // 5)]
    with start_server(model, device) as server:
        for round_number in range(1, 6):
            server.send_all(requests, client_count)
            results[f"MB after {round_number * len(requests)} requests"] = (
                server.process.memory_info().rss / 1e6
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=("throughput", "memory"))
    parser.add_argument("--count", type=int, default=200, help="timed images for each path")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=5000, help="for the memory")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--wrap", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.wrap:
        run_plain_wrapper(options.wrap, options.device)
        return
    configure_malloc()  # as the commands do
    import_torch()
    with tempfile.TemporaryDirectory() as directory:
        for part, measure, count in (
            ("throughput", measure_throughput, options.count),
            ("memory", measure_memory, options.requests),
        ):
            if options.only in (None, part):
                for name, value in measure(Path(directory), options.device, count, options.clients).items():
                    print(f"{name:<45}{value:8.1f}", flush=True)


if __name__ == "__main__":
    main()
