"""Iterating over images, stacks and videos as one sequence of frames, and subsampling it."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.media.errors import DecodeError
from dgseg.media.images import Pixels, count_pages, open_image, read_page
from dgseg.media.inputs import InputFile
from dgseg.media.raster import DecodedImage
from dgseg.media.video import open_video

FrameFilter = Callable[[int], bool]
"""Takes the index of a frame or page, and returns whether to decode it."""


class InputFrame(NamedTuple):
    """An image, a page of a stack, or a frame of a video. A single image has no `frame_index`."""

    source: str
    frame_index: int | None
    seconds: float | None
    image: Pixels
    nodata: NDArray[np.bool_] | None = None

    @property
    def decoded(self) -> DecodedImage:
        return DecodedImage(self.image, self.nodata)


def iter_frames(
    inputs: Iterable[InputFile], frame_filter: FrameFilter = lambda _: True
) -> Generator[InputFrame, None, None]:
    """Yield the images, pages and video frames that pass `frame_filter`, in order."""
    for input_file in inputs:
        iterate = _iter_video_frames if input_file.is_video else _iter_pages
        yield from iterate(input_file, frame_filter)


def _iter_video_frames(input_file: InputFile, frame_filter: FrameFilter) -> Iterator[InputFrame]:
    with open_video(input_file.path) as video:
        for frame in video.iter_frames(frame_filter):
            yield InputFrame(
                str(input_file.path),
                frame.frame_index,
                float(frame.start_ticks * video.time_base),
                frame.image,
            )
    if video.decode_error:
        raise DecodeError(input_file.path, f"{video.decode_error}. Replace or remove it.")


def _iter_pages(input_file: InputFile, frame_filter: FrameFilter) -> Iterator[InputFrame]:
    with open_image(input_file.path) as reader:
        for page_index in filter(frame_filter, range(reader.page_count)):
            page = page_index if reader.page_count > 1 else None
            decoded = read_page(reader, input_file.path, page).decode(input_file.value_range, input_file.path)
            yield InputFrame(str(input_file.path), page, None, decoded.rgb, decoded.nodata)


def count_frames(input_file: InputFile) -> int:
    """The number of pages or frames in the header. If a video states none, its packets are counted."""
    if not input_file.is_video:
        return count_pages(input_file.path)
    with open_video(input_file.path) as video:
        return video.frame_count or video.count_frames()


def subsample_frame_indices(
    frame_counts: Sequence[int], max_count: int, phase: float = 0
) -> list[frozenset[int]]:
    """Select up to `max_count` frames, evenly spaced over all files, and return each file's indices.

    `phase`, from 0 to 1, shifts the selection by that fraction of the spacing.
    """
    total_count, starts = sum(frame_counts), list(accumulate(frame_counts, initial=0))
    kept_count = min(total_count, max_count)
    indices = [(index * total_count + int(phase * total_count)) // kept_count for index in range(kept_count)]
    return [
        frozenset(
            index - start for index in indices[bisect_left(indices, start) : bisect_left(indices, stop)]
        )
        for start, stop in pairwise(starts)
    ]
