"""t-SNE plots of the methods' probes: styles with their bases, and embeddings with their prototypes."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from dgseg.evaluation.findings import BasesRecord, FeatureSamples
from dgseg.report.charts import Chart, ChartSeries, LegendEntry, make_legend_entry, open_axes, plot_scatter
from dgseg.report.layers import build_class_legend
from dgseg.report.subjects import ReportSubject
from dgseg.report.titles import shorten_paths

Points2D = NDArray[np.float64]
"""N×2."""

_MAX_EMBEDDING_COUNT = 1500
_BASES_LEGEND_ENTRY = LegendEntry("bases", "#000000", "△")


def get_tsne_title(subjects: Sequence[ReportSubject]) -> str:
    """The section title, from the `probe_title` of the probed subjects' methods."""
    probed = (
        subject.config.architecture.methods for subject in subjects if subject.findings.bases is not None
    )
    titles = {settings.probe_title for methods in probed for settings in methods.values()}
    return ", ".join(sorted(filter(None, titles))) or "Features"


def plot_tsne_charts(subject: ReportSubject) -> list[Chart]:
    features, bases = subject.findings.features, subject.findings.bases
    if bases is None:
        return []
    names = shorten_paths([samples.dataset for samples in features])
    legend = [
        make_legend_entry(f"{name} (source)" if samples.is_source else name, index)
        for index, (name, samples) in enumerate(zip(names, features, strict=True))
    ]
    class_legend = [
        make_legend_entry(f"{index} {entry.name}", index)._replace(colour=entry.colour)
        for index, entry in enumerate(build_class_legend(subject.config.classes))
    ]
    return _plot_styles(features, legend, bases) + _plot_embeddings(features, legend, bases, class_legend)


def _plot_styles(
    features: Sequence[FeatureSamples], legend: Sequence[LegendEntry], bases: BasesRecord
) -> list[Chart]:
    """The styles before and after projection. Both charts come from one t-SNE, and have the same limits."""
    before = [samples.styles_before for samples in features]
    after = [samples.styles_after for samples in features]
    if not any(before):
        return []
    *groups, base_points = _compute_tsne([*before, *after, bases.styles])
    charts = []
    for stage, stage_groups in (("before", groups[: len(legend)]), ("after", groups[len(legend) :])):
        chart = Chart(f"Styles {stage} projection", [*legend, _BASES_LEGEND_ENTRY])
        with open_axes(chart) as axes:
            axes.update_datalim(np.concatenate(groups))
            _plot_groups(axes, legend, stage_groups, base_points, 22)
        charts.append(chart)
    return charts


def _plot_embeddings(
    features: Sequence[FeatureSamples],
    legend: Sequence[LegendEntry],
    bases: BasesRecord,
    class_legend: Sequence[LegendEntry],
) -> list[Chart]:
    embedding_count = sum(len(samples.labels) for samples in features)
    if not embedding_count:
        return []
    step = math.ceil(embedding_count / _MAX_EMBEDDING_COUNT)
    *groups, prototypes = _compute_tsne(
        [*(samples.embeddings[::step] for samples in features), bases.prototypes]
    )
    points = np.concatenate(groups)
    labels = np.array([label for samples in features for label in samples.labels[::step]])
    class_indices, prototype_entry = np.unique(labels), _BASES_LEGEND_ENTRY._replace(name="prototypes")
    class_entries = [class_legend[index] for index in class_indices]
    by_class = Chart("Embeddings by class", [*class_entries, prototype_entry])
    with open_axes(by_class) as axes:
        _plot_groups(axes, class_entries, [points[labels == index] for index in class_indices], prototypes, 9)
        for index in np.unique(np.array(bases.labels, int)):
            x, y = prototypes[np.equal(bases.labels, index)][0]
            box = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
            axes.annotate(str(index), (x, y), (6, 5), textcoords="offset points", bbox=box)
    by_dataset = Chart("Embeddings by dataset", [*legend, prototype_entry])
    with open_axes(by_dataset) as axes:
        _plot_groups(axes, legend, groups, prototypes, 9)
    return [by_class, by_dataset]


def _compute_tsne(groups: Sequence[Sequence[Sequence[float]]]) -> list[Points2D]:
    """Embed all `groups` of vectors in one plane, and return the points of each group."""
    from sklearn.manifold import TSNE  # the import takes a second, and most reports do not need it

    vectors = np.array([vector for group in groups for vector in group])
    if len(vectors) < 4 or not np.ptp(vectors, axis=0).any():
        points = np.zeros((len(vectors), 2))
    else:
        points = TSNE(perplexity=min(30, len(vectors) / 4), max_iter=500, random_state=0).fit_transform(
            vectors
        )
    return np.split(points, np.cumsum([len(group) for group in groups])[:-1])


def _plot_groups(
    axes: Axes, legend: Sequence[LegendEntry], groups: Sequence[Points2D], bases: Points2D, marker_size: float
) -> None:
    """A scatter series for each of `groups`, and `bases` as hollow triangles."""
    series = [ChartSeries(entry, *points.T) for entry, points in zip(legend, groups, strict=True)]
    plot_scatter(axes, series, marker_size)
    axes.scatter(bases[:, 0], bases[:, 1], 70, "none", marker="^", edgecolors="black", linewidths=1.1)
