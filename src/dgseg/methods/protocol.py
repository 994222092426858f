"""The hooks through which a method takes part in training. The training loop knows no method by name."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from dgseg.media.images import Pixels
from dgseg.models.heads import Outputs
from dgseg.models.segmenter import Segmenter

Losses = dict[str, Tensor]
"""Weighted scalar terms by name. Training minimises their sum and logs each.

A batch may be split into micro-batches, for several processes or for gradient accumulation. Each term is then
a mean over its micro-batch, and the loop weights the micro-batches by their sample counts.
"""

ViewTransform = Callable[[Pixels, np.random.Generator], Pixels]
"""Transforms an augmented H×W×3 crop into another view. It must be picklable for the loader processes."""


class Unlabelled(NamedTuple):
    """One crop from each of B unlabelled images, at the training scale, in a weak and a strong view."""

    weak: Tensor
    """B×3×H×W: only resized, cropped and flipped."""
    strong: Tensor
    """B×3×H×W: `weak` with colour jitter and blur."""
    valid: Tensor
    """B×H×W: false where a small image was padded."""


class PseudoLabels(NamedTuple):
    """A teacher's predictions for the full images, cropped like the `Unlabelled` crops."""

    labels: Tensor
    """B×H×W class indices. Padding, and classes that the student lacks, are 255."""
    confidence: Tensor
    """B×H×W, from 0 to 1."""


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """B×3×H×W RGB in [0, 1]."""
    labels: Tensor
    """B×H×W class indices; 255 is ignored."""
    domains: Tensor
    """B indices: the domain of each image."""
    views: dict[str, Tensor]
    """The additional views of `images`, by the names that `Method.views` returned."""
    references: tuple[Tensor, ...] = ()
    """Batches of unlabelled reference crops, shaped like `images` and sampled independently of them."""
    unlabelled: Unlabelled | None = None
    """Present if a method `uses_unlabelled`."""
    pseudo_labels: PseudoLabels | None = None
    """Present if the training has a teacher."""
    unannotated_classes: Tensor | None = None
    """B×classes: true where a sample may show that class under another label. Present if an adaptation has
    added classes. The recipe's losses leave these classes out of the sample's softmax.
    """

    def select(self, samples: Tensor | slice) -> Self:
        return self.replace_tensors(tensor[samples] for tensor in self.list_tensors())

    def list_tensors(self) -> list[Tensor]:
        optional = (
            *self.views.values(),
            *self.references,
            *(self.unlabelled or ()),
            *(self.pseudo_labels or ()),
            *(() if self.unannotated_classes is None else (self.unannotated_classes,)),
        )
        return [self.images, self.labels, self.domains, *optional]

    def replace_tensors(self, tensors: Iterable[Tensor]) -> Self:
        """Return a batch of the same structure, from `tensors` in the order of `list_tensors`."""
        remaining = iter(tensors)
        images, labels, domains = islice(remaining, 3)
        views = {name: next(remaining) for name in self.views}
        references = tuple(islice(remaining, len(self.references)))
        unlabelled = self.unlabelled and Unlabelled(*islice(remaining, len(self.unlabelled)))
        pseudo_labels = self.pseudo_labels and PseudoLabels(*islice(remaining, len(self.pseudo_labels)))
        unannotated = next(remaining, None)
        return type(self)(images, labels, domains, views, references, unlabelled, pseudo_labels, unannotated)


class Seen(dict[str, Tensor]):
    """Tensors that a layer records during a forward pass. Copying or pickling gives an empty instance."""

    def __reduce__(self) -> Any:
        return Seen, ()

    def __bool__(self) -> bool:
        return len(self) > 0  # torch.compile in PyTorch 2.11 treats an empty dict subclass as true


class Probe(NamedTuple):
    """What a report's t-SNE plots show of a method: the styles at a layer, the pixel embeddings, or both."""

    style_layer: nn.Module | None = None
    """A module from B×D×... features to the same shape. The styles of its input and output are sampled."""
    styles: Tensor = torch.empty(0)
    """M×2D stored styles to mark in that plot: D means followed by D standard deviations."""
    prototypes: Tensor | None = None
    """N×width vectors. If set, `Outputs.embeddings` are sampled, and these are marked in their plot."""
    classes: Tensor = torch.empty(0)
    """N indices: the class of each prototype."""


