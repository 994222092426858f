"""The scoring loop: run predictors on a labelled dataset, and accumulate their metrics."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch

from dgseg import processes
from dgseg.data.classes import build_class_lut
from dgseg.data.dataset import LabelledDataset
from dgseg.errors import DgsegError, is_out_of_memory
from dgseg.evaluation.accumulator import MetricAccumulator
from dgseg.evaluation.calibration import CalibrationAccumulator
from dgseg.evaluation.protocols import FULL_IMAGE_REGION, ScoredRegion
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.media.images import Pixels
from dgseg.media.raster import DecodedImage
from dgseg.messages import format_option
from dgseg.progress import Progress
from dgseg.threads import map_with_prefetch


class ScoringCase:
    """A predictor with the accumulators of its metrics on `dataset`.

    `transform` maps an H×W×3 image and its index in `dataset` to the predictor's input.
    """

    def __init__(
        self,
        predictor: Predictor,
        dataset: LabelledDataset,
        transform: Callable[[Pixels, int], Pixels] = lambda image, _: image,
    ) -> None:
        self.predictor, self.transform = predictor, transform
        self.metrics = MetricAccumulator(dataset)
        self.calibration = CalibrationAccumulator(len(dataset.pairs))
        self.image_trust = np.zeros(len(dataset.pairs))
        self.forced_tiling_count = 0
        """The number of images that were tiled although no window is set."""
        self._class_lut = build_class_lut(predictor.classes, dataset.classes, dataset.predicted_as)

    def add(self, index: int, label: Pixels, prediction: Prediction) -> None:
        mask = np.asarray(cv2.LUT(prediction.mask, self._class_lut), np.uint8)
        self.metrics.add(index, label, mask)
        self.image_trust[index] = prediction.trust
        self.forced_tiling_count += self.predictor.tiling.is_tiling_forced((len(label), label.shape[1]))
        if prediction.confidence is not None:
            self.calibration.add(index, label, mask, prediction.confidence, prediction.trust)

    def all_reduce(self) -> None:
        self.metrics.all_reduce()
        self.forced_tiling_count = sum(processes.all_gather_int(self.forced_tiling_count))
        for array in (self.calibration.counts, self.calibration.image_stats, self.image_trust):
            processes.all_reduce_cpu(torch.from_numpy(array))


class _ScoringItem(NamedTuple):
    case: ScoringCase
    image_index: int
    image: DecodedImage
    label: Pixels

    def build_input(self) -> DecodedImage:
        return self.image._replace(rgb=self.case.transform(self.image.rgb, self.image_index))


def run_scoring_loop(
    cases: Sequence[ScoringCase],
    dataset: LabelledDataset,
    progress: Progress,
    title: str,
    region: ScoredRegion = FULL_IMAGE_REGION,
    confidence: bool = False,
) -> None:
    """Fill the accumulators of `cases`. Calibration is accumulated only with `confidence`.

    An image is decoded once, and passes through all cases before the next one. Under torchrun, the ranks
    split the images, and all receive the totals.
    """
    indices = range(processes.get_rank(), len(dataset.pairs), processes.get_world_size())
    predictor = cases[0].predictor

    def read_items(index: int) -> list[_ScoringItem]:
        image, label = region.crop_sample(*dataset.read_decoded(dataset.pairs[index]))
        return [_ScoringItem(case, index, image, label) for case in cases]

    def iter_predictions() -> Iterator[tuple[_ScoringItem, Prediction]]:
        item_lists = map_with_prefetch(read_items, indices, predictor.runner.input_thread_count)
        items = (item for item_list in item_lists for item in item_list)
        if all(case.predictor is predictor for case in cases):
            return predictor.stream(items, _ScoringItem.build_input, confidence)
        return ((item, item.case.predictor.assess(item.build_input(), confidence)) for item in items)

    def accumulate(output: tuple[_ScoringItem, Prediction]) -> None:
        item, prediction = output
        item.case.add(item.image_index, item.label, prediction)

    paths = [dataset.pairs[index].image_path for index in indices for _ in cases]
    with processes.synchronize_errors(), progress.task(title, len(paths)) as advance:
        for _ in map_with_prefetch(accumulate, _translate_oom_errors(iter_predictions(), paths), 1):
            advance("")
    for case in cases:
        case.all_reduce()


def _translate_oom_errors[OutputT](outputs: Iterator[OutputT], paths: Sequence[Path]) -> Iterator[OutputT]:
    """`paths` holds the image file of each of `outputs`."""
    for path in paths:
        try:
            yield next(outputs)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise DgsegError(
                f"{path} does not fit into memory. Use a smaller ",
                format_option("size"),
                ", or set ",
                format_option("window"),
                ".",
            ) from None
