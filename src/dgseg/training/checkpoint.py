"""Checkpoints: the state of the network, the optimiser and the methods, in one safetensors file."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError

from dgseg.errors import DgsegError
from dgseg.files import parse_json
from dgseg.modelfile.tensors import StateDict, load_state_dict_strict, open_safetensors, write_tensors
from dgseg.training.step import NetworkTrainer

_HINT = "Delete it to train this member from step 0."


def save_checkpoint(path: Path, trainer: NetworkTrainer, step: int) -> None:
    network, optimizer = trainer.network, trainer.optimizer
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for name, parameter in trainer.named_parameters():
        tensors |= {f"{slot}/{name}": value for slot, value in optimizer.state.get(parameter, {}).items()}
    tensors |= {f"method/{name}": tensor for name, tensor in trainer.method_state.items()}
    metadata = {"step": step, "scaler": trainer.scaler.state_dict(), "seconds": trainer.training_seconds}
    write_tensors(path, tensors, {key: json.dumps(value) for key, value in metadata.items()})


def load_checkpoint(path: Path, trainer: NetworkTrainer) -> int:
    """Restore the state of `trainer`, and return the number of completed steps."""
    network, optimizer = trainer.network, trainer.optimizer
    slots: defaultdict[str, StateDict] = defaultdict(dict)
    try:
        with open_safetensors(path) as file:
            metadata = file.metadata() or {}
            step, scaler = int(metadata["step"]), parse_json(metadata.get("scaler", "{}"))
            for key in file.keys():  # noqa: SIM118 (`file` is not a mapping)
                slot, _, name = key.partition("/")
                slots[slot][name] = file.get_tensor(key)
        trainer.training_seconds = float(metadata.get("seconds", 0))
        method_state = slots.pop("method", {})
        for name, tensor in trainer.method_state.items():
            tensor.copy_(method_state[name])
    except (SafetensorError, KeyError, ValueError):
        raise DgsegError(f"The checkpoint {path} is damaged. {_HINT}") from None
    load_state_dict_strict(network, slots.pop("network", {}), str(path), _HINT)
    for name, parameter in trainer.named_parameters():
        for slot, values in slots.items():
            if name in values:
                # Fused optimisers need their moments in the memory layout of the parameter.
                template = torch.empty((), device=parameter.device) if slot == "step" else parameter
                optimizer.state[parameter][slot] = torch.empty_like(template).copy_(values[name])
    if scaler:  # only fp16 has a scaler state
        trainer.scaler.load_state_dict(scaler)
    return step
