"""CPU time of polygons and measurements, and peak memory of `dgseg predict` on a large GeoTIFF.

python benchmarks/map_outputs.py street MODEL IMAGES     their fraction of a trained model's time
python benchmarks/map_outputs.py noise                   their growth with the size of a noisy mask
python benchmarks/map_outputs.py geotiff [OPTION...]     one gigapixel; the options go to `dgseg predict`
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tifffile

import dgseg
from dgseg.data.synthetic_scenes import render_scene
from dgseg.media.images import encode_image, find_images
from dgseg.outputs.pixel_geometry import PixelGeometry
from dgseg.outputs.polygons import write_polygons

TILE_SIDE = 256
UTM_TAGS = [
    (33550, "d", 3, (0.05, 0.05, 0)),
    (33922, "d", 6, (0, 0, 0, 400_000, 5_600_000, 0)),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)),
]


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def benchmark_street(model: str, images: Path, image_count: int, directory: Path) -> None:
    """Each stage is timed separately, since the network's variance would hide a difference of whole runs."""
    predictor, paths = dgseg.load(model), find_images(images)
    rows = []
    for path in paths[:: max(1, len(paths) // image_count)]:
        mask, classes = predictor.predict(path), predictor.classes
        stages = (
            partial(predictor.predict, path),
            partial(write_polygons, directory / "street.geojson", mask, classes, PixelGeometry(), 0),
            partial(dgseg.measure_mask, mask, classes),
        )
        rows.append([1000 * measure_cpu_seconds(stage) for stage in stages])
    mask_ms, polygons_ms, measure_ms = np.median(rows, 0)
    print(f"Median CPU ms: mask {mask_ms:.0f}, polygons {polygons_ms:.0f}, measurements {measure_ms:.0f}")
    print(f"Together they add {(polygons_ms + measure_ms) / mask_ms:.1%}.")


def benchmark_noise(megapixels: float, directory: Path) -> None:
    """Regions of four classes, in which 2% of the pixels have a random class."""
    rng, classes = np.random.default_rng(0), list("abcd")
    dgseg.extract_polygons([[0]], classes)  # imports the libraries
    print("| megapixels | objects | polygons: CPU s | measurements: CPU s |\n|---|---|---|---|")
    for size in (megapixels / 16, megapixels / 4, megapixels):
        height = round(math.sqrt(size * 1e6 / 1.5))
        scores = rng.random((height // 100 + 2, height // 67 + 2, 4), np.float32)
        mask = cv2.resize(scores, (height * 3 // 2, height)).argmax(2).astype(np.uint8)
        is_noise = rng.random(mask.shape, np.float32) < 0.02
        mask[is_noise] = rng.integers(4, size=is_noise.sum())
        path = directory / "noise.geojson"
        polygon_seconds = measure_cpu_seconds(
            partial(write_polygons, path, mask, classes, PixelGeometry(), 0)
        )
        measure_seconds = measure_cpu_seconds(partial(dgseg.measure_mask, mask, classes))
        object_count = path.read_bytes().count(b"\n") - 2
        print(f"| {size:g} | {object_count:,} | {polygon_seconds:.1f} | {measure_seconds:.1f} |", flush=True)


def benchmark_geotiff(height: int, width: int, options: list[str], directory: Path) -> None:
    """The network is a tiny ViT with random weights, which runs on tiles at full resolution."""
    from random_models import build_random_model

    from dgseg.modelfile.storage import save_model

    recipe = dgseg.Recipe.named("fast", {"encoder.name": "test_vit", "head.width": 8})
    save_model(build_random_model(recipe, ("ground", "weed", "crop")), directory / "model.safetensors")
    scenes = (cv2.resize(render_scene("day", seed)[0], (TILE_SIDE, TILE_SIDE)) for seed in range(7))
    tiles = itertools.cycle([encode_image(scene, "JPEG") for scene in scenes])
    tifffile.imwrite(
        directory / "survey.tif",
        itertools.islice(tiles, math.ceil(height / TILE_SIDE) * math.ceil(width / TILE_SIDE)),
        shape=(height, width, 3),
        dtype="uint8",
        tile=(TILE_SIDE, TILE_SIDE),
        compression="jpeg",
        extratags=UTM_TAGS,
    )
    command = [sys.executable, "-m", "dgseg", "predict", "model.safetensors", "survey.tif", "--out", "out"]
    child = subprocess.Popen(
        [*command, "--size", "native", "--window", "256", "--stride", "240", *options], cwd=directory
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("predict failed")
    print("| pixels | options | CPU s | peak GB |\n|---|---|---|---|")
    seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(f"| {width}×{height} | {' '.join(options)} | {seconds:.0f} | {gigabytes:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    street, noise, geotiff = map(commands.add_parser, ("street", "noise", "geotiff"))
    street.add_argument("model")
    street.add_argument("images", type=Path)
    street.add_argument("--count", type=int, default=8)
    noise.add_argument("--megapixels", type=float, default=24)
    geotiff.add_argument("--height", type=int, default=32_000)
    geotiff.add_argument("--width", type=int, default=32_000)
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.command == "geotiff":
            benchmark_geotiff(arguments.height, arguments.width, options, Path(directory))
        elif options:
            parser.error(f"unrecognised arguments: {' '.join(options)}")
        elif arguments.command == "street":
            benchmark_street(arguments.model, arguments.images, arguments.count, Path(directory))
        else:
            benchmark_noise(arguments.megapixels, Path(directory))


if __name__ == "__main__":
    main()
