"""The synthetic street scenes."""

import numpy as np

from dgseg.data.synthetic_scenes import SCENE_CLASS_NAMES, SCENE_STYLES, render_scene


def test_render_scene_style_changes_image_but_not_label():
    (source_image, source_label), *targets = (render_scene(style, seed=1) for style in SCENE_STYLES)
    for image, label in targets:
        assert np.array_equal(label, source_label)
        assert np.abs(image.astype(int) - source_image).mean() > 10


def test_render_scene_covers_every_class():
    assert len(np.unique([render_scene("day", seed)[1] for seed in range(4)])) == len(SCENE_CLASS_NAMES)
