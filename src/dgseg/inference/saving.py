"""Saving a network that a caller may have modified."""

from contextlib import suppress
from pathlib import Path

import torch

from dgseg.errors import DgsegError
from dgseg.files import check_overwrite
from dgseg.inference.folding import compute_relative_error, make_probe_images
from dgseg.inference.weight_tracking import copy_for_evaluation
from dgseg.modelfile.build import ConfiguredModel, build_empty_network
from dgseg.modelfile.storage import read_config, save_model
from dgseg.modelfile.tensors import load_state_dict_strict

_HINT = "A model file holds weights, but no changes to the layers. Undo those, or export it as ONNX."


@torch.no_grad()
def rebuild_model(model: ConfiguredModel) -> ConfiguredModel:
    """Rebuild `model` as loading its file would, and check that both compute the same logits."""
    current, probe = copy_for_evaluation(model.network, torch.device("cpu")), make_probe_images()
    network = build_empty_network(model.config)
    load_state_dict_strict(network, current.state_dict(), "model.network", _HINT)
    logits = current(probe)
    if not logits.isfinite().all():
        raise DgsegError(
            "The output of model.network is not finite: training diverged. Restore earlier weights."
        )
    if not compute_relative_error(network(probe), logits) <= 1e-3:
        raise DgsegError(
            f"model.network computes other logits than its weights do in the original layers. {_HINT}"
        )
    return ConfiguredModel(network, model.config)


def save_user_model(model: ConfiguredModel, path: Path, overwrite: bool) -> None:
    if path.is_dir() or path.suffix.lower() != ".safetensors":
        raise DgsegError(f"{path} is not a .safetensors file. Set 'path' to one, such as tuned.safetensors.")
    check_overwrite([path], _was_saved_from_python, "Predictor.save", overwrite, "path")
    config = model.config.with_details(saved_from_python=True)
    save_model(rebuild_model(ConfiguredModel(model.network, config)), path)


def _was_saved_from_python(path: Path) -> bool:
    with suppress(DgsegError):
        return read_config(path).provenance.details.saved_from_python
    return False
