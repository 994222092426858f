"""Latency and peak memory of `LabelProject` with 10,000 images, and with one of 24 MP.

    python benchmarks/label_scale.py IMAGE

IMAGE is any photograph, which is resized. Each line has the wall time and the CPU time.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import dgseg

IMAGE_COUNT = 10_000


def measure(title, function, *arguments, **keywords):
    start, cpu_start = time.perf_counter(), time.process_time()
    result = function(*arguments, **keywords)
    wall_seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{title:32} {wall_seconds:6.2f} s {cpu_seconds:6.2f} s, peak {peak_gigabytes:.2f} GB", flush=True)
    return result


def measure_edits(project, image_id):
    height, width = measure("open the image", project.read_image, image_id).shape[:2]
    for index, name in enumerate(project.classes):
        point = width // 2, height * (1 + 7 * index) // 9
        regions = measure("propose" if index else "embed and propose", project.propose, image_id, [point])
        measure("assign", project.assign_class, image_id, regions[0].to_mask(), name)
        measure("refit" if index else "features and refit", project.update_model)
        measure("predict", project.predict_mask, image_id)
    measure(
        "trace a stroke", project.trace_stroke, image_id, (width // 4, height // 2), (width // 2, height // 3)
    )
    measure("accept", project.accept_prediction, image_id)
    measure("undo", project.undo, image_id)


def main():
    photograph, open_project = Image.open(sys.argv[1]).convert("RGB"), dgseg.LabelProject
    with tempfile.TemporaryDirectory() as name:
        (inputs := Path(name, "inputs")).mkdir()
        photograph.resize((6000, 4000)).save(inputs / "large.jpg")
        photograph.resize((640, 480)).save(inputs / "0.jpg")
        for index in range(1, IMAGE_COUNT):
            (inputs / f"{index}.jpg").hardlink_to(inputs / "0.jpg")
        for title in ("create the project", "reopen it"):
            project = measure(title, open_project, Path(name, "labels"), inputs, classes=["top", "bottom"])
        measure("list the images", project.list_images)
        for image_id in ("0", "large"):
            print(f"{image_id}.jpg")
            measure_edits(project, image_id)


if __name__ == "__main__":
    main()
