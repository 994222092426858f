"""Replaces some samples of each batch by pseudo-labelled crops, without synchronising with the GPU."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg import processes
from dgseg.cuda_graphs import GraphCache
from dgseg.data.classes import IGNORE_INDEX
from dgseg.methods.protocol import Backward, Batch, Losses, Method, PseudoLabels, TrainerContext
from dgseg.methods.teaching.settings import TeachingSettings
from dgseg.models.segmenter import Segmenter

_CONFIDENCE_MOMENTUM = 0.98
_MASK_PATCHES_PER_SIDE = 8


class Teaching(Method):
    """The batch size and the recipe's losses are unchanged, so this combines with any network and method.

    With a teacher, the pseudo-labels are in the batch. Otherwise a moving average of the student predicts
    them.
    """

    uses_unlabelled = True
    supports_cuda_graphs = True
    sums: Tensor
    """2×classes: exponentially decaying sums of each class's pseudo-label confidence and pixel count."""

    def __init__(self, settings: TeachingSettings, network: Segmenter, _domains: int) -> None:
        super().__init__()
        self.settings = settings
        self.average: Segmenter | None = None
        self._weights: list[tuple[Tensor, Tensor]] = []
        """Pairs of a tensor of the moving average and the student's tensor that it follows."""
        self._counters: list[tuple[Tensor, Tensor]] = []
        """The same for integer buffers, which are copied."""
        self._graphs = GraphCache()
        self.register_buffer("sums", torch.zeros(2, network.classes))

    def training_state(self, trainer: TrainerContext) -> dict[str, Tensor]:
        if not trainer.has_teacher:
            self.average = deepcopy(trainer.network).requires_grad_(False).eval()
            averages, sources = (
                network.state_dict(keep_vars=True) for network in (self.average, trainer.network)
            )
            for name, source in sources.items():
                if not source.is_floating_point():
                    self._counters.append((averages[name], source))
                elif source.requires_grad or not isinstance(source, torch.nn.Parameter):
                    self._weights.append((averages[name], source))
        return {}

    def gradients(self, trainer: TrainerContext, batch: Batch, backward: Backward) -> Losses:
        return backward(self._mix_in_unlabelled(trainer, batch))

    @torch.no_grad()
    def _mix_in_unlabelled(self, trainer: TrainerContext, batch: Batch) -> Batch:
        settings, batch_size = self.settings, len(batch.images)
        rng = trainer.shared_rng()
        start = batch_size - int(settings.share * batch_size + rng.random())
        # Each source has fixed indices in a batch. Roll it, so that samples of any source are replaced.
        batch = batch.select(
            torch.arange(batch_size, device=batch.images.device).roll(int(batch_size * rng.random()))
        )
        replaced = batch.select(slice(start, batch_size))
        assert replaced.unlabelled is not None
        weak, strong, valid = replaced.unlabelled
        labels = self._filter_by_confidence(
            replaced.pseudo_labels or self._predict_pseudo_labels(trainer, replaced), valid
        )
        if start == batch_size:
            return batch
        images = torch.where(sample_bernoulli_mask(weak, settings.strong)[:, None], strong, weak)
        images, labels = paste_classes(images, labels, images.roll(1, 0), labels.roll(1, 0), settings.mix)
        images, labels = paste_classes(images, labels, replaced.images, replaced.labels, settings.paste)
        images = mask_patches(images, trainer.network.mean, settings.mask)
        if (unannotated := batch.unannotated_classes) is not None:
            # A moving average starts without the new classes, so its labels would suppress them.
            if trainer.new_class_count and not trainer.has_teacher:
                unannotated[start:, -trainer.new_class_count :] = True
            indices = labels.clamp(max=unannotated.shape[1] - 1).flatten(1)
            labels = labels.masked_fill(unannotated[start:].gather(1, indices).view_as(labels), IGNORE_INDEX)
        return replace(
            batch,
            images=torch.cat([batch.images[:start], images]),
            labels=torch.cat([batch.labels[:start], labels]),
            views={name: torch.cat([view[:start], images]) for name, view in batch.views.items()},
        )

    def _predict_pseudo_labels(self, trainer: TrainerContext, replaced: Batch) -> PseudoLabels:
        assert self.average is not None and replaced.unlabelled is not None
        if not len(replaced.labels):
            return PseudoLabels(replaced.labels, replaced.labels.float())
        average, images = self.average, replaced.unlabelled.weak

        def predict(images: Tensor) -> PseudoLabels:
            with trainer.autocast():
                logits = average(images)
            confidence, labels = logits.softmax(1).max(1)
            return PseudoLabels(labels, confidence)

        return self._graphs.run(predict, [images]) if trainer.uses_cuda_graphs else predict(images)

    def _filter_by_confidence(self, pseudo_labels: PseudoLabels, valid: Tensor) -> Tensor:
        """Return B×H×W labels without low-confidence pixels. Every class keeps its most confident ones."""
        class_count = self.sums.shape[1]
        is_labelled = valid & (pseudo_labels.labels != IGNORE_INDEX)
        indices = pseudo_labels.labels.clamp(max=class_count - 1)
        weights = (
            torch.stack([pseudo_labels.confidence * is_labelled, is_labelled]).flatten(1).to(self.sums.dtype)
        )
        batch_sums = torch.zeros_like(self.sums).index_add_(1, indices.flatten(), weights)
        self.sums.mul_(_CONFIDENCE_MOMENTUM).add_(processes.total(batch_sums))
        thresholds = (self.sums[0] / self.sums[1].clamp(min=1e-6)).clamp(max=self.settings.threshold)
        return torch.where(
            is_labelled & (pseudo_labels.confidence >= thresholds[indices]),
            pseudo_labels.labels,
            IGNORE_INDEX,
        )

    @torch.no_grad()
    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        if self.average is not None:
            trainer.share_statistics()
            averages, sources = zip(*self._weights, strict=True)
            torch._foreach_lerp_(averages, sources, 1 - self.settings.momentum)
            for counter, source in self._counters:
                counter.copy_(source)

    def curves(self) -> dict[str, Tensor]:
        confidence, pixel_count = self.sums.sum(1)
        return {"teacher/confidence": confidence / pixel_count.clamp(min=1e-6)}


