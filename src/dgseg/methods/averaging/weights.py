"""Averaging the tensors of several networks, within the scopes of the paper's Tables 3 and 5."""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from dgseg.errors import DgsegError, suggest_choice
from dgseg.methods.averaging.settings import AverageScope, AverageSettings
from dgseg.methods.protocol import get_methods
from dgseg.models.segmenter import Segmenter
from dgseg.settings import validate_settings

# The layer scopes select the same tensors as ReVT's code, which is fewer than their names suggest.
_SCOPE_PATTERNS: dict[AverageScope, str] = {
    "encoder": r"encoder\.",
    "decoder": r"head\.",
    "full": r"",
    "patch-embedding": r"encoder\..*\bpatch_embed\.",
    "attention": r"encoder\..*\.attn\.",
    "mix-ffn": r"encoder\..*\.mlp\.",
    "convolutional": r"encoder\..*\b(patch_embed|mlp\.dwconv)\.",
    "fully-connected": r"encoder\..*\.mlp\.fc\d\.",
}


def average_modules[ModuleT: nn.Module](
    modules: Iterable[ModuleT],
    scope: str | nn.Module,
    *,
    weights: Sequence[float] = (),
    decoder: int = 0,
) -> ModuleT:
    """Return a new module whose floating-point tensors in `scope` are the mean of those of `modules`.

    `modules` are unchanged. The mean works only if all were fine-tuned from the same weights in `scope`.

    Args:
        modules: Networks whose tensors in scope have the same names and shapes, on any devices.
        scope: A submodule of one of them, or its dotted name, such as "encoder"; "" selects all. dgseg's
            networks also accept the scopes of `dgseg.average`.
        weights: One weight per module, normalised to sum to 1. By default they are equal.
        decoder: The index of the module that provides all tensors outside `scope`, and the device.
    """
    members = list(modules)
    if not members:
        raise DgsegError("There are no modules to average. Pass two or more in 'modules'.")
    settings = validate_settings(AverageSettings, {"decoder": decoder, "weights": weights})
    weights = settings.normalise_weights(len(members))
    path = scope.rstrip(".") if isinstance(scope, str) else _find_submodule_path(scope, members)
    shapes = [_get_shapes_in_scope(member, path) for member in members]
    for index, member_shapes in enumerate(shapes):
        if differing := member_shapes.items() ^ shapes[0].items():
            raise DgsegError(
                f"The modules 0 and {index} differ in '{min(differing)[0]}'. "
                "Pass modules of one architecture, or a scope in which they agree."
            )
    mean = deepcopy(members[decoder])
    average_into(mean, [member.state_dict for member in members], weights, shapes[0])
    return mean


def _find_submodule_path(submodule: nn.Module, members: Sequence[nn.Module]) -> str:
    for member in members:
        for path, module in member.named_modules():
            if module is submodule:
                return path
    raise DgsegError(f"The scope, a {type(submodule).__name__}, is in none of the modules. Pass its name.")


def _get_shapes_in_scope(module: nn.Module, path: str) -> dict[str, torch.Size]:
    tensors = {
        name: tensor
        for name, tensor in module.state_dict().items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point()
    }
    if isinstance(module, Segmenter) and path in _SCOPE_PATTERNS:
        names = list_tensors_in_scope(module, path)
    else:
        names = [name for name in tensors if not path or f"{name}.".startswith(f"{path}.")]
    if not names:
        paths = [name for name, child in module.named_modules() if name and child.state_dict()]
        raise DgsegError(f"The scope '{path}' holds no tensor to average. {suggest_choice(path, paths)}")
    return {name: tensors[name].shape for name in names}


def list_tensors_in_scope(network: Segmenter, scope: AverageScope) -> list[str]:
    """Return the names of the tensors to average, which include BatchNorm statistics but no integers."""
    method_prefixes = tuple(
        f"methods.{name}." for name, method in get_methods(network).items() if method.part == scope
    )
    names = [
        name
        for name, tensor in network.state_dict().items()
        if tensor.is_floating_point()
        and (re.match(_SCOPE_PATTERNS[scope], name) or name.startswith(method_prefixes))
    ]
    if not names:
        raise DgsegError(
            f"The scope '{scope}' holds no tensor of this encoder; it is meant for transformers. "
            "Choose from: encoder, decoder, full."
        )
    return names


def average_into(
    target: nn.Module,
    members: Sequence[Callable[[], dict[str, Tensor]]],
    weights: Sequence[float],
    names: Iterable[str],
) -> None:
    """Replace the tensors `names` of `target` by the members' weighted mean (Eq. 1).

    Each of `members` is a function that reads a state dict, so only one member is in memory at a time.
    The sums are float64 on the CPU, since MPS has no double precision.
    """
    state_dict = target.state_dict()
    sums = {name: torch.zeros_like(state_dict[name], dtype=torch.float64, device="cpu") for name in names}
    for read_state_dict, weight in zip(members, weights, strict=True):
        tensors = read_state_dict()
        for name, total in sums.items():
            total.add_(tensors[name].cpu(), alpha=weight)
        del tensors
    for name, total in sums.items():
        state_dict[name].copy_(total.to(state_dict[name].dtype))
