"""The part of `dgseg.load` that needs PyTorch."""

from typing import get_args

import torch

from dgseg.api.model_reference import ModelReference
from dgseg.errors import DgsegError, validate_choice
from dgseg.hardware import resolve_hardware
from dgseg.inference.ensembles import Ensemble
from dgseg.inference.predictor import Predictor
from dgseg.inference.runners import TorchRunner
from dgseg.inference.settings import EnsembleKind, InferenceKeywords
from dgseg.inference.weight_tracking import WeightTracker
from dgseg.messages import format_option
from dgseg.methods.averaging.settings import AverageSettings
from dgseg.modelfile.compatibility import check_compatible
from dgseg.modelfile.leakage import merge_provenance
from dgseg.modelfile.loading import open_model
from dgseg.runs.members import get_member_paths
from dgseg.settings import validate_settings


@torch.inference_mode(False)  # tensors created in inference mode cannot be trained
def open_torch_predictor(
    model: ModelReference, device: str, precision: str, options: InferenceKeywords
) -> Predictor:
    """Open a single model or an ensemble."""
    ensemble, decoder = options.get("ensemble"), options.get("decoder") or 0
    hardware = resolve_hardware(device, precision)
    if ensemble is None:
        if not model.path or decoder:
            raise DgsegError(
                "Several models, or a decoder index, need ",
                format_option("ensemble"),
                ": encoder, mean or product.",
            )
        return Predictor.from_model(model.open_model(), hardware)
    validate_choice("ensemble", ensemble, get_args(EnsembleKind))
    names = get_member_paths(model.locations)
    validate_settings(AverageSettings, {"decoder": decoder}).normalise_weights(len(names))
    members = [open_model(name) for name in names]
    configs = [member.config for member in members]
    check_compatible(names, configs, same_start=ensemble == "encoder", same_resize=not options.get("size"))
    network = Ensemble([member.network for member in members], ensemble, decoder)
    provenance = merge_provenance(configs[decoder].provenance, [config.provenance for config in configs])
    return Predictor(
        TorchRunner(network, hardware), configs[decoder].model_copy(update={"provenance": provenance})
    )


@torch.inference_mode(False)
def build_moved_runner(tracker: WeightTracker, device: str, precision: str) -> TorchRunner:
    """A runner of the network of `tracker` on another `device`, or in another `precision`."""
    return TorchRunner(tracker, resolve_hardware(device, precision))
