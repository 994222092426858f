"""A project's references to trained models. Paths inside it are relative, so that it can be moved."""

from dgseg.errors import DgsegError
from dgseg.files import PathLike, expand_path
from dgseg.labelling.manifest import ModelEntry
from dgseg.labelling.store import LabelStore
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.hub import is_hub_name
from dgseg.modelfile.loading import open_model


def encode_model_path(store: LabelStore, path: PathLike) -> str:
    if isinstance(path, str) and is_hub_name(path):
        return path
    resolved, root = expand_path(path).resolve(), store.root.resolve()
    return f"./{resolved.relative_to(root).as_posix()}" if resolved.is_relative_to(root) else str(resolved)


def decode_model_path(store: LabelStore, entry: ModelEntry) -> str:
    return str(store.root / entry.path) if entry.path.startswith("./") else entry.path


def register_model(store: LabelStore, path: PathLike, model: ConfiguredModel) -> ModelEntry:
    """Add the classes of `model` to the project."""
    indices = store.include_classes(model.config.classes, model.config.colours)
    return ModelEntry(path=encode_model_path(store, path), class_indices=indices)


def open_stored_model(store: LabelStore, entry: ModelEntry) -> ConfiguredModel:
    model = open_model(path := decode_model_path(store, entry))
    if len(model.config.classes) != len(entry.class_indices):
        raise DgsegError(
            f"{path} has {len(model.config.classes)} classes, but had {len(entry.class_indices)} when it "
            "was added to the project. Restore it, or move the new model to another path."
        )
    return model
