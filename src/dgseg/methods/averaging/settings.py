"""Settings of ReVT's members and of their weight average."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from dgseg.augment.settings import Preset
from dgseg.errors import DgsegError
from dgseg.settings import Settings

AverageScope = Literal[
    "encoder",
    "decoder",
    "full",
    "patch-embedding",
    "attention",
    "mix-ffn",
    "convolutional",
    "fully-connected",
]


class MemberSettings(Settings):
    presets: tuple[Preset, ...] = Field((1,), min_length=1, max_length=64)
    """One model is trained for each entry, under that augmentation preset."""


class AverageSettings(Settings):
    scope: AverageScope = "encoder"
    decoder: NonNegativeInt = 0
    """The index of the member that provides every tensor outside `scope`."""
    weights: tuple[NonNegativeFloat, ...] = ()
    """One weight per member, normalised to sum to 1. Empty means equal weights."""

    def normalise_weights(self, member_count: int) -> list[float]:
        """Return `weights` normalised to sum to 1. Raises if the settings do not match `member_count`."""
        if self.decoder >= member_count:
            raise DgsegError(
                f"The decoder {self.decoder} does not exist among {member_count} member(s). "
                f"Choose from 0 to {member_count - 1}."
            )
        weights = self.weights or (1.0,) * member_count
        if len(weights) != member_count or not sum(weights):
            raise DgsegError(
                f"The weights {list(weights)} do not fit {member_count} member(s). "
                "Pass one weight per member, with a positive sum."
            )
        return [weight / sum(weights) for weight in weights]
