"""The accuracy against the latency of benchmark results, as an SVG file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from dgseg.evaluation.speed_table import BenchmarkResult, get_benchmark_score, get_metric_name
from dgseg.report.charts import Chart, make_legend_entry, open_axes

_SIGNATURE = b"<!-- Written by dgseg bench -->\n"


def plot_speed(results: Sequence[BenchmarkResult], fps: float) -> bytes:
    """A line over the sizes for each runtime and precision. A dashed line marks the latency for `fps`."""
    points_by_backend = defaultdict(list)
    for result in results:
        backend = "{runtime} {precision}".format_map(result)
        points_by_backend[backend].append((result["ms"], get_benchmark_score(result)))
    chart = Chart("")
    with open_axes(chart, "ms per image", f"{get_metric_name(results)}, %") as axes:
        for index, (backend, points) in enumerate(points_by_backend.items()):
            entry = make_legend_entry(backend, index)
            axes.plot(
                *zip(*points, strict=True),
                color=entry.colour,
                marker=entry.marker,
                markersize=4.5,
                label=entry.name,
            )
        axes.axvline(1000 / fps, color="#999999", linestyle="--", linewidth=1, label=f"{fps:g} frames/s")
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_position((0.19, 0.17, 0.77, 0.57))
        axes.legend(loc="lower center", bbox_to_anchor=(0.42, 1), ncols=2, frameon=False, fontsize=8)
    return chart.svg + _SIGNATURE


def is_speed_plot(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 2**22 and path.read_bytes().endswith(_SIGNATURE)
