"""The types of image that a predictor accepts."""

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dgseg.errors import DgsegError
from dgseg.files import PathLike, expand_path
from dgseg.media.images import convert_to_raster, read_raster
from dgseg.media.raster import DecodedImage
from dgseg.media.value_range import FULL_RANGE, ValueRange, resolve_value_range
from dgseg.messages import Message, format_option

ImageLike = NDArray[np.uint8] | NDArray[np.uint16] | PathLike | Image.Image | DecodedImage
"""An image file, a Pillow image, or an array of 8 or 16 bits: H×W grey, H×W×3 RGB or H×W×4 RGBA."""

RANGE_OPTIONS = Message(format_option("bit_depth"), " or ", format_option("value_range"))


def load_image(
    image: ImageLike, requested_range: ValueRange | None, trained_range: ValueRange | None
) -> DecodedImage:
    """Decode `image`. Without `requested_range` or `trained_range`, a 16-bit image must use the full range.

    A range that is measured on each image separately would give a camera's frames different mappings.
    """
    if isinstance(image, DecodedImage):
        return image
    name: object = "The image"
    if isinstance(image, str | os.PathLike):
        name = expand_path(image)
        raster = read_raster(name)
    else:
        raster = convert_to_raster(image)
    value_range = requested_range or trained_range
    if not (requested_range or (trained_range and trained_range.bit_depth)):  # `decode` checks a bit depth
        resolved_range = resolve_value_range([(name, raster.compute_sample_stats())], None, trained_range)
        if resolved_range not in (None, value_range or FULL_RANGE):
            raise DgsegError(
                f"{name} has 16-bit samples that fit into {resolved_range}, and the model has no recorded "
                "range. Load it with the camera's ",
                RANGE_OPTIONS,
                ".",
            )
    return raster.decode(value_range, name)


def validate_image_batch(images: Iterable[ImageLike]) -> Iterable[ImageLike]:
    """Reject a single image: a path is iterable too, and an RGB array's rows would be read as grey images."""
    shape: tuple[int, ...] = getattr(images, "shape", ())
    if isinstance(images, str | os.PathLike | Image.Image) or (len(shape) == 3 and shape[2] <= 4):
        raise DgsegError(
            "'pictures' must be an iterable of images, got one image. Put it into a list, or call predict."
        )
    return images
