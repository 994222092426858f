"""Settings of SPC-Net's two methods. The defaults suit short runs; the paper's recipes override them."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from dgseg.methods.settings import MethodSettings


class BaseSettings(MethodSettings):
    """The settings that style bases and prototypes have in common."""

    probe_title: ClassVar = "SPC-Net"

    momentum: float = Field(0.9, ge=0, le=1)
    warm_start: bool = True
    """Use the cumulative mean, with momentum n / (n + 1) after n updates, until that exceeds `momentum`."""
    mask_unused: bool = True
    """Exclude bases that were never updated from predictions."""


class StyleProjectionSettings(BaseSettings):
    implementation: ClassVar = "dgseg.methods.spcnet.methods:ProjectionMethod"
    training_only: ClassVar = {"momentum", "warm_start", "detach"}

    sites: tuple[str, ...] = ()
    """Empty means the first two: s0 and s1 of a CNN, s1 and s2 of MiT, block0 and block1 of a ViT."""
    mode: Literal["weighted", "substitution", "normalisation"] = "weighted"
    """The output style: a weighted sum of all bases, the nearest base, or zero mean and unit variance."""
    distance: Literal["wasserstein", "ratio", "kl"] = "wasserstein"
    per_channel: bool = False
    """Compute separate base weights for each channel."""
    temperature: PositiveFloat = 0.05
    """Below the paper's 1, the weights favour the nearest base more."""
    detach: bool = False
    """Stop gradients through the input's mean and standard deviation."""


class SemanticClusteringSettings(BaseSettings):
    implementation: ClassVar = "dgseg.methods.spcnet.methods:ClusteringMethod"
    training_only: ClassVar = {
        "momentum",
        "warm_start",
        "shared_start",
        "momentum_ramp",
        "variance_weight",
        "discrimination_weight",
        "positives",
    }

    momentum: float = Field(0.999, ge=0, le=1)
    warm_start: bool = False
    shared_start: bool = True
    """Initialise all prototypes of a class identically, since different ones would separate its domains."""
    momentum_ramp: bool = False
    """Use exp(−0.1·(1 − t/T)²) instead of `momentum`."""
    width: int = Field(256, ge=2, le=8192)
    """The number of embedding channels."""
    logits: Literal["auto", "layer-norm", "temperature"] = "temperature"
    """How cosines become logits. "auto" takes the paper's LayerNorm over classes if there are 8 or more."""
    temperature: PositiveFloat = 0.1
    variance_weight: NonNegativeFloat = 0.3
    """The paper's β."""
    discrimination_weight: NonNegativeFloat = 1.0
    """The paper's γ."""
    positives: Literal["mean", "each"] = "mean"
    """Eq. 12 with the mean over the positives (the author's code), or one term for each (the paper)."""
