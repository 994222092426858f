"""Temporal smoothing of a video's logits: a motion-compensated moving average at the head's resolution."""

import math
from functools import reduce
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.inference.arrays import compute_argmax
from dgseg.inference.boundaries import Scores
from dgseg.media.images import Pixels
from dgseg.media.sizing import Size

_TIME_CONSTANT_SECONDS = 0.3
"""The history's weight decays with the time between two frames, so that dropped frames count."""
_MAX_HISTORY_WEIGHT = 0.9
_MAX_GAP_SECONDS = 1.0
_FLOW_SIDES = 128, 224
"""The short and the long side at which optical flow is computed, whatever the aspect ratio."""
_NOISE_FACTOR, _CONTRAST_FACTORS = 6, (0.35, 0.7)
"""The colour tolerance is a multiple of the median colour error, within multiples of the frame's contrast."""
_LOGIT_TOLERANCE = 3
_CUT_FRACTION = 0.25
"""A frame in which more of the cells exceed the tolerances starts a new history."""


class _Frame(NamedTuple):
    logits: Scores
    colours: NDArray[Any]
    """h×w×3 float32: the frame at the resolution of `logits`."""
    grey: NDArray[Any]
    """The frame at the resolution of the optical flow."""
    seconds: float


class TemporalSmoother:
    """Smooths the logits of one video's frames, which it must receive in order.

    The history is warped along the optical flow. A cell ignores it where the warped colours do not match, or
    where the network clearly rejects the history's class, so new and uncovered objects appear at once.
    """

    def __init__(self) -> None:
        self._history: _Frame | None = None
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)

    def smooth(self, logits: Scores, image: Pixels, seconds: float) -> Scores:
        """Blend the classes×h×w `logits` of the H×W×3 `image` at time `seconds` with the earlier frames'."""
        flow_size = _FLOW_SIDES if len(image) <= image.shape[1] else _FLOW_SIDES[::-1]
        colours = _downsample(image, (logits.shape[1], logits.shape[2])).astype(np.float32)
        grey = _downsample(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), flow_size)
        current = _Frame(logits, colours, grey, seconds)
        if self._history and _are_consecutive(self._history, current):
            current = current._replace(logits=self._blend_frames(self._history, current))
        self._history = current
        return current.logits

    def _blend_frames(self, previous: _Frame, current: _Frame) -> Scores:
        sources = self._compute_sources(previous, current)
        prior = np.empty_like(current.logits)
        for plane, warped_plane in zip(previous.logits, prior, strict=True):
            # Repeated linear interpolation would blur thin objects away.
            warped_plane[:] = _warp(plane, sources, cv2.INTER_CUBIC)
        colour_errors = _compute_colour_errors(
            current.colours, _warp(previous.colours, sources, cv2.INTER_LINEAR)
        )
        margins = (
            current.logits.max(0) - np.take_along_axis(current.logits, compute_argmax(prior)[None], 0)[0]
        )
        mismatch = colour_errors**2 + (margins / _LOGIT_TOLERANCE) ** 2
        if (mismatch > 1).mean() > _CUT_FRACTION:
            return current.logits
        decay = math.exp((previous.seconds - current.seconds) / _TIME_CONSTANT_SECONDS)
        prior -= current.logits
        prior *= min(decay, _MAX_HISTORY_WEIGHT) * np.exp(-(mismatch**2))
        prior += current.logits
        return prior

    def _compute_sources(self, previous: _Frame, current: _Frame) -> NDArray[Any]:
        """h×w×2: for each cell of `current`, its x and y in the logits of `previous`."""
        (height, width), (flow_height, flow_width) = current.logits.shape[1:], current.grey.shape
        flow = self._flow.calc(current.grey, previous.grey, None)  # type: ignore[call-overload]
        sources = cv2.resize(flow, (width, height))
        sources[..., 0] = sources[..., 0] * (width / flow_width) + np.arange(width)
        sources[..., 1] = sources[..., 1] * (height / flow_height) + np.arange(height)[:, None]
        return sources


def _are_consecutive(previous: _Frame, current: _Frame) -> bool:
    is_same_size = previous.logits.shape == current.logits.shape and previous.grey.shape == current.grey.shape
    return is_same_size and 0 <= current.seconds - previous.seconds <= _MAX_GAP_SECONDS


def _warp(array: NDArray[Any], sources: NDArray[Any], interpolation: int) -> NDArray[Any]:
    return cv2.remap(array, sources, None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def _compute_colour_errors(colours: NDArray[Any], expected_colours: NDArray[Any]) -> NDArray[Any]:
    """h×w: the largest channel difference of two h×w×3 images, in units of the colour tolerance."""
    differences = colours - expected_colours
    differences -= np.median(differences[::4, ::4], (0, 1))  # a change of exposure
    errors = reduce(np.maximum, np.moveaxis(np.abs(differences), 2, 0))
    contrast = colours[::4, ::4].std((0, 1)).max()
    low, high = (max(1, factor * contrast) for factor in _CONTRAST_FACTORS)
    return errors / np.clip(_NOISE_FACTOR * np.median(errors[::4, ::4]), low, high)


def _downsample(image: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize by at most a factor of 2 at a time, which approximates area averaging and is faster."""
    while len(image) > size[0] or image.shape[1] > size[1]:
        factor = 2 ** max(0, math.ceil(math.log2(max(len(image) / size[0], image.shape[1] / size[1]))) - 1)
        image = cv2.resize(image, (factor * size[1], factor * size[0]))
    return cv2.resize(image, size[::-1])
