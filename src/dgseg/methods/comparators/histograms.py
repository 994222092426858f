"""Histogram matching, with which DRPC and FSDR change a crop's style."""

import torch
from torch import Tensor


def match_histograms(values: Tensor, references: Tensor) -> Tensor:
    """Replace each of ...×N `values` by the reference of equal rank. Ties get their middle rank."""
    ordered, order = values.contiguous().sort()
    ranks = (torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) - 1) // 2
    matched = references.contiguous().sort().values.gather(-1, ranks)
    return torch.empty_like(ordered).scatter(-1, order, matched)
