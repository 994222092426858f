"""Finding and opening the member models of a run."""

from collections.abc import Iterator, Sequence

from dgseg.errors import DgsegError
from dgseg.evaluation.scoring import NamedPredictor
from dgseg.files import expand_path
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.averaging import average_models
from dgseg.modelfile.loading import resolve_model_file
from dgseg.modelfile.storage import load_model
from dgseg.runs.directory import RunDirectory


def get_member_paths(names: Sequence[str]) -> list[str]:
    """Return two or more models to combine. A single run directory expands to its members."""
    if len(names) == 1 and (run := RunDirectory(expand_path(names[0]))).exists():
        resolve_model_file(run.root)  # rejects an unfinished run
        members = list(map(str, run.get_member_model_paths(run.read_recipe().member_count)))
    else:
        members = list(names)
    if len(members) < 2:
        raise DgsegError(
            f"{' '.join(names) or 'That'} is not several models. Pass a list, or a multi-member run."
        )
    return members


def iter_run_predictors(
    run: RunDirectory, hardware: Hardware, every_decoder: bool
) -> Iterator[NamedPredictor]:
    """Yield a run's members and then its average, loading one at a time."""

    recipe, groups = run.read_recipe(), run.get_score_groups()
    final_path = run.trained_model_path if run.trained_model_path.exists() else resolve_model_file(run.root)
    files = [
        final_path if file == run.model_path else file
        for file in run.get_member_model_paths(recipe.member_count)
    ]
    for name, file in zip(groups["members"], files, strict=True):
        if file.exists() or every_decoder:  # the members may have been deleted to save space
            yield name, Predictor.from_model(load_model(resolve_model_file(file)), hardware)
    for index, name in enumerate(groups["decoders"]):
        if index == recipe.average.decoder:
            yield name, Predictor.from_model(load_model(final_path), hardware)
        elif every_decoder:
            settings = recipe.average.model_copy(update={"decoder": index})
            yield name, Predictor.from_model(average_models(files, settings), hardware)
