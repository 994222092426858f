"""Run-length encoding of masks. A mask has far fewer runs than pixels, so statistics on runs are cheaper."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_row_runs(mask: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp], NDArray[np.intp]]:
    """Return the value, flat start offset and length of every run of an H×W mask. Runs end with their row."""
    is_run_start = np.ones(mask.shape, bool)
    np.not_equal(mask[:, 1:], mask[:, :-1], out=is_run_start[:, 1:])
    starts = np.flatnonzero(is_run_start)
    return mask[np.divmod(starts, mask.shape[1])], starts, np.diff(starts, append=mask.size)


def compute_boundary_lengths(mask: NDArray[np.uint8], skipped_value: int | None = None) -> NDArray[np.int64]:
    """Count, for all 256 values of an H×W mask, the pixel edges that adjoin a different value.

    Edges of `skipped_value` are not counted, on either side.
    """
    lengths = np.zeros(256, np.int64)
    for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        is_boundary = first != second
        if skipped_value is not None:
            is_boundary &= (first != skipped_value) & (second != skipped_value)
        for side in (first, second):
            lengths += np.bincount(side[is_boundary], minlength=256)
    return lengths


def count_values(mask: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return the 256-bin histogram of an H×W mask."""
    values, _, lengths = compute_row_runs(mask)
    return np.bincount(values, lengths, 256).astype(np.int64)
