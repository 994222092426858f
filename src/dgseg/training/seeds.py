"""Seeding a training without changing the random state of the calling program."""

from contextlib import AbstractContextManager

import numpy as np
import torch


def derive_seed(seed: int, index: int) -> int:
    """Return a statistically independent seed for the member or step `index`."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the generator states of the CPU and of `device` after the block."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng([device], device_type=device.type)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and the current GPU only. `torch.manual_seed` would seed all GPUs."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)
