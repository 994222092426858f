"""Finding the connected components of a mask in strips of rows, so that it need not fit into memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.media.raster import Pixels

_STRIP_PIXELS = 2**20
_MIN_STRIP_ROWS = 64


class MaskSource(Protocol):
    """An H×W mask that is read in windows: an array, or a file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, window: tuple[slice, slice], /) -> Pixels: ...


def validate_mask(mask: ArrayLike, classes: Sequence[str]) -> Pixels:
    """Return a caller's `mask` as H×W uint8."""
    indices = np.asarray(mask)
    if indices.ndim != 2 or not indices.size or indices.dtype.kind not in "biu":
        raise DgsegError(f"'mask' must be H×W class indices, got {indices.dtype} with shape {indices.shape}.")
    if isinstance(classes, str) or not 0 < len(classes) <= IGNORE_INDEX:
        raise DgsegError(f"'classes' must be a list of 1 to {IGNORE_INDEX} class names.")
    is_unknown = (indices < 0) | ((indices >= len(classes)) & (indices != IGNORE_INDEX))
    if is_unknown.any():
        raise DgsegError(
            f"'mask' holds the value {indices[is_unknown][0]}, but 'classes' has {len(classes)} names. "
            f"Expected 0 to {len(classes) - 1}, or {IGNORE_INDEX} for no class."
        )
    return indices.astype(np.uint8, copy=False)


def iter_mask_strips(mask: MaskSource) -> Iterator[tuple[slice, Pixels]]:
    """Yield the row range and the pixels of each strip, from the top."""
    height, width = mask.shape
    step = max(_MIN_STRIP_ROWS, _STRIP_PIXELS // width)
    for top in range(0, height, step):
        rows = slice(top, min(top + step, height))
        yield rows, mask[rows, 0:width]


class LabelledStrip(NamedTuple):
    """The components in one strip. Their ids are valid for this strip only."""

    labels: NDArray[np.int32]
    """h×W: each pixel's component id, or 0 if it has no class."""
    class_indices: Pixels
    """The class of each id. It is `IGNORE_INDEX` for ids that are not in use."""
    is_open: NDArray[np.bool_]
    """For each id, whether the component may continue in the next strip."""
    id_by_previous_id: dict[int, int]
    """The ids of the previous strip's open components. Several may have merged into one."""


class ComponentTracker:
    """Labels consecutive strips of a mask with `height` rows. Pixels of one class are connected.

    The graph's nodes are the runs of each row, and the previous strip's components.
    """

    def __init__(self, height: int, connects_diagonals: bool) -> None:
        self._remaining_rows, self._shifts = height, (-1, 0, 1) if connects_diagonals else (0,)
        self._last_row: tuple[Pixels, NDArray[np.int32]] | None = None

    def label_strip(self, strip: Pixels) -> LabelledStrip:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        pixels = strip if self._last_row is None else np.vstack([self._last_row[0], strip])
        is_start, width = np.ones(pixels.shape, bool), pixels.shape[1]
        is_start[:, 1:] = pixels[:, 1:] != pixels[:, :-1]
        runs = np.cumsum(is_start, dtype=np.int32).reshape(pixels.shape) - 1
        run_classes, edges = pixels[is_start], []
        for shift in self._shifts:
            upper = np.s_[:-1, max(0, shift) : width + min(0, shift)]
            lower = np.s_[1:, max(0, -shift) : width - max(0, shift)]
            is_edge = (pixels[upper] == pixels[lower]) & (is_start[upper] | is_start[lower])
            edges.append((runs[upper][is_edge], runs[lower][is_edge]))
        node_count = len(run_classes)
        if self._last_row is not None:
            edges.append((runs[0], node_count + np.unique(self._last_row[1], return_inverse=True)[1]))
            node_count = edges[-1][1].max() + 1
        starts, ends = np.hstack(edges)
        graph = coo_array((np.ones(len(starts), bool), (starts, ends)), (node_count, node_count))
        count, groups = connected_components(graph, directed=False)
        run_ids = (groups[: len(run_classes)] + 1) * (run_classes != IGNORE_INDEX)
        labels, id_by_previous_id = run_ids[runs], {}
        if self._last_row is not None:
            id_by_previous_id = dict(zip(self._last_row[1].tolist(), labels[0].tolist(), strict=True))
        class_indices, is_open = np.full(count + 1, IGNORE_INDEX, np.uint8), np.zeros(count + 1, bool)
        class_indices[run_ids] = run_classes
        self._remaining_rows -= len(strip)
        is_open[labels[-1]] = self._remaining_rows > 0
        self._last_row = strip[-1].copy(), labels[-1].copy()
        return LabelledStrip(labels[-len(strip) :], class_indices, is_open, id_by_previous_id)
