"""Reading cameras and network streams in a thread that keeps only the newest frame."""

import atexit
import math
import os
import re
import time
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import count
from threading import Condition, Event, Thread
from typing import NamedTuple, Self

import cv2
import numpy as np

from dgseg.errors import DgsegError
from dgseg.files import PathLike
from dgseg.media.network_streams import STREAM_URL_SCHEMES, LiveFrame, NetworkStream
from dgseg.messages import format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress

_CAMERA_PATTERN = re.compile(r"(?:/dev/video)?(0|[1-9]\d?)")
_URL_PATTERN = re.compile(f"({'|'.join(STREAM_URL_SCHEMES)})://", re.IGNORECASE)
_POLL_SECONDS = 0.1
_JOIN_TIMEOUT_SECONDS = 2
"""A blocked read cannot be cancelled. After this time, its thread is left to end by its read timeout."""


class LiveSource(NamedTuple):
    name: str
    """The name in messages and output paths. It holds no credentials, path or query of a URL."""
    target: int | str
    """A camera index or a URL."""

    @classmethod
    def parse(cls, argument: PathLike | int) -> Self | None:
        """Return None if `argument` is a path. An existing file or directory named 0 counts as a path."""
        text = str(argument)
        if isinstance(argument, str) and (url := _URL_PATTERN.match(text)):
            return cls(f"stream-{_extract_host(text)}", url[0].lower() + text[url.end() :])
        if not isinstance(argument, int) and (os.path.isdir(argument) or os.path.isfile(argument)):  # noqa: PTH112, PTH113
            return None
        if scheme := re.match(r"\s*(\w{2,}):/", text):
            raise DgsegError(
                f"Cannot open the input that starts with {scheme[1]}: as a stream. Pass a URL as a string "
                f"with one of the schemes {', '.join(STREAM_URL_SCHEMES)}; relay any other protocol to one "
                "of those."
            )
        camera = _CAMERA_PATTERN.fullmatch(text)
        if camera and (isinstance(argument, str | int) or text != camera[1]):
            return cls(f"camera-{camera[1]}", int(camera[1]))
        return None

    def iter_newest_frames(
        self,
        should_stop: Callable[[], object] = lambda: False,
        max_seconds: float = math.inf,
        progress: Progress = DEFAULT_PROGRESS,
    ) -> Generator[LiveFrame, None, None]:
        """Yield frames, dropping those that a newer one replaced while the caller was busy.

        `max_seconds` limits the timestamps, and for a live source also the time since its first frame.
        """
        cancelled, stream, deadline = Event(), None, math.inf
        if isinstance(self.target, int):
            reader = _FrameReader(_iter_camera_frames(self.target), cancelled)
        else:
            stream = NetworkStream(self.target, self.name, cancelled, progress)
            reader = _FrameReader(stream.iter_frames(), cancelled)
        atexit.register(reader.stop)  # a program may end with this generator still open
        reader.start()
        try:
            while not should_stop():
                has_ended = not reader.is_alive()
                if frame := reader.take_frame():
                    if frame.seconds > max_seconds:
                        return
                    if frame.is_live:
                        deadline = min(deadline, time.monotonic() + max_seconds)
                    yield frame
                elif reader.error:
                    raise reader.error
                elif has_ended:
                    return
                if time.monotonic() > deadline:
                    if stream and stream.is_interrupted:
                        raise DgsegError(
                            f"{self.name} was interrupted, and did not resume within ",
                            format_option("seconds", max_seconds),
                            ". Check the server and the connection.",
                        )
                    return
        finally:
            atexit.unregister(reader.stop)
            reader.stop()


def _iter_camera_frames(index: int) -> Generator[LiveFrame, None, None]:
    camera, start_time = cv2.VideoCapture(index), 0.0
    try:
        for frame_index in count():
            has_frame, bgr = camera.read()
            if not has_frame:
                problem = "has stopped" if frame_index else "returns no frame, and no file has that name"
                raise DgsegError(f"Camera {index} {problem}. Check that it is plugged in, and not in use.")
            start_time = start_time or time.perf_counter()
            rgb = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8)
            yield LiveFrame(rgb, frame_index, time.perf_counter() - start_time, True)
    finally:
        camera.release()


class _FrameReader(Thread):
    def __init__(self, frames: Generator[LiveFrame, None, None], cancelled: Event) -> None:
        super().__init__(daemon=True)
        self.error: Exception | None = None
        self._frames, self._condition, self._cancelled = frames, Condition(), cancelled
        self._pending_frame: LiveFrame | None = None

    def run(self) -> None:
        try:
            with closing(self._frames):
                for frame in self._frames:
                    with self._condition:
                        if not frame.is_live:
                            self._wait_until_consumed()
                        if self._cancelled.is_set():
                            return
                        self._pending_frame = frame
                        self._condition.notify_all()
        except Exception as error:
            with self._condition:
                self._wait_until_consumed()
            self.error = error

    def _wait_until_consumed(self) -> None:
        self._condition.wait_for(lambda: self._cancelled.is_set() or not self._pending_frame)

    def take_frame(self) -> LiveFrame | None:
        """Return None if no frame arrives within `_POLL_SECONDS`."""
        with self._condition:
            frame = self._condition.wait_for(lambda: self._pending_frame, _POLL_SECONDS)
            self._pending_frame = None
            self._condition.notify_all()
        return frame

    def stop(self) -> None:
        with self._condition:
            self._cancelled.set()
            self._condition.notify_all()
        self.join(_JOIN_TIMEOUT_SECONDS)


def _extract_host(url: str) -> str:
    """Return "unnamed" if an @ follows the host, since the apparent host may be part of a password."""
    match = re.fullmatch(r"\w+://(?:[^/?#]*@)?([a-z0-9.-]{1,60})(?::\d+)?(?:[/?#][^@]*)?", url.lower())
    return match[1] if match else "unnamed"
