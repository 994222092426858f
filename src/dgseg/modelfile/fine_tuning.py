"""Initialising from a trained model, whose classes and domain count may differ from the new run's."""

import torch

from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.errors import DgsegError, format_list
from dgseg.messages import format_overrides
from dgseg.methods.protocol import get_methods
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.config import ModelConfig
from dgseg.models.settings import EncoderLayout, HeadSettings
from dgseg.models.timm_encoders import is_plain_vit

_CLASSIFIER_NAME_PART = ".classifier."
"""Tensors with this in their names have one entry per class along axis 0."""


def check_same_architecture(
    encoder: EncoderLayout, head: HeadSettings, trained: ModelConfig, name: str
) -> None:
    """Raise unless a recipe's `encoder` and `head` match the model `trained`, which is called `name`."""
    expected = trained.architecture
    overrides: dict[str, object] = {}
    if encoder.architecture != expected.recipe_encoder:
        overrides["encoder.name"] = expected.recipe_encoder
    head_keys = ["cells", "kind"]
    if expected.head.kind not in ("linear", "deeplabv2"):
        head_keys.append("width")
    if expected.head.kind == "detail":
        head_keys.append("bottleneck")
    encoder_keys = ["output_stride", "first_dilation", "blocks", "shrink"]
    if is_plain_vit(expected.encoder.name):
        encoder_keys += ["attention_fraction", "mlp_fraction"]
    for table, settings, keys in (("encoder", encoder, encoder_keys), ("head", head, head_keys)):
        for key in keys:
            value = getattr(getattr(expected, table), key)
            if getattr(settings, key) != value:
                overrides[f"{table}.{key}"] = value
    if overrides:
        raise DgsegError(
            f"{name} has a different architecture from the recipe. Use the recipe that trained it, or add ",
            format_overrides(overrides),
            ".",
        )


@torch.no_grad()
def load_for_finetuning(model: ConfiguredModel, trained: ConfiguredModel) -> str:
    """Copy the tensors of `trained` into `model`, and return a note on what was not loaded.

    Classifier rows are matched by class name. Per-domain entries are assigned round-robin.
    """
    trained_tensors = trained.network.state_dict()
    classes = model.config.classes
    rows = build_class_lut(classes, trained.config.classes)[: len(classes)].tolist()
    known_classes = [index for index, row in enumerate(rows) if row != IGNORE_INDEX]
    domain_axes = {
        tensor: axis
        for method in get_methods(model.network).values()
        for tensor, axis in method.domain_axes(model.network).items()
    }
    skipped_modules = []
    for name, tensor in model.network.state_dict(keep_vars=True).items():
        source, has_class_axis = trained_tensors.get(name), _CLASSIFIER_NAME_PART in name
        if source is not None and (axis := domain_axes.get(tensor)) is not None:
            domain_indices = torch.arange(tensor.shape[axis], device=source.device) % source.shape[axis]
            source = source.index_select(axis, domain_indices)
        if source is None or source.shape[has_class_axis:] != tensor.shape[has_class_axis:]:
            skipped_modules.append(name.rpartition(".")[0])
        elif has_class_axis:
            tensor[known_classes] = source[[rows[index] for index in known_classes]]
        else:
            tensor.copy_(source)
    new_classes = [repr(name) for name, row in zip(classes, rows, strict=True) if row == IGNORE_INDEX]
    skipped = list(dict.fromkeys(skipped_modules))
    if new_classes:
        skipped.insert(0, f"the class(es) {format_list(new_classes)}")
    note = (
        f"All weights are loaded but those of {format_list(skipped)}."
        if skipped
        else "All weights are loaded."
    )
    methods = model.config.architecture.methods.keys()
    trained_methods = trained.config.architecture.methods.keys()
    for names, change in ((trained_methods - methods, "drops"), (methods - trained_methods, "adds")):
        if names:
            note += (
                f" The recipe {change} the method(s) {format_list(sorted(names))}, which may change "
                "the network."
            )
    return note
