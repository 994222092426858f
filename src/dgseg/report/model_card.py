"""A model card for the Hugging Face Hub. It contains no local path and no image."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

import timm

from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResult, get_primary_score
from dgseg.files import read_text
from dgseg.messages import format_dataset_kind
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.config import Provenance
from dgseg.models.ops import count_parameters
from dgseg.models.settings import MIT_SHAPES, PRETRAINED, RANDOM
from dgseg.report.titles import format_interval, list_caveats

_FRONT_MATTER = """---
library_name: dgseg
pipeline_tag: image-segmentation
tags: [semantic-segmentation, domain-generalization]
---
"""
_SIGNATURE = "<!-- Written by dgseg export. Delete this line to keep your changes from being replaced. -->"
_USAGE_EXAMPLE = """```python
import dgseg

model = dgseg.load("OWNER/NAME")  # this repository's name, or its directory
mask = model.predict("photo.jpg")  # H×W indices into model.classes
```"""


def render_model_card(model: ConfiguredModel, results: Sequence[EvalResult]) -> str:
    config, architecture = model.config, model.config.architecture
    tiles = f", in tiles of {config.resize.window}" if config.resize.window else ""
    lines = [
        _FRONT_MATTER + _SIGNATURE,
        "# A semantic segmentation model",
        f"{_escape_markdown(architecture.encoder.name)} with the {architecture.head.kind} head, "
        f"{count_parameters(model.network) / 1e6:.1f} M parameters, saved with dgseg "
        f"{_escape_markdown(config.provenance.dgseg_version)}. "
        f"Its inference resolution is {config.resize.size}{tiles}.",
        _USAGE_EXAMPLE,
        "## Classes",
        "| index | name |\n|---|---|"
        + "".join(f"\n| {index} | {_escape_markdown(name)} |" for index, name in enumerate(config.classes)),
        "## Training data",
        "\n".join(f"- {_escape_markdown(line)}" for line in _describe_training_data(config.provenance)),
        "## Scores",
        *_format_scores(results),
        "## Licence",
        f"{_escape_markdown(_describe_licence(config.provenance))} The terms of the training data and any "
        "teacher apply too.",
    ]
    return "\n\n".join(lines) + "\n"


def is_model_card(path: Path) -> bool:
    with suppress(DgsegError, OSError):
        return _SIGNATURE in read_text(path)
    return False


def _describe_training_data(provenance: Provenance) -> Iterator[str]:
    for source in provenance.sources:
        kind = format_dataset_kind(source.kind)
        yield f"{source.name}: {source.images:,} labelled images ({kind}, split {source.split})"
    if earlier := provenance.earlier_sources:
        yield f"{len(earlier)} more dataset(s), through its initial weights or teacher"
    if outside := provenance.outside_pictures:
        yield f"Additional images: {outside}"
    if not provenance.trainings:
        yield "Unknown: dgseg has no record of this model's training"


def _format_scores(results: Sequence[EvalResult]) -> Iterator[str]:
    if not results:
        yield "No evaluation results are stored."
        return
    rows, notes = [], []
    for result in results:
        name, score = _escape_markdown(PurePath(result["dataset"]).name), get_primary_score(result)
        rows.append(
            f"| {name} | {result['images']} | {_escape_markdown(score.metric_name)} | {score.value:.1f} | "
            f"{format_interval(score.interval)} |"
        )
        notes += [f"On {name}, {_escape_markdown(caveat)}." for caveat in list_caveats(result)]
    yield "\n".join(
        ["| dataset | images | metric | score, % | 95% interval |", "|---|---|---|---|---|", *rows]
    )
    yield from notes


def _describe_licence(provenance: Provenance) -> str:
    """The licence of the pretrained encoder, as far as the recipe determines it."""
    if not provenance.trainings or provenance.unknown_training:
        return "Some of the weights come from training outside dgseg, whose licence applies."
    encoder = provenance.trainings[0].recipe.encoder
    name, weights = encoder.name, encoder.weights
    if weights == RANDOM:
        return "The encoder was initialised randomly."
    if weights != PRETRAINED:
        return f"The encoder was initialised from {weights}, whose licence applies."
    if name in MIT_SHAPES:
        return f"The encoder was initialised from NVIDIA's {name}, whose licence is non-commercial."
    licence = None
    with suppress(RuntimeError):  # a tag that timm does not have
        licence = getattr(timm.get_pretrained_cfg(name), "license", None)
    terms = f"is {licence}" if licence else "applies"
    return f"The encoder was initialised from the pretrained {name}, whose licence {terms}."


def _escape_markdown(text: str) -> str:
    """Escape user-supplied `text`, so that Markdown renders it literally."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", r"\\\g<0>", " ".join(text.split()))
