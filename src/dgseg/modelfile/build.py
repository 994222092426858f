"""Building a network from its configuration."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dgseg.errors import DgsegError
from dgseg.modelfile.config import ModelConfig
from dgseg.modelfile.tensors import StateDict, load_state_dict_strict
from dgseg.models.encoder import Encoder
from dgseg.models.light_encoders import LIGHT_STAGES, LightEncoder
from dgseg.models.mit import MixTransformer
from dgseg.models.segmenter import Segmenter
from dgseg.models.settings import MIT_SHAPES, EncoderLayout, MitShape
from dgseg.models.timm_encoders import build_timm_encoder, is_plain_vit


@dataclass(frozen=True)
class ConfiguredModel:
    network: Segmenter
    config: ModelConfig


def build_encoder(layout: EncoderLayout, shape: MitShape | None = None) -> Encoder:
    """Build a randomly initialised encoder. `shape` is that of an imported MiT."""
    if (layout.blocks or layout.shrink > 1) and not is_plain_vit(layout.name):
        raise DgsegError(
            f"'{layout.name}' is not a plain ViT. Set 'encoder.blocks' to 0 and 'encoder.shrink' to 1, "
            f"not {layout.blocks} and {layout.shrink}."
        )
    if layout.architecture in LIGHT_STAGES:
        return LightEncoder(layout)
    shape = shape or MIT_SHAPES.get(layout.name)
    if shape is None:
        return build_timm_encoder(layout)
    if layout.output_stride != 32:
        raise DgsegError(
            f"'{layout.name}' cannot be dilated. Set 'encoder.output_stride' to 32, "
            f"not {layout.output_stride}."
        )
    return MixTransformer(shape, layout.drop_path)


def build_model(
    config: ModelConfig, tensors: StateDict, source: str = "the model", hint: str = ""
) -> ConfiguredModel:
    """Build a model on the CPU, in evaluation mode, with copies of `tensors` as its weights.

    If they do not fit the network, the error names `source` and ends with `hint`.
    """
    network = build_empty_network(config)
    load_state_dict_strict(network, tensors, source, hint)
    return ConfiguredModel(network, config)


def copy_to_cpu(model: ConfiguredModel) -> ConfiguredModel:
    """Copy `model` as if it were saved and loaded: without frozen parameters or training-only state."""
    return build_model(model.config, model.network.state_dict())


def build_empty_network(config: ModelConfig) -> Segmenter:
    """Build a network in evaluation mode to load weights into, without changing the global RNG state."""
    with torch.random.fork_rng(devices=[]):
        return build_network(config).eval()


def build_network(config: ModelConfig, encoder_weights: dict[str, Tensor] | None = None) -> Segmenter:
    """Build a network with a random head. Methods attach last, so they can read `encoder_weights`."""
    architecture = config.architecture
    encoder = build_encoder(architecture.encoder, architecture.mit)
    if encoder_weights is not None:
        encoder.load_state_dict(encoder_weights)
    network = Segmenter(encoder, architecture.head, config.classes, config.normalisation)
    for name, settings in architecture.methods.items():
        network.methods[name] = settings.attach(network, architecture.domains)
    return network
