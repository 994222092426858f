"""`dgseg report`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dgseg.api.load import load
from dgseg.api.model_reference import ModelReference
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import open_datasets
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError
from dgseg.evaluation.records import build_eval_results
from dgseg.evaluation.scoring import check_targets
from dgseg.files import PathLike, check_overwrite, ensure_list, expand_path
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_command, format_option
from dgseg.modelfile.leakage import check_no_data_leakage
from dgseg.modelfile.loading import resolve_model_file
from dgseg.modelfile.storage import read_config
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.report.collection import collect_findings
from dgseg.report.signature import is_report_file
from dgseg.report.subjects import ReportSubject
from dgseg.runs.members import iter_run_predictors
from dgseg.runs.reports import build_run_titles, load_report_subject, write_report_page
from dgseg.training.trainer import DatasetsLike

_MAX_RUN_COUNT = 64


def write_report(
    runs: PathLike | Predictor | Sequence[PathLike | Predictor],
    out: PathLike,
    *,
    eval: DatasetsLike = (),
    held_out: DatasetsLike = (),
    pictures: bool = True,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
) -> Path:
    """Write an HTML report from the stored results of `runs`, which are not modified.

    Args:
        runs: run directories. With `eval` or `held_out`, any models or `Predictor`s.
        out: the .html file to write.
        eval: additional datasets to evaluate for this report.
        held_out: held-out splits of a source to evaluate, from which the report measures the domain gap.
        pictures: whether to show images. Those of a run with `keep_pictures = false` are never shown.
        device: the device for evaluation.
        overwrite: replace a file at `out` that is not a dgseg report.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    references = map(ModelReference, ensure_list(runs))
    models = list({reference.predictor or reference.name: reference for reference in references}.values())
    out, held_out_datasets = expand_path(out), open_datasets(held_out)
    datasets = open_datasets([*open_datasets(eval), *held_out_datasets])
    if not 1 <= len(models) <= _MAX_RUN_COUNT:
        raise DgsegError(f"A report holds 1 to {_MAX_RUN_COUNT} runs, got {len(models)}.")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise DgsegError(format_option("out"), f" must be an .html file, such as report.html, got {out}.")
    check_overwrite([out], is_report_file, format_command("report"), overwrite)
    # All models are checked before the first one is evaluated.
    model_targets = [_check_model(model, datasets, progress) for model in models]

    subjects, held_out_names = [], [dataset.name for dataset in held_out_datasets]
    titles = build_run_titles([model.name for model in models])
    for model, title, targets in zip(models, titles, model_targets, strict=True):
        if run := model.find_run():
            members = iter_run_predictors(run, resolve_hardware(device, "fp32"), False) if targets else ()
            results, findings = collect_findings(
                members, run.get_final_model_name(), targets, held_out_names, [], progress
            )
            subject = load_report_subject(run, title, results, findings)
        else:
            predictor = load(model.predictor or model.name, device)
            results, findings = collect_findings(
                [(title, predictor)], title, targets, held_out_names, [], progress
            )
            subject = ReportSubject(title, predictor.config, build_eval_results(results, {}), title, findings)
        if not pictures or (run and not run.read_recipe().keep_pictures):
            subject = replace(subject, findings=subject.findings.drop_images())
        subjects.append(subject)
    write_report_page(out, subjects)
    return out


def _check_model(
    model: ModelReference, datasets: list[LabelledDataset], progress: Progress
) -> list[DatasetStats]:
    """Raise if `model` cannot be reported on `datasets`. Of a model file, only the header is read."""
    run = model.find_run()
    if not (datasets or run):
        raise DgsegError(
            f"{model.name} is not a run directory. Pass one, or a dataset to evaluate with ",
            format_option("eval"),
            ".",
        )
    if model.path and (run or model.path.suffix.lower() == ".safetensors"):
        config = read_config(resolve_model_file(model.path))
    else:
        config = (model.predictor or load(model.name, "cpu")).config
    targets = check_targets(config, datasets, progress)
    for target in targets:
        check_no_data_leakage(config.provenance, target, model.name)
    return targets
