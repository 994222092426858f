"""`dgseg pick`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dgseg.api.load import load
from dgseg.api.model_reference import ModelLike, ModelReference
from dgseg.data.discovery.loading import open_datasets
from dgseg.data.stats import compute_dataset_stats, iter_stats_by_range
from dgseg.data.unlabelled import find_unlabelled_inputs
from dgseg.errors import DgsegError
from dgseg.files import PathLike, PathOrPaths, expand_path, to_path_strings
from dgseg.inference.input_ranges import assign_value_ranges
from dgseg.labelling.candidates import PickCandidate, assess_candidates
from dgseg.labelling.directory import PickDirectory, PickedFrame
from dgseg.labelling.selection import select_candidates
from dgseg.labelling.settings import DEFAULT_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT, LabelFormat
from dgseg.media.frames import iter_frames
from dgseg.media.inputs import InputFile
from dgseg.messages import format_option
from dgseg.outputs.naming import build_display_names
from dgseg.outputs.provenance import build_origin_row
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.signals import defer_signals
from dgseg.training.trainer import DatasetsLike


def pick(
    model: ModelLike,
    pictures: PathOrPaths,
    out: PathLike,
    *,
    count: int,
    format: LabelFormat | None = None,
    skip: DatasetsLike = (),
    candidates: int = DEFAULT_CANDIDATE_COUNT,
    bit_depth: int | None = None,
    value_range: tuple[int, int] | None = None,
    device: str = "auto",
    precision: str = "auto",
    progress: Progress = DEFAULT_PROGRESS,
) -> list[PickedFrame]:
    """Select uncertain and diverse frames, and write them with the model's masks as pre-labels.

    Frames that are already in `out`, or in the model's labelled training data, are excluded.

    Args:
        model, bit_depth, value_range, device, precision, progress: see `dgseg.predict`.
        pictures: images, videos and directories of them.
        out: a new directory, or that of an earlier round. It is a valid dataset before and after correction.
        count: the number of frames to select.
        format: "labelme", "cvat" or "coco". The default is the format of `out`, or else "labelme".
        skip: datasets whose images are excluded from selection, such as a test set.
        candidates: the maximum number of frames to run the model on, sampled evenly from all inputs.

    Returns:
        The rows added to `picked.csv`, with `file`, `trust` and `picture`.
    """
    if not 1 <= count <= candidates <= MAX_CANDIDATE_COUNT:
        raise DgsegError(
            "Expected 1 <= ",
            format_option("count"),
            " <= ",
            format_option("candidates"),
            f" <= {MAX_CANDIDATE_COUNT}, got {count} and {candidates}.",
        )
    root = expand_path(out)
    inputs = find_unlabelled_inputs(list(map(expand_path, to_path_strings(pictures))), progress)
    inputs = [input_file for input_file in inputs if not input_file.real_path.is_relative_to(root.resolve())]
    predictor = load(model, device, precision, bit_depth=bit_depth, value_range=value_range)
    paths = ModelReference(model).paths
    directory = PickDirectory(root, format, predictor, build_origin_row(predictor, paths).model)
    assign_value_ranges(inputs, predictor, progress)
    skipped_digests, value_ranges = set(), {input_file.value_range for input_file in inputs}
    for dataset in open_datasets(skip):
        for stats in iter_stats_by_range(compute_dataset_stats(dataset, progress), value_ranges, progress):
            skipped_digests |= stats.image_digests
    assessed = assess_candidates(
        predictor, inputs, candidates, directory.list_images(), skipped_digests, progress
    )
    selection = _select_frames(assessed, count, root, progress)

    titles = build_display_names(inputs)
    with (
        directory.open_round() as pick_round,
        progress.task("Writing pre-labels", sum(map(len, selection.values()))) as advance,
    ):
        for input_file, frame_indices in selection.items():
            for frame in iter_frames([input_file], frame_indices.__contains__):
                prediction = predictor.assess(frame.decoded)
                with defer_signals():  # an interrupt must not leave a partially written frame
                    pick_round.add(
                        input_file, frame.frame_index, titles[input_file], frame.decoded, prediction
                    )
                advance("")
    return pick_round.rows


def _select_frames(
    candidates: Sequence[PickCandidate], count: int, root: Path, progress: Progress
) -> dict[InputFile, set[int]]:
    """Return the indices of the selected frames per input file."""
    if not (unlabelled := [candidate for candidate in candidates if not candidate.is_labelled]):
        raise DgsegError(
            f"All of these frames are already in {root}, in ",
            format_option("skip"),
            ", or among the model's labelled images. Pass other images.",
        )
    if len(unlabelled) < count:
        progress.warn(f"Only {len(unlabelled)} distinct frame(s) are not labelled yet, so all are selected.")
    descriptors = np.stack([candidate.descriptor for candidate in candidates])
    is_labelled = np.array([candidate.is_labelled for candidate in candidates])
    trust = np.array([candidate.trust for candidate in unlabelled], np.float32)
    selection = defaultdict(set)
    for index in select_candidates(descriptors[~is_labelled], trust, descriptors[is_labelled], count):
        selection[unlabelled[index].input_file].add(unlabelled[index].frame_index or 0)
    return selection
