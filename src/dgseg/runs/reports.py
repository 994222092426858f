"""Building the report of a run from its stored files."""

from collections.abc import Sequence
from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.evaluation.findings import Findings
from dgseg.evaluation.records import EvalResult
from dgseg.files import expand_path, write_text
from dgseg.messages import Message, format_command, format_option
from dgseg.modelfile.storage import read_config
from dgseg.progress import Progress
from dgseg.report.signature import is_report_file
from dgseg.report.subjects import ReportSubject
from dgseg.report.titles import shorten_paths
from dgseg.runs.directory import RunDirectory
from dgseg.training.curves import read_curves


def refresh_report(run: RunDirectory, findings: Findings, progress: Progress) -> None:
    """Store `findings` in the run, and rewrite its report. A failure is reported, and is not raised."""
    try:
        run.add_findings(findings)
        if run.report_path.exists() and not is_report_file(run.report_path):
            raise DgsegError(
                "Another program wrote that file. Use ",
                format_command("report"),
                " with another ",
                format_option("out"),
                ".",
            )
        (title,) = build_run_titles([str(run.root)])
        write_report_page(run.report_path, [load_report_subject(run, title, [], Findings(format_version=1))])
    except (DgsegError, OSError) as error:
        progress.alert(Message(f"{run.report_path} was not written. ", error))
    else:
        progress.note(f"The report is {run.report_path}")


def write_report_page(file: Path, subjects: Sequence[ReportSubject]) -> None:
    from dgseg.report.page import render_report  # deferred, because importing Matplotlib is slow

    write_text(file, render_report(subjects))


def build_run_titles(names: Sequence[str]) -> list[str]:
    return shorten_paths([str(expand_path(name).resolve()) for name in names], same_depth=True)


def load_report_subject(
    run: RunDirectory, title: str, results: Sequence[EvalResult], findings: Findings
) -> ReportSubject:
    member_names = run.get_score_groups()["members"]
    return ReportSubject(
        title,
        read_config(run.trained_model_path),
        run.merge_scores(results, findings),
        run.get_final_model_name(),
        run.load_findings().merge(findings),
        [read_curves(run.get_log_directory(member)) for member in range(len(member_names))],
        member_names,
    )
