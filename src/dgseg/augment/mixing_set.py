"""The mixing images of PixMix: rendered fractals, or the images in a directory."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from dgseg.augment.fractals import render_fractal
from dgseg.augment.geometry import resize_image, sample_window
from dgseg.augment.settings import FRACTALS, PixMixSettings
from dgseg.media.images import Pixels, find_setting_images, read_image, resolve_file_value_range
from dgseg.media.value_range import MIN_BIT_DEPTH_RANGE

_FRACTAL_COUNT = 256
_FRACTAL_SIDE = 256


@lru_cache(_FRACTAL_COUNT)
def _render_cached_fractal(seed: int, index: int) -> Pixels:
    """All members of a run share the result, so callers must not modify it."""
    return render_fractal(_FRACTAL_SIDE, np.random.default_rng([seed, index]))


class MixingSet:
    def __init__(self, settings: PixMixSettings) -> None:
        self.files: list[Path] = []
        self._seed = settings.fractal_seed
        if settings.pictures != FRACTALS:
            hint = f'Correct the path, or set it to "{FRACTALS}".'
            self.files = find_setting_images("augment.pixmix.pictures", settings.pictures, hint)
        self.value_range = resolve_file_value_range(self.files, trained_range=MIN_BIT_DEPTH_RANGE)

    def sample_crop(self, crop: int, rng: np.random.Generator) -> Pixels:
        """Sample a crop×crop×3 window of a random image whose short side is resized to 9/8 of `crop`."""
        if self.files:
            image = read_image(self.files[rng.integers(len(self.files))], self.value_range)
        else:
            image = _render_cached_fractal(self._seed, int(rng.integers(_FRACTAL_COUNT)))
        # Cropping before resizing is equivalent, and avoids upsampling a full panorama.
        side = max(1, round(min(image.shape[:2]) * 8 / 9))
        return resize_image(image[sample_window(image.shape, side, rng)], (crop, crop))