def sample_bernoulli_mask(images: Tensor, probability: float) -> Tensor:
    """Return a B×1×1 mask that is true for each image with `probability`."""
    return torch.rand(len(images), 1, 1, device=images.device) < probability


def paste_classes(
    images: Tensor, labels: Tensor, other_images: Tensor, other_labels: Tensor, probability: float
) -> tuple[Tensor, Tensor]:
    """ClassMix (Olsson et al., 2021): paste about half of the classes of `other_images` onto `images`.

    The largest class is never pasted, so that a background does not cover thin objects.
    """
    flat_labels = other_labels.flatten(1)
    pixel_counts = images.new_zeros(len(flat_labels), IGNORE_INDEX + 1).scatter_add_(
        1, flat_labels, images.new_ones(flat_labels.shape)
    )
    largest_classes = pixel_counts[:, :IGNORE_INDEX].argmax(1, keepdim=True)
    is_selected = (torch.rand_like(pixel_counts) < 0.5).scatter_(1, largest_classes, False)
    is_pasted = (
        is_selected.gather(1, flat_labels).view_as(labels)
        & (other_labels != IGNORE_INDEX)
        & sample_bernoulli_mask(images, probability)
    )
    return torch.where(is_pasted[:, None], other_images, images), torch.where(is_pasted, other_labels, labels)


def mask_patches(images: Tensor, colour: Tensor, probability: float) -> Tensor:
    """Masked consistency (Hoyer et al., 2023): fill half of an image's patches with the 3×1×1 `colour`."""
    random_values = torch.rand(
        len(images), 1, _MASK_PATCHES_PER_SIDE, _MASK_PATCHES_PER_SIDE, device=images.device
    )
    is_masked = F.interpolate(random_values, images.shape[-2:]) < 0.5
    return torch.where(is_masked & sample_bernoulli_mask(images, probability)[:, None], colour, images)
