"""Train spcnet-small with each component disabled, and the baseline, and score the dev sets.

    python benchmarks/spcnet_ablation.py DATA OUT [--rows baseline all] [--set steps=1800]

Finished runs in OUT are only scored again.
"""

import argparse
from pathlib import Path

import dgseg
from dgseg.cli import configure_malloc
from dgseg.cli.options import parse_overrides

NO_PROJECTION = {"methods.style_projection": False}
NO_CLUSTERING = {"methods.semantic_clustering": False}
ROWS = {
    "baseline": ("baseline-small", {}),
    "effects": ("baseline-small", {"augment.effects.probability": 0.5}),
    "control": ("spcnet-small", NO_PROJECTION | NO_CLUSTERING),
    "projection": ("spcnet-small", NO_CLUSTERING),
    "clustering": ("spcnet-small", NO_PROJECTION),
    "all": ("spcnet-small", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every row")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    configure_malloc()
    sources = [options.data / name for name in ("idda-train", "carla-train")]
    dev_sets = [options.data / name for name in ("camvid-dev", "idda-rain")]
    print("| row | camvid-dev | idda-rain | mean |\n|---|---|---|---|")
    for row in options.rows:
        recipe, overrides = ROWS[row]
        run = options.out / f"{row}-seed{options.seed}"
        overrides = overrides | parse_overrides(options.set) | {"seed": options.seed}
        report = dgseg.train(recipe, sources, run, eval=dev_sets, set=overrides, precision=options.precision)
        scores = {result["dataset"]: result["miou"] for result in report["results"]}
        real, rain = (scores[str(dev_set)] for dev_set in dev_sets)
        print(f"| {row} | {real:.1f} | {rain:.1f} | {(real + rain) / 2:.1f} |", flush=True)


if __name__ == "__main__":
    main()
