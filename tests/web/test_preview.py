"""The live preview server."""

from urllib.request import urlopen

import numpy as np
import pytest

from dgseg.media.images import decode_image
from dgseg.web.preview import serve_preview


def test_preview_serves_frames_only_at_its_url():
    with serve_preview() as (url, show_frame):
        with pytest.raises(OSError, match="404"):
            urlopen(url[:-1])
        show_frame(np.full((16, 24, 3), 100, np.uint8))
        with urlopen(url) as response:
            headers = [response.readline() for _ in range(4)]
            frame = decode_image(response.read(int(headers[2].removeprefix(b"Content-Length:"))))
    assert frame.shape == (16, 24, 3) and (frame == 100).all()
