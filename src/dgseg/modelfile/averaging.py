"""Averaging the weights of several models."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from dgseg.methods.averaging.settings import AverageSettings
from dgseg.methods.averaging.weights import average_into, list_tensors_in_scope
from dgseg.modelfile.build import ConfiguredModel, build_model
from dgseg.modelfile.compatibility import check_compatible
from dgseg.modelfile.config import Provenance
from dgseg.modelfile.leakage import merge_provenance
from dgseg.modelfile.records import AverageRecord
from dgseg.modelfile.storage import load_model, read_config, read_weights
from dgseg.modelfile.tensors import StateDict


def average_models(
    members: Sequence[Path | ConfiguredModel],
    settings: AverageSettings,
    made_by: Literal["train", "average"] = "average",
) -> ConfiguredModel:
    """Return a new model, and leave `members` unchanged. Model files are read one at a time."""
    weights = settings.normalise_weights(len(members))
    configs = [
        member.config if isinstance(member, ConfiguredModel) else read_config(member) for member in members
    ]
    names = [
        f"model {index}" if isinstance(member, ConfiguredModel) else str(member)
        for index, member in enumerate(members)
    ]
    check_compatible(names, configs, same_start=True)
    base = members[settings.decoder]
    model = (
        build_model(base.config, base.network.state_dict())
        if isinstance(base, ConfiguredModel)
        else load_model(base)
    )

    def read_state_dict(member: Path | ConfiguredModel) -> StateDict:
        if isinstance(member, ConfiguredModel):
            return member.network.state_dict()
        return read_weights(member, model.network)

    tensor_names = list_tensors_in_scope(model.network, settings.scope)
    average_into(
        model.network, [partial(read_state_dict, member) for member in members], weights, tensor_names
    )
    details = AverageRecord(
        average=settings.model_dump(mode="json") | {"weights": weights},
        members=[config.provenance.details for config in configs],
    )
    provenance = Provenance(made_by=made_by, start=model.config.provenance.start, details=details)
    provenance = merge_provenance(provenance, [config.provenance for config in configs])
    return ConfiguredModel(model.network, model.config.model_copy(update={"provenance": provenance}))
