"""Loading the weights that training starts from."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import timm
import torch

from dgseg.errors import DgsegError, escape_non_utf8
from dgseg.files import expand_path
from dgseg.messages import Message, format_overrides
from dgseg.modelfile.build import ConfiguredModel, build_encoder
from dgseg.modelfile.config import Provenance
from dgseg.modelfile.hub import WEIGHT_FILES, fetch_file, is_hub_name
from dgseg.modelfile.segformer_names import convert_encoder_tensors
from dgseg.modelfile.storage import read_config
from dgseg.modelfile.tensors import StateDict, load_state_dict_strict, read_tensors
from dgseg.models.encoder import LibraryEncoder
from dgseg.models.light_encoders import MOBILENET, TORCHVISION_WEIGHTS, rename_for_timm
from dgseg.models.settings import (
    MIT_SHAPES,
    PRETRAINED,
    RANDOM,
    EncoderLayout,
    EncoderSettings,
    MitShape,
    Normalisation,
)
from dgseg.models.timm_encoders import get_pretrained_config

_HINT = Message(
    "Pass a downloaded file or directory with ",
    format_overrides({"encoder.weights": "PATH"}),
    ", or initialise randomly with ",
    format_overrides({"encoder.weights": RANDOM}),
    ".",
)
# The top-level modules of timm's models that only serve classification.
_CLASSIFIER_MODULES = ("fc", "fc_norm", "head", "head_dist", "classifier", "conv_head", "norm_head", "bn2")
_FINAL_NORMS = ("norm", "norm_pre", "attn_pool")


@dataclass(frozen=True)
class PretrainedWeights:
    layout: EncoderLayout
    normalisation: Normalisation
    tensors: StateDict
    provenance: Provenance | None = None
    """None unless the weights were trained for segmentation."""
    mit: MitShape | None = None

    @classmethod
    def from_model(cls, model: ConfiguredModel, drop_path: float, name: str) -> Self:
        """Take all weights of `model`, which must be on the CPU, for fine-tuning."""
        config = model.config
        layout = config.architecture.encoder.model_copy(update={"drop_path": drop_path})
        provenance = get_inherited_provenance(config.provenance, name)
        return cls(
            layout, config.normalisation, model.network.state_dict(), provenance, config.architecture.mit
        )

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            if tensor.is_floating_point():
                digest.update(name.encode() + tensor.numpy().tobytes())
        return digest.hexdigest()


def load_pretrained(settings: EncoderSettings, seed: int) -> PretrainedWeights:
    """Fetch and validate the weights that `settings` names. They are not yet pruned.

    `seed` affects only a random initialisation.
    """
    values = settings.model_dump(exclude={"weights", *settings.pruning})
    layout = EncoderLayout(**values | {"name": settings.architecture})
    default_weights, normalisation = _get_pretrained_defaults(settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        encoder = build_encoder(layout)
    provenance = None
    if settings.weights != RANDOM:
        source = default_weights if settings.weights == PRETRAINED else settings.weights
        if not source:
            raise DgsegError(f"timm has no pretrained weights for '{settings.name}' on the Hub. ", _HINT)
        tensors, provenance = _read_source_weights(source)
        hint = f"Pass weights of '{layout.name}', or change the setting 'encoder.name'."
        if isinstance(encoder, LibraryEncoder):
            if layout.name == MOBILENET:
                tensors = rename_for_timm(tensors, encoder.network)
            if layout.blocks:
                tensors = {
                    name: tensor for name, tensor in tensors.items() if _get_block_index(name) < layout.blocks
                }
            load_state_dict_strict(encoder.network, _drop_classifier(tensors, encoder), source, hint)
        else:
            load_state_dict_strict(encoder, convert_encoder_tensors(tensors), source, hint)
    return PretrainedWeights(layout, normalisation, encoder.state_dict(), provenance)


def _read_source_weights(source: str) -> tuple[StateDict, Provenance | None]:
    if weights := {entry.url: entry for entry in TORCHVISION_WEIGHTS.values()}.get(source):
        try:
            return weights.get_state_dict(progress=False, check_hash=True, weights_only=True), None
        except (OSError, RuntimeError) as error:
            raise DgsegError(f"{source} could not be downloaded ({error}). ", _HINT) from None
    path = expand_path(source)
    if not path.is_file():
        path = fetch_file(source, WEIGHT_FILES, _HINT)
    tensors = read_tensors(path)
    if not any(name.startswith(("decode_head.", "head.classifier.")) for name in tensors):
        return tensors, None
    with suppress(DgsegError):  # raised unless it is a dgseg model file
        return tensors, read_config(path).provenance
    return tensors, _build_import_provenance(source)


def get_inherited_provenance(provenance: Provenance, name: str) -> Provenance:
    """Return the provenance that a fine-tuned model or a student inherits. An import's data is unknown."""
    return _build_import_provenance(name) if provenance.made_by == "import" else provenance


def _build_import_provenance(source: str) -> Provenance:
    name = source if is_hub_name(source) else escape_non_utf8(expand_path(source).resolve().name)
    return Provenance(made_by="import", unknown_training=f"the training of the segmenter {name}")


def _get_pretrained_defaults(settings: EncoderSettings) -> tuple[str | None, Normalisation]:
    """Return the Hub name or URL of the default weights, and the normalisation of the selected ones."""
    if settings.name in MIT_SHAPES:
        hub_name = "nvidia/" + settings.name.replace("_", "-")
        return None if settings.name == "test_mit" else hub_name, Normalisation()
    if settings.name in TORCHVISION_WEIGHTS:
        return TORCHVISION_WEIGHTS[settings.name].url, Normalisation()
    config = get_pretrained_config(settings.name)
    tagged_name = settings.weights.removeprefix("timm/")
    if tagged_name in timm.list_pretrained():
        config = get_pretrained_config(tagged_name)
    return config.hf_hub_id, Normalisation(mean=config.mean, std=config.std)


def _get_block_index(name: str) -> int:
    """Return the index of the ViT block that the tensor `name` belongs to, or 0 if it is in none."""
    match = re.match(r"blocks\.(\d+)\.", name)
    return int(match[1]) if match else 0


def _drop_classifier(tensors: StateDict, encoder: LibraryEncoder) -> StateDict:
    expected = encoder.network.state_dict()
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in expected or name.partition(".")[0] not in _CLASSIFIER_MODULES + _FINAL_NORMS
    }
