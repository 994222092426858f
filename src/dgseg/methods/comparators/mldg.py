"""First-order MLDG (Li et al., AAAI 2018), as PinTheMem's authors ran it: steps simulate a domain shift."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dgseg import processes
from dgseg.augment.photometric import apply_strong_augmentation
from dgseg.methods.comparators.settings import MldgSettings
from dgseg.methods.protocol import Backward, Batch, Losses, Method, TrainerContext, ViewTransform
from dgseg.models.segmenter import Segmenter

_INITIAL_INNER_RATE = 0.001


class Mldg(Method):
    def __init__(self, settings: MldgSettings, network: Segmenter, domains: int) -> None:
        super().__init__()
        self.inner_rate = settings.inner_rate
        self.domain_count = domains

    def views(self) -> dict[str, ViewTransform]:
        return {"meta-test": apply_strong_augmentation}

    def gradients(self, trainer: TrainerContext, batch: Batch, backward: Backward) -> Losses:
        train, test = self.split_batch(trainer, batch)
        losses = backward(train)
        with self._apply_inner_step(trainer), _freeze_batch_norm_statistics(trainer.network):
            test_losses = self.run_meta_test(trainer, train, test, backward)
        return losses | {f"meta-test {name}": loss for name, loss in test_losses.items()}

    def run_meta_test(self, trainer: TrainerContext, train: Batch, test: Batch, backward: Backward) -> Losses:
        return backward(test)

    def split_batch(self, trainer: TrainerContext, batch: Batch) -> tuple[Batch, Batch]:
        """Split `batch` into meta-train and meta-test samples, by a random partition of the domains.

        If a part would have fewer than `min_batch_size` samples in any process, split it into halves instead.
        """
        rng, sample_count = trainer.shared_rng(), len(batch.images)
        held_out = rng.permutation(self.domain_count)[: rng.integers(1, max(self.domain_count, 2))]
        is_test = torch.isin(batch.domains, torch.from_numpy(held_out).to(batch.domains))
        test_count = int(is_test.sum())
        if min(processes.all_gather_int(min(test_count, sample_count - test_count))) < trainer.min_batch_size:
            is_test = (torch.arange(sample_count, device=is_test.device) >= sample_count // 2) ^ bool(
                rng.integers(2)
            )
        test = batch.select(is_test)
        return batch.select(~is_test), replace(test, images=test.views["meta-test"])

    @contextmanager
    def _apply_inner_step(self, trainer: TrainerContext) -> Iterator[None]:
        """Apply one SGD step to the weights for the duration of the context."""
        original_values, scale = {}, trainer.gradient_scale()
        with torch.no_grad():
            for group in trainer.optimizer.param_groups:
                if not group["peak_lr"]:
                    continue
                rate = (
                    self.inner_rate * group["lr"] / group["peak_lr"] if trainer.step else _INITIAL_INNER_RATE
                )
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        original_values[parameter] = parameter.clone()
                        parameter.sub_((parameter.grad / scale).nan_to_num(0, 0, 0), alpha=rate)
        try:
            yield
        finally:
            with torch.no_grad():
                for parameter, value in original_values.items():
                    parameter.copy_(value)


@contextmanager
def _freeze_batch_norm_statistics(network: nn.Module) -> Iterator[None]:
    """Within the context, BatchNorm uses batch statistics but does not update its running statistics."""
    momenta = {module: module.momentum for module in network.modules() if isinstance(module, _BatchNorm)}
    try:
        for module in momenta:
            module.momentum = 0.0
        yield
    finally:
        for module, momentum in momenta.items():
            module.momentum = momentum
