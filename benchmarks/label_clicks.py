"""A model's accuracy as a function of the number of clicks in `dgseg label`.

    python benchmarks/label_clicks.py DATA OUT [--task cells] [--user careless] [--seeds 0 1] [--device cuda]

DATA holds the directories `beyond-streets` and `sim2real`. A simulated user labels the images that the
project suggests from a dev set or pool. It clicks the deepest point of the largest wrong region and names its
class. After a fixed number of clicks it accepts the rest of the image, which is a key and is not counted.

- `careful` takes the proposal that corrects most pixels, or only the point if none helps. On a thin region it
  may trace a stroke between the region's ends instead, which counts as two clicks.
- `careless` misplaces each click by a normal offset of 1% of the image's diagonal, and takes the first
  proposal. It always traces thin regions that are not background.

The quick model is scored after the first two images and after each quarter of the clicks. The trained model
is scored at the end, or with `--train-curve` at each point. Results go to OUT/results.json. Repeat the
command to resume.
"""

import argparse
import json
import random
import shutil
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

import dgseg
from dgseg.cli import configure_malloc
from dgseg.data.discovery.loading import open_dataset
from dgseg.files import write_text
from dgseg.labelling.records import DEFAULT_SAM


@dataclass(frozen=True)
class Task:
    pool: str
    dev: str
    test: str
    click_count: int
    clicks_per_image: int
    source: str = ""


CAMVID = "sim2real/camvid-pool", "sim2real/camvid-dev", "sim2real/camvid-test"
TASKS = {
    "cells": Task(*(f"beyond-streets/cells-{split}" for split in ("dev", "dev", "test")), 40, 4),
    "cracks": Task(*(f"beyond-streets/cfd-{split}" for split in ("dev", "dev", "test")), 100, 8),
    "camvid-fast": Task(*CAMVID, 300, 15, source="sim2real/idda-train"),
    "camvid": Task(*CAMVID, 500, 25),
}
CURVE_POINT_COUNT = 4
MIN_STROKE_LENGTH, MIN_ELONGATION = 12, 10
"""A region is thin if its length reaches this pixel count, and this multiple of its maximum depth."""
MISPLACEMENT = 0.01


def find_largest_error(mask, truth, skipped):
    """The H×W mask and the true class of the largest connected wrong region, or None."""
    is_wrong, best = (mask != truth) & (truth != 255) & ~skipped, (0, None, None)
    for index in np.unique(truth[is_wrong]).tolist():
        _, regions, stats, _ = cv2.connectedComponentsWithStats((is_wrong & (truth == index)).view(np.uint8))
        largest = 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
        if stats[largest, cv2.CC_STAT_AREA] > best[0]:
            best = stats[largest, cv2.CC_STAT_AREA], regions == largest, index
    return best[1:] if best[0] else None


def find_ends(region):
    """Two (x, y) of `region` that are nearly the farthest apart."""
    points = np.argwhere(region)[:, ::-1]
    first = points[np.square(points - points.mean(0)).sum(1).argmax()]
    return first, points[np.square(points - first).sum(1).argmax()]


