"""Streaming scores in strips."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dgseg.inference.arrays import compute_argmax
from dgseg.inference.strips import ScoreStrips

sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


@pytest.mark.parametrize("convert", [torch.asarray, np.asarray])
@given(sizes, sizes, sizes, st.booleans(), st.integers(1, 9))
def test_score_strips_resize_matches_interpolate(convert, coarse_size, input_size, size, align_corners, rows):
    logits = torch.randn(1, 255, *coarse_size)
    expected = F.interpolate(logits, input_size, mode="bilinear", align_corners=align_corners)
    expected = F.interpolate(expected, size, mode="bilinear")[0]
    scores = (
        ScoreStrips.from_tensor(convert(logits[0]))
        .with_strips(map(convert, logits[0].split(rows, dim=1)))
        .resize(input_size, size, align_corners)
    )
    actual = np.concatenate([strip for _, strip in scores.iter_strips()], axis=1)
    assert np.abs(actual - expected.numpy()).max() <= 1e-4
    assert np.array_equal(compute_argmax(convert(actual)), actual.argmax(0))
