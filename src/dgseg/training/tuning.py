"""Selecting the trainable encoder weights: blocks, their depths, freezing and adapters."""

from torch import nn

from dgseg.errors import DgsegError
from dgseg.recipes.training_settings import TuningSettings
from dgseg.training.adapters import add_adapters


def list_encoder_blocks(encoder: nn.Module) -> list[nn.Module]:
    """Return the blocks in order: the innermost modules with an integer name and several children."""
    numbered = {
        name: module
        for name, module in encoder.named_modules()
        if name.rpartition(".")[2].isdigit() and len(list(module.children())) > 1
    }
    return [
        module
        for name, module in numbered.items()
        if not any(other.startswith(f"{name}.") for other in numbered)
    ]


def compute_parameter_depths(encoder: nn.Module) -> dict[nn.Parameter, int]:
    """The depth is 0 for the stem, and n for the n-th block and the layers between it and the next."""
    block_depths = {
        parameter: depth
        for depth, block in enumerate(list_encoder_blocks(encoder), 1)
        for parameter in block.parameters()
    }
    depths, depth = {}, 0
    for parameter in encoder.parameters():
        depths[parameter] = depth = block_depths.get(parameter, depth)
    return depths


def select_trainable_blocks(encoder: nn.Module, settings: TuningSettings) -> list[nn.Module]:
    """Return the blocks that are not frozen. `settings.frozen` is the fraction of leading blocks that are."""
    blocks = list_encoder_blocks(encoder)
    trainable_blocks = blocks[round(settings.frozen * len(blocks)) :]
    has_linear_layer = any(
        isinstance(layer, nn.Linear) for block in trainable_blocks for layer in block.modules()
    )
    if settings.adapter != "none" and not has_linear_layer:
        raise DgsegError(
            f"Adapters need a transformer's linear layers, but with 'tuning.frozen' = {settings.frozen:g} "
            "no trainable block has one. Lower 'tuning.frozen', or set 'tuning.adapter' to \"none\"."
        )
    return trainable_blocks


def prepare_encoder(encoder: nn.Module, settings: TuningSettings) -> None:
    """Freeze parameters and add adapters in place, as `settings` requires."""
    trainable_blocks = select_trainable_blocks(encoder, settings)
    frozen_count = len(list_encoder_blocks(encoder)) - len(trainable_blocks)
    for parameter, depth in compute_parameter_depths(encoder).items():
        if settings.adapter != "none" or (settings.frozen and depth <= frozen_count):
            parameter.requires_grad_(False)
    if settings.adapter != "none":
        for block in trainable_blocks:
            add_adapters(block, settings.adapter, settings.rank)
