"""Time and memory of listing and scoring large datasets. It generates its files, and needs Linux or macOS.

python benchmarks/data_scale.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from dgseg.data.discovery.loading import open_dataset
from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, render_scene

LINKS_PER_FILE = 20_000  # file systems limit them


def write_dataset(root: Path, pair_count: int, size: tuple[int, int] | None = None, seed: int = 0) -> Path:
    """A dataset directory in which every pair is the same synthetic scene."""
    for part, pixels, suffix in zip(
        ("images", "labels"), render_scene("day", seed), ("jpg", "png"), strict=True
    ):
        (root / part).mkdir(parents=True)
        image = Image.fromarray(pixels)
        image = image.resize(size or image.size, Image.Resampling.NEAREST)
        for index in range(pair_count):
            file = root / part / f"{index:06}.{suffix}"
            if index % LINKS_PER_FILE == 0:
                image.save(original := file)
            else:
                file.hardlink_to(original)
    (root / "classes.txt").write_text("\n".join(SCENE_CLASS_NAMES))
    return root


def measure_peak_megabytes(*arguments: object) -> float:
    """The peak resident memory of one dgseg command."""
    command = [sys.executable, "-m", "dgseg", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        os.environ["DGSEG_CACHE"] = str(root / "cache")
        run = root / "run"
        source = write_dataset(root / "source", 2, seed=1)
        measure_peak_megabytes("train", "baseline-small", "--source", source, "--out", run, "--steps", 1)
        for pair_count in (20, 2000):
            data = write_dataset(root / f"score-{pair_count}", pair_count)
            peak = measure_peak_megabytes("eval", run, data, "--size", "0.03MP", "--device", "cpu")
            print(f"scoring {pair_count:,} images: peak {peak:.0f} MB", flush=True)
        peak = measure_peak_megabytes(
            "eval", run, write_dataset(root / "large", 4, (6000, 4000)), "--device", "cpu"
        )
        print(f"scoring 6000×4000 images: peak {peak:.0f} MB", flush=True)
        # Last, since a child's peak memory starts from its parent's.
        for pair_count in (25_000, 250_000):
            data = write_dataset(root / f"list-{pair_count}", pair_count)
            start_time = time.perf_counter()
            listed = len(open_dataset(data).pairs)
            print(f"listing {listed:,} pairs: {time.perf_counter() - start_time:.2f} s", flush=True)


if __name__ == "__main__":
    main()