class TrainerContext(Protocol):
    """The interface that the training loop offers to a method."""

    network: Segmenter
    optimizer: torch.optim.Optimizer
    step: int
    """The zero-based index of the current step."""
    steps: int
    min_batch_size: int
    """The minimum micro-batch size: 2 if a BatchNorm receives one value per sample."""
    uses_cuda_graphs: bool
    """Whether the forward and backward passes are replayed from a CUDA graph."""

    @property
    def has_teacher(self) -> bool:
        """Whether batches have `pseudo_labels`."""

    @property
    def new_class_count(self) -> int:
        """The number of trailing classes that an adaptation appended to those of its initial model."""

    def forward(self, images: Tensor) -> Outputs:
        """Run a forward pass at the run's precision."""

    def autocast(self) -> AbstractContextManager[object]:
        """Return the run's autocast context, for passes through a part of the network."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which the network is in evaluation mode and gradients are disabled."""

    def share_statistics(self) -> None:
        """Synchronise the BatchNorm statistics of all processes, which differ on CPUs."""

    def gradient_scale(self) -> Tensor:
        """Return the factor in the gradients until the optimiser step: the loss scale in fp16, else 1."""

    def shared_rng(self) -> np.random.Generator:
        """Return a new generator, seeded by the run's seed and the step, identical in every process."""

    def segmentation_losses(self, outputs: Outputs, labels: Tensor) -> Losses:
        """Compute the recipe's loss terms, without those of any method."""

    def denominator(self, count: Callable[[Batch], Tensor]) -> Tensor:
        """Return the divisor that turns a sum over the current micro-batch into its part of the batch mean.

        `count` returns the number of summed elements in a batch, such as labelled pixels. The result has the
        same shape, and is never 0.
        """

    def calibration_batches(self, count: int) -> Iterator[Batch]:
        """Yield `count` source batches, without affecting the order of the training batches."""

    def whole_pictures(self, numbers: range) -> Iterator[tuple[Pixels, np.random.Generator]]:
        """Yield this process's shard of the random source images with the indices `numbers`.

        The images are resized but not augmented, and each comes with a random generator.
        """


Backward = Callable[[Batch], Losses]
"""Runs a batch's forward and backward passes, accumulates the gradients, and returns the losses."""


class Method(nn.Module):
    """The base class of methods. Override the hooks that the method needs.

    Its parameters are trained at the head's learning rate, and checkpoints include its parameters and
    buffers. Model files include them only for a `stored` method, so anything that inference needs must be in
    one.
    """

    part: ClassVar[Literal["encoder", "decoder"]] = "decoder"
    """The part of the network with which the method's tensors are averaged."""
    uses_unlabelled: ClassVar[bool] = False
    """Whether the method needs `Batch.unlabelled`."""
    supports_cuda_graphs: ClassVar[bool] = False
    """Whether its layers, `observe` and `losses` can be replayed from a CUDA graph, which skips Python.

    They must launch the same kernels in every step, read no value from the device, and use only state that
    changes in place. `gradients` must call `backward` once, with a batch of constant shape.
    """

    def views(self) -> dict[str, ViewTransform]:
        """Return transforms by name. Each is applied to every crop, with the result in `Batch.views`."""
        return {}

    def training_state(self, trainer: TrainerContext) -> dict[str, Tensor]:
        """Return tensors that checkpoints save and restore in place, and model files omit.

        It is called once, before training.
        """
        return {}

    def before_step(self, trainer: TrainerContext) -> None:
        """Called before each step, for calibration passes and schedules."""

    def observe(self, batch: Batch) -> None:
        """Called directly after each micro-batch's main forward pass, before any method runs another."""

    def losses(self, trainer: TrainerContext, batch: Batch, outputs: Outputs) -> Losses:
        """Return additional loss terms. A term with the name of one of the recipe's replaces it.

        Use `trainer.forward` for additional passes.
        """
        return {}

    def gradients(self, trainer: TrainerContext, batch: Batch, backward: Backward) -> Losses:
        """Compute the gradients for one optimiser step. Meta-learning calls `backward` several times."""
        return backward(batch)

    def after_step(self, trainer: TrainerContext, batch: Batch) -> None:
        """Update state that is not trained by gradients. All-reduce its inputs with `processes.total`."""

    def network_to_save(self) -> Segmenter | None:
        """Return a network, such as a moving average, to evaluate and save instead of the trained one."""
        return None

    def curves(self) -> dict[str, Tensor]:
        """Return scalars to log to TensorBoard."""
        return {}

    def domain_axes(self, network: Segmenter) -> dict[Tensor, int]:
        """Map each parameter or buffer that has one entry per domain to its domain axis.

        Fine-tuning with a different domain count fills them round-robin from the trained model's domains.
        """
        return {}

    def probe(self, network: Segmenter) -> Probe:
        """Return what the report's t-SNE plots show of the trained network. The default shows nothing."""
        return Probe()


def is_capturable(network: Segmenter, extra_methods: Iterable[Method] = ()) -> bool:
    """Whether the network's passes, with `extra_methods`, can be replayed from a CUDA graph."""
    methods = (*get_methods(network).values(), *extra_methods)
    return network.encoder.supports_cuda_graphs and all(method.supports_cuda_graphs for method in methods)


def get_methods(network: Segmenter) -> dict[str, Method]:
    return {name: method for name, method in network.methods.items() if isinstance(method, Method)}
