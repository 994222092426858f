"""Video speed: the exported graphs, a peer, the command, and flicker.

    python benchmarks/video_speed.py MODEL DATASET CLIP [--parts graphs peer command flicker]

DATASET is labelled, with the model's classes and images of one size. Exports are kept in `--exports`, so that
the parts can run one at a time.

`graphs` and `peer` time the first frame of CLIP, from its array to its mask in fp32. The paths alternate, and
the median is reported. `peer` needs `pip install ultralytics`, which is AGPL and runs offline with random
weights, at the model's input size. `command` times whole processes with compiled bytecode.
"""

import argparse
import compileall
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
from labelled_clips import FRAME_RATE, MOTIONS, count_flicker, iter_clip
from random_models import build_yolo
from realtime_speed import measure_seconds

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.discovery.loading import open_dataset
from dgseg.evaluation.confusion import ConfusionMatrix
from dgseg.exports.runtimes import create_onnxruntime_session
from dgseg.inference.smoothing import TemporalSmoother
from dgseg.inference.video_predictor import VideoPredictor
from dgseg.media.images import find_images
from dgseg.media.video import open_video
from dgseg.optional import import_optional
from dgseg.threads import get_compute_thread_count

RUNTIMES = ("onnxruntime", "openvino")


def export_once(options: argparse.Namespace, name: str, **keywords) -> Path:
    if not (path := options.exports / f"{name}.onnx").exists():
        dgseg.export(options.model, path, **keywords)
    return path


def read_first_frame(clip: Path) -> np.ndarray:
    with open_video(clip) as video:
        return next(video.iter_frames()).image


def print_timings(calls: dict[str, Callable[[], object]], repeats: int) -> None:
    rounds = [[measure_seconds(call) for call in calls.values()] for _ in range(repeats + 2)]
    print("\n| from an array to its mask | ms |\n|---|---|")
    for name, durations in zip(calls, zip(*rounds[2:], strict=True), strict=True):
        print(f"| {name} | {1000 * median(durations):.1f} |", flush=True)


def time_graphs(options: argparse.Namespace) -> None:
    frame, calls = read_first_frame(options.clip), {}
    size = f"{frame.shape[1]}x{len(frame)}"
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": get_compute_thread_count()}
    for precision, int8 in (("fp32", None), ("INT8", options.dataset / "images")):
        path = export_once(options, f"mask-{precision}", output="mask", size=size, int8=int8)
        session = create_onnxruntime_session(path.read_bytes())
        compiled = import_optional("openvino", "openvino").Core().compile_model(path, "CPU", settings)
        calls[f"the mask graph, onnxruntime, {precision}"] = partial(
            session.run, None, {"frames": frame[None]}
        )
        calls[f"the mask graph, openvino, {precision}"] = partial(compiled, frame[None])
        for runtime in RUNTIMES:
            predictor = dgseg.load(path, "cpu", runtime=runtime)
            calls[f"`predict`, {runtime}, {precision}"] = partial(predictor.predict, frame)
    print_timings(calls, options.repeats)


def time_peer(options: argparse.Namespace) -> None:
    frame, model = read_first_frame(options.clip), dgseg.load(options.model, "cpu")
    network = build_yolo("n", len(model.classes))
    from ultralytics import YOLO  # after `build_yolo`, which sets it offline

    peer = YOLO("yolo26n-sem.yaml")
    network.args, network.task, peer.model = peer.model.args, peer.task, network
    size = [32 * round(side / 32) for side in model.tiling.compute_input_size(frame.shape[:2], 1)]
    exported = dgseg.load(export_once(options, "logits"), "cpu", runtime="onnxruntime")
    calls = {
        f"Ultralytics' `predict`, YOLO26n-sem at {size[1]}×{size[0]}, pytorch": partial(
            peer.predict, frame, imgsz=size, device="cpu", verbose=False
        ),
        "`predict`, pytorch": partial(model.predict, frame),
        "`predict`, onnxruntime": partial(exported.predict, frame),
    }
    print_timings(calls, options.repeats)


def time_command(options: argparse.Namespace) -> None:
    image, export = find_images(options.dataset / "images")[0], export_once(options, "logits")
    cases = {
        f"one image, an export, {runtime}": (export, image, "--runtime", runtime) for runtime in RUNTIMES
    }
    cases["the clip, an export"] = export, options.clip
    cases["the clip, pytorch"] = options.model, options.clip
    compileall.compile_dir(Path(dgseg.__file__).parent, quiet=1)
    print("\n| the command | s |\n|---|---|")
    for title, arguments in cases.items():
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "dgseg", "predict", *map(str, arguments), "--out", out]
            seconds = measure_seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))
        print(f"| {title} | {seconds:.2f} |", flush=True)


def measure_flicker(options: argparse.Namespace) -> None:
    model, dataset = dgseg.load(export_once(options, "logits"), "cpu"), open_dataset(options.dataset)
    print("\n| clip | flicker, smoothed / unsmoothed | mIoU | mIoU, smoothed |\n|---|---|---|---|")
    clips = [
        [result.mask for result in dgseg.stream(model, options.clip, smoothing=on)] for on in (False, True)
    ]
    print(
        f"| {options.clip.name} | {count_flicker(clips[1]) / count_flicker(clips[0]):.2f} | | |", flush=True
    )
    indices = np.linspace(0, len(dataset.pairs) - 1, options.scenes + 1).astype(int)
    scenes = [dataset.read(dataset.pairs[index]) for index in indices]
    for motion in MOTIONS:
        counts, matrices = [0, 0], [ConfusionMatrix(len(model.classes)) for _ in range(2)]
        for scene, other_scene in pairwise(scenes):
            frames = list(iter_clip(scene, other_scene, motion, model.classes.index(options.object_class)))
            for smoothing in (False, True):
                video = VideoPredictor(model, smoothing=smoothing)
                masks = [
                    video.assess(image, index / FRAME_RATE).mask for index, (image, _) in enumerate(frames)
                ]
                counts[smoothing] += count_flicker(masks)
                for mask, (_, label) in zip(masks, frames, strict=True):
                    matrices[smoothing].add(label, mask)
        raw, smoothed = (np.nanmean(np.array(matrix.compute_iou(), float)) for matrix in matrices)
        print(f"| {motion} | {counts[1] / counts[0]:.2f} | {raw:.1f} | {smoothed:.1f} |", flush=True)
    image, _, logits = model.compute_output(read_first_frame(options.clip), "logits")
    smooth = partial(TemporalSmoother().smooth, logits, image, 0)
    print(f"\nSmoothing takes {1000 * median(measure_seconds(smooth) for _ in range(25)):.1f} ms a frame.")


PARTS = {"graphs": time_graphs, "peer": time_peer, "command": time_command, "flicker": measure_flicker}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset", type=Path)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--exports", type=Path, help="a directory that keeps this model's exports")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--scenes", type=int, default=4)
    parser.add_argument("--object-class", default="vehicle")
    options = parser.parse_args()
    configure_malloc()
    with tempfile.TemporaryDirectory() as directory:
        options.exports = options.exports or Path(directory)
        for part in options.parts:
            PARTS[part](options)


if __name__ == "__main__":
    main()
