"""Small charts as SVG. Their legends are HTML, so no user's text reaches Matplotlib."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

# The Okabe-Ito palette is distinguishable under common colour blindness. Each series also has a marker.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = (("o", "●"), ("s", "■"), ("D", "◆"), ("v", "▼"), ("P", "✚"), ("X", "✖"), ("*", "★"), ("<", "◄"))
_MAX_POINT_COUNT = 200
_STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "dgseg",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}


class LegendEntry(NamedTuple):
    name: str
    colour: str
    glyph: str
    marker: str = ""


class ChartSeries(NamedTuple):
    legend_entry: LegendEntry
    x: ArrayLike
    y: ArrayLike


@dataclass
class Chart:
    title: str
    legend: Sequence[LegendEntry] = ()
    svg: bytes = b""


def make_legend_entry(name: str, index: int) -> LegendEntry:
    marker, glyph = _MARKERS[index % len(_MARKERS)]
    return LegendEntry(name, _COLOURS[index % len(_COLOURS)], glyph, marker)


@contextmanager
def open_axes(chart: Chart, x_label: str = "", y_label: str = "") -> Iterator[Axes]:
    """Yield axes, and then render them into `chart.svg`, ignoring the user's Matplotlib style.

    Without `x_label`, the axis lines and ticks are hidden.
    """
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        figure = Figure((3.6, 2.6 if x_label else 3.4))
        axes = figure.add_axes((0.17, 0.17, 0.79, 0.79) if x_label else (0, 0, 1, 1))
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5)
        if x_label:
            axes.grid()
        else:
            axes.set_axis_off()
        yield axes
        file = io.BytesIO()
        figure.savefig(file, format="svg", dpi=200, metadata=dict.fromkeys(("Date", "Creator")))
    chart.svg = file.getvalue()


def plot_lines(
    title: str,
    series: Sequence[ChartSeries],
    x_label: str,
    y_label: str,
    y_range: tuple[float, float] | None = None,
    diagonal: bool = False,
) -> Chart:
    chart = Chart(title, [line.legend_entry for line in series])
    with open_axes(chart, x_label, y_label) as axes:
        if diagonal:
            axes.plot((0, 100), (0, 100), color="#999999", linestyle="--", linewidth=1)
        for entry, *values in series:
            x, y = map(_downsample_curve, values)
            marker_step = 1 if len(x) < 20 else len(x) // 6
            axes.plot(
                x,
                y,
                color=entry.colour,
                marker=entry.marker,
                markevery=marker_step,
                markersize=4.5,
                linewidth=1.3,
            )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=(1, 2, 5, 10)))
        axes.set_ylim(y_range or (None, None))  # type: ignore[arg-type]
    return chart


def plot_scatter(axes: Axes, series: Sequence[ChartSeries], size: float = 14) -> None:
    """Many points are rasterised, so that the file size does not grow with their number."""
    rasterized = sum(np.size(points.x) for points in series) > 400
    for entry, x, y in series:
        axes.scatter(
            x, y, size, entry.colour, marker=entry.marker, alpha=0.75, linewidths=0, rasterized=rasterized
        )


def _downsample_curve(values: ArrayLike) -> list[float]:
    """Reduce a curve to at most `_MAX_POINT_COUNT` means of consecutive segments."""
    array = np.asarray(values, float)
    return [float(part.mean()) for part in np.array_split(array, min(len(array), _MAX_POINT_COUNT))]
