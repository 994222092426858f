"""Write the tables of docs/results.md and the README's chart from the results of `accuracy.py`.

    python benchmarks/render_results.py [RUNS/accuracy.json]

The given results replace those with the same key in benchmarks/accuracy.json.
"""

import json
import re
import sys
from pathlib import Path
from statistics import mean
from typing import Any

from accuracy import TASKS, read_results
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

ROOT = Path(__file__).resolve().parents[1]
RESULTS_PATH, PAGE_PATH = ROOT / "benchmarks/accuracy.json", ROOT / "docs/results.md"
CHART_SERIES = {
    "fast": ("fast", "#0072b2"),
    "adapt": ("fast, adapted without labels", "#d55e00"),
    "realtime": ("realtime, distilled from it", "#009e73"),
}

type Results = dict[str, dict[str, Any]]


def list_runs(results: Results, task: str, stage: str) -> list[dict[str, Any]]:
    """The run of each seed."""
    return [run for key, run in sorted(results.items()) if key.startswith(f"{task}/{stage}/")]


def list_scores(results: Results, task: str, stage: str, test_set: str) -> list[float]:
    return [run["scores"][test_set] for run in list_runs(results, task, stage)]


def list_rows(results: Results) -> list[str]:
    """The tasks that have results, in the order of `TASKS`. A shortened one is named TASK@STEPS."""
    names = sorted({key.partition("/")[0] for key in results})
    return [name for task in TASKS for name in names if name.partition("@")[0] == task]


def format_title(row_name: str) -> str:
    return f"{row_name.partition('@')[0]}, shortened" if "@" in row_name else row_name


def format_mean(values: list[float], format_spec: str = ".1f") -> str:
    """The mean of the seeds' `values`, followed by the values if there are several."""
    text = f"{mean(values):{format_spec}}" if values else ""
    if len(values) > 1:
        text += f" ({', '.join(format(value, format_spec) for value in values)})"
    return text.replace("-", "−")


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def format_scores(results: Results) -> str:
    rows = []
    for name in list_rows(results):
        for test_set in TASKS[name.partition("@")[0]].test_sets:
            fast, adapted, student = (list_scores(results, name, stage, test_set) for stage in CHART_SERIES)
            changes = [after - before for before, after in zip(fast, adapted, strict=False)]
            cells = [format_mean(fast), format_mean(adapted), format_mean(changes, "+z.1f")]
            rows.append([format_title(name), f"`{test_set}`", *cells, format_mean(student)])
    return format_table(["task", "test set", "`fast`", "adapted", "change", "`realtime`"], rows)


def format_runs(results: Results) -> str:
    rows = []
    for name in list_rows(results):
        stages = [runs for stage in CHART_SERIES if (runs := list_runs(results, name, stage))]
        rows.append(
            [
                format_title(name),
                " + ".join(f"{runs[0]['steps']:,}" for runs in stages),
                " + ".join(f"{mean(run['seconds'] for run in runs) / 60:.0f}" for runs in stages),
                format_mean([run["area_ratio"] for run in stages[0] if "area_ratio" in run], ".2f"),
            ]
        )
    return format_table(["task", "steps", "minutes", "area ratio"], rows)


def render_page(page: str, results: Results) -> str:
    """Replace the table after each `<!-- NAME -->` line."""
    for name, table in (("scores", format_scores(results)), ("runs", format_runs(results))):
        page = re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", rf"\g<1>{table}", page)
    return page


def draw_chart(results: Results, path: Path) -> None:
    test_set, times = "camvid-test", list_runs(results, "streets", "latency")[0]["milliseconds"]
    axes = (figure := Figure((6.4, 2.8), layout="constrained")).subplots()
    for stage, (title, colour) in CHART_SERIES.items():
        point = times[stage], mean(list_scores(results, "streets", stage, test_set))
        axes.scatter(*point, 50, colour, zorder=2)
        side, alignment = (8, "left") if stage == "realtime" else (-8, "right")
        text = f"{title}: {point[1]:.1f}"
        axes.annotate(text, point, (side, 0), textcoords="offset points", ha=alignment, va="center")
    axes.set(xscale="log", xlim=(min(times.values()) / 1.5, max(times.values()) * 1.5))
    axes.set(xlabel="ms per image", ylabel=f"mIoU on {test_set}, %")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.margins(y=0.15)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    results = read_results(RESULTS_PATH)
    for path in sys.argv[1:]:
        results |= json.loads(Path(path).read_text("utf-8"))
    RESULTS_PATH.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n", "utf-8")
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text("utf-8"), results), "utf-8")
    draw_chart(results, ROOT / "docs/accuracy-time.svg")


if __name__ == "__main__":
    main()
