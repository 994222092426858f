"""Decoding the video at a URL, and reconnecting when a live stream is interrupted."""

import errno
import ssl
import time
import warnings
import zlib
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any, NamedTuple

from dgseg.errors import DgsegError
from dgseg.media.errors import DecodeError
from dgseg.media.images import Pixels
from dgseg.media.video import CONTAINER_FORMATS, VideoFrame, VideoReader, translate_ffmpeg_errors
from dgseg.optional import import_optional
from dgseg.progress import Progress

STREAM_URL_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "tcp", "rtp")
"""The schemes that the FFmpeg build in PyAV's wheel can open."""
READ_TIMEOUT_SECONDS = 10.0
"""The timeout for opening a connection, and between two video packets."""
RECONNECT_DELAYS_SECONDS: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30)

_STREAM_FORMATS = "rtsp,rtp,sdp,flv,hls,mpjpeg,mjpeg,h264,hevc"
_HLS_RENDITION_FORMATS = "aac,ac3,eac3,mp3,webvtt"
"""FFmpeg probes every rendition of a master playlist, although only the video is decoded."""
_OPEN_OPTIONS = {
    "format_whitelist": f"{CONTAINER_FORMATS},{_STREAM_FORMATS},{_HLS_RENDITION_FORMATS}",
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,rtmp,rtmps,crypto",  # never a local file
    "rtsp_flags": "prefer_tcp",
    "tls_verify": "1",
    "reconnect": "1",  # resumes the download of a file with a Range request
    "seg_max_retry": "3",
    "http_persistent": "0",  # otherwise FFmpeg aborts the process if the last listed HLS segment fails
}
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "h264", "hevc")
"""Formats without timestamps, for which FFmpeg assumes 25 frames per second."""
_MAX_FINGERPRINT_COUNT = 100_000
_HLS_DURATION_TOLERANCE = 0.02
"""Relative. A playlist may round the durations of its segments."""


class LiveFrame(NamedTuple):
    image: Pixels
    frame_index: int
    """Index among all received frames, including the dropped ones."""
    seconds: float
    """The time since the first frame."""
    is_live: bool
    """False for a video file at a URL, whose frames are never dropped."""


class StreamConnection(VideoReader):
    """The video of one connection. Reading ends when `cancelled` is set."""

    def __init__(self, name: str, container: Any, cancelled: Event) -> None:
        super().__init__(name, container)
        self._cancelled = cancelled
        self.is_live = not (
            self.frame_count or (self.container_format != "hls" and (container.size or 0) > 0)
        )
        if self.container_format == "hls":  # do not download the other renditions
            for stream in container.streams:
                if stream is not self._stream:
                    stream.discard = import_optional("av", "video").stream.Discard.all

    def iter_frames(self, frame_filter: Callable[[int], bool] = lambda _: True) -> Iterator[VideoFrame]:
        """FFmpeg skips an HLS segment that it cannot download, so the received duration is checked."""
        frame_interval, previous_start = float(1 / self.frame_rate), None
        max_interval, received_seconds = max(1.0, 3 * frame_interval), frame_interval
        for frame in super().iter_frames(frame_filter):
            if previous_start is not None:
                interval = float((frame.start_ticks - previous_start) * self.time_base)
                received_seconds += interval if interval <= max_interval else frame_interval
            previous_start = frame.start_ticks
            yield frame
        missing_seconds = self._duration_seconds - received_seconds
        if self.container_format == "hls" and missing_seconds > max(
            1.0, _HLS_DURATION_TOLERANCE * self._duration_seconds
        ):
            self.decode_error = (
                f"lacks {missing_seconds:.0f} s of the {self._duration_seconds:.0f} s that its playlist lists"
            )

    def _iter_packets(self) -> Iterator[Any]:
        """PyAV's timeout restarts with every packet, so it never expires while audio keeps arriving."""
        deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        try:
            for packet in self._container.demux():
                if self._cancelled.is_set():
                    return
                if self.is_live and time.monotonic() > deadline and packet.stream is not self._stream:
                    raise DgsegError(f"{self.path} sent no video for {READ_TIMEOUT_SECONDS:g} s.")
                yield packet
                if packet.stream is self._stream:
                    deadline = time.monotonic() + READ_TIMEOUT_SECONDS
        except OSError as error:
            if not (self.is_live and error.errno == errno.EIO):  # the end of a body without Content-Length
                raise


