"""Computing the trust and the descriptor of evenly spaced frames, as candidates for labelling."""

from collections.abc import Iterator, Sequence, Set
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from dgseg.data.digests import hash_pixels
from dgseg.inference.predictor import Predictor
from dgseg.labelling.selection import FloatArray, compute_descriptor
from dgseg.media.frames import InputFrame, count_frames, iter_frames, subsample_frame_indices
from dgseg.media.inputs import InputFile
from dgseg.modelfile.leakage import build_labelled_predicate
from dgseg.progress import Progress

_GOLDEN_RATIO_CONJUGATE = 0.618034


class PickCandidate(NamedTuple):
    input_file: InputFile
    frame_index: int | None
    trust: float
    descriptor: FloatArray
    is_labelled: bool
    """A labelled frame is never selected, and lowers the priority of similar frames."""


def assess_candidates(
    predictor: Predictor,
    inputs: Sequence[InputFile],
    max_count: int,
    picked_paths: Sequence[Path],
    skipped_digests: Set[bytes],
    progress: Progress,
) -> list[PickCandidate]:
    """Assess the images of earlier rounds and up to `max_count` frames of `inputs`, without duplicates.

    The number of `picked_paths` shifts the subsampling, so that later rounds reach other frames.
    """
    picked_files = [InputFile(path, Path(path.name), path.parent) for path in picked_paths]
    phase = len(picked_files) * _GOLDEN_RATIO_CONJUGATE % 1
    index_sets = [frozenset([0])] * len(picked_files)
    index_sets += subsample_frame_indices(list(map(count_frames, inputs)), max_count, phase)
    is_trained_on = build_labelled_predicate(predictor.provenance)

    def iter_distinct_frames() -> Iterator[tuple[InputFile, InputFrame, bool]]:
        digests = set()
        for input_file, indices in zip([*picked_files, *inputs], index_sets, strict=True):
            with closing(iter_frames([input_file] if indices else [], indices.__contains__)) as frames:
                for frame in frames:
                    advance("")
                    if (digest := hash_pixels(frame.image)) not in digests:
                        digests.add(digest)
                        is_excluded = input_file in picked_files or digest in skipped_digests
                        yield input_file, frame, is_excluded or is_trained_on(digest)

    candidates = []
    with progress.task(f"Ranking frames on {predictor.runner}", sum(map(len, index_sets))) as advance:
        results = predictor.stream(iter_distinct_frames(), lambda item: item[1].decoded)
        for (input_file, frame, is_labelled), (mask, trust, _) in results:
            descriptor = compute_descriptor(frame.image, mask, len(predictor.classes))
            candidates.append(PickCandidate(input_file, frame.frame_index, trust, descriptor, is_labelled))
    return candidates
