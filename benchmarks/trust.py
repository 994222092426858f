"""Rank correlation of label-free scores with pixel accuracy, and the time that trust adds.

    python benchmarks/trust.py DATA MODEL...

DATA is the sim2real directory. The figures are Spearman's correlations on its dev sets.
"""

import argparse
import math
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from scipy.stats import spearmanr

import dgseg
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.sampling import subsample_evenly
from dgseg.inference.strips import ScoreStrips
from dgseg.inference.trust import ScoreSubsampler, compute_trust

DEV_SETS = ("camvid-dev", "idda-rain")
SOURCE_IMAGE_COUNT = 40


class InstrumentedModel:
    """A model that keeps its last logits, and the style at its encoder's first site."""

    def __init__(self, model: str) -> None:
        self.predictor = dgseg.load(model, "cpu", precision="fp32")
        self.network = self.predictor.network
        self.network.encoder.intercept(next(iter(self.network.encoder.sites)), self._record_style)

    def _record_style(self, features: torch.Tensor) -> torch.Tensor:
        self.style = torch.cat(torch.std_mean(features[0].flatten(1), 1))
        return features

    def run(self, image) -> None:
        images = self.predictor.preprocess(image)[0]
        self.logits, self.input_size = self.network.outputs(images).logits, images.shape[2:]

    def compute_mask(self, size):
        logits = self.network.upsample_logits(self.logits, self.input_size)
        return torch.nn.functional.interpolate(logits, size, mode="bilinear")[0].argmax(0).numpy()


def compute_candidate_scores(model: InstrumentedModel, source_styles: torch.Tensor) -> dict[str, float]:
    """Higher is more trusted."""
    probabilities = model.logits[0].softmax(0)
    differences = (model.style - source_styles) / source_styles.std(0).clamp(min=1e-6)
    return {
        "confidence": float(probabilities.amax(0).mean()),
        "entropy": 1 - float(torch.special.entr(probabilities).sum(0).mean()) / math.log(len(probabilities)),
        "style distance": -float(differences.norm(dim=1).min()),
        "trust": float(compute_trust(model.logits[0], summed=False)),
    }


@torch.inference_mode()
def print_correlations(name: str, data: Path) -> None:
    model, styles, rows = InstrumentedModel(name), [], defaultdict(list)
    source = open_dataset(data / "idda-train")
    for image, _ in map(source.read, subsample_evenly(source.pairs, SOURCE_IMAGE_COUNT)):
        model.run(image)
        styles.append(model.style)
    for title in DEV_SETS:
        dataset = open_dataset(data / title)
        to_dataset = build_class_lut(model.predictor.classes, dataset.classes)
        for image, label in map(dataset.read, dataset.pairs):
            model.run(image)
            accuracy = (to_dataset[model.compute_mask(label.shape)] == label)[label != IGNORE_INDEX].mean()
            rows[title].append((accuracy, compute_candidate_scores(model, torch.stack(styles))))
    groups = [[row for group in rows.values() for row in group], *rows.values()]
    for score in groups[0][0][1]:
        figures = (
            spearmanr([(accuracy, scores[score]) for accuracy, scores in group])[0] for group in groups
        )
        print(
            f"| {name} | {score} | {' | '.join(f'{correlation:.2f}' for correlation in figures)} |",
            flush=True,
        )


def print_timings(name: str, data: Path, repeats: int) -> None:
    """Trust is also timed separately, since the two paths differ by less than their noise."""
    model, dataset = dgseg.load(name, "cpu", precision="auto"), open_dataset(data / DEV_SETS[0])
    image, _ = dataset.read(dataset.pairs[0])
    with torch.inference_mode():
        logits = model.runner(model.preprocess(image)[0])[0]
    calls = {
        "predict": lambda: model.predict(image),
        "assess": lambda: model.assess(image),
        "trust alone": lambda: float(
            compute_trust(ScoreSubsampler(ScoreStrips.from_tensor(logits)).collect_cells(), summed=False)
        ),
    }
    seconds = defaultdict(list)
    for _ in range(repeats):
        for title, call in calls.items():
            start_time = time.perf_counter()
            call()
            seconds[title].append(time.perf_counter() - start_time)
    times = ", ".join(f"{title} {1000 * median(group):.1f} ms" for title, group in seconds.items())
    print(f"{name} on {model.runner}: {times}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print(f"| model | score | pooled | {' | '.join(DEV_SETS)} |\n|---|---|---|---|---|")
    for model in options.models:
        print_correlations(model, options.data)
    for model in options.models:
        print_timings(model, options.data, options.repeats)


if __name__ == "__main__":
    main()
