"""How the papers run a model on each dataset, and which pixels they score."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from dgseg.errors import validate_choice
from dgseg.media.images import Pixels
from dgseg.media.raster import DecodedImage

_CROP_SIDE = 1536


@dataclass(frozen=True)
class ScoredRegion:
    """The region of an image and its label that is scored."""

    title: str
    apply: Callable[[Pixels, Pixels], tuple[Pixels, Pixels]]

    def crop_sample(self, image: DecodedImage, label: Pixels) -> tuple[DecodedImage, Pixels]:
        """Apply the region to `image`, its nodata mask and `label`."""
        rgb, label = self.apply(image.rgb, label)
        if image.nodata is None:
            return DecodedImage(rgb), label
        _, nodata = self.apply(image.rgb, image.nodata.view(np.uint8))
        return DecodedImage(rgb, nodata.view(np.bool_)), label


def _resize_pair(image: Pixels, label: Pixels, width: int) -> tuple[Pixels, Pixels]:
    return (
        np.asarray(Image.fromarray(image).resize((width, _CROP_SIDE), Image.Resampling.BICUBIC)),
        np.asarray(Image.fromarray(label).resize((width, _CROP_SIDE), Image.Resampling.NEAREST)),
    )


def _crop_central_square(image: Pixels, label: Pixels) -> tuple[Pixels, Pixels]:
    side = min(label.shape)
    top, left = (round((length - side) / 2) for length in label.shape)
    square = (slice(top, top + side), slice(left, left + side))
    return _resize_pair(image[square], label[square], _CROP_SIDE)


def _crop_central_columns(image: Pixels, label: Pixels) -> tuple[Pixels, Pixels]:
    """RobustNet pads narrow images with black, and labels the padding 0, which is road."""
    width = max(1, int(label.shape[1] / label.shape[0] * _CROP_SIDE))
    margin = max(_CROP_SIDE - width, 0)
    left = round((width + 2 * margin - _CROP_SIDE) / 2) - margin
    image, label = (
        np.asarray(Image.fromarray(pixels).crop((left, 0, left + _CROP_SIDE, _CROP_SIDE)))
        for pixels in _resize_pair(image, label, width)
    )
    return image, label


FULL_IMAGE_REGION = ScoredRegion("label resolution", lambda image, label: (image, label))


@dataclass(frozen=True)
class EvalProtocol:
    options: Mapping[str, Any] = field(default_factory=dict)
    """Overrides of the model's `InferenceOptions`."""
    size_by_kind: Mapping[str, str] = field(default_factory=dict)
    """The resize rules that apply only to one kind of dataset."""
    mapillary_region: ScoredRegion = FULL_IMAGE_REGION

    def get_options(self, kind: str) -> dict[str, Any]:
        return {**self.options, **({"size": self.size_by_kind[kind]} if kind in self.size_by_kind else {})}

    def get_scored_region(self, kind: str) -> ScoredRegion:
        return self.mapillary_region if kind.startswith("mapillary") else FULL_IMAGE_REGION


_NATIVE_OPTIONS = {"size": "native", "window": 0, "stride": 0}
_BOX_OPTIONS = _NATIVE_OPTIONS | {"size": "1024x512", "antialias": False}
EVAL_PROTOCOLS = {
    "model": EvalProtocol(),
    "revt": EvalProtocol(_BOX_OPTIONS),
    "spcnet": EvalProtocol(
        _NATIVE_OPTIONS,
        mapillary_region=ScoredRegion("the central square, at 1536×1536", _crop_central_square),
    ),
    "robustnet": EvalProtocol(
        _NATIVE_OPTIONS,
        mapillary_region=ScoredRegion(
            "height 1536, the central 1536 columns, padding counted as road", _crop_central_columns
        ),
    ),
    "sliding": EvalProtocol(
        _BOX_OPTIONS | {"window": 512, "stride": 341, "blend": False}, size_by_kind={"bdd100k": "1280x720"}
    ),
}


def get_protocol(name: str) -> EvalProtocol:
    validate_choice("protocol", name, EVAL_PROTOCOLS)
    return EVAL_PROTOCOLS[name]
