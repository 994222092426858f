"""Detecting changes to a network that its user may train, move or restructure at any time."""

import hashlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def _iter_tensors(network: nn.Module) -> Iterator[Tensor]:
    return chain(network.parameters(), network.buffers())


class _TensorSharingMode(TorchFunctionMode):
    """Makes `deepcopy` share tensors. Plain `deepcopy` rejects non-leaf tensors that training has left."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def share_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self.share_tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def copy_for_evaluation[ModuleT: nn.Module](network: ModuleT, device: torch.device) -> ModuleT:
    """A copy in evaluation mode and fp32 on `device`. Tensors that need no conversion share memory."""
    sharing = _TensorSharingMode(device)
    parameters = {
        id(parameter): nn.Parameter(sharing.share_tensor(parameter), parameter.is_floating_point())
        for parameter in network.parameters()
    }
    with sharing:
        return deepcopy(network, parameters).eval()


class WeightTracker:
    """Holds a network, and detects whether its weights have changed since it was exposed to a caller."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._initial_digest: bytes | None = None

    @property
    def is_exposed(self) -> bool:
        return self._initial_digest is not None

    def expose_network(self) -> nn.Module:
        self._initial_digest = self._initial_digest or self._compute_digest()
        return self.network

    def has_changed(self) -> bool:
        return self.is_exposed and self._compute_digest() != self._initial_digest

    def _compute_digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in _iter_tensors(self.network):
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
        return digest.digest()


class NetworkSnapshot:
    """Detects whether a folded copy is stale, because its source network has changed.

    It stores and compares the tensors that the copy does not share. A checksum would miss swapped or tiny
    values, and PyTorch's version counters miss writes through `.data`.
    """

    def __init__(self, network: nn.Module, folded: nn.Module) -> None:
        self._network = network
        self._structure = _list_structure(network)
        self._tensor_layouts = _list_tensor_layouts(network)
        shared = {(tensor.device, tensor.data_ptr()) for tensor in _iter_tensors(folded)}
        self._values = [
            (tensor.detach(), tensor.detach().clone())
            for tensor in _iter_tensors(network)
            if (tensor.device, tensor.data_ptr()) not in shared
        ]

    def is_stale(self) -> bool:
        """Check the structure and the CPU tensors, without synchronising with a GPU."""
        return (
            list(map(id, _list_structure(self._network))) != list(map(id, self._structure))
            or _list_tensor_layouts(self._network) != self._tensor_layouts
            or not all(torch.equal(current, stored) for current, stored in self._values if current.is_cpu)
        )

    def compute_stale_flag(self, device: torch.device) -> Tensor:
        """Check the GPU tensors. The boolean result is copied to the host with a batch's outputs."""
        flags = [
            (current != stored).any().to(device) for current, stored in self._values if not current.is_cpu
        ]
        return torch.stack([torch.zeros((), dtype=torch.bool, device=device), *flags]).any()


def _list_structure(network: nn.Module) -> list[object]:
    """The class, attributes and hooks of every module, except its training mode."""
    parts: list[object] = []
    for module in network.modules():
        attributes = (value for name, value in vars(module).items() if name != "training")
        hooks = chain(module._forward_pre_hooks.values(), module._forward_hooks.values())
        parts += (type(module), *attributes, *hooks, *module._modules.values())
    return parts


def _list_tensor_layouts(network: nn.Module) -> list[tuple[object, ...]]:
    return [
        (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        for tensor in _iter_tensors(network)
    ]
