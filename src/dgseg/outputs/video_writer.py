"""Encoding overlay videos as H.264 in MP4."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

from dgseg.files import write_atomically
from dgseg.media.signature import PREDICT_SIGNATURE
from dgseg.media.video import VideoFrame
from dgseg.optional import import_optional

_BT709_COLOURSPACE = _LIMITED_RANGE = 1
_FRAGMENTED_OPTIONS = {"movflags": "+empty_moov", "frag_duration": "1000000", "flush_packets": "1"}


@contextmanager
def open_video_writer(
    path: Path, frame_rate: Fraction, time_base: Fraction, is_live: bool = False
) -> Iterator[Callable[[VideoFrame], None]]:
    """Yield a function that appends a frame.

    The file is written atomically. If `is_live`, it instead grows by playable fragments of one second.
    """
    av = import_optional("av", "video")
    container_options = _FRAGMENTED_OPTIONS if is_live else {"movflags": "+faststart"}
    codec_options = {"crf": "21", "preset": "ultrafast", "bf": "0"}
    if is_live:
        codec_options["tune"] = "zerolatency"
    with (
        nullcontext(path) if is_live else write_atomically(path) as target,
        av.open(f"file:{target}", "w", "mp4", container_options) as container,
    ):
        container.metadata["comment"] = PREDICT_SIGNATURE
        stream = container.add_stream("libx264", frame_rate, codec_options)
        codec = stream.codec_context
        duration_by_timestamp: dict[int, int] = {}

        def encode_frame(av_frame: Any) -> None:
            for packet in stream.encode(av_frame):
                packet.duration = duration_by_timestamp.pop(packet.pts)
                container.mux(packet)

        def write_frame(frame: VideoFrame) -> None:
            if not codec.is_open:
                codec.height, codec.width = frame.image.shape[:2]
                # Chroma subsampling needs an even height and width.
                codec.pix_fmt = "yuv444p" if codec.height % 2 or codec.width % 2 else "yuv420p"
                codec.colorspace, codec.color_range = _BT709_COLOURSPACE, _LIMITED_RANGE
                codec.time_base = stream.time_base = time_base
            av_frame = av.VideoFrame.from_ndarray(frame.image, format="rgb24").reformat(
                format=codec.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            av_frame.pts, av_frame.time_base = frame.start_ticks, time_base
            duration_by_timestamp[frame.start_ticks] = frame.duration
            encode_frame(av_frame)

        yield write_frame
        encode_frame(None)  # flushes the encoder
