"""Scoring a directory of masks that any tool has predicted."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from dgseg.data.classes import build_class_lut, validate_known_classes
from dgseg.data.dataset import FilePair, LabelledDataset, ignore_nodata
from dgseg.data.discovery.layout import normalise_split_name
from dgseg.data.formats.masks import MaskReader
from dgseg.data.name_matching import SampleNameIndex
from dgseg.data.palettes import PaletteUsage, PaletteValidator
from dgseg.errors import DgsegError, format_list
from dgseg.evaluation.accumulator import MetricAccumulator
from dgseg.evaluation.mask_reading import build_mask_reader, build_reader_from_metadata
from dgseg.evaluation.protocols import FULL_IMAGE_REGION
from dgseg.evaluation.records import EvalResult
from dgseg.inference.settings import MaskEncoding
from dgseg.media.images import Pixels, find_images, read_nodata
from dgseg.messages import format_option
from dgseg.outputs.naming import find_predicted_masks
from dgseg.progress import Progress
from dgseg.threads import get_io_thread_count, map_with_prefetch

_METADATA_ENCODING = "classes named in the files"
_LAST_TOKEN_PATTERN = re.compile(r"[_.-][A-Za-z][A-Za-z0-9]*$")


def score_masks(
    directory: Path,
    dataset: LabelledDataset,
    encoding: MaskEncoding | None,
    classes: Sequence[str] | None,
    progress: Progress,
) -> EvalResult:
    """Without `encoding` and `classes`, a mask holds the classes in its metadata, or else the dataset's."""
    mask_paths = _find_masks(directory, dataset)
    default_reader = (
        dataset.reader
        if encoding == "labels"
        else build_mask_reader(encoding or "indices", classes or dataset.classes)
    )
    if not isinstance(default_reader, MaskReader):
        raise DgsegError(
            f"The labels of {dataset.name} are shapes, not masks. Choose another ",
            format_option("encoding"),
            ".",
        )
    encodings: set[str] = set()

    @cache
    def get_class_lut(names: tuple[str, ...]) -> Pixels:
        if names == dataset.classes:  # [predicted_as] is for a model with other classes
            return build_class_lut(names, names)
        validate_known_classes(
            dataset.classes, names, dataset.name, "the masks' class list", dataset.predicted_as
        )
        return build_class_lut(names, dataset.classes, dataset.predicted_as)

    def read_sample(pair: FilePair) -> tuple[Pixels, Pixels, PaletteUsage, PaletteUsage]:
        metadata_reader = None if encoding or classes else build_reader_from_metadata(mask_paths[pair])
        encodings.add(_METADATA_ENCODING if metadata_reader else default_reader.label_map.title)
        reader = metadata_reader or default_reader
        label, label_palette = dataset.read_label_with_palette(pair)
        mask, mask_palette = reader.read_file_with_palette(mask_paths[pair])
        if (nodata := read_nodata(pair.image_path)) is not None and nodata.shape == label.shape:
            label = ignore_nodata(label, nodata)
        if mask.shape != label.shape:
            raise DgsegError(
                f"{mask_paths[pair]} is {mask.shape[1]}×{mask.shape[0]}, but its label {pair.label_path} is "
                f"{label.shape[1]}×{label.shape[0]}. Save the masks at the size of their images."
            )
        return (
            label,
            get_class_lut(reader.label_map.classes)[mask],
            label_palette,
            PaletteUsage() if metadata_reader else mask_palette,
        )

    accumulator = MetricAccumulator(dataset)
    label_palettes, mask_palettes = PaletteValidator(), PaletteValidator()
    with progress.task(f"Scoring {directory} on {dataset.name}", len(mask_paths)) as advance:
        samples = map_with_prefetch(read_sample, dataset.pairs, get_io_thread_count())
        for index, (label, mask, label_palette, mask_palette) in enumerate(samples):
            pair = dataset.pairs[index]
            label_palettes.add(pair.label_path, label_palette)
            mask_palettes.add(mask_paths[pair], mask_palette)
            accumulator.add(index, label, mask)
            advance("")
    if dataset.skipped:
        progress.warn(f"{dataset.name}: Skipped {format_list(dataset.skipped, 3)}.")
    predicted_counts = accumulator.sum_confusions().counts.sum(0)
    if (
        not encoding
        and _METADATA_ENCODING not in encodings
        and np.flatnonzero(predicted_counts).tolist() == [0, len(dataset.classes)]
    ):
        raise DgsegError(
            f"The masks in {directory} hold only 0 and 255, which is not a class index. Pass ",
            format_option("encoding", "labels"),
            " if they are 0/255 masks like the labels, or ",
            format_option("encoding", "indices"),
            " to count 255 as a miss.",
        )
    protocol = {
        "name": "masks",
        "resize": None,  # only the tool that predicted the masks knows these two
        "precision": None,
        "encoding": " and ".join(sorted(encodings)),
        "scored_at": FULL_IMAGE_REGION.title,
    }
    return accumulator.build_result(str(directory), protocol)


