"""Checks on dataset statistics that must pass before training or scoring."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import normalise_class_name
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.public_datasets import PUBLIC_DATASETS
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError, format_list


def check_two_classes(sources: Sequence[DatasetStats]) -> None:
    """Reject `sources` that together contain only one class. One of them may contain only negatives."""
    present_classes = {
        normalise_class_name(name): name
        for stats in sources
        for name, count in zip(stats.dataset.classes, stats.pixel_counts, strict=True)
        if count
    }
    if len(present_classes) == 1:
        hint = _get_public_dataset_hint(sources[0].dataset)
        raise DgsegError(
            f"The labels of {format_list(stats.dataset.name for stats in sources)} contain only the class "
            f"'{format_list(present_classes.values())}', but two classes are needed. ",
            hint or "Check the labels, or pass a dataset with another class in the same command.",
        )


def check_scorable(dataset: LabelledDataset, pixel_counts: NDArray[np.int64], ignored_count: int) -> None:
    """Reject labels that are all ignored, or that look like 0/255 masks. `pixel_counts` are per class."""
    may_be_binary = dataset.reader.label_map.ignores_255_by_default
    if not pixel_counts.any():
        content = "ignored pixels"
    elif may_be_binary and ignored_count and not pixel_counts[1:].any():
        content = f"the class '{dataset.classes[0]}' and ignored pixels"
    else:
        return
    hint = "Check the labels, and 'ignore' in its dataset.toml."
    if may_be_binary:
        hint = (
            "The value 255 means ignored, so save 0/255 masks as 0/1, or list 255 under [classes] in a "
            "dataset.toml. If these pixels are meant to be ignored, set ignore = 255 there."
        )
    raise DgsegError(
        f"The labels of {dataset.name} contain only {content}. {_get_public_dataset_hint(dataset) or hint}"
    )


def _get_public_dataset_hint(dataset: LabelledDataset) -> str:
    if dataset.kind == "synthia":
        return "Saving SYNTHIA's 16-bit labels with 8 bits erases them, so use the original files."
    if dataset.kind in PUBLIC_DATASETS:
        return f"It is read as {dataset.kind}. For a custom dataset, add a classes.txt or a dataset.toml."
    return ""


def check_no_image_overlap(target: DatasetStats, digests_by_source: Mapping[str, set[bytes]]) -> None:
    """Reject an evaluation set that contains a training image, under any file name."""
    for source, digests in digests_by_source.items():
        pairs = zip(target.dataset.pairs, target.pair_stats, strict=True)
        if overlap := [pair.image_path for pair, stats in pairs if stats.image_digest in digests]:
            raise DgsegError(
                f"The evaluation set {target.dataset.name} shares {len(overlap)} image(s) with {source}: "
                f"{format_list(overlap, 3)}. Remove them from one of the two."
            )