class SimulatedUser:
    def __init__(self, project, is_careless, seed):
        self.project, self.is_careless, self.rng = project, is_careless, np.random.default_rng(seed)
        self.seconds = defaultdict(list)

    def call(self, method, *arguments):
        start = time.perf_counter()
        result = getattr(self.project, method)(*arguments)
        self.seconds[method].append(time.perf_counter() - start)
        return result

    def aim(self, point, size):
        offset = self.rng.normal(0, MISPLACEMENT * np.hypot(*size), 2) if self.is_careless else 0
        return tuple(np.clip(np.rint(point + offset), 0, np.array(size[::-1]) - 1).astype(int).tolist())

    def label_image(self, image_id, truth, max_clicks):
        """Returns the number of clicks."""
        click_count, skipped = 0, np.zeros(truth.shape, bool)
        mask = self.call("predict_mask", image_id)
        while click_count < max_clicks and (error := find_largest_error(mask, truth, skipped)):
            region, cost = self.choose_region(image_id, mask, truth, *error, max_clicks - click_count)
            if np.count_nonzero(region) <= 1:  # nothing helped, so the next click goes elsewhere
                skipped |= error[0]
            click_count += cost
            self.call("assign_class", image_id, region, self.project.classes[error[1]])
            self.call("update_model")
            mask = self.call("predict_mask", image_id)
        self.call("accept_prediction", image_id)
        self.call("update_model")
        return click_count

    def choose_region(self, image_id, mask, truth, error, index, clicks_left):
        """A region for the class `index`, and its cost in clicks."""
        depths = cv2.distanceTransform(np.pad(error, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
        x, y = self.aim(np.array(np.unravel_index(depths.argmax(), depths.shape)[::-1]), truth.shape)
        point = np.zeros(truth.shape, bool)
        point[y, x] = True
        options, ends = [], find_ends(error)
        is_thin = np.hypot(*(ends[0] - ends[1])) >= max(MIN_STROKE_LENGTH, MIN_ELONGATION * depths.max())
        if is_thin and clicks_left >= 2 and self.project.classes[index] != "background":
            options.append(
                (self.call("trace_stroke", image_id, *(self.aim(end, truth.shape) for end in ends)), 2)
            )
        if not (options and self.is_careless):
            options += [(region, 1) for region in self.call("propose_regions", image_id, [(x, y)])]
        options.append((point, 1))
        if self.is_careless:
            return options[0]
        gains = ((truth == index).astype(np.int8) - (mask == truth)) * (truth != 255)
        return max(options, key=lambda option: gains[option[0]].sum() / option[1])


def score_masks(pairs, class_count):
    """From (mask, truth) pairs: the mIoU in percent, or of two classes the second one's IoU."""
    confusion = np.zeros((256, 256), np.int64)
    for mask, truth in pairs:
        confusion += np.bincount((truth.astype(int) * 256 + mask).ravel(), minlength=256**2).reshape(256, 256)
    confusion = confusion[:class_count]
    hits = confusion.diagonal()
    unions = confusion.sum(1) + confusion.sum(0)[:class_count] - hits
    ious = hits[unions > 0] / unions[unions > 0]
    return round(100 * float(ious[-1] if class_count == 2 else ious.mean()), 2)


def open_scored_set(arguments, task):
    """The dataset, and the pairs of it that are scored."""
    name = getattr(task, arguments.split)
    dataset = open_dataset(arguments.data / name)
    stride = max(1, len(dataset.pairs) // (arguments.max_scored or len(dataset.pairs)))
    return dataset, dataset.pairs[:: 2 if name == task.pool else stride]  # half of a pool is held out


def simulate_labelling(arguments, task, user_name, seed, directory):
    shutil.rmtree(directory, ignore_errors=True)
    pool = open_dataset(arguments.data / task.pool)
    scored, scored_pairs = open_scored_set(arguments, task)
    pool_pairs = [pair for pair in pool.pairs if pair not in scored_pairs]
    random.Random(seed).shuffle(pool_pairs)
    project = dgseg.LabelProject(
        directory / "labels",
        [pair.image_path for pair in (*pool_pairs, *scored_pairs)],
        model=get_source_model(arguments, task),
        classes=pool.classes,
        sam=arguments.sam,
        encoder_weights=arguments.encoder_weights,
        device=arguments.device,
    )
    pool_ids, scored_ids = project.image_ids[: len(pool_pairs)], project.image_ids[len(pool_pairs) :]
    for image_id in scored_ids:  # they are predicted, but never suggested or labelled
        project.set_test_image(image_id)
    assert project.classes == pool.classes
    truths = {key: pool.read_label(pair) for key, pair in zip(pool_ids, pool_pairs, strict=True)}
    scored_truths = [scored.read_label(pair) for pair in scored_pairs]

    def measure(click_count):
        masks = map(project.predict_mask, scored_ids)
        row = {"clicks": click_count, "images": len(labelled_ids)}
        row["quick"] = score_masks(zip(masks, scored_truths, strict=True), len(pool.classes))
        if labelled_ids:
            labels = ((project.read_labels(key).mask, truths[key]) for key in labelled_ids)
            row["labels"] = score_masks(labels, len(pool.classes))
            shutil.copytree(project.directory, directory / f"labels-{click_count}")
        print(directory.name, row, flush=True)
        return row

    user, labelled_ids, click_count = SimulatedUser(project, user_name == "careless", seed), [], 0
    curve = [measure(0)] if task.source else []
    quarters = (task.click_count * point // CURVE_POINT_COUNT for point in range(1, CURVE_POINT_COUNT + 1))
    for limit in (1, task.clicks_per_image + 1, *quarters):
        while click_count < limit and (image_id := project.suggest_image(labelled_ids)):
            max_clicks = min(task.clicks_per_image, task.click_count - click_count)
            click_count += user.label_image(image_id, truths[image_id], max_clicks)
            labelled_ids.append(image_id)
        curve.append(measure(click_count))
    median_ms = {name: round(1000 * statistics.median(values)) for name, values in user.seconds.items()}
    return {"curve": curve, "scored_images": len(scored_ids), "median_ms": median_ms}


def train_and_score(arguments, task, seed, directory, click_count):
    """Train on the labels as they were after `click_count` clicks."""
    labels = shutil.copytree(directory / f"labels-{click_count}", directory / "trained", dirs_exist_ok=True)
    project = dgseg.LabelProject(
        labels, sam=None, encoder_weights=arguments.encoder_weights, device=arguments.device
    )
    start = time.perf_counter()
    predictor = project.train_model(directory / "run", steps=arguments.steps, seed=seed, overwrite=True)
    seconds = round(time.perf_counter() - start)
    shutil.rmtree(labels)
    dataset, pairs = open_scored_set(arguments, task)
    lut = np.array([dataset.classes.index(name) for name in predictor.classes], np.uint8)
    masks = ((lut[predictor.predict(pair.image_path)], dataset.read_label(pair)) for pair in pairs)
    score = score_masks(masks, len(dataset.classes))
    return {"trained": score, "training_seconds": seconds, "threads": torch.get_num_threads()}


def get_source_model(arguments, task):
    """`--model`, or else `fast` as it is trained on the task's source."""
    if not task.source or arguments.model:
        return arguments.model if task.source else None
    run = arguments.out / "fast"
    if not (run / "model.safetensors").exists():
        weights = {"encoder.weights": arguments.encoder_weights} if arguments.encoder_weights else {}
        dgseg.train(
            "fast", arguments.data / task.source, run, steps=1900, set=weights, device=arguments.device
        )
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--task", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--user", nargs="+", choices=["careful", "careless"], default=["careful"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="the set that is scored")
    parser.add_argument("--max-scored", type=int, help="score about this many evenly spaced images")
    parser.add_argument("--steps", type=int, help="of the final training; 0 skips it")
    parser.add_argument("--train-curve", action="store_true")
    parser.add_argument("--model", type=Path, help="`fast`, trained on idda-train; otherwise it is trained")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--sam", default=DEFAULT_SAM, help="a directory with config.json and model.safetensors"
    )
    parser.add_argument("--encoder-weights", help="DINOv2-S as timm stores it")
    arguments = parser.parse_args()
    configure_malloc()

    path = arguments.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for task_name in arguments.task:
        for user_name in arguments.user:
            keys = [f"{task_name}-{arguments.split}-{user_name}-{seed}" for seed in arguments.seeds]
            for seed, key in zip(arguments.seeds, keys, strict=True):
                task, directory = TASKS[task_name], arguments.out / key
                if key not in results:
                    results[key] = simulate_labelling(arguments, task, user_name, seed, directory)
                    write_text(path, json.dumps(results, indent=1))
                for row in results[key]["curve"][0 if arguments.train_curve else -1 :]:
                    if row["clicks"] and arguments.steps != 0 and "trained" not in row:
                        row |= train_and_score(arguments, task, seed, directory, row["clicks"])
                        write_text(path, json.dumps(results, indent=1))
                        print(key, row, flush=True)
            rows = [results[key]["curve"][-1] for key in keys]
            for name in ("labels", "quick", "trained"):
                if scores := [row[name] for row in rows if name in row]:
                    print(f"{task_name}, {user_name}, {name}: {statistics.fmean(scores):.1f} from {scores}")


if __name__ == "__main__":
    main()
