"""A trained model's speed against YOLO26s-sem, and through each of dgseg's interfaces.

    python benchmarks/realtime_speed.py MODEL DIRECTORY CLIP [--parts peer interfaces]

`peer` needs `pip install ultralytics`, which is AGPL and is used only here, offline and with random weights.
Both graphs take 512×384 images in fp32 and end in coarse logits: dgseg's at stride 4, and YOLO's at stride 8.
They run alternately, and the median is reported.

`interfaces` times whole calls in fp32, each in a fresh process. A rate excludes the start-up, which is the
time of the same call on one image.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import onnx
import torch
from random_models import build_yolo

import dgseg
from dgseg.cli import configure_malloc
from dgseg.exports.onnx_export import append_upsampling, suppress_exporter_output
from dgseg.exports.onnx_file import COARSE_LOGITS_NAME, INPUT_NAME
from dgseg.exports.runtimes import create_export_runner
from dgseg.media.images import find_images
from dgseg.media.video import open_video

IMAGES = torch.rand(1, 3, 384, 512)
IMAGE_COUNT = 250
CALL = "import sys, dgseg; dgseg.predict(*sys.argv[1:], precision='fp32', device='cpu')"


def measure_seconds(work: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    work()
    return time.perf_counter() - start_time


def export_yolo(classes: int, file: Path) -> Path:
    """As in dgseg's exports, the graph ends in a resize node, which a runner removes."""
    network = build_yolo("s", classes)
    with suppress_exporter_output():
        program = torch.onnx.export(
            network, (IMAGES,), input_names=[INPUT_NAME], output_names=[COARSE_LOGITS_NAME], verbose=False
        )
    append_upsampling(graph := program.model_proto, classes, False)
    onnx.save(graph, file)
    return file


def compare_with_yolo(model: str, temporary_directory: Path) -> None:
    dgseg.export(model, dgseg_path := temporary_directory / "fixed.onnx", size="512x384")
    yolo_path = export_yolo(len(dgseg.info(model)["classes"]), temporary_directory / "yolo.onnx")
    print("| runtime | YOLO26s-sem, ms | dgseg, ms | speed-up |\n|---|---|---|---|")
    for runtime in ("onnxruntime", "openvino"):
        runners = [
            create_export_runner(onnx.load(file), False, runtime, "cpu", "fp32")
            for file in (yolo_path, dgseg_path)
        ]
        rounds = [[measure_seconds(partial(runner, IMAGES)) for runner in runners] for _ in range(25)]
        slow, fast = (1000 * median(durations) for durations in zip(*rounds[3:], strict=True))
        print(f"| {runtime} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f} |", flush=True)


def time_interfaces(model: str, directory: Path, clip: Path, temporary_directory: Path) -> None:
    files = find_images(directory)
    (image_directory := temporary_directory / "many").mkdir()
    for index in range(IMAGE_COUNT):
        shutil.copy(file := files[index % len(files)], image_directory / f"{index}{file.suffix}")
    with open_video(clip) as video:
        frames = video.frame_count
    dgseg.export(model, export := temporary_directory / "free.onnx")

    def build_cli_arguments(model: str, input_path: Path, out: str) -> list[str | Path]:
        return [
            "-m",
            "dgseg",
            "predict",
            model,
            input_path,
            "--out",
            out,
            "--precision",
            "fp32",
            "--device",
            "cpu",
        ]

    def build_python_arguments(model: str, input_path: Path, out: str) -> list[str | Path]:
        return ["-c", CALL, model, input_path, out]

    print("| | one image, s | the network, ms | a directory, ms each | ratio | the clip, frames/s |")
    print("|---|---|---|---|---|---|")
    for name, arguments, model_path in (
        ("the command", build_cli_arguments, model),
        ("the Python call", build_python_arguments, model),
        ("the command on an export", build_cli_arguments, str(export)),
    ):
        single_seconds, directory_seconds, clip_seconds = (
            measure_seconds(
                partial(
                    subprocess.run,
                    [
                        sys.executable,
                        *arguments(model_path, input_path, tempfile.mkdtemp(dir=temporary_directory)),
                    ],
                    check=True,
                    capture_output=True,
                )
            )
            for input_path in (files[0], image_directory, clip)
        )
        predictor = dgseg.load(model_path, "cpu", "fp32")
        with torch.inference_mode():
            network = median(
                measure_seconds(partial(predictor.runner, *predictor.preprocess(files[0]))) for _ in range(25)
            )
        seconds_per_image = (directory_seconds - single_seconds) / (IMAGE_COUNT - 1)
        cells = f"{single_seconds:.1f} | {1000 * network:.1f} | {1000 * seconds_per_image:.1f}"
        cells += f" | {seconds_per_image / network:.2f}"
        print(f"| {name} | {cells} | {frames / (clip_seconds - single_seconds):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory", type=Path)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--parts", nargs="+", choices=("peer", "interfaces"), default=("peer", "interfaces"))
    options = parser.parse_args()
    configure_malloc()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if "peer" in options.parts:
            compare_with_yolo(options.model, Path(temporary_directory))
        if "interfaces" in options.parts:
            time_interfaces(options.model, options.directory, options.clip, Path(temporary_directory))


if __name__ == "__main__":
    main()
