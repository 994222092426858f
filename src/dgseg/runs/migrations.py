"""Migrating the files of an older run directory when they are read."""

import re
from collections.abc import Sequence
from typing import Any

from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.splits import ALL_SPLITS
from dgseg.evaluation.records import EvalResult
from dgseg.media.value_range import FULL_RANGE
from dgseg.modelfile.records import SourceRecord

_IMAGE_HOLDOUT_PATTERN = re.compile(r"\(holdout .*by image\)")
"""The stored suffix of a split name whose `[holdout]` had `by = "image"`. Only the name records that."""


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Migrate `run.json`. A run without measured `gap_classes` closed the gaps of all listed classes."""
    augment = record["recipe"].get("augment", {})
    for source in record["sources"]:
        source.setdefault("gap_classes", augment.get("gap_classes", []) if augment.get("close_gaps") else [])
    return record


def migrate_result(stored: EvalResult) -> EvalResult:
    """Migrate an entry of `results.json`. A missing protocol key had only one possible value."""
    defaults: dict[str, Any] = {
        "name": "model",
        "window": None,
        "stride": None,
        "flip": False,
        "scales": [1.0],
        "runtime": "pytorch",
        "kind": "folder",
        "split": "all",
        "label_mapping": "class indices",
        "classes": [name for name, iou in stored["iou"].items() if iou is not None],
    }
    return stored | {"protocol": stored["protocol"] | defaults | stored["protocol"]}


def suggest_source_settings(records: Sequence[SourceRecord], sources: Sequence[LabelledDataset]) -> str:
    """Return the settings that read `sources` as `records` did, if a default has changed since, or ""."""
    for record, dataset in zip(records, sources, strict=False):
        if record.split != dataset.split and _IMAGE_HOLDOUT_PATTERN.search(record.split):
            return 'set by = "image" under [holdout], and among = "all" if it has splits'
        if record.split != dataset.split and record.split == ALL_SPLITS:
            return f"pass {dataset.root}@all"
        if dataset.value_range not in (None, FULL_RANGE) and "bit_depth" not in record.model_fields_set:
            return f"set bit_depth = 16 in a dataset.toml in {dataset.root}"
    return ""
