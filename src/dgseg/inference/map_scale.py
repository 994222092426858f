"""The scale of a map that is far larger than a model's training images."""

import math
from collections.abc import Callable, Sequence

from dgseg.media.errors import MediaError
from dgseg.media.sizing import ResizeRule
from dgseg.messages import format_option
from dgseg.modelfile.config import Provenance

_MAX_AREA_RATIO = 4
"""A map with more than this multiple of the training images' pixels gets their scale factor."""
_MIN_SCALE_FACTOR = 0.25
"""The smallest accepted scale factor, if the model does not record the size of its training images."""


def choose_map_size(
    rule: ResizeRule, provenance: Provenance, shape: Sequence[int], name: object, is_map: Callable[[], bool]
) -> str | None:
    """The `size` for a map of `shape` (H×W), such as "50%", or None if `rule` suits it.

    An area or a box suits photos, which show a similar scene at any pixel count. A larger map covers more
    ground instead, so it is resized by the same factor as the training images. `is_map` is called only for an
    image that is too large.
    """
    height, width = shape[:2]
    if rule.has_fixed_scale:
        return None
    sizes = (source.image_size for source in provenance.sources if source.image_size)
    if training_size := max(sizes, key=math.prod, default=None):
        if height * width <= _MAX_AREA_RATIO * math.prod(training_size) or not is_map():
            return None
        return f"{min(max(round(100 * rule.compute_scale_factor(*training_size)), 1), 400)}%"
    factor = rule.compute_scale_factor(height, width)
    if factor >= _MIN_SCALE_FACTOR or not is_map():
        return None
    raise MediaError(
        name,
        f"has {width}×{height} pixels, which the model's size {rule.size} would scale to "
        f"{100 * factor:.3g}%. Pass ",
        format_option("size", "native"),
        " or a percentage that gives objects their size in training, or ",
        format_option("size", rule.size),
        " to accept this scale.",
    )
