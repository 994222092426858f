"""Settings of training on pseudo-labels."""

from typing import ClassVar

from pydantic import Field

from dgseg.methods.settings import MethodSettings


class TeachingSettings(MethodSettings):
    implementation: ClassVar[str] = "dgseg.methods.teaching.method:Teaching"
    stored: ClassVar[bool] = False

    share: float = Field(0.75, gt=0, le=1)
    """The fraction of each batch that is replaced by unlabelled crops."""
    strong: float = Field(0.5, ge=0, le=1)
    """The probability that the student receives an unlabelled crop with colour jitter and blur."""
    mix: float = Field(0.5, ge=0, le=1)
    """The probability of pasting some classes of another unlabelled crop onto it."""
    paste: float = Field(0.3, ge=0, le=1)
    """The probability of pasting some classes of the labelled crop that it replaces."""
    mask: float = Field(0.0, ge=0, le=1)
    """The probability of masking half of its patches."""
    threshold: float = Field(0.0, ge=0, le=1)
    """The minimum confidence of a pseudo-label. For each class, it is capped at the class's mean."""
    momentum: float = Field(0.99, ge=0, le=1)
    """The momentum of the moving average that predicts pseudo-labels if the run has no teacher."""
