"""The report's charts of trust, robustness and training."""

from collections.abc import Iterator, Sequence

from dgseg.evaluation.findings import SweepRecord
from dgseg.report.charts import Chart, ChartSeries, make_legend_entry, open_axes, plot_lines, plot_scatter
from dgseg.report.subjects import ReportDomain, ReportSubject
from dgseg.report.titles import format_similar_augmentations, shorten_paths

_MIN_BIN_PERCENT = 0.1
"""In percent of all pixels. The accuracy of a smaller calibration bin is too noisy to plot."""
_DEV_TAG_PREFIX = "dev mIoU/"


def plot_trust_charts(subject: ReportSubject, domains: Sequence[ReportDomain]) -> list[Chart]:
    image_series, pixel_series = [], []
    for index, domain in enumerate(domains):
        entry = domain.find_entry(subject)
        if not entry or not entry.details:
            continue
        legend_entry = make_legend_entry(domain.title, index)
        image_series.append(ChartSeries(legend_entry, entry.details.trust, entry.details.accuracy))
        bins = (row for row in entry.details.bins if row[0] >= _MIN_BIN_PERCENT)
        _, confidence, accuracy = zip(*bins, strict=True)
        pixel_series.append(ChartSeries(legend_entry, confidence, accuracy))
    if not image_series:
        return []
    ranking = Chart("Per image: accuracy against trust", [series.legend_entry for series in image_series])
    with open_axes(ranking, "trust", "pixel accuracy, %") as axes:
        plot_scatter(axes, image_series)
    title = "Per pixel: accuracy against confidence"
    return [ranking, plot_lines(title, pixel_series, "confidence, %", "accuracy, %", diagonal=True)]


def plot_robustness_charts(subjects: Sequence[ReportSubject]) -> Iterator[tuple[str, list[Chart]]]:
    """For each swept set, a title and a chart for each corruption, with a line for each subject."""
    groups: dict[tuple[str, int], dict[int, SweepRecord]] = {}
    for index, subject in enumerate(subjects):
        for sweep in subject.findings.sweeps:
            groups.setdefault((sweep.fingerprint, sweep.images), {})[index] = sweep
    first_sweeps = [next(iter(sweeps.values())) for sweeps in groups.values()]
    titles = shorten_paths([sweep.dataset for sweep in first_sweeps])
    for title, first_sweep, sweeps in zip(titles, first_sweeps, groups.values(), strict=True):
        max_miou = max(
            max(scores["miou"]) for sweep in sweeps.values() for scores in sweep.corruptions.values()
        )
        charts = []
        for name in first_sweep.corruptions:
            series = []
            for index, sweep in sweeps.items():
                scores = sweep.corruptions[name]
                prefix = f"{subjects[index].title}: " if len(subjects) > 1 else ""
                label = (
                    f"{prefix}trust {scores['trust'][0]:.2f} → {scores['trust'][-1]:.2f}; similar training "
                    f"augmentation: {format_similar_augmentations(scores['seen_in_training'])}"
                )
                series.append(
                    ChartSeries(make_legend_entry(label, index), range(len(scores["miou"])), scores["miou"])
                )
            chart_title = name.upper() if name == "jpeg" else name.title()
            charts.append(plot_lines(chart_title, series, "severity", "mIoU, %", (0, 1.08 * max_miou + 1)))
        yield f"{title}, {first_sweep.images} image(s)", charts


def plot_training_charts(subject: ReportSubject) -> list[Chart]:
    """A chart for each loss and dev set, with a line for each member."""
    tags = dict.fromkeys(tag for curves in subject.curves for tag in curves)
    loss_tags = [tag for tag in tags if tag.startswith("loss/") and tag != "loss/total"]
    dev_tags = [tag for tag in tags if tag.startswith(_DEV_TAG_PREFIX)]
    dev_names = shorten_paths([tag.removeprefix(_DEV_TAG_PREFIX) for tag in dev_tags])
    titles = {"loss/total": "Loss"}
    titles |= {tag: f"Dev set {name}" for tag, name in zip(dev_tags, dev_names, strict=True)}
    if len(loss_tags) > 1:
        titles |= {tag: f"Loss term: {tag.removeprefix('loss/').replace('_', ' ')}" for tag in loss_tags}
    charts = []
    for tag in (tag for tag in titles if tag in tags):
        series = [
            ChartSeries(make_legend_entry(f"member {member}", member), *curves[tag])
            for member, curves in enumerate(subject.curves)
            if tag in curves
        ]
        chart = plot_lines(titles[tag], series, "step", "mIoU, %" if tag in dev_tags else "loss")
        if len(subject.curves) == 1:
            chart.legend = ()
        charts.append(chart)
    return charts
