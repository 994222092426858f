"""Checks that models can be averaged or combined in an ensemble."""

from collections.abc import Sequence
from typing import Any

from dgseg.errors import DgsegError
from dgseg.messages import format_option
from dgseg.modelfile.config import ModelConfig
from dgseg.settings import flatten_table


def check_compatible(
    names: Sequence[str], configs: Sequence[ModelConfig], same_start: bool, same_resize: bool = False
) -> None:
    """Raise unless the models have the same classes.

    `same_start`, which mixing weights or features needs, also requires the same architecture and initial
    encoder weights.
    """
    first = configs[0]
    for name, other in zip(names[1:], configs[1:], strict=True):
        pair = f"{names[0]} and {name}"
        if other.classes != first.classes:
            raise DgsegError(
                f"{pair} differ in their classes: {list(first.classes)} against {list(other.classes)}. "
                "Combine only models that were trained on one class list."
            )
        if same_resize and other.resize != first.resize:
            raise DgsegError(
                f"{pair} have different resize rules. Choose one with ", format_option("size"), "."
            )
        if not same_start:
            continue
        first_settings, other_settings = _get_functional_settings(first), _get_functional_settings(other)
        for key in first_settings | other_settings:
            if first_settings.get(key) != other_settings.get(key):
                raise DgsegError(
                    f"{pair} differ in architecture: {key} is {first_settings.get(key)} against "
                    f"{other_settings.get(key)}. Combine only models of one architecture."
                )
        if first.provenance.start is None or other.provenance.start != first.provenance.start:
            raise DgsegError(
                f"{pair} are not known to have the same initial weights, so their features may not "
                "correspond. Train all members from the same 'encoder.weights' (and the same seed and data, "
                "if those are random or pruned)."
            )


def _get_functional_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the settings that a network's output depends on, by dotted key."""
    methods = config.architecture.methods
    architecture = config.architecture.model_dump(exclude={"encoder": {"drop_path"}})
    architecture["methods"] = {
        name: settings.model_dump(exclude=settings.training_only) for name, settings in methods.items()
    }
    if not methods:
        del architecture["domains"]
    return dict(flatten_table(architecture | {"normalisation": config.normalisation.model_dump()}))
