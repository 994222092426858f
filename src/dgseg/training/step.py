"""One optimiser step, over all ranks and micro-batches. Methods take part through their hooks."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from timm.layers import DropPath, convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DistributedDataParallel

from dgseg import processes
from dgseg.cuda_graphs import GraphCache, can_capture
from dgseg.errors import DgsegError
from dgseg.hardware import Hardware
from dgseg.media.images import Pixels
from dgseg.methods.protocol import Backward, Batch, Losses, Method, get_methods, is_capturable
from dgseg.models.deeplab import DeepLabHead
from dgseg.models.heads import Outputs
from dgseg.models.segmenter import Segmenter
from dgseg.recipes.recipe import Recipe
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.threads import get_io_thread_count, map_with_prefetch
from dgseg.training.adapters import merge_adapters
from dgseg.training.batches import iter_batches, split_range_evenly
from dgseg.training.losses import (
    compute_logit_offsets,
    compute_segmentation_losses,
    exclude_classes,
    scale_loss,
)
from dgseg.training.optimizer import apply_schedule, build_optimizer
from dgseg.training.samples import TrainingSamples
from dgseg.training.seeds import derive_seed, seed_device
from dgseg.training.tuning import prepare_encoder


class NetworkTrainer:
    """Runs optimiser steps on one network, and is the `trainer` that method hooks receive.

    `training_methods` are checkpointed, but are not part of the network. A step synchronises with the device
    only for synchronised BatchNorm.
    """

    def __init__(
        self,
        network: Segmenter,
        samples: TrainingSamples,
        settings: TrainingSettings,
        hardware: Hardware,
        training_methods: Mapping[str, Method] | None = None,
    ) -> None:
        prepare_encoder(network.encoder, settings.tuning)
        if uses_sync_batch_norm(hardware):
            network = convert_sync_batchnorm(network)  # PyTorch's converter drops timm's fused activations
        self.network = hardware.move_to_device(network)
        self.training_methods = hardware.move_to_device(nn.ModuleDict(training_methods))
        methods = dict(sorted({**get_methods(network), **(training_methods or {})}.items()))
        self.methods = list(methods.values())
        self.optimizer = build_optimizer(network, settings.optimizer, self.training_methods.parameters())
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.samples = samples
        self.settings = settings
        self.hardware = hardware
        self.min_batch_size = compute_min_batch_size(
            isinstance(network.head, DeepLabHead), settings, hardware
        )
        self._logit_offsets: Tensor | None = None
        # A teacher's labels may favour rare classes already, and self-training would compound that.
        if (strength := settings.loss.logit_adjustment) and not samples.unlabelled:
            frequencies = samples.compute_class_frequencies(network.classes)
            self._logit_offsets = compute_logit_offsets(frequencies, strength).to(hardware.device)
        self.step = 0
        self.steps = settings.steps
        self._forward_outputs = torch.compile(network.outputs) if settings.compile else network.outputs
        self._objective: nn.Module = _Objective(
            network, self.training_methods, self._compute_micro_batch_losses
        )
        if processes.get_world_size() > 1:
            self._objective = _wrap_in_ddp(self._objective, network, self.methods)
        self.uses_cuda_graphs = (
            can_capture(hardware.device)
            and processes.get_world_size() == 1
            and is_capturable(network, self.methods)
        )
        self._graphs = GraphCache()
        self._parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        self._full_batch: Batch
        """This rank's samples of the current batch."""
        self._micro_batch: Batch
        """The part of `_full_batch` in the current forward pass."""
        self._micro_batch_fraction = 1.0
        """The size of `_micro_batch`, divided by the batch size over all ranks."""
        self.training_seconds = 0.0
        """The time spent on loading and training, including the time before a resume."""
        self.method_state = {
            f"{name}.{key}": tensor
            for name, method in methods.items()
            for key, tensor in method.training_state(self).items()
        } | self.training_methods.state_dict()
        self.set_training_mode()

    @property
    def has_teacher(self) -> bool:
        return self.samples.has_teacher

    @property
    def new_class_count(self) -> int:
        return self.samples.new_class_count

    def set_training_mode(self) -> None:
        self.network.train()
        for module in self.network.modules():
            is_frozen = isinstance(module, _BatchNorm) and (
                self.settings.freeze_batch_norm or (module.affine and not module.weight.requires_grad)
            )
            if is_frozen or (not self.settings.dropout and isinstance(module, _DropoutNd | DropPath)):
                module.eval()

    def iter_batches(self, steps: range) -> Generator[Batch, None, None]:
        return iter_batches(
            self.samples, steps, self.settings.batch_size, self.hardware.device, self.settings.workers
        )

    def train_step(self, step: int, batch: Batch) -> Losses:
        """Train on this rank's samples. The returned losses sum over the ranks to those of the batch."""
        self.step = step
        seed = derive_seed(self.samples.seed, step)  # a seed per step makes dropout resumable
        seed_device(self.hardware.device, seed + processes.get_rank())
        apply_schedule(self.optimizer, step, self.steps, self.settings.optimizer)
        backward: Backward = self._replay_backward if self.uses_cuda_graphs else self._backward
        for method in self.methods:
            method.before_step(self)
            backward = partial(method.gradients, self, backward=backward)
        self.optimizer.zero_grad()
        fp32_context = self.hardware.autocast() if self.hardware.precision == "fp32" else nullcontext()
        with _enable_cudnn_benchmark(), fp32_context:  # no TF32 in the backward passes either
            losses = backward(batch)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for method in self.methods:
            method.after_step(self, batch)
        return {name: loss.detach() for name, loss in losses.items()}

    def get_trained_network(self) -> Segmenter:
        """Return the network to save, with any adapters merged."""
        network = next(filter(None, (method.network_to_save() for method in self.methods)), self.network)
        if self.settings.tuning.adapter == "none":
            return network
        merged = deepcopy(network)
        merge_adapters(merged, self.settings.tuning.keep)
        return merged

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.network.named_parameters()
        yield from self.training_methods.named_parameters("training_methods")

    def forward(self, images: Tensor) -> Outputs:
        with self.hardware.autocast():
            return self._forward_outputs(images)

    def autocast(self) -> AbstractContextManager[object]:
        return self.hardware.autocast()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.share_statistics()
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.set_training_mode()

    def share_statistics(self) -> None:
        """Broadcast the BatchNorm statistics of rank 0, which are saved. On CPUs they differ by rank."""
        if processes.get_world_size() > 1 and not uses_sync_batch_norm(self.hardware):
            for name, buffer in self.network.named_buffers():
                if name.endswith(("running_mean", "running_var")):
                    buffer.copy_(processes.total(buffer * processes.is_main_process()))

    def gradient_scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self.hardware.device))

    def shared_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.samples.seed, self.step, 0, 2])

    def whole_pictures(self, numbers: range) -> Iterator[tuple[Pixels, np.random.Generator]]:
        rank_indices = numbers[processes.get_rank() :: processes.get_world_size()]
        generators = (np.random.default_rng([self.samples.seed, index, 0, 3]) for index in rank_indices)
        return map_with_prefetch(
            lambda rng: (self.samples.sample_source_image(rng), rng), generators, get_io_thread_count()
        )

    def segmentation_losses(self, outputs: Outputs, labels: Tensor) -> Losses:
        def compute_denominator(count: Callable[[Tensor], Tensor]) -> Tensor:
            if labels is self._micro_batch.labels:
                return self.denominator(lambda batch: count(batch.labels))
            return count(labels).clamp(min=1)  # labels made by a method have no full batch

        if self._micro_batch.unannotated_classes is not None and labels is self._micro_batch.labels:
            outputs = exclude_classes(outputs, self._micro_batch.unannotated_classes)
        head_losses = self.network.head.losses(outputs, labels)
        if self._logit_offsets is not None:
            outputs = replace(outputs, logits=outputs.logits + self._logit_offsets)
        return head_losses or compute_segmentation_losses(
            self.network, outputs, labels, self.settings.loss, compute_denominator
        )

    def denominator(self, count: Callable[[Batch], Tensor]) -> Tensor:
        return processes.total(count(self._full_batch)).clamp(min=1) * self._micro_batch_fraction

    def calibration_batches(self, count: int) -> Generator[Batch, None, None]:
        start = self.steps + self.step  # past the end of the training stream
        return self.iter_batches(range(start, start + count))

    def _replay_backward(self, batch: Batch) -> Losses:
        """Run `_backward` from a CUDA graph. The gradients must be None on entry."""

        def backward(*tensors: Tensor) -> tuple[Losses, list[Tensor | None]]:
            losses = self._backward(batch.replace_tensors(tensors))
            return losses, [parameter.grad for parameter in self._parameters]

        losses, gradients = self._graphs.run(backward, batch.list_tensors())
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return dict(zip(losses, torch.stack(list(losses.values())).unbind(), strict=True))

    def _backward(self, batch: Batch) -> Losses:
        sizes = processes.all_gather_int(len(batch.images))
        if not min(sizes):
            raise DgsegError(
                f"A method left a rank no images. Raise 'batch_size' from {self.settings.batch_size}."
            )
        self._full_batch = batch
        summed = Losses()
        micro_batches = split_range_evenly(
            len(batch.images), max(1, min(self.settings.accumulate, min(sizes) // self.min_batch_size))
        )
        for indices in micro_batches:
            is_split = len(micro_batches) > 1
            self._micro_batch = batch.select(slice(indices.start, indices.stop)) if is_split else batch
            self._micro_batch_fraction = len(indices) / sum(sizes)
            with self._control_gradient_sync(indices is micro_batches[-1]):
                losses = self._objective(self._micro_batch)
                weight = self._micro_batch_fraction * processes.get_world_size()  # DDP averages over ranks
                self.scaler.scale(scale_loss(torch.stack(list(losses.values())).sum(), weight)).backward()
            for name, loss in losses.items():
                term = scale_loss(loss.detach(), self._micro_batch_fraction)
                summed[name] = summed[name] + term if name in summed else term
        return summed

    def _compute_micro_batch_losses(self, micro_batch: Batch) -> Losses:
        outputs = self.forward(micro_batch.images)
        for method in self.methods:
            method.observe(micro_batch)
        losses = self.segmentation_losses(outputs, micro_batch.labels)
        method_losses = Losses()
        for method in self.methods:
            terms = method.losses(self, micro_batch, outputs)
            if duplicates := terms.keys() & method_losses:
                raise DgsegError(
                    f"Two methods define the loss '{min(duplicates)}'. Remove one from 'methods'."
                )
            method_losses |= terms
        return losses | method_losses

    @contextmanager
    def _control_gradient_sync(self, should_sync: bool) -> Iterator[None]:
        if not isinstance(self._objective, DistributedDataParallel):
            yield
            return
        with warnings.catch_warnings(), nullcontext() if should_sync else self._objective.no_sync():
            warnings.filterwarnings("ignore", "Grad strides do not match")  # 1×1 kernels have one layout
            yield


def validate_batch_size(recipe: Recipe, hardware: Hardware) -> None:
    min_size = compute_min_batch_size(recipe.head.has_pooled_norm, recipe, hardware)
    micro_batch_count = max([recipe.accumulate, *(method.sub_batches for method in recipe.methods.values())])
    world_size = processes.get_world_size()
    if recipe.batch_size < min_size * world_size * micro_batch_count:
        raise DgsegError(
            f"A batch of {recipe.batch_size} is too small for {world_size} process(es) × {micro_batch_count} "
            f"micro-batch(es) of at least {min_size} image(s). Use fewer processes, lower 'accumulate', or "
            "raise 'batch_size'."
        )


def compute_min_batch_size(has_pooled_norm: bool, settings: TrainingSettings, hardware: Hardware) -> int:
    return 2 if has_pooled_norm and not (settings.freeze_batch_norm or uses_sync_batch_norm(hardware)) else 1


def uses_sync_batch_norm(hardware: Hardware) -> bool:
    """PyTorch supports synchronised BatchNorm only on GPUs."""
    return processes.get_world_size() > 1 and hardware.device.type == "cuda"


class _Objective(nn.Module):
    """Wraps all forward passes of a micro-batch, since DDP expects one forward call per backward pass."""

    def __init__(self, network: Segmenter, methods: nn.Module, losses: Callable[[Batch], Losses]) -> None:
        super().__init__()
        self.network = network
        self.methods = methods
        self.compute_losses = losses

    def forward(self, micro_batch: Batch) -> Losses:
        return self.compute_losses(micro_batch)


def _wrap_in_ddp(objective: nn.Module, network: Segmenter, methods: list[Method]) -> nn.Module:
    """`find_unused_parameters` slows every step, so it is enabled only if some may be unused."""
    trainable = [parameter for parameter in network.encoder.parameters() if parameter.requires_grad]
    probe = network.eval()(torch.zeros(1, 3, 64, 64, device=network.mean.device)).sum()
    gradients = torch.autograd.grad(probe, trainable, allow_unused=True) if trainable else ()
    may_have_unused = any(gradient is None for gradient in gradients) or any(
        parameter.requires_grad for method in methods for parameter in method.parameters()
    )
    # Buffers need no broadcast: methods all-reduce theirs, and no training step reads BatchNorm statistics.
    key = "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers"
    return DistributedDataParallel(
        objective,
        find_unused_parameters=may_have_unused,
        **{key: False},  # type: ignore[arg-type]
    )


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Enable cuDNN autotuning, which speeds up fixed-size crops but slows down evaluation."""
    cudnn = torch.backends.cudnn
    previous, cudnn.benchmark = cudnn.benchmark, not cudnn.deterministic
    try:
        yield
    finally:
        cudnn.benchmark = previous
