"""Previewing and recording the predictions for a camera or stream, until it ends or a signal arrives."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path

from dgseg.inference.overlay import draw_overlay
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels
from dgseg.media.live_sources import LiveSource
from dgseg.media.video import VideoFrame
from dgseg.optional import import_optional
from dgseg.outputs.formats import (
    CONFIDENCE,
    OVERLAYS,
    FrameResult,
    OutputWriter,
    get_written_formats,
    select_writers,
)
from dgseg.outputs.legend import Legend
from dgseg.outputs.segmented import Segmented, segment_live
from dgseg.outputs.video_writer import open_video_writer
from dgseg.progress import Progress
from dgseg.signals import defer_signals

_NOMINAL_FRAME_RATE = Fraction(25)
"""For the header only: each frame has a timestamp."""
_TIME_BASE = Fraction(1, 1000)
_VIDEO_PATH = f"{OVERLAYS.subdirectory}/video{OVERLAYS.video_suffix}"


def predict_live(
    predictor: Predictor,
    source: LiveSource,
    out: Path | None,
    *,
    preview: AbstractContextManager[tuple[str, Callable[[Pixels], None]]] | None,
    seconds: float | None,
    writers: Sequence[OutputWriter],
    legend: Legend | None,
    smoothing: bool,
    progress: Progress,
) -> list[Path]:
    """Return the path of the recording, if there is one. Signals are deferred until it is closed."""
    directory, last_result, frame_count = None, None, 0
    confidence = CONFIDENCE in get_written_formats(writers, is_video=True)
    if out:
        import_optional("av", "video")
    with defer_signals() as deferred, ExitStack() as stack:
        if preview:
            url, show_frame = stack.enter_context(preview)
            progress.note(f"Open {url} in a browser for the preview")
        frames = source.iter_newest_frames(lambda: deferred.signal_number, seconds or math.inf, progress)
        results = segment_live(predictor, source.name, frames, confidence, smoothing)
        for result in stack.enter_context(closing(results)):
            if not frame_count:
                progress.note(f"Predicting {source.name} on {predictor.runner}. Press Ctrl-C to stop.")
                if out:
                    directory = _create_recording_directory(out, source.name)
                    record_frame = stack.enter_context(_open_recorder(directory, writers))
            overlay = draw_overlay(result.image, result.mask, predictor.colours)
            if legend:
                legend.draw_on_frame(overlay, result.mask)
            last_result, frame_count = result, frame_count + 1
            if preview:
                show_frame(overlay)
            if out:
                record_frame(result, overlay)
        if last_result:
            destination = f", into {directory}" if directory else ""
            progress.note(
                f"Predicted {frame_count} of {(last_result.frame or 0) + 1} frames in "
                f"{last_result.seconds:.1f} s{destination}"
            )
    return [directory / _VIDEO_PATH] if directory else []


def _create_recording_directory(out: Path, source_name: str) -> Path:
    """Create a new directory below `out`, so that a recording never replaces a file."""
    out.mkdir(parents=True, exist_ok=True)
    stem, suffix_numbers = f"{source_name}-{time.strftime('%Y%m%d-%H%M%S')}", count(2)
    directory = out / stem
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
        directory = out / f"{stem}_{next(suffix_numbers)}"


@contextmanager
def _open_recorder(
    directory: Path, writers: Sequence[OutputWriter]
) -> Iterator[Callable[[Segmented, Pixels], None]]:
    start_ticks, duration = -1, int(1 / (_NOMINAL_FRAME_RATE * _TIME_BASE))

    def record_frame(result: Segmented, overlay: Pixels) -> None:
        nonlocal start_ticks
        start_ticks = max(start_ticks + 1, round((result.seconds or 0) / _TIME_BASE))
        write_frame(VideoFrame(overlay, start_ticks, duration))
        index = f"{result.frame:06}"
        frame = FrameResult(
            f"{result.source}#{index}", result.image, result.mask, result.mask, result.confidence
        )
        for format, write, _ in select_writers(writers, is_video=True):
            stem = format.subdirectory if format.is_table else f"{format.subdirectory}/{index}"
            (path := directory / f"{stem}{format.suffix}").parent.mkdir(exist_ok=True)
            write(path, frame)
        csv_file.write(f"{result.frame},{result.seconds:.3f},{result.trust:.5f}\n")

    video_path = directory / _VIDEO_PATH
    video_path.parent.mkdir()
    with (
        open_video_writer(video_path, _NOMINAL_FRAME_RATE, _TIME_BASE, is_live=True) as write_frame,
        (directory / "frames.csv").open("w", buffering=1, encoding="utf-8") as csv_file,
    ):
        csv_file.write("frame,seconds,trust\n")
        yield record_frame
