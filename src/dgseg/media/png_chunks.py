"""Checking a PNG's declared frame count and size against its chunks. Pillow trusts both."""

import struct
import zlib
from collections.abc import Iterator

_SAMPLE_COUNT_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_INFLATE_INPUT_BYTES = 2**12
"""Deflate expands at most 1032 times, so one step yields at most about 4 MB."""


def _iter_chunks(content: bytes, chunk_type: bytes) -> Iterator[memoryview]:
    offset, view = 8, memoryview(content)
    while offset + 8 <= len(content):
        length, current_type = struct.unpack_from(">I4s", content, offset)
        if current_type == chunk_type:
            yield view[offset + 8 : offset + 8 + length]
        offset += length + 12


def validate_frame_count(content: bytes, declared_count: int) -> None:
    frame_count = sum(1 for _ in _iter_chunks(content, b"fcTL"))
    if frame_count != declared_count:
        raise ValueError(f"it declares {declared_count} frames, but holds {frame_count}")


def validate_data_size(content: bytes) -> None:
    """Pillow leaves the remaining rows black if the compressed stream ends early."""
    width, height, bit_depth, colour_type = struct.unpack_from(">IIBB", content, 16)
    missing_bytes = height * (1 + (width * bit_depth * _SAMPLE_COUNT_BY_COLOUR_TYPE[colour_type] + 7) // 8)
    inflater = zlib.decompressobj()
    for chunk in _iter_chunks(content, b"IDAT"):
        for start in range(0, len(chunk), _INFLATE_INPUT_BYTES):
            missing_bytes -= len(inflater.decompress(chunk[start : start + _INFLATE_INPUT_BYTES]))
            if missing_bytes <= 0:
                return
    raise ValueError(f"it declares {width}×{height} pixels, but holds fewer")