def _find_masks(directory: Path, dataset: LabelledDataset) -> dict[FilePair, Path]:
    """The mask of each pair. Its name is the sample's plus a common suffix, such as `_leftImg8bit_pred`.

    The summary of `dgseg predict` takes precedence, since it numbers the masks of images with equal names.
    """
    summarised = find_predicted_masks(directory, (pair.image_path for pair in dataset.pairs))
    if all(pair.image_path in summarised for pair in dataset.pairs):
        return {pair: summarised[pair.image_path] for pair in dataset.pairs}
    masks_by_suffix = _group_masks_by_suffix(directory, dataset)
    ranked = sorted(masks_by_suffix.items(), key=lambda item: (-len(item[1]), item[0])) or [("", {})]
    suffix, masks = ranked[0]
    if missing := [f"{pair.name}{suffix}.png" for pair in dataset.pairs if pair not in masks]:
        raise DgsegError(
            f"{directory} has no mask for {len(missing)} image(s) of {dataset.name}. "
            f"Add {format_list(missing)}."
        )
    is_tied = suffix and len(ranked) > 1 and len(ranked[1][1]) == len(masks)
    for pair, paths in masks.items():
        candidates = paths + ranked[1][1][pair] if is_tied else paths
        if len(candidates) > 1:
            raise DgsegError(f"Both {candidates[0]} and {candidates[1]} match one image. Remove one of them.")
    return {pair: summarised.get(pair.image_path, paths[0]) for pair, paths in masks.items()}


def _group_masks_by_suffix(
    directory: Path, dataset: LabelledDataset
) -> dict[str, dict[FilePair, list[Path]]]:
    """The files in `directory` that match a pair, grouped by the text after the sample's name."""
    name_index = SampleNameIndex((pair.name, pair.image_file) for pair in dataset.pairs)
    paths = find_images(directory)
    masks_by_suffix: defaultdict[str, dict[FilePair, list[Path]]] = defaultdict(dict)
    for path in [path for path in paths if path.suffix.lower() not in (".jpg", ".jpeg")] or paths:
        relative_path = path.relative_to(directory)
        name = stem = relative_path.with_suffix("").as_posix()
        while (index := name_index.find(name, directory)) is None and _LAST_TOKEN_PATTERN.search(name):
            name = _LAST_TOKEN_PATTERN.sub("", name)
        if index is not None and not _is_in_other_split(relative_path, dataset.pairs[index], dataset.root):
            masks_by_suffix[stem.removeprefix(name)].setdefault(dataset.pairs[index], []).append(path)
    return masks_by_suffix


def _is_in_other_split(mask: Path, pair: FilePair, root: Path) -> bool:
    """Whether the mask is in a directory such as train/, and the image in one such as val/."""
    mask_splits, image_splits = (
        set(map(normalise_split_name, path.parent.parts)) & {"train", "val", "test"}
        for path in (mask, Path(os.path.relpath(pair.image_path, root)))
    )
    return bool(mask_splits and image_splits and not mask_splits & image_splits)
