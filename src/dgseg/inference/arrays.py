"""Operations on both NumPy arrays and PyTorch tensors, so that an export runs without importing PyTorch.

The pipeline is written once, in the subset of operations that both libraries share. The functions here and
in `transfers` cover the rest.
"""

import sys
from typing import TYPE_CHECKING, Any, Final, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.media.sizing import Size

if TYPE_CHECKING:
    import torch

type Array = Any
"""A NumPy array or a PyTorch tensor."""
type Device = Literal["cpu"] | torch.device
"""The `device` attribute of an `Array`: a string for NumPy."""

NUMPY_DEVICE: Final = "cpu"


def get_namespace(device: Device) -> Any:
    """The module, numpy or torch, that creates arrays on `device`."""
    return np if isinstance(device, str) else sys.modules["torch"]


def get_device_type(device: Device) -> str:
    return device if isinstance(device, str) else device.type


def can_capture(device: Device) -> bool:
    """Whether CUDA graphs are enabled on `device`."""
    if isinstance(device, str):
        return False
    from dgseg import cuda_graphs

    return cuda_graphs.can_capture(device)


def to_float32(array: Array) -> Array:
    """A contiguous float32 array, which is `array` itself if it is one."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array, np.float32)
    return array.float().contiguous()


def flip_columns(array: Array) -> Array:
    return get_namespace(array.device).flip(array, (-1,))


def compute_softmax(logits: Array) -> Array:
    """The softmax along the first axis."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(0)
    probabilities = np.exp(logits - logits.max(0))
    probabilities /= probabilities.sum(0)
    return probabilities


def compute_argmax(scores: Array) -> Array:
    """The h×w uint8 argmax of classes×h×w scores. The first of equal scores wins."""
    # These passes are several times faster than argmax along the first axis.
    xp = get_namespace(scores.device)
    if xp is np:
        is_max = np.equal(scores, scores.max(0)).view(np.uint8)
    else:  # `eq` is vectorised only for an equal out dtype
        is_max = xp.eq(scores, scores.amax(0), out=xp.empty_like(scores))
    is_max *= xp.arange(len(scores), 0, -1, dtype=is_max.dtype, device=scores.device)[:, None, None]
    return len(scores) - xp.asarray(xp.amax(is_max, 0), dtype=xp.uint8, device=scores.device)


def compute_source_positions(
    output_size: int, input_size: int, align_corners: bool = False
) -> NDArray[np.float64]:
    """The input coordinate of each output pixel of a bilinear resize along one axis."""
    if align_corners:
        return np.linspace(0, input_size - 1, output_size)
    return np.clip((np.arange(output_size) + 0.5) * (input_size / output_size) - 0.5, 0, input_size - 1)


def resize_scores(scores: Array, size: Size, align_corners: bool = False) -> Array:
    """Resize classes×h×w float32 `scores` to `size` bilinearly."""
    if scores.shape[1:] == size:
        return scores
    if not isinstance(scores, np.ndarray):
        functional = get_namespace(scores.device).nn.functional
        return functional.interpolate(scores[None], size, mode="bilinear", align_corners=align_corners)[0]
    if not align_corners:
        resized = np.empty((len(scores), *size), np.float32)
        for plane, resized_plane in zip(scores, resized, strict=True):
            cv2.resize(plane, size[::-1], resized_plane, interpolation=cv2.INTER_LINEAR)
        return resized
    for axis, side in enumerate(size, 1):  # OpenCV cannot align corners
        if side != scores.shape[axis]:
            fractions, indices = np.modf(compute_source_positions(side, scores.shape[axis], True))
            lower, upper = (scores.take(indices.astype(int) + step, axis, mode="clip") for step in (0, 1))
            scores = lower + (upper - lower) * fractions.astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return scores
