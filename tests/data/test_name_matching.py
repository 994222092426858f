"""Resolving references to samples."""

import pytest

from dgseg import DgsegError
from dgseg.data.name_matching import SampleNameIndex


def test_sample_name_index_resolves_only_unambiguous_references():
    index = SampleNameIndex((name, f"/d/images/{name}_rgb.png") for name in ("x/a", "y/a", "x/b", "v1.2"))
    expected = {
        "x/a": 0,
        "y\\a.JPG": 1,
        "b": 2,
        "b_rgb.png": 2,
        "other/images/x/b_rgb": 2,
        "v1.2": 3,
        "z/b": None,
    }
    assert {reference: index.find(reference, "list") for reference in expected} == expected
    with pytest.raises(DgsegError, match="several samples"):
        index.find("a", "list")
