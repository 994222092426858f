"""The command `info`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import dgseg
from dgseg.cli.options import JsonOption
from dgseg.cli.tables import print_result
from dgseg.messages import format_dataset_kind

if TYPE_CHECKING:
    from dgseg.api.info import MachineInfo, ModelHistory, ModelInfo

_MADE_BY_VERBS = {"train": "trained", "average": "averaged", "import": "imported"}


def info(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Model file, run directory, export or SegFormer checkpoint."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show details of a model, or of this machine.

    With MODEL: architecture, classes and training history. Without it: devices and library versions.
    """
    if model is None:
        print_result(dgseg.info(), as_json, print_machine_info)
    else:
        print_result(dgseg.info(model), as_json, print_model_info)


def print_model_info(model: "ModelInfo") -> None:
    _print_fields(
        {
            "Network": [", ".join([f"{model['encoder']} with the {model['head']} head", *model["methods"]])],
            "Parameters": [f"{model['parameters']:,}"],
            "Resize rule": [
                model["resize"] + (f", in tiles of {model['window']}" if model["window"] else "")
            ],
            "Bit depth": [
                "16, values {} to {}".format(*model["value_range"])
                if model["value_range"] and not model["bit_depth"]
                else str(model["bit_depth"] or 8)
            ],
            **_format_history(model["history"]),
            "Classes": [f"{index} {name}" for index, name in enumerate(model["classes"])],
        }
    )


def _format_history(history: "ModelHistory") -> dict[str, list[str]]:
    trainings = Counter(
        f"{training['steps']:,} steps, seed {training['seed']}"
        + (f", on {training['hardware']}" if training["hardware"] else "")
        + (f", fine-tuned from {training['fine_tuned_from']}" if training["fine_tuned_from"] else "")
        + (f", distilled from {training['teacher']}" if training["teacher"] else "")
        for training in history["trainings"]
    )
    data_lines = [
        f"{source['name']}: {source['images']:,} images "
        f"({format_dataset_kind(source['kind'])}, split {source['split']})"
        for source in history["sources"]
    ]
    if history["earlier_sources"]:
        data_lines.append(f"{history['earlier_sources']} dataset(s) through its initial weights or teacher")
    if history["reference_pictures"]:
        data_lines.append(f"unlabelled images: {history['reference_pictures']}")
    data_lines += (f"target domain: {description}" for description in history["target"])
    if history["unknown_training"]:
        data_lines.append(f"unknown images: {history['unknown_training']}")
    verb = _MADE_BY_VERBS.get(history["made_by"], history["made_by"])
    return {
        "Origin": [f"{verb} by dgseg {history['dgseg_version']}"],
        "Training": [
            f"{count} members, each {text}" if count > 1 else text for text, count in trainings.items()
        ],
        "Trained on": data_lines or ["unknown images"],
    }


def print_machine_info(machine: "MachineInfo") -> None:
    def format_versions(versions: dict[str, str]) -> list[str]:
        return [", ".join(f"{name} {version}" for name, version in versions.items()) or "none"]

    _print_fields(
        {
            "System": [machine["system"]],
            "Versions": format_versions(machine["versions"]),
            "PyTorch": [f"built for CUDA {machine['cuda']}" if machine["cuda"] else "built without CUDA"],
            "Optional": format_versions(machine["optional"]),
            "Cores": ["{cores}, of which PyTorch uses {threads}".format_map(machine)],
            "Devices": [
                "{device}: {name}".format_map(device)
                + (f", {device['gigabytes']} GB" if device["gigabytes"] else "")
                for device in machine["devices"]
            ],
            "Default": ["{device} in {precision}".format_map(machine)],
            "Unusable GPU": machine["unused_cards"],
        }
    )


def _print_fields(fields: Mapping[str, Sequence[str]]) -> None:
    width = max(map(len, fields)) + 2
    for title, lines in fields.items():
        for index, line in enumerate(lines):
            print(f"{'' if index else title:{width}}{line}")
