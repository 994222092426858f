"""Training into a run directory: resuming, members as separate jobs, averaging and scoring."""

from collections.abc import Sequence
from contextlib import ExitStack

from dgseg import processes
from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResults
from dgseg.files import ensure_list, expand_path, remove_partial_files
from dgseg.hardware import Hardware
from dgseg.launch import OtherRankError
from dgseg.messages import format_option
from dgseg.modelfile.averaging import average_models
from dgseg.modelfile.storage import save_model
from dgseg.recipes.recipe import Recipe
from dgseg.report.collection import collect_findings
from dgseg.runs.directory import RunDirectory
from dgseg.runs.members import iter_run_predictors
from dgseg.runs.reports import refresh_report
from dgseg.runs.resume import build_resumed_plan, build_run_record, check_can_train, check_member_file
from dgseg.runs.selection import build_rejection_error, mark_rejections, mark_selection_results
from dgseg.runs.tracking import Tracker, open_tracker
from dgseg.training.curves import TensorBoardWriter
from dgseg.training.loop import TrainingCallback
from dgseg.training.member import MemberTrainer
from dgseg.training.plan import TrainingPlan


def validate_run_arguments(recipe: Recipe, run: RunDirectory, member: int | None, overwrite: bool) -> None:
    """Raise the errors that are known before any data is read."""
    if member is not None and member not in range(recipe.member_count):
        raise DgsegError(
            f"The recipe has no member {member}. Pass a ",
            format_option("member"),
            f" from 0 to {recipe.member_count - 1}.",
        )
    if member is not None and overwrite:
        raise DgsegError(
            format_option("overwrite", True),
            " would delete the other jobs' members. Remove it, or remove ",
            format_option("member"),
            ".",
        )
    for name in filter(None, (recipe.init, recipe.teacher)):
        if run.is_run_file(expand_path(name)):
            raise DgsegError(
                f"Training into {run.root} would replace the model {name}. Choose another ",
                format_option("out"),
                ".",
            )
    if not overwrite:
        check_can_train(run, recipe)


def train_run(
    run: RunDirectory,
    plan: TrainingPlan,
    member: int | None = None,
    callbacks: Sequence[TrainingCallback] = (),
    overwrite: bool = False,
    held_out: Sequence[str] = (),
    every_decoder: bool = False,
    tracker_name: str | None = None,
) -> EvalResults:
    """Train the unfinished members, or only `member`. Without `member`, also average and score them."""
    model_paths = run.get_member_model_paths(plan.recipe.member_count)
    indices = range(len(model_paths)) if member is None else [member]
    with ExitStack() as resources:
        with processes.run_main_process_first():
            if processes.is_main_process():
                with run.lock_setup():
                    resources.enter_context(run.lock_members(indices, include_existing=overwrite))
                    plan = _create_or_resume_run(run, plan, overwrite)
                _remove_stale_files(run, plan, indices)
            elif run.refresh_listing().exists():
                plan = build_resumed_plan(run, plan)
            else:
                raise DgsegError(
                    f"{run.root} is not accessible from every machine. Put ",
                    format_option("out"),
                    " on a shared file system.",
                )
        if plan.recipe.adapt and plan.recipe.watch and plan.data.targets and len(model_paths) == 1:
            model_paths = [run.rejected_model_path]  # `_score_run` publishes it unless it scores worse
        tracker = resources.enter_context(open_tracker(tracker_name, run, plan, member))
        for index in indices:
            if processes.all_gather_int(model_paths[index].exists() or run.trained_model_path.exists())[0]:
                plan.progress.note(f"Member {index} of {run.root} is already trained")
            else:
                all_callbacks: list[TrainingCallback] = [
                    TensorBoardWriter(run.get_log_directory(index)),
                    tracker,
                    *ensure_list(callbacks),
                ]
                MemberTrainer(plan, index).fit(
                    all_callbacks, run.get_checkpoint_path(index), model_paths[index]
                )
        if len(indices) < len(model_paths):
            return {"results": []}
        with processes.synchronize_errors():
            if processes.is_main_process() and not run.trained_model_path.exists():
                save_model(average_models(model_paths, plan.recipe.average, "train"), run.model_path)
        with plan.hardware.use_device():
            return _score_run(run.refresh_listing(), plan, held_out, every_decoder, tracker)


def _create_or_resume_run(run: RunDirectory, plan: TrainingPlan, overwrite: bool) -> TrainingPlan:
    if overwrite:
        run.delete_files()
    check_can_train(run, plan.requested_recipe)
    if run.exists():
        plan = build_resumed_plan(run, plan)
    run.write_record(build_run_record(plan), plan.recipe)
    return plan


def _remove_stale_files(run: RunDirectory, plan: TrainingPlan, indices: Sequence[int]) -> None:
    """Remove the partial files of the locked members `indices`, and the checkpoints of finished ones."""
    model_paths = run.get_member_model_paths(plan.recipe.member_count)
    if len(indices) == len(model_paths):
        remove_partial_files(run.model_path)
        remove_partial_files(run.rejected_model_path)
        remove_partial_files(run.results_path)
    for index in indices:
        model_path, checkpoint_path = model_paths[index], run.get_checkpoint_path(index)
        remove_partial_files(model_path)
        remove_partial_files(checkpoint_path)
        if model_path.exists() and (checkpoint_path.exists() or not run.trained_model_path.exists()):
            check_member_file(model_path, index, plan)
            checkpoint_path.unlink(missing_ok=True)


def _score_run(
    run: RunDirectory, plan: TrainingPlan, held_out: Sequence[str], every_decoder: bool, tracker: Tracker
) -> EvalResults:
    recipe, targets, progress = plan.recipe, plan.data.targets, plan.progress
    sources = [source.stats.dataset for source in plan.data.sources]
    unlabelled = plan.data.unlabelled if recipe.keep_pictures else []
    hardware = Hardware(plan.hardware.device, "fp32")
    predictors = iter_run_predictors(run, hardware, every_decoder) if targets or unlabelled else ()
    initial = plan.build_initial_predictor() if recipe.adapt and targets else None
    try:
        new_results, findings = collect_findings(
            predictors, run.get_final_model_name(), targets, held_out, sources, progress, initial, unlabelled
        )
    except OtherRankError:
        raise
    except DgsegError as error:
        raise DgsegError(
            f"{run.trained_model_path} is trained and saved, but scoring it failed. ", error
        ) from None
    mark_selection_results(new_results, run.merge_scores([], findings)["results"], held_out, recipe.watch)
    scores = run.merge_scores(new_results, findings)
    rejections = mark_rejections(scores, recipe.watch)
    with processes.synchronize_errors():
        if processes.is_main_process():
            run.write_scores(scores)  # first, so that a repeated command reaches the same decision
            tracker.log_scores(scores, run.get_final_model_name())
            destination = run.rejected_model_path if rejections else run.model_path
            must_move = run.trained_model_path != destination
            if must_move:
                run.trained_model_path.replace(destination)
            must_drop_images = not recipe.keep_pictures and run.findings_path.exists()
            if new_results or findings.doubtful or must_drop_images or must_move:
                refresh_report(run, findings, progress)
            if rejections:
                raise build_rejection_error(run, rejections)
    return scores
