"""Identifying pre-labels of `dgseg pick` that have not been edited."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dgseg.data.classes import normalise_class_name
from dgseg.data.dataset import FilePair, LabelledDataset
from dgseg.data.stats_cache import PairStats

PICKED_FILENAME = "picked.csv"
COCO_MASK_IDS = "annotations/prelabel_masks.txt"
"""Lists the id of every run-length mask that `pick` wrote, since CVAT drops custom attributes."""
CVAT_UPLOAD = "upload"
CVAT_LABELMAP_MARKER = "# Written by dgseg pick"
"""A line of labelmap.txt. It is absent once an export has replaced that file."""
CVAT_COLOURS_KEY = "dgseg pre-label colours"
"""The PNG text chunk with the class colours of that mask. An export may change those of labelmap.txt."""


def compute_prelabel_id(image_digest: bytes, pixel_counts: Iterable[int], classes: Sequence[str]) -> str:
    """Hash an image and its per-class areas. Saving the label again, in any format, keeps the id."""
    areas = sorted(
        (normalise_class_name(name), int(count))
        for name, count in zip(classes, pixel_counts, strict=True)
        if count
    )
    return "model-" + hashlib.sha256(image_digest + ascii(areas).encode()).hexdigest()[:16]


def read_prelabel_ids(root: Path) -> set[str]:
    """Return the ids in picked.csv, whichever delimiter and column order a spreadsheet has saved."""
    with suppress(OSError):
        return set(
            map(bytes.decode, re.findall(rb"model-[0-9a-f]{16}", (root / PICKED_FILENAME).read_bytes()))
        )
    return set()


def is_pick_directory(root: Path) -> bool:
    return (root / PICKED_FILENAME).is_file()


def find_unchanged_prelabels(dataset: LabelledDataset, pair_stats: Sequence[PairStats]) -> list[str]:
    """Return the names of the pairs whose label is an unedited pre-label."""
    if not is_pick_directory(dataset.root):
        return []
    ids, table = read_prelabel_ids(dataset.root), (dataset.root / PICKED_FILENAME).read_bytes()
    return [
        pair.name
        for pair, stats in zip(dataset.pairs, pair_stats, strict=True)
        if compute_prelabel_id(stats.image_digest, stats.pixel_counts, dataset.classes) in ids
        or (
            pair.image_path.name.encode(errors="replace") not in table
            and _is_unrecorded_prelabel(pair, dataset)
        )
    ]


def _is_unrecorded_prelabel(pair: FilePair, dataset: LabelledDataset) -> bool:
    """Releases up to 0.8.0 wrote labels before their rows, so a killed `pick` left labels without an id."""
    if dataset.kind == "voc":  # CVAT exports an instance mask with each class mask
        return not (dataset.root / "SegmentationObject" / pair.label_path.name).exists()
    with pair.label_path.open("rb") as label_file:  # LabelMe rewrites the version and adds indentation
        return label_file.read(64).startswith(b'{"version": "5.0.0", "flags": {}, "shapes": [')
