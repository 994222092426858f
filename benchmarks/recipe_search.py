"""Train the rows of a plan one after another, score each on the dev sets, and record every result.

    python benchmarks/recipe_search.py SIM2REAL_DIRECTORY OUT_DIRECTORY [--plan FILE.toml] [--rows NAME ...]

A row of the plan is a table:

    [name]
    from = "revt-small"           # a shipped recipe, or an earlier row
    set = { "loss.dice" = 1.0 }   # changes to that recipe
    score = { size = "0.4MP" }    # options of dgseg.evaluate. A row without `set` trains nothing new
    seeds = [0, 1, 2]             # [0] if left out

The plan is read again after every run, so rows can be added meanwhile. Results go to
OUT_DIRECTORY/results.jsonl, and what is there is not repeated. The test sets are never opened.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path
from statistics import mean

import dgseg
from dgseg.cli import configure_malloc


def resolve_row(plan: dict, name: str) -> tuple[str, dict, dict, str]:
    """A row's shipped recipe, its changes, its scoring options, and the row whose run it scores."""
    if name not in plan:
        return name, {}, {}, name
    row = plan[name]
    recipe, overrides, scoring, run = resolve_row(plan, row["from"])
    return (
        recipe,
        overrides | row.get("set", {}),
        scoring | row.get("score", {}),
        name if "set" in row else run,
    )


def run_row(plan: dict, name: str, seed: int, options: argparse.Namespace) -> dict:
    recipe, overrides, scoring, run = resolve_row(plan, name)
    directory, start_time = options.out / f"{run}-seed{seed}", time.monotonic()
    dgseg.train(recipe, options.data / "idda-train", directory, seed=seed, set=overrides)
    minutes = (time.monotonic() - start_time) / 60
    report = dgseg.evaluate(directory, [options.data / dev_set for dev_set in options.dev], **scoring)
    scores = dict(zip(options.dev, report["results"], strict=True))
    return {"row": name, "seed": seed, "minutes": minutes, "set": overrides, "scores": scores}


def print_table(records: list[dict], dev_sets: list[str]) -> None:
    print(f"| row | minutes | {' | '.join(dev_sets)} |\n|---|---|{'---|' * len(dev_sets)}")
    for name in dict.fromkeys(record["row"] for record in records):
        runs = [record for record in records if record["row"] == name]
        cells = []
        for dev_set in dev_sets:
            scores = [run["scores"][dev_set]["miou"] for run in runs if dev_set in run["scores"]]
            seeds = f" ({', '.join(f'{score:.1f}' for score in scores)})" if len(scores) > 1 else ""
            cells.append(f"{mean(scores):.1f}{seeds}" if scores else "")
        print(f"| {name} | {mean(run['minutes'] for run in runs):.1f} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_suffix(".toml"))
    parser.add_argument("--rows", nargs="+")
    parser.add_argument("--dev", nargs="+", choices=["camvid-dev", "idda-rain"], default=["camvid-dev"])
    options = parser.parse_args()
    configure_malloc()
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "results.jsonl"
    log.touch()
    while True:
        plan = tomllib.loads(options.plan.read_text("utf-8-sig"))
        records = [json.loads(line) for line in log.read_text().splitlines()]
        done = {(record["row"], record["seed"]) for record in records}
        requested = [(name, seed) for name in options.rows or plan for seed in plan[name].get("seeds", [0])]
        pending = [job for job in requested if job not in done]
        if not pending:
            return print_table(records, options.dev)
        record = run_row(plan, *pending[0], options)
        with log.open("a") as file:
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    main()
