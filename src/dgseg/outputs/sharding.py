"""Sharing the inputs of one `predict` call among the processes that torchrun has started."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dgseg import processes
from dgseg.media.inputs import InputFile
from dgseg.messages import format_alternatives, get_cli_text
from dgseg.outputs.directory import OutputDirectory
from dgseg.outputs.naming import OutputName, PredictJob
from dgseg.outputs.pipeline import JobResult, PredictPipeline, collect_output_paths
from dgseg.outputs.summary import SummaryRow
from dgseg.progress import Progress


def is_shared_call(inputs: Sequence[InputFile], root: Path, origin: SummaryRow) -> bool:
    """Whether all ranks have these arguments. A program that splits the work itself passes different ones."""
    arguments = [os.fspath(root.absolute()), origin, [file.path_digest for file in inputs]]
    first, *others = processes.all_gather_json(arguments)
    return bool(others) and all(other == first for other in others)


def predict_shard(
    pipeline: PredictPipeline,
    directory: OutputDirectory,
    inputs: Sequence[InputFile],
    origin: SummaryRow,
    overwrite: bool,
    progress: Progress,
) -> list[Path]:
    """Predict this rank's inputs, and return the output paths of all ranks.

    Rank 0 reserves every name, so the names are those of a single process.
    """
    rank = processes.get_rank()
    with ExitStack() as stack:
        with processes.synchronize_errors():
            reservation = directory.reserve_outputs([] if rank else inputs, origin, overwrite, progress)
            plan = [
                (*job.output_name, job.display_name, _get_size(job))
                for job in stack.enter_context(reservation)
            ]
        plan = processes.all_gather_json(plan)[0]
        jobs = [
            PredictJob(file, OutputName(*name), display_name)
            for file, (*name, display_name, _) in zip(inputs, plan, strict=True)
        ]
        by_size = sorted(range(len(jobs)), key=lambda index: -plan[index][-1])
        indices = sorted(by_size[rank :: processes.get_world_size()])
        with processes.synchronize_errors():
            results = pipeline.write_jobs([jobs[index] for index in indices])
        records = [
            (index, paths, error, get_cli_text(error or ""))
            for index, (paths, error) in zip(indices, results, strict=True)
        ]
        records = sorted(
            record for rank_records in processes.all_gather_json(records) for record in rank_records
        )
        with processes.synchronize_errors():  # the summary is complete when any rank returns
            stack.close()
    results = [
        JobResult(paths, format_alternatives(error, cli_text) if error else None)
        for _, paths, error, cli_text in records
    ]
    with processes.synchronize_errors():
        return collect_output_paths(directory.root, jobs, results)


def _get_size(job: PredictJob) -> int:
    """The file's size, as an estimate of its cost. A missing file is reported when it is read."""
    return job.input_file.path.stat().st_size if job.input_file.path.exists() else 0
