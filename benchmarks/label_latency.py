"""The latency and memory of `dgseg label`, through HTTP as its page uses it. Downloads SAM 2.1 and DINOv2-S.

python benchmarks/label_latency.py [--model MODEL] [--size 960x720] [--count 10000] [--rounds 5]

The images are synthetic. A round opens the suggestion, waits for its embeddings, and clicks four times.
"next image" includes encoding its pixels, which the page requests ahead of time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx2
import numpy as np
import psutil
from PIL import Image

from dgseg.data.synthetic_scenes import render_scene

SCENE_COUNT = 16
CLICKS = [(0.5, 0.05), (0.5, 0.95), (0.15, 0.4), (0.85, 0.4)]
"""Fractions of the width and height."""
POLL_INTERVAL_SECONDS = 0.1


def write_images(directory: Path, count: int, size: tuple[int, int]) -> None:
    """The files after the first `SCENE_COUNT` are hard links."""
    directory.mkdir()
    for index in range(count):
        path = directory / f"{index:05}.jpg"
        if index < SCENE_COUNT:
            scene = Image.fromarray(render_scene("day", index, (360, 480))[0]).resize(size)
            noise = np.random.default_rng(index).integers(0, 8, (size[1], size[0], 1), np.uint8)
            Image.fromarray(np.asarray(scene).clip(0, 247) + noise).save(path, quality=90)
        else:
            path.hardlink_to(directory / f"{index % SCENE_COUNT:05}.jpg")


class Benchmark:
    def __init__(self, size: tuple[int, int]) -> None:
        self.size, self.seconds = size, defaultdict[str, list[float]](list)
        self.client = httpx2.Client(trust_env=False, timeout=600)
        self.client.event_hooks["response"].append(httpx2.Response.raise_for_status)

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.seconds[name].append(time.perf_counter() - start_time)

    def wait_for_status(self, image_id: str, condition: Callable[[dict[str, Any]], bool]) -> None:
        while not condition(status := self.client.get("status", params={"image_id": image_id}).json()):
            if error := status["sam_error"] or status["model_error"]:
                sys.exit(error)
            time.sleep(POLL_INTERVAL_SECONDS)

    def open_suggestion(self) -> str:
        image_id = self.client.get("suggestion").json()["image_id"]
        self.client.post(f"images/{image_id}/prefetch")
        for resource in ("pixels", "labels"):
            self.client.get(f"images/{image_id}/{resource}")
        return image_id

    def label_image(self, image_id: str) -> None:
        with self.measure("waiting for an image's embeddings"):
            self.wait_for_status(image_id, lambda s: s["is_embedding_ready"] and s["is_prediction_ready"])
        for class_index, (x, y) in enumerate(CLICKS):
            with self.measure("click to regions"):
                body = {"points": [[int(x * self.size[0]), int(y * self.size[1])]]}
                proposals = self.client.post(f"images/{image_id}/proposals", json=body).json()["proposals"]
            edit = {"kind": "paint", "region": proposals[0]["region"], "class_index": min(class_index, 2)}
            with self.measure("edit to new prediction"):
                with self.measure("edit to saved"):
                    self.client.post(f"images/{image_id}/edits", json={"id": str(uuid.uuid4()), **edit})
                self.client.get(f"images/{image_id}/labels")
                self.wait_for_status(image_id, lambda s: s["is_prediction_ready"] and not s["is_refitting"])
                prediction = self.client.get(f"images/{image_id}/prediction")
        edit = {"kind": "accept", "prediction_id": prediction.headers["X-Prediction-Id"]}
        self.client.post(f"images/{image_id}/edits", json={"id": str(uuid.uuid4()), **edit})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--size", default="960x720")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))
    benchmark = Benchmark((width, height))
    print(f"Load average before the start: {psutil.getloadavg()[0]:.1f}")

    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_images(root / "images", arguments.count, (width, height))
        command = [sys.executable, "-m", "dgseg", "label", root / "images", "--out", root / "labels"]
        command += ["--model", arguments.model] if arguments.model else ["--classes", "sky,road,other"]
        environment = os.environ | {"DGSEG_CACHE": str(root / "cache")}
        command += ["--no-browser", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                with benchmark.measure("command to first image"):
                    benchmark.client.base_url = server.stdout.readline().strip() + "api/"
                    benchmark.client.get("project")
                    image_id = benchmark.open_suggestion()
                for _ in range(arguments.rounds):
                    benchmark.label_image(image_id)
                    with benchmark.measure("next image"):
                        image_id = benchmark.open_suggestion()
            finally:
                server.terminate()
            peak_kilobytes = os.wait4(server.pid, 0)[2].ru_maxrss / (1024 if sys.platform == "darwin" else 1)

    print("| | median, ms | maximum, ms |\n|---|---|---|")
    for name, seconds in benchmark.seconds.items():
        print(f"| {name} | {1000 * median(seconds):.0f} | {1000 * max(seconds):.0f} |")
    print(f"Peak resident memory of the server: {peak_kilobytes * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
