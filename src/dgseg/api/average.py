"""`dgseg average`."""

from collections.abc import Sequence
from pathlib import Path
from typing import overload

from dgseg.api.model_reference import ModelReference
from dgseg.errors import DgsegError
from dgseg.files import PathLike, check_overwrite, ensure_list, expand_path
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.messages import format_command, format_option
from dgseg.methods.averaging.settings import AverageScope, AverageSettings
from dgseg.modelfile.averaging import average_models
from dgseg.modelfile.loading import resolve_model_file
from dgseg.modelfile.storage import read_config, save_model
from dgseg.runs.members import get_member_paths
from dgseg.settings import validate_settings

ModelsLike = PathLike | Sequence[PathLike | Predictor]


@overload
def average(
    models: ModelsLike,
    out: None = None,
    *,
    scope: AverageScope = ...,
    decoder: int = ...,
    weights: Sequence[float] = ...,
) -> Predictor: ...
@overload
def average(
    models: ModelsLike,
    out: PathLike,
    *,
    scope: AverageScope = ...,
    decoder: int = ...,
    weights: Sequence[float] = ...,
    overwrite: bool = ...,
) -> Path: ...
def average(
    models: ModelsLike,
    out: PathLike | None = None,
    *,
    scope: AverageScope = "encoder",
    decoder: int = 0,
    weights: Sequence[float] = (),
    overwrite: bool = False,
) -> Path | Predictor:
    """Average the weights of models that were trained from the same pretrained weights.

    Args:
        models: model files, run directories or `Predictor`s. A single run directory means its members.
        out: the model file to write, whose path is returned. If None, a `Predictor` is returned.
        scope: the tensors to average, such as "encoder", "decoder" or "full".
        decoder: the index of the model that provides the tensors outside `scope`.
        weights: one per model; they are normalised. The default is equal weights.
        overwrite: replace a file at `out` that this function did not write.
    """
    settings = validate_settings(AverageSettings, {"scope": scope, "decoder": decoder, "weights": weights})
    references = list(map(ModelReference, ensure_list(models)))
    if len(references) < 2:
        locations = references[0].locations if references else []
        references = list(map(ModelReference, get_member_paths(locations)))
    members = [
        reference.predictor.model if reference.predictor else resolve_model_file(reference.name)
        for reference in references
    ]
    if out is None:
        return Predictor.from_model(average_models(members, settings), resolve_hardware("auto", "fp32"))
    out = expand_path(out)
    if out.is_dir():
        raise DgsegError(
            format_option("out"),
            f" {out} is a directory. Pass a file, such as {out / 'average.safetensors'}.",
        )
    if out.exists() and any(isinstance(member, Path) and out.samefile(member) for member in members):
        raise DgsegError(
            format_option("out"), f" {out} is one of the models to average. Choose another file."
        )
    check_overwrite([out], _is_averaged_model, format_command("average"), overwrite)
    save_model(average_models(members, settings), out)
    return out


def _is_averaged_model(path: Path) -> bool:
    try:
        provenance = read_config(path).provenance
    except DgsegError:
        return False
    return provenance.made_by == "average" and not provenance.details.saved_from_python
