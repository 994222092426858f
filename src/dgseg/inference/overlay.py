"""Drawing a mask over its image."""

from collections.abc import Sequence

import cv2
import numpy as np

from dgseg.data.classes import IGNORE_INDEX, Colour
from dgseg.media.images import Pixels


def draw_overlay(image: Pixels, mask: Pixels, colours: Sequence[Colour]) -> Pixels:
    """Blend the H×W×3 `image` 1:1 with the colours of its H×W `mask`. Ignored pixels are unchanged."""
    lut = np.resize(np.array(colours, np.uint8), (256, 1, 3))
    blended = np.asarray(cv2.addWeighted(image, 0.5, cv2.applyColorMap(mask, lut), 0.5, 0), np.uint8)
    if mask.max() == IGNORE_INDEX:
        np.copyto(blended, image, where=(mask == IGNORE_INDEX)[..., None])
    return blended
