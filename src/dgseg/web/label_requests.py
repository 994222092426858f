"""The request bodies of the labelling page, and the run-length encoding of its regions.

A region is a sorted list of row-major pixel indices: `[start, end, start, end, ...]`, with exclusive ends.
"""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from dgseg.errors import DgsegError

_MAX_POINT_COUNT = 100

_Index = Annotated[int, Field(ge=0, lt=2**40)]
_Point = tuple[_Index, _Index]
_Channel = Annotated[int, Field(ge=0, le=255)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Edit(_Request):
    id: Annotated[str, Field(max_length=64)]
    """Chosen by the page, so that a retried request is applied once."""


class PaintEdit(_Edit):
    kind: Literal["paint"]
    region: list[_Index]
    class_index: NonNegativeInt | None
    """None erases."""


class AcceptEdit(_Edit):
    kind: Literal["accept"]
    prediction_id: str
    """Identifies the prediction that the page showed."""


class HistoryRequest(_Request):
    revision: NonNegativeInt


class ProposalRequest(_Request):
    points: Annotated[list[_Point], Field(min_length=1, max_length=_MAX_POINT_COUNT)]
    negative_points: Annotated[list[_Point], Field(max_length=_MAX_POINT_COUNT)] = []


class TraceRequest(_Request):
    start: _Point
    end: _Point
    width: Annotated[int, Field(ge=1, le=1000)] | None = None


class SplitRequest(_Request):
    is_test: bool


class NewClassRequest(_Request):
    name: str


class ClassChangeRequest(_Request):
    name: str | None = None
    colour: tuple[_Channel, _Channel, _Channel] | None = None


class TrainingRequest(_Request):
    steps: Annotated[int, Field(ge=1, le=10**6)] | None = None


def encode_region(crop: NDArray[np.bool_], image_width: int, left: int = 0, top: int = 0) -> list[int]:
    """Encode the h×w mask `crop`, whose top left pixel is at (`left`, `top`) of the image."""
    boundaries = np.diff(crop, axis=1, prepend=False, append=False)
    rows, columns = np.divmod(np.flatnonzero(boundaries), boundaries.shape[1])
    return ((rows + top) * image_width + columns + left).tolist()


def decode_region(region: list[int], height: int, width: int) -> NDArray[np.bool_]:
    """The H×W mask of `region`."""
    lengths = np.diff([0, *region, height * width])
    if len(region) % 2 or (lengths < 0).any():
        raise DgsegError(f"'region' must be sorted pairs of pixel indices of a {width}×{height} image.")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
