"""The augmentation settings and presets."""

import math
from collections.abc import Iterable
from statistics import median
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from dgseg.media.sizing import MIN_SIDE, ResizeRule, Size
from dgseg.settings import AUTO, OR_AUTO, Settings

Preset = Literal[1, 2, 3, 4, 5, 6, "robustnet"]
AugmentStep = Literal["bilateral", "flip", "photo", "pixmix", "jitter", "blur"]
Effect = Literal[
    "brightness", "shadow", "snow", "rain", "fog", "sun-flare", "speed", "autumn", "gravel", "manhole"
]

PRESETS: dict[Preset, tuple[AugmentStep, ...]] = {
    1: ("flip", "photo"),
    2: ("flip",),
    3: (),
    4: ("flip", "pixmix"),
    5: ("bilateral", "flip", "photo"),
    6: ("bilateral", "flip", "pixmix"),
    "robustnet": ("flip", "jitter", "blur"),
}
"""The steps after resizing and cropping. The numbers are those of the ReVT paper."""

FRACTALS = "fractals"


class PixMixSettings(Settings):
    arithmetic: Literal["intended", "released"] = "intended"
    """PixMix as it was published, or the 8-bit wrap-around of ReVT's release."""
    pictures: str = FRACTALS
    """A directory of mixing images, or "fractals" to render them."""
    fractal_seed: int = Field(0, ge=0)
    rounds: int = Field(4, ge=0, le=100)
    """The maximum number of mixing rounds, k in the paper."""
    beta: PositiveFloat = 3.0


class EffectSettings(Settings):
    probability: float = Field(0.0, ge=0, le=1)
    """The probability of applying one strong effect to a crop, after the preset."""
    kinds: tuple[Effect, ...] = Field(get_args(Effect)[:8], min_length=1)
    """Sampled uniformly. The default excludes gravel and manhole, which add content rather than style."""


class AutoResizeRule(ResizeRule):
    """A `ResizeRule` whose `size` may be "auto" until the sources are measured."""

    @field_validator("size")
    @classmethod
    def check_size(cls, size: str) -> str:
        return size if size == AUTO else ResizeRule.check_size(size)


class AugmentSettings(Settings):
    resize: AutoResizeRule = AutoResizeRule()
    scale: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """The range of a random scale factor that is applied in addition to `resize`."""
    crop: Annotated[int, Field(ge=MIN_SIDE, le=8192), *OR_AUTO] = 512
    max_class_share: float = Field(0.75, gt=0, le=1)
    """A crop is resampled, up to ten times, if one class covers this fraction of it. 1 accepts any."""
    class_uniform: float = Field(0.0, ge=0, le=1)
    """The fraction of crops that are divided evenly among the classes, and contain their class."""
    rarity: float = Field(0.0, ge=0, le=1)
    """Above 0, class-uniform crops favour rare classes, with `weight = pixel_frequency ** -rarity`."""
    close_gaps: float = Field(0.0, ge=0, le=0.1)
    """Label gaps in `gap_classes` are filled up to a width of `close_gaps * sqrt(image_area)`."""
    gap_classes: tuple[str, ...] = Field(
        ("vegetation", "tree", "fence", "bicycle", "motorcycle", "cyclist"), max_length=255
    )
    flip: float = Field(0.5, ge=0, le=1)
    """The probability of a horizontal flip."""
    vertical_flip: float = Field(0.0, ge=0, le=1)
    """The probability of a vertical flip."""
    quarter_turn: float = Field(0.0, ge=0, le=1)
    """The probability of a rotation by 90 degrees, in either direction."""
    low_contrast: Annotated[float, Field(ge=0, le=1), *OR_AUTO] = 0.0
    """The probability of reducing a crop's contrast and adding noise, before the preset."""
    bilateral_diameters: tuple[int, int] = (1, 14)
    """ReVT's release also samples 0, which OpenCV turns into a very slow 225-pixel window."""
    references: str = ""
    """A directory of unlabelled images for the methods that need them. If empty, the sources are used."""
    pixmix: PixMixSettings = PixMixSettings()
    effects: EffectSettings = EffectSettings()

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if not self.scale[0] <= self.scale[1] <= 16:
            raise ValueError(f"expected scale = [low, high] with low <= high <= 16, got {list(self.scale)}")
        if not 0 <= self.bilateral_diameters[0] <= self.bilateral_diameters[1] <= 255:
            raise ValueError(
                "expected bilateral_diameters = [low, high] with 0 <= low <= high <= 255, "
                f"got {list(self.bilateral_diameters)}"
            )
        return self

    @property
    def typical_scale(self) -> float:
        """The factor within `scale` that is closest to 1."""
        return min(max(1.0, self.scale[0]), self.scale[1])

    def compute_typical_area(self, source_sizes: Iterable[Size]) -> float:
        """The median pixel count of the source images after resizing at `typical_scale`."""
        return median(math.prod(self.resize.compute_size(*size, self.typical_scale)) for size in source_sizes)
