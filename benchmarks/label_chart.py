"""The chart of accuracy against clicks, from the results of `label_clicks.py` on the test sets.

python benchmarks/label_chart.py OUT/results.json CHART.svg
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

TITLES = {
    "cells": "Blood cells, mIoU",
    "cracks": "Cracks, IoU",
    "camvid": "Streets, mIoU",
    "camvid-fast": "Streets from a simulator's\nmodel, mIoU",
}
USER_COLOURS = {"careful": "#0072b2", "careless": "#d55e00"}


def main() -> None:
    results_path, chart_path = sys.argv[1:]
    results = json.loads(Path(results_path).read_text())
    figure = Figure((9.6, 2.9), layout="constrained")
    handles = {}
    for axes, (task, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        for user, colour in USER_COLOURS.items():
            curves = [run["curve"] for key, run in results.items() if key.startswith(f"{task}-test-{user}-")]
            if not curves:
                continue
            clicks, scores = np.array(
                [[(row["clicks"], row["quick"]) for row in curve] for curve in curves]
            ).T
            (handles[f"{user} user, quick model"],) = axes.plot(
                clicks.mean(1), scores.mean(1), ".-", color=colour
            )
            axes.fill_between(
                clicks.mean(1), scores.min(1), scores.max(1), color=colour, alpha=0.15, linewidth=0
            )
            if trained := [curve[-1]["trained"] for curve in curves if "trained" in curve[-1]]:
                marker = axes.scatter(clicks[-1].mean(), np.mean(trained), 90, colour, marker="*", zorder=3)
                handles[f"{user} user, trained model"] = marker
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="simulated clicks", xlim=(0, None))
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(chart_path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
