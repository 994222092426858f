"""`[holdout]`: sampling a validation split that keeps adjacent video frames in the same split."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise
from statistics import median

from dgseg.data.discovery.layout import SampleEntry, find_split_name
from dgseg.data.discovery.settings import HoldoutSettings
from dgseg.data.discovery.splits import sample_names, sort_by_hash
from dgseg.errors import DgsegError

_MIN_FRAME_GAP = 30
"""Frames this many sampling intervals apart count as independent. That is at least a second of video."""
_LONG_SEQUENCE_LENGTH = 200
"""A longer sequence is cut if holding all of it out would exceed three times the target size."""
_TOOL_AFFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)|(_[a-zA-Z]{3,4})?\.rf\.\w+$")
"""Label Studio's random prefix, and Roboflow's random suffix."""

_FrameSequence = list[list[str]]
"""The sample names of every frame, in order. A frame may have several cameras or augmented copies."""


def select_holdout_split(
    settings: HoldoutSettings, split: str, entries: list[SampleEntry]
) -> list[SampleEntry]:
    """Return the entries of `split`, "train" or "val". Unpaired files stay in both, to be reported."""
    names = [entry.name for entry in entries if entry.images and entry.labels]
    split_names = _split_by_sequence if settings.by == "sequence" else _split_by_unit
    train, val = split_names(names, settings)
    if not (train and val):
        unit = "directories" if settings.by == "folder" else "frames"
        raise DgsegError(f"[holdout] needs two or more labelled {unit}. Add some, or remove that table.")
    selected = val if split == "val" else train
    return [entry for entry in entries if entry.name in selected or not (entry.images and entry.labels)]


def _compute_holdout_count(fraction: float, total: int) -> int:
    return min(max(round(fraction * total), 1), total - 1)


def _split_by_unit(names: list[str], settings: HoldoutSettings) -> tuple[set[str], set[str]]:
    """Return the training and validation names, sampled by directory or by image."""
    units = {name: name.rpartition("/")[0] if settings.by == "folder" else name for name in names}
    unit_count = _compute_holdout_count(settings.share, len(set(units.values())))
    val_units = sample_names(units.values(), unit_count, settings.seed)
    val = {name for name, unit in units.items() if unit in val_units}
    return set(names) - val, val


def _split_by_sequence(names: list[str], settings: HoldoutSettings) -> tuple[set[str], set[str]]:
    """Hold out complete sequences, as close to the target size as possible. Cut one only if far too long."""
    sequences = {frames[0][0]: frames for frames in _group_into_sequences(names)}
    samples = {key: _collect_sample_names(frames) for key, frames in sequences.items()}
    target_count, remaining_keys = _compute_holdout_count(settings.share, len(names)), []
    val: set[str] = set()
    excluded: set[str] = set()
    for key in sort_by_hash(sequences, settings.seed):
        if len(val) + len(samples[key]) / 2 < target_count and len(val) + len(samples[key]) < len(names):
            val |= samples[key]
        else:
            remaining_keys.append(key)
    if len(val) < target_count / 2:
        shortest = min(remaining_keys, key=lambda key: len(samples[key]))
        if len(samples[shortest]) <= min(len(names) / 2, max(3 * target_count, _LONG_SEQUENCE_LENGTH)):
            val |= samples[shortest]
        else:
            fraction = (target_count - len(val)) / len(samples[shortest])
            block, excluded = _cut_frame_block(sequences[shortest], fraction, settings.seed)
            val |= block
    return set(names) - val - excluded, val


def _cut_frame_block(frames: _FrameSequence, fraction: float, seed: int) -> tuple[set[str], set[str]]:
    """Return a contiguous block of samples, and that block with the margins that training must exclude."""
    total = len(frames)
    count = _compute_holdout_count(fraction, total)
    margin = min(_MIN_FRAME_GAP, math.ceil(total / 20), total - count - 1)
    start = 0
    if count + 2 * margin < total:
        start = int(sort_by_hash(map(str, range(total - count + 1)), seed)[0])
    block = frames[start : start + count]
    padded_block = frames[max(start - margin, 0) : start + count + margin]
    return _collect_sample_names(block), _collect_sample_names(padded_block)


def _collect_sample_names(frames: _FrameSequence) -> set[str]:
    return {name for frame in frames for name in frame}


def _group_into_sequences(names: Collection[str]) -> list[_FrameSequence]:
    """Group the names that are equal up to their frame number, and cut the groups at gaps in that number.

    The frame number is the numeric field with the most distinct values.
    """
    names_by_pattern = defaultdict(list)
    for name in names:
        directory, _, stem = name.rpartition("/")
        parts = re.split(r"(\d+)", _TOOL_AFFIX_PATTERN.sub("", stem))  # numbers are at odd indices
        # One video may be spread over several split directories.
        directory = "/".join(part for part in directory.split("/") if not find_split_name(part))
        names_by_pattern[directory, *parts[::2]].append((name, parts))
    frames_by_prefix: defaultdict[tuple[str, ...], dict[int, list[str]]] = defaultdict(dict)
    for (directory, *_), members in names_by_pattern.items():
        fields = reversed(range(1, len(members[0][1]), 2))
        field = max(fields, key=lambda index: len({parts[index] for _, parts in members}), default=None)
        for name, parts in members:
            frame_number = int(parts[field]) if field else 0
            frames_by_prefix[directory, *parts[:field]].setdefault(frame_number, []).append(name)
    sequences: list[_FrameSequence] = []
    for frames in frames_by_prefix.values():
        numbers = sorted(frames)
        gaps = [after - before for before, after in pairwise(numbers)]
        max_gap = _MIN_FRAME_GAP * median(gaps or [1])
        for number, gap in zip(numbers, [math.inf, *gaps], strict=True):
            if gap > max_gap:
                sequences.append([])
            sequences[-1].append(frames[number])
    return sequences
