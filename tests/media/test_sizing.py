"""The resize rule."""

import pytest

from dgseg.media.sizing import ResizeRule


@pytest.mark.parametrize(
    ("size", "input_size", "expected"),
    [
        ("1280x720", (1052, 1914), (704, 1280)),
        ("1280x720", (760, 1280), (720, 1213)),
        ("1024x512", (720, 1280), (512, 910)),
        ("1024x512", (1280, 720), (910, 512)),
        ("1024x512", (375, 1242), (309, 1024)),
        ("0.12MP", (3000, 4000), (300, 400)),
        ("native", (5, 100), (32, 100)),
    ],
)
def test_resize_rule_computes_size(size, input_size, expected):
    assert ResizeRule(size=size).compute_size(*input_size) == expected
