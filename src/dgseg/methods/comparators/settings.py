"""Settings of the eight comparators. The defaults are the published ones, where there are any."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from dgseg.methods.settings import MethodSettings


class IbnSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.ibn:Ibn"


class RobustNetSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.robustnet:RobustNet"
    training_only: ClassVar = {"weight", "clusters", "warmup", "calibration", "selective"}

    weight: NonNegativeFloat = 0.6
    clusters: int = Field(3, ge=2, le=64)
    warmup: float = Field(0.115, ge=0, lt=1)
    """The fraction of the steps before the calibration."""
    calibration: float = Field(0.0125, gt=0, le=1)
    """The number of images in each of the ten calibration rounds, as a fraction of the steps."""
    selective: bool = True
    """If false, all covariances are whitened from the first step, without calibration."""


class SanSawSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.sansaw:SanSaw"
    training_only: ClassVar = {"weight", "whitening"}
    weighs_classes: ClassVar = True

    classes: tuple[str, ...] = Field(("road", "sky", "building", "sidewalk", "vegetation"), min_length=2)
    weight: NonNegativeFloat = 0.1
    whitening: bool = True
    """Add the whitening loss (SAW). The authors' code disables it."""
    regions: bool = True
    """Exclude each class's lowest-activation cluster of pixels. The authors' code fails to do so."""


class WildNetSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.wildnet:WildNet"
    training_only: ClassVar = {
        *("style_weight", "consistency_weight", "content_weight", "temperature", "grid", "wild_grid", "queue")
    }

    style_weight: NonNegativeFloat = 1.0
    consistency_weight: NonNegativeFloat = 10.0
    content_weight: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 0.07
    grid: int = Field(64, ge=1, le=128)
    """The side of the grid on which a source crop's pixels are contrasted."""
    wild_grid: int = Field(16, ge=1, le=128)
    """The side of the grid on which a reference ("wild") image's embeddings are added to the queue."""
    queue: int = Field(393_216, ge=1, le=2**22)

    @property
    def references(self) -> int:
        return 1


class MldgSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.mldg:Mldg"
    stored: ClassVar = False
    training_only: ClassVar = {"inner_rate"}
    sub_batches: ClassVar = 2
    trains_on: ClassVar = ("jitter", "blur")

    inner_rate: NonNegativeFloat = 0.0025
    """The inner step's learning rate at the schedule's peak: a quarter of the published outer rate."""


class PinTheMemSettings(MldgSettings):
    implementation: ClassVar = "dgseg.methods.comparators.pinthemem:PinTheMem"
    stored: ClassVar = True
    training_only: ClassVar = {
        *("inner_rate", "momentum", "read_weight", "diversity_weight", "recognition_weight", "calibration")
    }

    momentum: float = Field(0.8, ge=0, le=1)
    read_weight: NonNegativeFloat = 0.02
    diversity_weight: NonNegativeFloat = 0.4
    recognition_weight: NonNegativeFloat = 0.2
    calibration: float = Field(0.04, gt=0, le=1)
    """The number of batches that initialise the memory, as a fraction of the steps."""


class DrpcSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.drpc:Drpc"
    stored: ClassVar = False
    training_only: ClassVar = {"copies", "styliser", "weights"}

    copies: int = Field(2, ge=1, le=15)
    styliser: Literal["histogram", "moments"] = "histogram"
    """Match each colour channel to the reference's histogram, or only to its mean and standard deviation."""
    weights: tuple[NonNegativeFloat, NonNegativeFloat] = (0.5, 1.0)
    """The weights of the consistency losses on the encoder's last two feature maps."""

    @property
    def references(self) -> int:
        return self.copies


class FsdrSettings(MethodSettings):
    implementation: ClassVar = "dgseg.methods.comparators.fsdr:Fsdr"
    stored: ClassVar = False
    training_only: ClassVar = {"lowest", "highest"}

    lowest: int = Field(2, ge=0, le=64)
    highest: int = Field(32, ge=0, le=64)
    """`lowest` and `highest` are the numbers of the 64 DCT frequencies that are randomised at each end."""

    @property
    def references(self) -> int:
        return 1
