"""SPC-Net's bases: vectors that are updated by a running mean instead of by gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dgseg import processes
from dgseg.methods.spcnet.settings import BaseSettings


class Bases(nn.Module):
    """A grid of vectors, with the sums and counts that the current step has accumulated for each."""

    values: Tensor
    updates: Tensor
    live: Tensor
    """1 once a base was updated. It is a float, so that a weight average is 1 only if all members have 1."""
    sums: Tensor
    counts: Tensor

    def __init__(self, initial_values: Tensor, settings: BaseSettings) -> None:
        super().__init__()
        self.settings = settings
        self.has_pending_update = False
        """Whether `accumulate` was called since the last `update`."""
        grid_shape: Sequence[int] = initial_values.shape[:-1]
        self.register_buffer("values", initial_values)
        self.register_buffer("updates", torch.zeros(grid_shape, dtype=torch.int64))
        self.register_buffer("live", torch.zeros(grid_shape))
        self.register_buffer("sums", torch.zeros_like(initial_values), persistent=False)
        self.register_buffer("counts", torch.zeros(grid_shape), persistent=False)

    @property
    def usable(self) -> Tensor:
        """A mask of the bases that are used in predictions and losses."""
        return (self.live > 0.999) | (not self.settings.mask_unused)

    def accumulate(self, sums: Tensor, counts: Tensor) -> None:
        self.sums += sums.detach()
        self.counts += counts
        self.has_pending_update = True

    @torch.no_grad()
    def update(self, momentum: float, unit_length: bool = False) -> None:
        """Move each base that has samples towards their mean over all processes (Eq. 7 and 13)."""
        sums, counts = processes.total(self.sums), processes.total(self.counts)
        has_samples = counts > 0
        means = sums / counts.clamp(min=1)[..., None]
        momenta = torch.full_like(self.live, momentum)
        if self.settings.warm_start:
            momenta = torch.minimum(momenta, self.updates.to(momenta.dtype) / (self.updates + 1))
        if unit_length:
            means = nn.functional.normalize(means, dim=-1)
        updated = torch.lerp(means, self.values, momenta[..., None])
        if unit_length:
            updated = nn.functional.normalize(updated, dim=-1)
        self.values.copy_(torch.where(has_samples[..., None], updated, self.values))
        self.updates += has_samples
        self.live.masked_fill_(has_samples, 1)
        self.sums.zero_()
        self.counts.zero_()
        self.has_pending_update = False
