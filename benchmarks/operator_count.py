"""Operator calls and CPU time of one training step of `fast` and of `adapt`, and the loader's rate.

    python benchmarks/operator_count.py SOURCE [--precision auto] [--top 0]

Weights are random. Calls are the `aten::` events of `torch.profiler`, nested ones included.
"""

import argparse
import time
from collections import Counter
from contextlib import closing
from statistics import median

import torch

import dgseg
from dgseg.cli import configure_malloc
from dgseg.recipes.adaptation import build_adaptation_recipe
from dgseg.training.member import MemberTrainer
from dgseg.training.step import NetworkTrainer

STEP_COUNT = 6
CROP_COUNT = 1000


def report_step(name: str, trainer: NetworkTrainer, top_count: int) -> None:
    with closing(trainer.iter_batches(range(STEP_COUNT))) as loader:
        batches = list(loader)
    seconds = []
    for step, batch in enumerate(batches):
        started = time.process_time()
        trainer.train_step(step, batch)
        seconds.append(time.process_time() - started)
    with torch.profiler.profile() as profile:
        trainer.train_step(0, batches[0])
    calls = Counter(event.name for event in profile.events() if event.name.startswith("aten::"))
    print(f"{name}: {calls.total()} calls, {1000 * median(seconds):.0f} ms of CPU time")
    if top_count:
        print(*(f"{operator[6:]} {count}" for operator, count in calls.most_common(top_count)), sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--top", type=int, default=0, help="list this many operators")
    options = parser.parse_args()
    configure_malloc()
    hardware = {"device": "cpu", "precision": options.precision}
    recipe = dgseg.Recipe.named("fast", {"encoder.weights": "random", "tuning.adapter": "lora"})
    member = MemberTrainer(dgseg.Trainer(recipe, options.source, **hardware).plan.with_steps(STEP_COUNT))
    trainer, predictor = member.network_trainer, member.build_snapshot()
    report_step("fast", trainer, options.top)
    for position in range(CROP_COUNT):  # fills the in-memory frame cache
        trainer.samples[position]
    started = time.process_time()
    for position in range(CROP_COUNT, 2 * CROP_COUNT):
        trainer.samples[position]
    print(f"loader: {CROP_COUNT / (time.process_time() - started):.0f} crops/s on one core")
    recipe = build_adaptation_recipe(predictor.config, "fast", [], unlabelled=True).changed({"watch": False})
    for teacher in ("initial", "average"):
        variant = recipe.changed({"self_teacher": teacher, "steps": STEP_COUNT})
        plan = dgseg.Trainer(
            variant, options.source, unlabelled=options.source, init=predictor, **hardware
        ).plan
        report_step(f"adapt, self_teacher={teacher}", MemberTrainer(plan).network_trainer, options.top)


if __name__ == "__main__":
    main()
