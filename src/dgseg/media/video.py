"""Decoding a video frame by frame with PyAV."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.media.errors import DecodeError
from dgseg.media.images import Pixels, validate_image_size
from dgseg.media.value_range import FULL_RANGE, SampleStats, resolve_value_range
from dgseg.optional import import_optional

CONTAINER_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf"
"""The allowed FFmpeg demuxers. Playlists are excluded, since they would open other files or URLs."""
_UNSPECIFIED_COLOURSPACE = 2
_DEFAULT_TIME_BASE = Fraction(1, 90_000)


class VideoFrame(NamedTuple):
    image: Pixels
    """H×W×3 RGB with square pixels, after the display matrix is applied."""
    start_ticks: int
    duration: int
    """`start_ticks` and `duration` are in units of the video's `time_base`."""
    frame_index: int = 0
    timestamp: int | None = None
    """The presentation timestamp as the container stores it."""


class VideoReader:
    def __init__(self, path: Path | str, container: Any) -> None:
        """`path` is a file, or the name under which messages show a stream."""
        if not container.streams.video:
            raise _build_error(path, "holds no video stream")
        self.path, self._container, self._stream = path, container, container.streams.best("video")
        self.comment = container.metadata.get("comment")
        self.time_base: Fraction = self._stream.time_base or _DEFAULT_TIME_BASE
        self.frame_rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or Fraction(25)
        self._duration_seconds = (container.duration or 0) / 1e6
        self.frame_count = self._stream.frames or round(self._duration_seconds * self.frame_rate)
        """The number of frames according to the header, or 0 if it is unknown."""
        self.container_format: str = container.format.name.partition(",")[0]
        self.decode_error = ""
        """The corruption or truncation that `iter_frames` has detected. It is final after the last frame."""

    def count_frames(self) -> int:
        """Count the video packets without decoding them. This consumes the stream."""
        with translate_ffmpeg_errors(self.path):
            return sum(packet.stream is self._stream and packet.size > 0 for packet in self._iter_packets())

    def iter_frames(self, frame_filter: Callable[[int], bool] = lambda _: True) -> Iterator[VideoFrame]:
        """Yield the frames whose index passes `frame_filter`, at the first frame's size and timed from it."""
        default_duration = max(1, round(1 / (self.frame_rate * self.time_base)))
        size, origin_ticks, start_ticks, is_range_checked = None, 0, None, False
        with translate_ffmpeg_errors(self.path):
            for frame_index, frame in enumerate(self._iter_decoded_frames()):
                if size is None:
                    width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
                    size, origin_ticks = (width, frame.height), frame.pts or 0
                    matrix = _get_display_matrix(frame)
                    validate_image_size(size, self.path)
                is_range_checked = is_range_checked or _check_value_range(frame, self.path)
                # Timestamps are missing in raw streams, and restart in concatenated files.
                if start_ticks is not None and (frame.pts is None or frame.pts - origin_ticks <= start_ticks):
                    origin_ticks = (frame.pts or 0) - start_ticks - default_duration
                start_ticks = (frame.pts or 0) - origin_ticks
                if not frame_filter(frame_index):
                    continue
                # Like video players, assume BT.709 for untagged HD video.
                is_bt709 = frame.colorspace == _UNSPECIFIED_COLOURSPACE and min(size) >= 720
                colourspace = "ITU709" if is_bt709 else None
                image = frame.to_ndarray(
                    width=size[0], height=size[1], format="rgb24", src_colorspace=colourspace
                )
                image, duration = _apply_display_matrix(image, matrix), frame.duration or default_duration
                yield VideoFrame(image, start_ticks, duration, frame_index, frame.pts)
        if size is None:
            raise _build_error(self.path, "holds no decodable frame")

    def _iter_packets(self) -> Iterator[Any]:
        yield from self._container.demux()

    def _iter_decoded_frames(self) -> Iterator[Any]:
        start_seconds, end_seconds = math.inf, -math.inf
        for packet in self._iter_packets():  # the header's duration includes the audio
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                start_seconds = min(start_seconds, timestamp * packet.time_base)
                end_seconds = max(end_seconds, (timestamp + (packet.duration or 0)) * packet.time_base)
            if packet.stream is self._stream:
                try:
                    yield from packet.decode()
                except import_optional("av", "video").InvalidDataError:
                    self.decode_error = "has corrupt frames"
        # Other containers only estimate their duration. Matroska's starts at 0, or at the audio delay.
        declared_seconds = {
            "mov": self._duration_seconds,
            "matroska": self._duration_seconds - max(start_seconds, 0),
            "avi": self.frame_count / self.frame_rate,
        }.get(self.container_format, 0)
        missing_seconds = declared_seconds - (end_seconds - start_seconds)
        if missing_seconds > max(3 / self.frame_rate, 0.02 * declared_seconds):
            self.decode_error = "ends before the duration in its header"


def _check_value_range(frame: Any, path: Path | str) -> bool:
    """FFmpeg scales 16-bit grey from 0 to 65535, so reject any other range. False if `frame` is uniform."""
    if not frame.format.name.startswith("gray16"):
        return True
    stats = SampleStats.from_samples(frame.to_ndarray().astype(np.uint16), None)
    if stats.low < stats.high and resolve_value_range([(path, stats)]) != FULL_RANGE:
        raise DecodeError(
            path,
            f"is a 16-bit video with values from {stats.low} to {stats.high}, but a value range applies only "
            "to images. Save its frames as a 16-bit TIFF stack or as PNG files.",
        )
    return stats.low < stats.high


def _get_display_matrix(frame: Any) -> NDArray[np.int32]:
    """The 2×2 matrix that maps a stored (x, y) row vector to display coordinates."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if not side_data:
        return np.eye(2, dtype=np.int32)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _apply_display_matrix(image: Pixels, matrix: NDArray[np.int32]) -> Pixels:
    if abs(matrix[0, 0]) < abs(matrix[0, 1]):
        image, matrix = image.swapaxes(0, 1), matrix[::-1]
    return np.ascontiguousarray(image[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1])


@contextmanager
def translate_ffmpeg_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except import_optional("av", "video").FFmpegError as error:
        raise _build_error(path, f"cannot be read as a video ({error.strerror})") from None


def _build_error(path: Path | str, problem: str) -> DecodeError:
    hint = "Replace or remove it" if isinstance(path, Path) else "Check the URL and the connection"
    return DecodeError(path, f"{problem}. {hint}.")


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    av = import_optional("av", "video")
    options = {"format_whitelist": CONTAINER_FORMATS, "protocol_whitelist": "file"}
    with translate_ffmpeg_errors(path):
        container = av.open(f"file:{path}", container_options=options)
    with container:
        yield VideoReader(path, container)
