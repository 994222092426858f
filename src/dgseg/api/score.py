"""`dgseg score`."""

import os
from typing import get_args

from dgseg.data.classes import read_class_names
from dgseg.data.discovery.loading import DataLike, open_dataset
from dgseg.data.prelabels import is_pick_directory
from dgseg.data.stats import compute_dataset_stats
from dgseg.errors import DgsegError, validate_choice
from dgseg.evaluation.mask_scoring import score_masks
from dgseg.evaluation.records import EvalResults
from dgseg.files import PathLike, expand_path
from dgseg.inference.settings import MaskEncoding
from dgseg.messages import format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress


def score(
    masks: PathLike,
    data: DataLike,
    *,
    encoding: MaskEncoding | None = None,
    classes: PathLike | None = None,
    progress: Progress = DEFAULT_PROGRESS,
) -> EvalResults:
    """Evaluate precomputed masks against a labelled dataset.

    Args:
        masks: a directory with one predicted mask per image.
        data: the labelled dataset, as a path or a `SegDataset`.
        encoding: the encoding of the mask values: "indices", "cityscapes", "colours" or "labels".
        classes: a file with the masks' class names, if their order differs from the dataset's.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    if encoding is not None:
        validate_choice("encoding", encoding, get_args(MaskEncoding))
    if encoding in ("cityscapes", "labels") and classes:
        raise DgsegError(
            format_option("encoding", encoding), " has its own classes. Omit ", format_option("classes"), "."
        )
    directory = expand_path(masks)
    if not directory.is_dir():
        raise DgsegError(f"{directory} is not an existing directory. Pass the directory with the masks.")
    if (directory / "masks").is_dir() and (directory / "overlays").is_dir():  # the output of `predict`
        directory /= "masks"
    names = read_class_names(expand_path(classes)) if classes else None
    dataset = open_dataset(data)
    result = score_masks(directory, dataset, encoding, names, progress)
    if is_pick_directory(dataset.root) and (
        unchanged := compute_dataset_stats(dataset, progress).unchanged_prelabels
    ):
        result["unchanged_prelabels"] = len(unchanged)
    result["model"] = os.fspath(masks)
    return {"results": [result]}
