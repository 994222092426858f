"""Time per training sample relative to decoding alone, on one core, with PNGs of GTA5's size.

    python benchmarks/loader_cost.py DATA

The directory's frames are tiled up to 1914×1052, so that the PNGs have real detail. The
figures are for steady state: each loader process first generates PixMix's 256 fractals, once.
"""

import argparse
import os
import tempfile
import time
from itertools import cycle, product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from dgseg.augment.settings import PRESETS
from dgseg.cli import configure_malloc
from dgseg.data.discovery.loading import open_dataset, open_datasets
from dgseg.models.settings import Normalisation
from dgseg.progress import DEFAULT_PROGRESS
from dgseg.recipes.recipe import Recipe
from dgseg.training.data import TrainingInputs, load_training_data
from dgseg.training.samples import TrainingSamples

FRAMES, SAMPLES = 4, 100


def write_gta_sized_dataset(data: str, root: Path) -> Path:
    dataset = open_dataset(data, "all")
    pairs = cycle(dataset.pairs)
    for index in range(FRAMES):
        mosaics = {"images": Image.new("RGB", (1914, 1052)), "labels": Image.new("L", (1914, 1052))}
        height, width = dataset.read_label(dataset.pairs[0]).shape
        for corner in product(range(0, 1914, width), range(0, 1052, height)):
            for mosaic, pixels in zip(mosaics.values(), dataset.read(next(pairs)), strict=True):
                mosaic.paste(Image.fromarray(pixels), corner)
        for part, mosaic in mosaics.items():
            (root / part).mkdir(parents=True, exist_ok=True)
            mosaic.save(root / part / f"{index}.png")
    (root / "classes.txt").write_text("\n".join(dataset.classes))
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    options = parser.parse_args()
    configure_malloc()
    cv2.setNumThreads(0)
    cases = [("revt-b2", preset, {}) for preset in PRESETS if preset != "robustnet"]
    cases += [("revt-b2", preset, {"augment.pixmix.arithmetic": "intended"}) for preset in (4, 6)]
    cases += [("deeplab-r50", "robustnet", {}), ("spcnet-r50", "robustnet", {})]
    print("| recipe | preset | decoding, ms | sample, ms | sample / decoding | cached, ms | speed-up |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["DGSEG_CACHE"] = temporary_directory
        sources = open_datasets(write_gta_sized_dataset(options.data, Path(temporary_directory, "data")))
        for name, preset, overrides in cases:
            recipes = (
                Recipe.named(name, overrides | {"frame_cache": cache_directory})
                for cache_directory in ("", f"{temporary_directory}/frames")
            )
            uncached, cached = (
                TrainingSamples(
                    load_training_data(recipe, TrainingInputs(sources), DEFAULT_PROGRESS),
                    recipe,
                    preset,
                    Normalisation(),
                    [],
                    0,
                )
                for recipe in recipes
            )
            uncached.memory_cache.free_bytes = cached.memory_cache.free_bytes = 0  # as for a large dataset
            for position in range(SAMPLES):  # fills the cache, and generates the fractals
                cached[position]
            uncached.augmentation = cached.augmentation

            def decode(position: int) -> None:
                pair = sources[0].pairs[position % FRAMES]
                for file in (pair.image_path, pair.label_path):
                    np.asarray(Image.open(file))

            seconds = np.zeros(3)
            for position in range(SAMPLES):
                for column, work in enumerate((decode, uncached.__getitem__, cached.__getitem__)):
                    start_time = time.perf_counter()
                    work(position)
                    seconds[column] += time.perf_counter() - start_time
            decoding, sample, fast = seconds * 1000 / SAMPLES
            title = f"{preset}, intended" if overrides else preset
            cells = (
                f"{decoding:.0f} | {sample:.0f} | {sample / decoding:.2f} | {fast:.1f} | {sample / fast:.1f}"
            )
            print(f"| `{name}` | {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
