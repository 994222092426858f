"""From a batch of resized images to their masks, with a single device synchronisation."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import batched, product
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.inference.arrays import (
    Array,
    compute_argmax,
    compute_softmax,
    flip_columns,
    get_device_type,
    get_namespace,
    to_float32,
)
from dgseg.inference.base_runner import Runner
from dgseg.inference.batching import InferenceSample
from dgseg.inference.boundaries import compute_upsampled_argmax, is_boundary_argmax_faster
from dgseg.inference.stitching import stitch_tiles
from dgseg.inference.strips import ScoreStrips, fits_one_gpu_strip
from dgseg.inference.tiling import Tiling
from dgseg.inference.transfers import copy_to_device, copy_to_host, to_float_images, to_image_batch
from dgseg.inference.trust import ScoreSubsampler, compute_probabilities, compute_trust
from dgseg.media.images import Pixels
from dgseg.media.sizing import Size
from dgseg.messages import format_option

OutputType = Literal["mask", "trust", "confidence", "probabilities", "logits"]
"""The mask alone; with its trust; with its trust and the confidence or probability map; or, for temporal
smoothing, the coarse logits with their trust.
"""

InferenceOutput = tuple[Pixels, float, Any]
"""The mask, its trust or 0, and the map or None. For "logits", the resized image replaces the mask."""

_MAX_LOGIT_COUNT = 2**26
"""The limit for one frame's coarse logits, which are held in memory at once."""
_MIN_PROBABILITY = 1e-12


class _ForwardPass(NamedTuple):
    logits: ScoreStrips
    input_size: Size
    """The size of the network's input."""


