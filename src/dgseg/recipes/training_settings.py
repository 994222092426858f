"""The settings of the optimiser, of encoder tuning, of the losses and of the training loop."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from dgseg.settings import OR_AUTO, Settings

DomainMode = Literal["sources", "effects", "single"]
AdapterType = Literal["none", "lora", "soma"]


class OptimizerSettings(Settings):
    """The defaults are ReVT's "SegFormer" set-up."""

    kind: Literal["adamw", "sgd"] = "adamw"
    lr: NonNegativeFloat = 6e-5
    """The peak learning rate of the encoder."""
    head_lr: NonNegativeFloat = 6e-4
    """The peak learning rate of all parameters outside the encoder."""
    min_lr: NonNegativeFloat = 0.0
    """The minimum to which both learning rates decay."""
    power: NonNegativeFloat = 1.0
    """The exponent of the schedule `min_lr + (lr - min_lr) * (1 - step / steps) ** power`."""
    exponential: NonNegativeFloat = 0.0
    """Above 0, the decay factor is `exp(-exponential * step / steps)` instead of the polynomial."""
    warmup: float = Field(0.0375, ge=0, le=1)
    """The fraction of the steps over which the learning rates rise linearly."""
    layer_decay: float = Field(1.0, gt=0, le=1)
    """Layer-wise learning rate decay: block n of N gets `lr * layer_decay ** (N - n)`."""
    weight_decay: NonNegativeFloat = 0.01
    anneal_weight_decay: bool = False
    """Anneal `weight_decay` to 0 with a cosine schedule, as SoMA does."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, or AdamW's first beta."""


class TuningSettings(Settings):
    frozen: float = Field(0.0, ge=0, le=1)
    """The fraction of encoder blocks to freeze, counted from the input. Above 0, the stem is frozen too."""
    adapter: AdapterType = "none"
    """Freeze the encoder, and train low-rank adapters in the blocks after `frozen`. Saving merges them."""
    rank: int = Field(16, ge=1, le=4096)
    """The rank of the adapters."""
    keep: float = Field(1.0, ge=0, le=1)
    """Adapted layers are saved as `initial + keep * (trained - initial)`, as in WiSE-FT."""
    head_steps: Annotated[int, Field(ge=0, le=1_000_000), *OR_AUTO] = 0
    """Steps that train only the head, on cached encoder features, before the first full step."""
    calibrate_area: bool = False
    """After training, correct the bias of each class whose predicted area on the sources is wrong."""
    round_weights: bool = False
    """After training, round a ViT's linear layers to fp16 values, which halves their size in an export."""


class LossSettings(Settings):
    mean_over: Literal["all", "labelled"] = "all"
    """The pixels in the cross-entropy's denominator. ReVT counts the ignored ones too."""
    dice: NonNegativeFloat = 0.0
    """The weight of a Dice term, in which a small class counts as much as a large one."""
    thin_recall: Annotated[float, Field(ge=0), *OR_AUTO] = 0.0
    """The weight of a recall term on structures that are less than five pixels wide."""
    class_weights: dict[str, Annotated[float, Field(ge=0, le=1e4)]] = Field(default_factory=dict)
    """Cross-entropy weights by class name. Unlisted classes have the weight 1."""
    logit_adjustment: float = Field(0.0, ge=0, le=1)
    """The losses use `logits + logit_adjustment * log(class frequency)`, which favours rare classes.

    It is ignored in a training with unlabelled images or a teacher.
    """
    auxiliary_weight: NonNegativeFloat = 0.4
    auxiliary_labels: Literal["full", "shrunk"] = "full"
    """'full' upsamples the auxiliary logits (ReVT), and 'shrunk' downsamples the labels (SPC-Net)."""


class TrainingSettings(Settings):
    steps: Annotated[int, Field(ge=1, le=10**8), *OR_AUTO] = 40_000
    """The number of optimiser steps per member."""
    batch_size: int = Field(2, ge=1, le=2**16)
    """The number of crops per step, summed over all processes."""
    alternate_sources: bool = False
    """Fill a batch from one source, in round-robin order. `steps` counts the batches of all sources."""
    seed: int = Field(0, ge=0, lt=2**63)
    domains: DomainMode = "sources"
    """The domain index that methods get for a crop: its source, the effect applied to it, or always 0."""
    init: str = ""
    """The path of a trained model to fine-tune. `encoder.weights` is then ignored."""
    adapt: bool = False
    """Keep the classes of `init`, append the sources' new ones, and record new images as target data."""
    watch: bool = True
    """In an adaptation, stop if self-training collapses, and reject a model that scores below `init`."""
    teacher: str = ""
    """The path of a model that pseudo-labels the unlabelled images, or the source images without any."""
    self_teacher: Literal["average", "initial", "auto"] = "average"
    """Without `teacher`, what predicts an adaptation's pseudo-labels: a moving average, or `init`.

    With "initial", the result is also averaged with `init`.
    """
    teacher_pictures: PositiveInt = 2000
    """The maximum number of images to pseudo-label. They are evenly spaced, and the rest are not used."""
    keep_pictures: bool = True
    """If false, the run's `findings.json` and report contain no images. A resume cannot re-enable it."""
    accumulate: PositiveInt = 1
    """Gradient accumulation over this many micro-batches per process, to save memory."""
    freeze_batch_norm: bool = False
    """BatchNorm uses and keeps its stored statistics. Its scales and shifts are still trained."""
    dropout: bool = True
    """If false, all dropout and drop path layers are disabled."""
    checkpoint_every: PositiveInt = 1000
    """The number of steps between checkpoints, and between the collapse checks of an adaptation."""
    dev_every: int = Field(0, ge=0)
    """The number of steps between evaluations on the dev sets. 0 means `steps / 10`."""
    compile: bool = False
    """Run the forward pass through `torch.compile`."""
    frame_cache: str = ""
    """A directory for caching decoded and downsampled source frames. Empty disables the disk cache."""
    workers: int = Field(-1, ge=-1, le=256)
    """The number of loader processes. -1 means none on a CPU, and up to 16 with a GPU."""
    optimizer: OptimizerSettings = OptimizerSettings()
    tuning: TuningSettings = TuningSettings()
    loss: LossSettings = LossSettings()
