"""The subjects of a report, and the evaluation sets that they have in common."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dgseg.evaluation.findings import DatasetDetails, Findings
from dgseg.evaluation.records import EvalResult, EvalResults
from dgseg.modelfile.config import ModelConfig
from dgseg.report.titles import shorten_paths

ScalarCurve = tuple[list[float], list[float]]
"""Steps and values."""


@dataclass(frozen=True)
class ReportSubject:
    """A run, or a model file without one."""

    title: str
    config: ModelConfig
    scores: EvalResults
    final_model_name: str
    """The name of the final model in `scores`, which also holds its members."""
    findings: Findings
    curves: Sequence[Mapping[str, ScalarCurve]] = ()
    """The TensorBoard curves of each member, by tag."""
    member_names: Sequence[str] = ()
    """The names of a run's members in `scores`."""


@dataclass(frozen=True)
class DomainEntry:
    """One subject on one evaluation set."""

    subject: ReportSubject
    result: EvalResult
    details: DatasetDetails | None


@dataclass(frozen=True)
class ReportDomain:
    title: str
    entries: list[DomainEntry]

    @property
    def held_out(self) -> bool:
        return all(entry.details and entry.details.held_out for entry in self.entries)

    def find_entry(self, subject: ReportSubject) -> DomainEntry | None:
        return next((entry for entry in self.entries if entry.subject is subject), None)


def group_into_domains(subjects: Sequence[ReportSubject]) -> list[ReportDomain]:
    """Group the results by dataset fingerprint, whatever their paths. Held-out parts of a source are last."""
    fingerprints = {
        details.dataset: details.fingerprint for subject in subjects for details in subject.findings.details
    }
    groups: dict[str, dict[int, DomainEntry]] = {}
    for index, subject in enumerate(subjects):
        details_by_name = {details.dataset: details for details in subject.findings.details}
        for result in subject.scores["results"]:
            if result["model"] != subject.final_model_name:
                continue
            name = result["dataset"]
            details = details_by_name.get(name)
            key = details.fingerprint if details else fingerprints.get(name, os.path.normpath(name))
            earlier = groups.get(key, {}).get(index)  # one run may have scored a set under two names
            if earlier and earlier.result["protocol"] != result["protocol"]:
                key = f"{key} {name}"
            groups.setdefault(key, {})[index] = DomainEntry(subject, result, details)
    entries = [list(group.values()) for group in groups.values()]
    titles = shorten_paths([group[0].result["dataset"] for group in entries])
    return sorted(map(ReportDomain, titles, entries), key=lambda domain: domain.held_out)
