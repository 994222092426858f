"""Settings of inference."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, field_validator

from dgseg.augment.settings import AugmentSettings, AutoResizeRule
from dgseg.errors import validate_choice
from dgseg.media.sizing import MIN_SIDE, Size, TilingRule, format_area
from dgseg.settings import AUTO, OR_AUTO

EnsembleKind = Literal["encoder", "mean", "product"]

MaskEncoding = Literal["indices", "cityscapes", "colours", "labels"]
"""A mask's pixel values: class indices, Cityscapes ids, dgseg's colours, or the dataset's label values."""


class InferenceOptions(TilingRule):
    """The forward passes that make one mask."""

    blend: bool = True
    """Space tiles evenly and blend their overlaps. False is the papers' sliding window: a uniform mean."""
    flip: bool = False
    scales: tuple[Annotated[float, Field(ge=0.1, le=4)], ...] = Field((1.0,), min_length=1, max_length=16)
    """Scale factors that are applied after the resize rule."""


class InferenceKeywords(TypedDict, total=False):
    """The options of `load`, `evaluate` and `predict`. None is the same as omitting one."""

    size: str | None
    """Overrides the model's resize rule: "native", "0.3MP" or "1024x512", for example."""
    window: int | None
    """Overrides the longest side of the model's tiles. With 0, only a very large image is tiled."""
    stride: int | None
    """The maximum step between tiles; with a `window`, by default two thirds of it."""
    flip: bool | None
    """Average with the mirrored image's prediction."""
    scales: Sequence[float] | None
    """Scale factors on the resize rule, whose predictions are averaged."""
    ensemble: EnsembleKind | None
    """Run all members of a ReVT run, or all the given models."""
    decoder: int | None
    """The member, counted from 0, whose head the "encoder" ensemble uses."""
    runtime: str | None
    """For an .onnx file: "onnxruntime", "openvino", or "auto" for the faster."""
    bit_depth: int | None
    """The number of bits that 16-bit images use. It overrides the model's stored range."""
    value_range: tuple[int, int] | None
    """Instead of `bit_depth`: the 16-bit values that become black and white."""


def collect_option_overrides(**options: Any) -> dict[str, Any]:
    """The `InferenceKeywords` that override `InferenceOptions`. A new window resets the stride."""
    for key in options:
        validate_choice("keyword", key, InferenceKeywords.__annotations__)
    overrides = {
        key: value
        for key, value in options.items()
        if key in InferenceOptions.model_fields and value is not None and (key != "scales" or len(value))
    }
    return {"stride": 0} | overrides if "window" in overrides else overrides


class InferenceSettings(AutoResizeRule):
    size: str = AUTO
    """A resize rule, or "auto" to resize images to the scale of the training images."""
    window: Annotated[int, Field(ge=0, le=2**14), *OR_AUTO] = 0
    """The longest side of a tile, or 0 for no tiling."""

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: int) -> int:
        if 0 < window < MIN_SIDE:
            raise ValueError(f"use 0, or {MIN_SIDE} or more")
        return window

    def resolve_rule(self, augment: AugmentSettings, source_sizes: Sequence[Size]) -> TilingRule:
        """The rule to store in a model that was trained on images of `source_sizes`."""
        size, training_rule = self.size, augment.resize
        if size == AUTO and self.window and training_rule.has_fixed_scale:
            percent = 100 * training_rule.compute_scale_factor(1, 1) * augment.typical_scale
            size = "native" if percent == 100 else f"{min(max(percent, 1), 400):.4g}%"
        elif size == AUTO:
            size = format_area(augment.compute_typical_area(source_sizes))
        return TilingRule(size=size, antialias=self.antialias).with_window(self.window)
