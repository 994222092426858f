"""Iterating over the frames of any input together with their predictions."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from dgseg.inference.predictor import Predictor
from dgseg.inference.video_predictor import VideoPredictor
from dgseg.media.frames import InputFrame, iter_frames
from dgseg.media.georeference import is_georeferenced
from dgseg.media.images import Pixels
from dgseg.media.inputs import InputFile
from dgseg.media.network_streams import LiveFrame
from dgseg.media.raster import DecodedImage


@dataclass(frozen=True, eq=False)
class Segmented:
    """An image, page or video frame with its prediction."""

    source: str
    """The file's path, or the name of the camera or stream."""
    frame: int | None
    """The zero-based index of the frame or page, including dropped frames. None for a single image."""
    seconds: float | None
    """The time since the first frame of a video or stream. None for images and pages."""
    image: Pixels
    """H×W×3 RGB."""
    mask: Pixels
    """H×W class indices, and 255 for nodata and fully transparent pixels."""
    trust: float
    confidence: Pixels | None
    """H×W, from 0 to 255, or None unless it was requested."""


def segment_files(
    predictor: Predictor, inputs: Iterable[InputFile], confidence: bool, smoothing: bool
) -> Generator[Segmented, None, None]:
    """Consecutive images share batches. Each video is smoothed by itself."""

    def get_image(frame: InputFrame) -> DecodedImage:
        path = Path(frame.source)
        size = predictor.choose_map_size(frame.image.shape, path, lambda: is_georeferenced(path))
        return frame.decoded._replace(size=size)

    for video_index, group in groupby(enumerate(inputs), lambda item: item[0] if item[1].is_video else None):
        with closing(iter_frames(input_file for _, input_file in group)) as frames:
            if video_index is None:
                results = predictor.stream(frames, get_image, confidence)
            else:
                video = VideoPredictor(predictor, confidence, smoothing)
                results = video.stream(frames, lambda frame: frame.image, lambda frame: frame.seconds or 0)
            for frame, prediction in results:
                yield Segmented(frame.source, frame.frame_index, frame.seconds, frame.image, *prediction)


def segment_live(
    predictor: Predictor,
    source_name: str,
    frames: Generator[LiveFrame, None, None],
    confidence: bool,
    smoothing: bool,
) -> Generator[Segmented, None, None]:
    """Predict one frame at a time, since filling a batch would add latency."""
    video = VideoPredictor(predictor, confidence, smoothing)
    with closing(frames):
        for image, frame_index, seconds, _ in frames:
            yield Segmented(source_name, frame_index, seconds, image, *video.assess(image, seconds))
