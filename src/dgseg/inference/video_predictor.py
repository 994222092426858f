"""Predicting the consecutive frames of one video, stream or camera, with temporal smoothing."""

from collections.abc import Callable, Iterable, Iterator

from dgseg.inference.postprocessing import InferenceOutput, upsample_outputs
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.inference.smoothing import TemporalSmoother
from dgseg.inference.strips import ScoreStrips
from dgseg.media.images import Pixels
from dgseg.media.raster import DecodedImage


class VideoPredictor:
    """Holds the history of one video. Trust is always that of the frame alone, without smoothing."""

    def __init__(self, predictor: Predictor, confidence: bool = False, smoothing: bool = True) -> None:
        self._predictor, self._confidence = predictor, confidence
        self._smoother = TemporalSmoother() if smoothing else None

    def assess(self, image: Pixels, seconds: float) -> Prediction:
        """The prediction for the H×W×3 `image`, which is the next frame, at time `seconds`."""
        if not self._smoother:
            return self._predictor.assess(image, self._confidence)
        return self._smooth_output(self._predictor.compute_output(image, "logits"), image, seconds)

    def stream[FrameT](
        self,
        frames: Iterable[FrameT],
        get_image: Callable[[FrameT], Pixels],
        get_seconds: Callable[[FrameT], float],
        concurrent: bool = False,
    ) -> Iterator[tuple[FrameT, Prediction]]:
        """Like `Predictor.stream`. The network runs in batches, and only the smoothing frame by frame."""

        def decode(frame: FrameT) -> DecodedImage:
            return DecodedImage(get_image(frame), None)

        if not self._smoother:
            return self._predictor.stream(frames, decode, self._confidence, in_pairs=concurrent)
        return (
            (frame, self._smooth_output(output, get_image(frame), get_seconds(frame)))
            for frame, output in self._predictor.iter_outputs(frames, decode, "logits", concurrent)
        )

    def _smooth_output(self, output: InferenceOutput, image: Pixels, seconds: float) -> Prediction:
        assert self._smoother
        resized_image, trust, logits = output
        mask, *maps = upsample_outputs(
            ScoreStrips.from_tensor(self._smoother.smooth(logits, resized_image, seconds)),
            (len(resized_image), resized_image.shape[1]),
            (len(image), image.shape[1]),
            self._predictor.runner.align_corners,
            "confidence" if self._confidence else "mask",
        )
        return Prediction(mask, trust, maps[0] if maps else None)
