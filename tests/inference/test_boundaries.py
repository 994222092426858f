"""The argmax along class boundaries, compared with PyTorch's interpolation of all scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from dgseg.inference.boundaries import compute_upsampled_argmax

coarse_sizes = st.tuples(st.integers(1, 20), st.integers(1, 20))
sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(st.sampled_from([1, 2, 19, 255]), st.integers(1, 20), coarse_sizes, sizes, sizes, st.booleans())
def test_upsampled_argmax_matches_interpolate(class_count, detail, coarse_size, input_size, size, align):
    noise = torch.randn(1, class_count, detail, detail, generator=torch.Generator().manual_seed(size[0]))
    logits = F.interpolate(noise, coarse_size, mode="bicubic")
    expected = F.interpolate(logits.double(), input_size, mode="bilinear", align_corners=align)
    expected = F.interpolate(expected, size, mode="bilinear")[0].numpy()
    mask = compute_upsampled_argmax(logits[0].numpy(), input_size, size, align)
    assert (mask.shape, mask.dtype) == (size, np.uint8)
    assert (expected.max(0) - np.take_along_axis(expected, mask[None], 0)).max() < 2e-6  # float32 rounding


def test_upsampled_argmax_finds_class_that_wins_only_between_cells():
    logits = np.array([[[4, 0]], [[3, 3]], [[0, 4]], [[3, 3]]], np.float32)
    assert compute_upsampled_argmax(logits, (1, 8), (1, 8), False).tolist() == [[0, 0, 0, 1, 1, 2, 2, 2]]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_upsampled_argmax_tolerates_non_finite_scores(value):
    """The caller reports them afterwards."""
    logits = np.random.default_rng(0).standard_normal((3, 8, 8), np.float32)
    logits[:, 2:6, 2:6] = value
    with np.errstate(all="ignore"):
        assert compute_upsampled_argmax(logits, (32, 32), (40, 40), False).shape == (40, 40)
