"""Functions that train SPC-Net's modules, anywhere in a network, in a custom training loop."""

import torch
from torch import Tensor, nn

from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError, format_list
from dgseg.methods.spcnet.clustering import PrototypeClassifier
from dgseg.methods.spcnet.projection import StyleProjection
from dgseg.models.ops import disable_autocast


def spcnet_losses(
    network: nn.Module,
    labels: Tensor,
    domains: Tensor | int | None = None,
    *,
    ignore_index: int = IGNORE_INDEX,
) -> dict[str, Tensor]:
    """Return SPC-Net's weighted "variance" and "discrimination" losses for the network's last forward pass.

    Call it once after each training pass, since it also accumulates the inputs of `update_bases`. For a
    network with only style projection, the result is empty.

    Args:
        network: A module in training mode that contains `StyleProjection` or `SemanticClustering` modules.
        labels: B×H×W class indices, at any resolution.
        domains: The index of each sample's domain, or one for all. A network of one domain needs none.
        ignore_index: The label of pixels that belong to no class.
    """
    modules = [module for module in _find_spcnet_modules(network) if module.training]
    if not modules:
        raise DgsegError("SPC-Net's modules are in evaluation mode. Call network.train() before the pass.")
    if labels.ndim != 3 or labels.is_floating_point():
        raise DgsegError(f"'labels' is {labels.dtype} of shape {tuple(labels.shape)}. Pass B×H×W integers.")
    losses: dict[str, Tensor] = {}
    for module in modules:
        recorded = module.styles if isinstance(module, StyleProjection) else module.recorded.get("embeddings")
        if recorded is None or len(recorded) != len(labels):
            raise DgsegError(
                f"No new forward pass of {len(labels)} sample(s) has reached the {type(module).__name__}. "
                "Call spcnet_losses once after each pass in training mode, with that batch's labels."
            )
        domain_indices = _parse_domain_indices(domains, len(labels), module.bases.counts.shape[-1]).to(
            recorded.device
        )
        with disable_autocast(recorded):
            if isinstance(module, StyleProjection):
                module.observe(domain_indices)
                continue
            class_indices = _parse_class_indices(labels, len(module.bases.counts), ignore_index).to(
                recorded.device
            )
            for name, loss in module.compute_losses(recorded, class_indices, domain_indices).items():
                losses[name] = loss + losses.get(name, 0)
    return losses


def update_bases(network: nn.Module, progress: float | None = None) -> None:
    """Update the style bases and prototypes from what `spcnet_losses` accumulated since the last update.

    Args:
        network: The module that was passed to `spcnet_losses`. Call this after `optimizer.step()`.
        progress: The completed fraction of training, from 0 to 1. Only `momentum_ramp` needs it.
    """
    modules = [module for module in _find_spcnet_modules(network) if module.bases.has_pending_update]
    if not modules:
        raise DgsegError("No update is pending for the bases. Call spcnet_losses after each forward pass.")
    for module in modules:
        if isinstance(module, StyleProjection):
            module.update_bases()
        else:
            module.update_bases(progress)


def _find_spcnet_modules(network: nn.Module) -> list[StyleProjection | PrototypeClassifier]:
    modules = [
        module for module in network.modules() if isinstance(module, StyleProjection | PrototypeClassifier)
    ]
    if not modules:
        raise DgsegError(
            f"This {type(network).__name__} holds no StyleProjection or SemanticClustering. "
            "Add one as a submodule, or load a model that was trained with SPC-Net."
        )
    return modules


def _parse_domain_indices(domains: Tensor | int | None, sample_count: int, domain_count: int) -> Tensor:
    indices = torch.as_tensor(0 if domains is None else domains)
    has_valid_shape = indices.shape in ((), (sample_count,)) and not indices.is_floating_point()
    if (
        (domains is None and domain_count > 1)
        or not has_valid_shape
        or ((indices < 0) | (indices >= domain_count)).any()
    ):
        raise DgsegError(
            f"The network has {domain_count} domain(s). Pass 'domains' as one index from 0 to "
            f"{domain_count - 1}, or as one for each of the {sample_count} sample(s), not {domains}."
        )
    return indices.long().expand(sample_count)


def _parse_class_indices(labels: Tensor, class_count: int, ignore_index: int) -> Tensor:
    labels = labels.long()
    ignored = labels == ignore_index
    invalid = ((labels < 0) | (labels >= class_count)) & ~ignored
    if invalid.any():
        raise DgsegError(
            f"'labels' contains {format_list(labels[invalid].unique().tolist())}, but the classes are 0 to "
            f"{class_count - 1}. Map them to classes, or to the 'ignore_index' ({ignore_index})."
        )
    return labels.masked_fill(ignored, IGNORE_INDEX)
