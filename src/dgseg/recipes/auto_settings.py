"""The settings that may be "auto", and the base values from which they are resolved."""

from pydantic import Field, field_validator

from dgseg.media.sizing import MIN_SIDE, ResizeRule
from dgseg.settings import Settings

AUTO_KEYS = {
    "augment.resize.size": "size",
    "augment.crop": "crop",
    "augment.low_contrast": None,
    "loss.thin_recall": None,
    "steps": "steps",
    "tuning.head_steps": None,
    "self_teacher": None,
    "inference.window": None,
}
"""Maps a setting that may be "auto" to the key of its base value in `[auto]`, if it has one."""


class AutoSettings(Settings):
    """Base values for typical images, which the sources adjust. 0 and "" mean that no base is set."""

    size: str = ""
    """The area to which images are resized, such as "0.4MP". Thin objects raise it."""
    crop: int = Field(0, ge=0, le=8192)
    """The crop side in pixels. Small images lower it."""
    steps: int = Field(0, ge=0, le=10**7)
    """The step count, which is scaled with the square root of the amount of data."""

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        if size and not ResizeRule.check_size(size).lower().endswith("mp"):
            raise ValueError('expected an area such as "0.4MP"')
        return size

    @field_validator("crop")
    @classmethod
    def _check_crop(cls, crop: int) -> int:
        if 0 < crop < MIN_SIDE:
            raise ValueError(f"expected 0, or at least {MIN_SIDE}")
        return crop