@contextmanager
def open_stream(url: str, name: str, cancelled: Event) -> Iterator[StreamConnection]:
    """Messages show `name`, since `url` may hold credentials."""
    av, ca_file = import_optional("av", "video"), ssl.get_default_verify_paths().cafile
    options = _OPEN_OPTIONS | ({"ca_file": ca_file} if ca_file else {})
    with translate_ffmpeg_errors(name), warnings.catch_warnings():
        warnings.simplefilter("ignore", av.error.UnusedOptionWarning)  # each protocol uses a subset
        container = av.open(url, container_options=options, timeout=READ_TIMEOUT_SECONDS)
    with container:
        yield StreamConnection(name, container, cancelled)


class NetworkStream:
    """The frames at a URL, across reconnections.

    FFmpeg reports a dropped connection as an end of file in most protocols, so every end of a live stream is
    followed by a reconnection. Only the server's answer to that can show that the stream is complete.
    """

    def __init__(self, url: str, name: str, cancelled: Event, progress: Progress) -> None:
        self._url, self._name, self._cancelled, self._progress = url, name, cancelled, progress
        self.is_interrupted = False
        """Whether the connection is lost, and has not been restored yet."""
        self._live_frame_count, self._start_time, self._last_seconds = 0, 0.0, 0.0
        self._fingerprints: OrderedDict[int, None] = OrderedDict()
        """The fingerprints of recent frames, which a server may send again on a new connection."""

    def iter_frames(self) -> Generator[LiveFrame, None, None]:
        """Raises if the first connection fails, or if all attempts to reconnect do."""
        delays = iter(RECONNECT_DELAYS_SECONDS)
        while True:
            previous_count, cause = self._live_frame_count, "The server sent no further frame."
            try:
                with open_stream(self._url, self._name, self._cancelled) as connection:
                    if not (connection.is_live or previous_count):
                        yield from self._read_file(connection)
                        return
                    if (yield from self._read_live(connection)):
                        self.is_interrupted = False
                        return
            except DgsegError as error:
                if not self._live_frame_count:
                    raise
                cause = str(error)
            if self._cancelled.is_set():
                return
            self.is_interrupted = True
            if self._live_frame_count > previous_count:
                delays = iter(RECONNECT_DELAYS_SECONDS)
                self._progress.note(f"{self._name} stopped at {self._last_seconds:.1f} s. Reconnecting.")
            if (delay := next(delays, None)) is None:
                raise DgsegError(
                    f"{self._name} was interrupted at {self._last_seconds:.1f} s, and "
                    f"{len(RECONNECT_DELAYS_SECONDS)} attempts to reconnect failed. {cause}"
                )
            if self._cancelled.wait(delay):
                return

    def _read_file(self, connection: StreamConnection) -> Iterator[LiveFrame]:
        for frame in connection.iter_frames():
            yield LiveFrame(
                frame.image, frame.frame_index, float(frame.start_ticks * connection.time_base), False
            )
        if connection.decode_error:
            raise DecodeError(self._name, f"{connection.decode_error}. Check the file at that URL.")

    def _read_live(self, connection: StreamConnection) -> Generator[LiveFrame, None, bool]:
        """Yield the frames that were not received before. Return whether the stream is complete."""
        if not connection.is_live:
            if connection.container_format != "hls":  # such as a placeholder clip
                raise DgsegError("The server sends a video file instead of the live stream.")
            return True  # the playlist now has an EXT-X-ENDLIST tag
        offset, fingerprint = None, None
        for frame in connection.iter_frames():
            if (fingerprint := _compute_fingerprint(frame)) in self._fingerprints:
                continue
            self._fingerprints[fingerprint] = None
            if len(self._fingerprints) > _MAX_FINGERPRINT_COUNT:
                self._fingerprints.popitem(last=False)
            now, media_seconds = time.monotonic(), float(frame.start_ticks * connection.time_base)
            if not self._live_frame_count:
                self._start_time, offset = now, 0.0
            elapsed = now - self._start_time
            if offset is None:  # the timeline includes the interruption
                offset = max(elapsed, self._last_seconds + 1 / float(connection.frame_rate)) - media_seconds
            self._last_seconds = (
                elapsed if connection.container_format in _UNTIMED_FORMATS else offset + media_seconds
            )
            if connection.container_format == "hls":  # it arrives one segment at a time
                self._cancelled.wait(min(self._last_seconds - elapsed, 1))
            self.is_interrupted = False
            self._live_frame_count += 1
            yield LiveFrame(frame.image, self._live_frame_count - 1, self._last_seconds, True)
        # A file that is served without Content-Length repeats itself, up to the same last frame.
        is_repetition = offset is None and fingerprint == next(reversed(self._fingerprints))
        return is_repetition and connection.container_format != "hls"


def _compute_fingerprint(frame: VideoFrame) -> int:
    return hash((frame.timestamp, zlib.crc32(frame.image[::4, ::4].tobytes())))
