"""The `model` argument of the public functions."""

from pathlib import Path
from typing import TYPE_CHECKING

from dgseg.errors import DgsegError
from dgseg.files import PathOrPaths, ensure_list, expand_path, to_path_strings
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.parsing import is_onnx_path

if TYPE_CHECKING:  # these import torch, which an export does not need
    from dgseg.modelfile.build import ConfiguredModel
    from dgseg.runs.directory import RunDirectory

ModelLike = PathOrPaths | Predictor
"""The path of a model, the paths of an ensemble's members, or a loaded model."""


class ModelReference:
    """A parsed `ModelLike`. It has either a `predictor` or `locations`, which are paths or hub names.

    `name` identifies the model in results and messages. For a `Predictor`, it is `predictor_name`.
    """

    def __init__(self, model: ModelLike, predictor_name: str = "model") -> None:
        self.predictor = model if isinstance(model, Predictor) else None
        items = [] if self.predictor else ensure_list(model)
        if any(isinstance(item, Predictor) for item in items):
            raise DgsegError("An ensemble is loaded from paths. Save every Predictor and pass the files.")
        self.locations = to_path_strings(items)
        self.name = predictor_name if self.predictor else " + ".join(self.locations)

    @property
    def paths(self) -> list[Path]:
        return list(map(expand_path, self.locations))

    @property
    def path(self) -> Path | None:
        """None for a `Predictor` or several locations."""
        return self.paths[0] if len(self.locations) == 1 else None

    @property
    def onnx_path(self) -> Path | None:
        return self.path if self.path and is_onnx_path(self.path) else None

    def find_run(self) -> "RunDirectory | None":
        from dgseg.runs.directory import RunDirectory

        return run if self.path and (run := RunDirectory(self.path)).exists() else None

    def open_model(self) -> "ConfiguredModel":
        """Return the PyTorch network and its config. A `Predictor`'s network is not copied."""
        from dgseg.modelfile.loading import open_model

        return self.predictor.model if self.predictor else open_model(self.name)
