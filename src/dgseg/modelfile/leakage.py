"""Detection of training overlap. A model stores a 6-byte digest of each training image, and no pixels."""

import base64
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dgseg.data.dataset import LabelledDataset
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError, format_list
from dgseg.messages import format_command
from dgseg.modelfile.config import Provenance

_DIGEST_PREFIX_BYTES = 6


class OverlappingFiles(NamedTuple):
    """The files of a dataset that a model was trained on."""

    labelled: list[str]
    unlabelled: list[str]


def merge_provenance(
    provenance: Provenance,
    earlier: Sequence[Provenance],
    labelled: Iterable[bytes] = (),
    unlabelled: Iterable[bytes] = (),
) -> Provenance:
    """Return `provenance` with the training data of the `earlier` models and these image digests added."""

    def join_unique(texts: Iterable[str | None]) -> str | None:
        return ", ".join(dict.fromkeys(filter(None, texts))) or None

    provenances = [provenance, *earlier]
    fingerprints = set[str]().union(*(item.source_fingerprints for item in provenances))
    changes = {
        "labelled_digests": _pack_digests(labelled, *(item.labelled_digests for item in provenances)),
        "unlabelled_digests": _pack_digests(unlabelled, *(item.unlabelled_digests for item in provenances)),
        "earlier_sources": tuple(
            sorted(fingerprints - {source.fingerprint for source in provenance.sources})
        ),
        "reference_pictures": join_unique(item.reference_pictures for item in provenances),
        "target": tuple(dict.fromkeys(data for item in provenances for data in item.target)),
        "unknown_training": join_unique(item.unknown_training for item in provenances),
    }
    return provenance.model_copy(update=changes)


def _pack_digests(digests: Iterable[bytes], *packed: str) -> str:
    """Return the base64 encoding of the sorted union of the prefixes of `digests` and of `packed`."""
    prefixes = {digest[:_DIGEST_PREFIX_BYTES] for digest in digests}.union(*map(_unpack_digests, packed))
    return base64.b64encode(b"".join(sorted(prefixes))).decode()


def _unpack_digests(packed: str) -> set[bytes]:
    data = base64.b64decode(packed)
    return {data[start : start + _DIGEST_PREFIX_BYTES] for start in range(0, len(data), _DIGEST_PREFIX_BYTES)}


def build_labelled_predicate(provenance: Provenance) -> Callable[[bytes], bool]:
    """Return a function that tests whether an image digest is among the labelled training images."""
    prefixes = _unpack_digests(provenance.labelled_digests)
    return lambda digest: digest[:_DIGEST_PREFIX_BYTES] in prefixes


def find_training_overlap(provenance: Provenance, stats: DatasetStats) -> OverlappingFiles:
    """Find the training images in a dataset. Without digests, only an identical source is detected."""
    files = [pair.image_file for pair in stats.dataset.pairs]
    if stats.fingerprint in provenance.source_fingerprints:
        return OverlappingFiles(files, [])

    def find_files(packed: str) -> list[str]:
        prefixes = _unpack_digests(packed)
        pairs = zip(files, stats.pair_stats, strict=True)
        return [
            file for file, pair_stats in pairs if pair_stats.image_digest[:_DIGEST_PREFIX_BYTES] in prefixes
        ]

    return OverlappingFiles(
        find_files(provenance.labelled_digests), find_files(provenance.unlabelled_digests)
    )


def check_no_data_leakage(provenance: Provenance, target: DatasetStats, model: str) -> None:
    """Raise if the model named `model` was trained on any image of the evaluation set `target`."""
    overlap = find_training_overlap(provenance, target)
    if files := list(dict.fromkeys(overlap.labelled + overlap.unlabelled)):
        raise DgsegError(
            f"{model} was trained on {len(files)} image(s) of {target.dataset.name}: "
            f"{format_list(files, 3)}. Pass held-out images, or use ",
            format_command("eval"),
            ", which marks such a score.",
        )


def find_unknown_training(provenance: Provenance, dataset: LabelledDataset) -> str | None:
    """Describe any training that may have included `dataset` but that digests cannot detect.

    A model file without digests may have been trained on an overlapping split of the same directory.
    """
    if provenance.unknown_training or provenance.labelled_digests:
        return provenance.unknown_training
    for source in provenance.sources:
        if source.name != dataset.root.resolve().name or not (
            source.split == "all" or "holdout" in source.split
        ):
            continue
        # The fingerprint detects an identical split.
        is_identical = (source.split, source.images) == (dataset.split, len(dataset.pairs))
        is_complement = source.split.replace("train", "val", 1) == dataset.split != source.split
        if not is_identical and not is_complement:
            return f"training on a directory {source.name}, split {source.split}"
    return None
