"""The types and fields of decoding errors."""

import pickle

import numpy as np
import pytest
from support import write_file

from dgseg.media import raster
from dgseg.media.errors import DecodeError, MediaError, SizeLimitError
from dgseg.media.images import read_image
from dgseg.media.value_range import ValueRange
from dgseg.media.video import open_video
from dgseg.messages import get_cli_text


@pytest.mark.parametrize(
    ("name", "content", "expected_type"),
    [
        ("text.png", "not an image", DecodeError),
        ("truncated.tif", "II*\0", DecodeError),
        ("float.tif", np.zeros((4, 4), np.float32), DecodeError),
        ("text.mp4", "not a video", DecodeError),
        ("", None, DecodeError),  # the OSError for a directory names its path
        ("large.png", np.zeros((10, 11), np.uint8), SizeLimitError),
        ("missing.png", None, MediaError),
    ],
)
def test_media_error_has_type_and_reason_without_path(tmp_path, monkeypatch, name, content, expected_type):
    monkeypatch.setattr(raster, "MAX_DECODED_PIXELS", 100)
    path = tmp_path / name if content is None else write_file(tmp_path / name, content)
    with pytest.raises(MediaError) as raised:
        if path.suffix == ".mp4":
            with open_video(path):
                pass
        else:
            read_image(path)
    error = raised.value
    assert (type(error), error.path, str(error)) == (expected_type, path, f"{path} {error.reason}")
    assert tmp_path.name not in error.reason


def test_media_error_keeps_fields_and_options_when_pickled(tmp_path):
    path = write_file(tmp_path / "a.png", np.full((4, 4), 4000, np.uint16))
    with pytest.raises(MediaError) as raised:
        read_image(path, ValueRange.from_bit_depth(10))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.path, error.reason, str(error)) == (path, raised.value.reason, str(raised.value))
    assert "'bit_depth'" in error.reason and "--bit-depth" in get_cli_text(error)
