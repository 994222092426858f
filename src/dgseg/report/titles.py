"""Text that the terminal and the report have in common: short names, and descriptions of a score."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import PurePath
from typing import Any

from dgseg.errors import format_list
from dgseg.evaluation.records import EvalResult, ScoreDifference
from dgseg.messages import format_dataset_kind


def shorten_paths(paths: Sequence[str], same_depth: bool = False) -> list[str]:
    """The shortest suffix of each path that is unique. With `same_depth`, all have the longest one's depth.

    Equal paths are numbered.
    """
    all_parts = [PurePath(path).parts or (path,) for path in paths]
    depths = [
        next(n for n in count(1) if all(other == parts or other[-n:] != parts[-n:] for other in all_parts))
        for parts in all_parts
    ]
    names, name_counts = [], Counter[str]()
    for parts, depth in zip(all_parts, depths, strict=True):
        name = PurePath(*parts[-(max(depths) if same_depth else depth) :]).as_posix()
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} ({name_counts[name]})")
    return names


def describe_scored_data(result: EvalResult) -> str:
    protocol, skipped = result["protocol"], result["skipped"]
    properties = [
        format_dataset_kind(protocol["kind"]),
        protocol.get("edition"),
        f"split {protocol['split']}",
        protocol["label_mapping"],
    ]
    text = f"{result['images']} images ({', '.join(filter(None, properties))})"
    if too_large := result.get("too_large"):
        text += f", {too_large} of them tiled because of their size"
    return f"{text}, excluding {format_list(skipped, 3)}" if skipped else text


def list_caveats(result: Mapping[str, Any]) -> list[str]:
    """The reasons why a score may not measure generalization."""
    caveats = [
        f"the model was trained on {count} of this dataset's images, {label_use}"
        for key, label_use in (("labelled", "with their labels"), ("unlabelled", "without labels"))
        if (count := result.get("training_overlap", {}).get(key))
    ]
    if target := result.get("target_data"):
        caveats.append(
            f"the model was trained on {format_list(target)}, "
            "so this score does not measure generalization to their domain"
        )
    if result.get("rejected"):
        caveats.append("this dataset was used for model selection, which rejected the model as worse")
    elif result.get("used_for_selection"):
        caveats.append("this dataset was used for model selection, so the score may be optimistic")
    if count := result.get("unchanged_prelabels"):
        caveats.append(f"{count} of this dataset's labels are unedited pre-labels from a model")
    if unknown := result.get("unknown_training"):
        caveats.append(f"the weights include {unknown}, which may have used these images")
    return caveats


def format_interval(interval: Sequence[float] | None, format_spec: str = ".1f") -> str:
    return f"{interval[0]:{format_spec}} to {interval[1]:{format_spec}}" if interval else ""


def format_difference(against: ScoreDifference) -> str:
    text = "{difference:+.1f} {measure} against {model} ({score:.1f})".format_map(against)
    if not (interval := against["interval"]):
        return f"{text}; too few images for an interval"
    caveat = ", which is not significant" if interval[0] <= 0 <= interval[1] else ""
    return f"{text}; 95% interval {format_interval(interval, '+.1f')}{caveat}"


def describe_protocol(protocol: dict[str, Any]) -> str:
    if "encoding" in protocol:
        return f"masks read as {protocol['encoding']}"
    parts = [
        f"protocol {protocol['name']}",
        f"size {protocol['resize']}",
        protocol["window"] and f"window {protocol['window']}, stride {protocol['stride']}",
        protocol["flip"] and "flip",
        protocol["scales"] != [1] and f"scales {protocol['scales']}",
        protocol["precision"],
        protocol["runtime"] != "pytorch" and protocol["runtime"],
    ]
    return ", ".join(filter(None, parts))


def format_similar_augmentations(augmentations: Sequence[str] | None) -> str:
    """The training augmentations that resemble a corruption. None stands for unknown training."""
    return "unknown" if augmentations is None else ", ".join(augmentations) or "none"
