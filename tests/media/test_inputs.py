"""Listing input files."""

import numpy as np
import pytest
from support import COLOURS, write_file

from dgseg.errors import DgsegWarning
from dgseg.media.inputs import find_inputs
from dgseg.outputs.formats import OUTPUT_FORMATS, encode_overlay
from dgseg.progress import DEFAULT_PROGRESS

IMAGE = np.zeros((4, 4, 3), np.uint8)


def list_inputs(directory):
    return [input_file.relative_path.as_posix() for input_file in find_inputs([directory], DEFAULT_PROGRESS)]


def test_find_inputs_warns_of_unsupported_formats(tmp_path):
    for name, content in (("a.png", IMAGE), ("b.HEIC", ""), ("notes.txt", "")):
        write_file(tmp_path / name, content)
    with pytest.warns(DgsegWarning, match=r"formats: \S*b\.HEIC$"):
        assert list_inputs(tmp_path) == ["a.png"]


@pytest.mark.parametrize("subdirectory", [output_format.subdirectory for output_format in OUTPUT_FORMATS])
def test_find_inputs_skips_signed_files_in_output_subdirectory(tmp_path, subdirectory):
    write_file(tmp_path / subdirectory / "unsigned.png", IMAGE)
    (tmp_path / subdirectory / "signed.jpg").write_bytes(encode_overlay(IMAGE, IMAGE[..., 0], COLOURS))
    assert list_inputs(tmp_path) == [f"{subdirectory}/unsigned.png"]