@dataclass(frozen=True)
class InferenceRequest:
    """Calling it returns, for each sample, its output or an error that concerns only that sample."""

    runner: Runner
    tiling: Tiling
    output_type: OutputType

    def __call__(self, samples: list[InferenceSample]) -> list[InferenceOutput | Exception]:
        arrays = self.runner.run(lambda: self._compute_tensors(samples))
        results: list[InferenceOutput | Exception] = []
        outputs = batched(arrays, len(arrays) // len(samples))
        for sample, (mask, trust, *maps) in zip(samples, outputs, strict=True):
            if self.output_type == "logits":
                mask, maps = sample.scaled_images[0], [mask]
            elif sample.nodata is not None:
                mask[sample.nodata] = IGNORE_INDEX
                for probability_map in maps:
                    np.copyto(probability_map, 0, where=sample.nodata)
            results.append(
                (mask, float(trust), maps[0] if maps else None)
                if np.isfinite(trust)
                else DgsegError(
                    "The network's output is not finite. Use ",
                    format_option("precision", "fp32"),
                    ", or check the model's weights.",
                )
            )
        return results

    def _compute_tensors(self, samples: list[InferenceSample]) -> list[Array]:
        """The output tensors of all `samples`, in order. Samples of one size run as one batch."""
        groups, tensors_by_index = defaultdict(list), dict[int, list[Array]]()
        for index, sample in enumerate(samples):
            groups[tuple(image.shape for image in sample.scaled_images)].append(index)
        for indices in groups.values():
            if replayed := self._replay([samples[index] for index in indices]):
                tensors_by_index.update(zip(indices, replayed, strict=True))
                continue
            by_scale = zip(*(samples[index].scaled_images for index in indices), strict=True)
            flips = (False, True) if self.tiling.options.flip else (False,)
            passes = [self._run_pass(images, flipped) for images, flipped in product(by_scale, flips)]
            for index, *sample_passes in zip(indices, *passes, strict=True):
                tensors_by_index[index] = self._postprocess(sample_passes, samples[index])
        return [tensor for index in range(len(samples)) for tensor in tensors_by_index[index]]

    def _replay(self, samples: list[InferenceSample]) -> list[list[Array]] | None:
        """The tensors of samples with one input size, from a CUDA graph. None if they need several passes."""
        runner, input_size = self.runner, samples[0].input_size
        sizes = tuple(sample.original_size for sample in samples)
        if (
            runner.graphs is None
            or any(sample.nodata is not None for sample in samples)  # a graph would keep their trust weights
            or self.tiling.options.flip
            or len(samples[0].scaled_images) > 1
            or self.tiling.compute_tile_grid(input_size).size != input_size
            or not fits_one_gpu_strip(runner.class_count, (input_size, *sizes), runner.device)
        ):
            return None

        def predict(pixels: Array) -> list[list[Array]]:
            logits = runner(to_float_images(pixels)).float().contiguous()
            return [
                self._postprocess([_ForwardPass(ScoreStrips.from_tensor(scores), input_size)], sample)
                for scores, sample in zip(logits, samples, strict=True)
            ]

        pixels = copy_to_device([sample.scaled_images[0] for sample in samples], runner.device)
        results = runner.graphs.run(predict, [pixels], key=(self.output_type, sizes))
        return [[tensor.clone() for tensor in result] for result in results]  # graphs share their memory

    def _run_pass(self, images: Sequence[Pixels], flipped: bool) -> Iterator[_ForwardPass]:
        """Yield the forward pass of each of the h×w×3 `images`, which have one size."""
        runner, size = self.runner, (len(images[0]), images[0].shape[1])
        if (tiles := self.tiling.compute_tile_grid(size)).size == size:
            batch = to_image_batch(images, runner.device)
            logits = runner(flip_columns(batch) if flipped else batch)
            image_scores = (ScoreStrips.from_tensor(to_float32(scores)) for scores in logits)
        else:
            image_scores = (
                stitch_tiles(runner, image[:, ::-1] if flipped else image, tiles) for image in images
            )
        for scores in image_scores:
            yield _ForwardPass(
                scores.with_strips(map(flip_columns, scores.strips)) if flipped else scores,
                size,
            )

    def _postprocess(self, passes: list[_ForwardPass], sample: InferenceSample) -> list[Array]:
        """The arrays of an `InferenceOutput`. Its trust is NaN unless all scores are finite."""
        summed, align_corners = len(passes) > 1, self.runner.align_corners
        subsampler = ScoreSubsampler(
            _sum_probabilities(passes, sample.input_size, align_corners) if summed else passes[0].logits
        )
        arrays, nodata = self._collect_outputs(subsampler.scores, sample, summed)
        cells = subsampler.collect_cells()
        trust = 0 if self.output_type == "mask" else compute_trust(cells, summed, nodata)
        return [arrays[0], subsampler.nan_flag + trust, *arrays[1:]]

    def _collect_outputs(
        self, scores: ScoreStrips, sample: InferenceSample, summed: bool
    ) -> tuple[list[Array], NDArray[np.bool_] | None]:
        """The mask and any map, and the pixels that do not count for the trust."""
        sizes, align_corners = (sample.input_size, sample.original_size), self.runner.align_corners
        if self.output_type == "logits":
            return [_collect_coarse_logits(scores, sample.input_size, align_corners, summed)], sample.nodata
        return upsample_outputs(scores, *sizes, align_corners, self.output_type, summed), sample.nodata


def upsample_outputs(
    scores: ScoreStrips,
    input_size: Size,
    size: Size,
    align_corners: bool,
    output_type: OutputType,
    summed: bool = False,
) -> list[Array]:
    """The mask at `size`, and any map of `output_type`. `scores` are logits or `summed` probabilities."""
    xp, device = get_namespace(scores.device), scores.device
    if (
        output_type in ("mask", "trust")
        and get_device_type(device) == "cpu"
        and scores.size != input_size  # stitched and summed scores may not fit into memory
        and is_boundary_argmax_faster(scores.size, size)
    ):
        (coarse,) = copy_to_host([scores.read_rows(0, scores.size[0])], device)
        return [xp.asarray(compute_upsampled_argmax(coarse, input_size, size, align_corners), device=device)]
    # Preallocated: outputs collected strip by strip would fragment the freed memory between them.
    mask, maps = xp.empty(size, dtype=xp.uint8, device=device), []
    if output_type == "confidence":
        maps = [xp.empty_like(mask)]
    elif output_type == "probabilities":
        maps = [xp.empty((scores.class_count, *size), dtype=xp.float32, device=device)]
    for rows, strip in scores.resize(input_size, size, align_corners).iter_strips():
        mask[rows] = compute_argmax(strip)
        if output_type == "confidence":
            maps[0][rows] = compute_confidence(strip, summed)
        elif output_type == "probabilities":
            maps[0][:, rows] = compute_probabilities(strip, summed)
    return [mask, *maps]


def compute_confidence(scores: Array, summed: bool) -> Array:
    """h×w: the highest probability in classes×h×w `scores`, scaled to 0 to 255 and rounded."""
    return (255 * get_namespace(scores.device).amax(compute_probabilities(scores, summed), 0)).round()


def _collect_coarse_logits(scores: ScoreStrips, input_size: Size, align_corners: bool, summed: bool) -> Array:
    """classes×h×w logits. Scores at `input_size` are halved, since no head resolves single pixels."""
    xp, min_step = get_namespace(scores.device), 2 if scores.size == input_size else 1
    step = max(min_step, math.sqrt(scores.class_count * math.prod(scores.size) / _MAX_LOGIT_COUNT))
    size = math.ceil(scores.size[0] / step), math.ceil(scores.size[1] / step)
    coarse = scores.resize(size, size, align_corners).read_rows(0, size[0])
    return xp.log(coarse + _MIN_PROBABILITY) if summed else coarse


def _sum_probabilities(passes: list[_ForwardPass], size: Size, align_corners: bool) -> ScoreStrips:
    """The sum of the passes' probabilities, at `size`."""
    resized = [
        forward_pass.logits.resize(forward_pass.input_size, size, align_corners).iter_strips()
        for forward_pass in passes
    ]
    strips = (
        reduce(operator.iadd, (compute_softmax(logits) for _, logits in pass_strips))
        for pass_strips in zip(*resized, strict=True)
    )
    return passes[0].logits.with_strips(strips, size)
