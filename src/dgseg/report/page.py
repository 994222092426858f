"""Rendering the report as one self-contained HTML file, within a size limit."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.resources import files

import tomli_w
from jinja2 import Environment, PackageLoader, StrictUndefined

from dgseg.errors import DgsegError
from dgseg.messages import format_dataset_kind
from dgseg.report import scores, titles
from dgseg.report.charts import Chart
from dgseg.report.feature_maps import get_tsne_title, plot_tsne_charts
from dgseg.report.layers import build_example_view, build_overlay_layers
from dgseg.report.plots import plot_robustness_charts, plot_training_charts, plot_trust_charts
from dgseg.report.subjects import ReportSubject, group_into_domains

MAX_REPORT_BYTES = 15_000_000

_EXAMPLE_RANK_FALLBACKS = (None, ("worst", "median", "best"), ("worst",), ())
"""The example ranks to show, tried in order until the page fits. None shows all."""


def render_report(subjects: Sequence[ReportSubject]) -> str:
    domains = group_into_domains(subjects)
    script = (files("dgseg.report") / "templates" / "slider.js").read_text("utf-8")

    def plot_by_subject(plot: Callable[[ReportSubject], list[Chart]]) -> list[tuple[str, list[Chart]]]:
        return [(subject.title, charts) for subject in subjects if (charts := plot(subject))]

    context = {
        "version": version("dgseg"),
        "subjects": subjects,
        "domains": domains,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "trust": plot_by_subject(lambda subject: plot_trust_charts(subject, domains)),
        "robustness": list(plot_robustness_charts(subjects)),
        "training": plot_by_subject(plot_training_charts),
        "feature_maps": plot_by_subject(plot_tsne_charts),
        "feature_maps_title": get_tsne_title(subjects),
        "build_example_view": build_example_view,
        "build_overlay_layers": build_overlay_layers,
    }
    template = _build_jinja_environment().get_template("report.html")
    examples = [
        example
        for subject in subjects
        for details in subject.findings.details
        for example in details.examples
    ]
    for ranks in _EXAMPLE_RANK_FALLBACKS:
        if (
            ranks
            and sum(len(example.picture) for example in examples if example.rank in ranks) > MAX_REPORT_BYTES
        ):
            continue
        page = template.render(context, ranks=ranks)
        if len(page.encode(errors="backslashreplace")) < MAX_REPORT_BYTES:
            return page
    raise DgsegError(
        f"The report of {len(subjects)} runs exceeds {MAX_REPORT_BYTES // 10**6} MB even without images. "
        "Pass fewer runs."
    )


def _build_jinja_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("dgseg.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(scores=scores, titles=titles, zip=zip)
    environment.filters.update(
        data=_to_data_uri,
        dataset_kind=format_dataset_kind,
        number=_format_number,
        toml=lambda recipe: tomli_w.dumps(recipe.model_dump()),
    )
    return environment


def _to_data_uri(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def _format_number(value: float | None, format_spec: str = ".1f") -> str:
    return "–" if value is None else format(value, format_spec).replace("-", "−")
