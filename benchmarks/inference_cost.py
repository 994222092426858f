"""SPC-Net's inference time against its baseline's, interleaved in one run.

    python benchmarks/inference_cost.py [--size 1024x512] [--repeats 9] [--device cpu]

Weights are random, which changes no timing. The time is from an image array to its mask.
"""

import argparse
import time
from statistics import median

import numpy as np
from random_models import build_random_model

from dgseg.cli import configure_malloc
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.inference.runners import TorchRunner
from dgseg.recipes.resolve import resolve_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1024x512")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    width, height = map(int, options.size.split("x"))
    hardware = resolve_hardware(options.device, "fp32")
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    configure_malloc()  # as the command line does
    models = {name: build_random_model(resolve_recipe(name)) for name in ("deeplab-r50", "spcnet-r50")}
    predictors = {
        name: Predictor(TorchRunner(model.network, hardware), model.config) for name, model in models.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(options.repeats + 1):
        for name, predictor in predictors.items():
            start_time = time.perf_counter()
            predictor.predict(image)
            seconds[name].append(time.perf_counter() - start_time)
    baseline, method = (median(times[1:]) for times in seconds.values())  # the first pass warms up
    print(f"{options.size} on {hardware}")
    print(f"baseline {baseline:.3f} s, SPC-Net {method:.3f} s: {method / baseline:.3f} times")


if __name__ == "__main__":
    main()
