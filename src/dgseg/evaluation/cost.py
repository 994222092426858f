"""The FLOP count and latency of a model."""

import time
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from dgseg.inference.predictor import Predictor
from dgseg.inference.transfers import to_image_batch
from dgseg.media.images import Pixels

_MIN_TIMED_RUN_COUNT, _MIN_TIMED_SECONDS = 5, 0.1


def _count_attention_flops(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object
) -> int:
    """PyTorch's counter knows its GPU kernels for attention, but not the CPU's."""
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


@torch.no_grad()
def count_flops(predictor: Predictor, image: Pixels) -> int:
    """The FLOPs of the unfolded network's matrix products and convolutions. A multiply-add counts as two."""
    cpu_formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
    network, (resized, windows) = predictor.copy_eval_network(), predictor.split_into_tiles(image)
    with FlopCounterMode(display=False, custom_mapping=cpu_formulas) as counter:
        network(to_image_batch([resized[windows[0]]], predictor.hardware.device))
    return len(windows) * counter.get_total_flops()


def measure_latency(predictor: Predictor, image: Pixels) -> float:
    """The median seconds from an array to its mask, after one warm-up run."""
    seconds: list[float] = []
    while len(seconds) <= _MIN_TIMED_RUN_COUNT or sum(seconds[1:]) < _MIN_TIMED_SECONDS:
        start_time = time.perf_counter()
        predictor.predict(image)
        seconds.append(time.perf_counter() - start_time)
    return median(seconds[1:])
