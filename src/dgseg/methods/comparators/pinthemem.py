"""PinTheMem (Kim et al., CVPR 2022): a memory of one vector per class, whose update is meta-learned."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dgseg import processes
from dgseg.data.classes import IGNORE_INDEX
from dgseg.errors import DgsegError
from dgseg.methods.comparators.mldg import Mldg
from dgseg.methods.comparators.settings import PinTheMemSettings
from dgseg.methods.protocol import Backward, Batch, Losses, Seen, TrainerContext
from dgseg.models.deeplab import DeepLabHead
from dgseg.models.encoder import transform_output
from dgseg.models.heads import Outputs
from dgseg.models.ops import disable_autocast, resize_bilinear
from dgseg.models.segmenter import Segmenter


class ClassMemory(nn.Module):
    """`forward` reads the memory, and maps B×D×h×w features to the same shape."""

    rows: Tensor

    def __init__(self, width: int, class_count: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("rows", F.normalize(torch.randn(class_count, width), dim=1))
        self.fuse = nn.Sequential(
            nn.Conv2d(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.writer = nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width))
        self.recorded = Seen()
        self.pending_write = Seen()
        """In the meta-test, the `features` and `labels` that are written before each read."""

    def forward(self, features: Tensor) -> Tensor:
        with disable_autocast(features):
            rows = (
                self.compute_updated_rows(**self.pending_write)
                if self.pending_write
                else F.normalize(self.rows, dim=1)
            )
            pixels = F.normalize(features.to(rows.dtype), dim=1).permute(0, 2, 3, 1)
            scores = pixels @ rows.T
            weights = F.gumbel_softmax(scores) if self.training else scores.softmax(-1)
            concatenated = torch.cat([pixels, weights @ rows], dim=-1).permute(0, 3, 1, 2)
        if self.training:
            self.recorded |= {"features": features, "scores": scores.permute(0, 3, 1, 2)}
        return self.fuse(concatenated)

    def compute_updated_rows(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return a copy of the C×D rows with all processes' `features` (B×H×W `labels`) written to it."""
        features = features.to(self.rows.dtype)
        sums, areas = self.compute_class_sums(F.relu(features + self.writer(features)), labels)
        updated = self.momentum * self.rows + (1 - self.momentum) * sums / areas.clamp(min=1e-6)
        return F.normalize(torch.where(areas > 0, updated, self.rows), dim=1)

    def compute_class_sums(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's sum of unit features (C×D) and its area (C×1), over all processes."""
        one_hot = labels[:, None] == torch.arange(len(self.rows), device=labels.device)[:, None, None]
        weights = resize_bilinear(
            one_hot.to(self.rows.dtype), features.shape[-2:], align_corners=True
        ).flatten(2)
        sums = (weights @ F.normalize(features.to(weights.dtype), dim=1).flatten(2).mT).sum(0)
        return processes.total(sums), processes.total(weights.sum((0, 2)))[:, None]


class PinTheMem(Mldg):
    def __init__(self, settings: PinTheMemSettings, network: Segmenter, domains: int) -> None:
        super().__init__(settings, network, domains)
        if not isinstance(network.head, DeepLabHead):
            raise DgsegError(
                f"PinTheMem's memory follows the ASPP, which {type(network.head).__name__} lacks. "
                "Set 'head.kind' to \"deeplab\"."
            )
        self.settings = settings
        self.classifier = nn.Linear(network.head.width, network.classes)
        network.head.memory = memory = ClassMemory(network.head.width, network.classes, settings.momentum)
        network.head.reduce.register_forward_hook(partial(transform_output, memory))
        self.latest_outputs, self.observed = memory.recorded, Seen()

    def before_step(self, trainer: TrainerContext) -> None:
        if trainer.step > 0:
            return
        memory = _get_memory(trainer)
        sums = torch.zeros_like(memory.rows)
        with trainer.evaluating():
            for batch in trainer.calibration_batches(math.ceil(self.settings.calibration * trainer.steps)):
                sums += memory.compute_class_sums(_compute_context_features(trainer, batch), batch.labels)[0]
            memory.rows.copy_(torch.where(sums.any(1, keepdim=True), F.normalize(sums, dim=1), memory.rows))

    def observe(self, batch: Batch) -> None:
        self.observed |= self.latest_outputs

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        memory, settings = _get_memory(trainer), self.settings
        scores = trainer.network.upsample_logits(self.observed["scores"], batch.labels.shape[-2:])
        read_loss = F.cross_entropy(scores, batch.labels, ignore_index=IGNORE_INDEX, reduction="sum")
        pixel_count = trainer.denominator(lambda full_batch: (full_batch.labels != IGNORE_INDEX).sum())
        losses = {"read": settings.read_weight * read_loss / pixel_count}
        if memory.pending_write:
            return losses
        rows = memory.compute_updated_rows(self.observed["features"], batch.labels)
        similarity = (rows @ rows.T).triu(1).relu().sum() * 2 / (len(rows) * (len(rows) - 1))
        recognition = F.cross_entropy(self.classifier(rows), torch.arange(len(rows), device=rows.device))
        return losses | {
            "diversity": settings.diversity_weight * similarity,
            "recognition": settings.recognition_weight * recognition,
        }

    def run_meta_test(self, trainer: TrainerContext, train: Batch, test: Batch, backward: Backward) -> Losses:
        memory = _get_memory(trainer)
        with torch.no_grad():
            memory.pending_write |= {
                "features": _compute_context_features(trainer, train),
                "labels": train.labels,
            }
        try:
            return backward(test)
        finally:
            memory.pending_write.clear()

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        memory, (train, _) = _get_memory(trainer), self.split_batch(trainer, batch)
        with trainer.evaluating():
            memory.rows.copy_(
                memory.compute_updated_rows(_compute_context_features(trainer, train), train.labels)
            )
        self.latest_outputs.clear()
        self.observed.clear()


def _get_memory(trainer: TrainerContext) -> ClassMemory:
    memory = trainer.network.head.memory
    assert isinstance(memory, ClassMemory)
    return memory


def _compute_context_features(trainer: TrainerContext, batch: Batch) -> Tensor:
    """Compute the memory's input: the reduced ASPP features of `batch`."""
    head = trainer.network.head
    assert isinstance(head, DeepLabHead)
    with trainer.autocast():
        # Calling `forward` directly skips the hook that reads the memory.
        return head.reduce.forward(head.forward_aspp(trainer.network.encode(batch.images)[-1]))
