"""A result's origin: its model and options. `predict` does not replace results of another origin."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_option
from dgseg.outputs.formats import MASKS, OVERLAYS, OutputWriter, get_written_formats, has_cityscapes_ids
from dgseg.outputs.naming import PredictJob, parse_output_name
from dgseg.outputs.summary import SummaryRow

_CITYSCAPES_OPTION = "; cityscapes ids"
"""The suffix of `SummaryRow.options` for masks that hold Cityscapes ids instead of class indices."""
_UNSMOOTHED_OPTION = "; no smoothing"


def compute_weights_digest(predictor: Predictor) -> str:
    if predictor.runner.file_digest:
        return predictor.runner.file_digest
    digest = hashlib.sha256()
    if tracker := predictor.runner.tracker:
        import torch

        network = tracker.network
        for tensor in network.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        if _get_ensemble_kind(predictor):
            digest.update(f"{network.kind} {network.decoder}".encode())
    else:
        digest.update(predictor.config.model_dump_json().encode())
    return digest.hexdigest()


def _get_ensemble_kind(predictor: Predictor) -> str | None:
    if not (tracker := predictor.runner.tracker):
        return None
    from dgseg.inference.ensembles import Ensemble  # imports torch, which an export does not need

    return tracker.network.kind if isinstance(tracker.network, Ensemble) else None


def build_origin_row(
    predictor: Predictor, paths: Sequence[Path], cityscapes_ids: bool = False, smoothing: bool = True
) -> SummaryRow:
    """Fill in `model` and `options`. `paths` are the model's files, of which only the names are stored."""
    protocol = predictor.protocol
    model_parts = ["+".join(path.absolute().name for path in paths) or "Predictor"]
    if ensemble_kind := _get_ensemble_kind(predictor):
        model_parts.append(f"{ensemble_kind} ensemble")
    options = [protocol["resize"], protocol["precision"]]
    options += [f"{key} {protocol[key]}" for key in ("window", "stride") if protocol[key]]
    if protocol["flip"]:
        options.append("flip")
    if protocol["scales"] != [1]:
        options += [f"scale {scale:g}" for scale in protocol["scales"]]
    model = " ".join([*model_parts, f"({compute_weights_digest(predictor)[:8]})"])
    suffix = ("" if smoothing else _UNSMOOTHED_OPTION) + (_CITYSCAPES_OPTION if cityscapes_ids else "")
    return SummaryRow(model=model, options="; ".join(options) + suffix)


def select_job_options(row: SummaryRow, job: PredictJob) -> str:
    """Those options of `row` that affect the results of `job`."""
    return row.options if job.input_file.is_video else row.options.replace(_UNSMOOTHED_OPTION, "")


def check_same_origin(
    root: Path,
    jobs: Sequence[PredictJob],
    rows: Iterable[SummaryRow],
    origin: SummaryRow,
    writers: Sequence[OutputWriter],
) -> None:
    """Raise unless each mask or video that `jobs` would replace has the weights and options of `origin`.

    `rows` holds the rows of the summary, and those that running processes have reserved.
    """
    rows_by_name: defaultdict[tuple[str, bool], dict[str, SummaryRow]] = defaultdict(dict)
    conflicts: list[tuple[str, str]] = []
    for row in rows:
        if name := parse_output_name(row):
            rows_by_name[name.key][row.output] = row
    for job in jobs:
        name = job.output_name
        replaces_masks = MASKS in get_written_formats(writers, name.is_video)
        stored_paths = name.find_existing_paths(root, MASKS) if replaces_masks else []
        if name.is_video:
            stored_paths += name.find_existing_paths(root, OVERLAYS)
        row_by_path = {path: SummaryRow(output=path) for path in stored_paths} | rows_by_name[name.key]
        for path, row in row_by_path.items():
            is_replaced = replaces_masks or path == name.primary_path
            if is_replaced and (difference := _describe_difference(root, row, origin, job)):
                conflicts.append((path, difference))
                break
    if conflicts:
        path, difference = conflicts[0]
        raise DgsegError(
            f"This would replace the results of {len(conflicts)} input(s) in {root}: {path} is from "
            f"{difference}. Choose another ",
            format_option("out"),
            ", or pass ",
            format_option("overwrite", True),
            ".",
        )


def _describe_difference(root: Path, row: SummaryRow, origin: SummaryRow, job: PredictJob) -> str | None:
    if row.model == SummaryRow().model:
        return "a model that summary.csv does not record"
    if row.model_digest != origin.model_digest:
        return f"the model {row.model}, not {origin.model}"
    stored_options, options = select_job_options(row, job), select_job_options(origin, job)
    if job.input_file.is_video and row.output == job.output_name.primary_path:
        # The overlay of a video does not depend on the mask encoding.
        stored_options, options = (
            text.removesuffix(_CITYSCAPES_OPTION) for text in (stored_options, options)
        )
    elif not stored_options.endswith(_CITYSCAPES_OPTION) and has_cityscapes_ids(root / row.output):
        stored_options += _CITYSCAPES_OPTION  # summaries of release 0.8.0 do not record the encoding
    if stored_options != options:
        return f"the options '{stored_options}', not '{options}'"
    if row.bit_depth and job.input_file.bit_depth and row.bit_depth != job.input_file.bit_depth:
        return f"the bit depth {row.bit_depth}, not {job.input_file.bit_depth}"
    return None
