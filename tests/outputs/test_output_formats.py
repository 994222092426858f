"""The output formats and their writers."""

import numpy as np
from support import COLOURS, make_synthetic_pair, write_file

from dgseg.media.images import read_image
from dgseg.outputs.formats import encode_overlay


def test_encode_overlay_gives_same_result_in_strips(tmp_path, monkeypatch):
    image, mask = make_synthetic_pair(np.random.default_rng(0))
    expected, file = encode_overlay(image, mask, COLOURS), write_file(tmp_path / "a.png", image)
    for module in ("raster", "pillow_files"):
        monkeypatch.setattr(f"dgseg.media.{module}.LARGE_IMAGE_PIXELS", 5 * 64 + 1)
    assert np.array_equal(read_image(file), image) and encode_overlay(image, mask, COLOURS) == expected
