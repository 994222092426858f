"""`Predictor`: a network with its resize rule, which maps images to masks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dgseg.augment.geometry import resize_image
from dgseg.errors import DgsegError
from dgseg.files import PathLike, expand_path
from dgseg.inference.base_runner import Runner
from dgseg.inference.batching import Batcher, BatchSchedule, InferenceSample
from dgseg.inference.image_inputs import ImageLike, load_image, validate_image_batch
from dgseg.inference.map_scale import choose_map_size
from dgseg.inference.overlay import draw_overlay
from dgseg.inference.postprocessing import InferenceOutput, InferenceRequest, OutputType
from dgseg.inference.settings import InferenceOptions
from dgseg.inference.tiling import Tiling
from dgseg.inference.transfers import to_image_batch
from dgseg.media.georeference import is_georeferenced
from dgseg.media.images import Pixels
from dgseg.media.raster import DecodedImage
from dgseg.media.sizing import TilingRule
from dgseg.media.value_range import ValueRange
from dgseg.messages import format_option
from dgseg.modelfile.config import ModelConfig, Provenance
from dgseg.settings import validate_settings

if TYPE_CHECKING:  # modules that need torch are imported where they are used, since an export runs without it
    from torch import Tensor, nn

    from dgseg.hardware import Hardware
    from dgseg.inference.weight_tracking import WeightTracker
    from dgseg.modelfile.build import ConfiguredModel

_EXTERNAL_TRAINING = "training outside dgseg"


class Prediction(NamedTuple):
    mask: Pixels
    """H×W class indices, and 255 for nodata and fully transparent pixels."""
    trust: float
    """A score from 0 to 1 that ranks one model's masks by their expected accuracy."""
    confidence: Pixels | None
    """H×W: the probability of each pixel's predicted class, scaled to 0 to 255."""


class Predictor:
    """A model that is ready to run. `dgseg.load` and `Trainer.fit` return one; do not construct it.

    A `picture` argument is an image file, a Pillow image, or an array of uint8 or uint16: H×W grey, H×W×3 RGB
    or H×W×4 RGBA.

    Several threads may call one Predictor at once. They decode and resize concurrently, and run the network
    one at a time. Do not modify `network` while another thread predicts.
    """

    def __init__(self, runner: Runner, config: ModelConfig) -> None:
        self.runner = runner
        self.config = config
        self.classes = config.classes
        self.colours = config.colours
        self.options = InferenceOptions(**config.resize.model_dump())
        self.requested_range: ValueRange | None = None
        """The value range of 16-bit images that the caller passed to `dgseg.load`."""
        self.is_size_requested = False
        """Whether `options.size` is from the caller, and not from the model."""

    @classmethod
    def from_model(cls, model: "ConfiguredModel", hardware: "Hardware") -> Self:
        """Take ownership of the network of `model`, and move it to the device of `hardware`."""
        from dgseg.inference.runners import TorchRunner

        return cls(TorchRunner(model.network, hardware), model.config)

    def __repr__(self) -> str:
        encoder = self.config.architecture.encoder.name
        return f"<Predictor of {len(self.classes)} classes, with {encoder}, on {self.runner}>"

    @property
    def hardware(self) -> "Hardware":
        return self.runner.hardware

    @property
    def network(self) -> "nn.Module":
        """The PyTorch module, from B×3×H×W RGB in [0, 1] to B×classes×H×W logits.

        You may train it or move it. Every prediction uses its current weights, in evaluation mode and on the
        Predictor's device, and does not modify it.
        """
        return self._tracker.expose_network()

    def copy_eval_network(self) -> "nn.Module":
        """A copy of `network` in evaluation mode on the device. It shares the weights, so it is read-only."""
        from dgseg.inference.weight_tracking import copy_for_evaluation

        return copy_for_evaluation(self._tracker.network, self.hardware.device)

    @property
    def provenance(self) -> Provenance:
        """The origin of the weights. `unknown_training` is set if a caller has modified them."""
        provenance, tracker = self.config.provenance, self.runner.tracker
        if tracker and not provenance.unknown_training and tracker.has_changed():
            return provenance.model_copy(update={"unknown_training": _EXTERNAL_TRAINING})
        return provenance

    @property
    def model(self) -> "ConfiguredModel":
        """A read-only view of the network, with a config that has the current resize rule and `provenance`.

        To modify the network, use `network`: changes made through this view are not tracked.
        """
        from dgseg.modelfile.build import ConfiguredModel
        from dgseg.models.segmenter import Segmenter

        if not isinstance(self._tracker.network, Segmenter):
            raise DgsegError("Expected a single model, got an ensemble. Use one member, or their average.")
        resize = TilingRule(**self.options.model_dump(include=set(TilingRule.model_fields)))
        config = self.config.model_copy(update={"resize": resize, "provenance": self.provenance})
        return ConfiguredModel(self._tracker.network, config)

    @property
    def _tracker(self) -> "WeightTracker":
        if self.runner.tracker is None:
            raise DgsegError("An ONNX export has no PyTorch network. Load the model that was exported.")
        return self.runner.tracker

    def with_options(self, overrides: Mapping[str, Any]) -> Self:
        """A Predictor that shares the network, with `overrides` applied to its `InferenceOptions`."""
        predictor = copy(self)
        predictor.options = validate_settings(InferenceOptions, {**self.options.model_dump(), **overrides})
        predictor.is_size_requested |= "size" in overrides
        if self.runner.fixed_size and any(
            getattr(predictor.options, key) != getattr(self.options, key)
            for key in ("size", "window", "scales")
        ):
            raise DgsegError(
                "This export has a fixed size of {1}x{0}. To use other sizes or protocols, ".format(
                    *self.runner.fixed_size
                ),
                "export the model without ",
                format_option("size"),
                ".",
            )
        return predictor

    @property
    def protocol(self) -> dict[str, Any]:
        """The settings, other than the weights, on which a mask depends."""
        options = self.options
        return {
            "resize": options.format_size(self.runner.fixed_size),
            "antialias": options.antialias,
            "window": options.window or None,
            "stride": options.effective_stride or None,
            **({"blend": options.blend} if options.window else {}),
            "flip": options.flip,
            "scales": list(options.scales),
            **self.runner.protocol,
        }

    def predict(self, picture: ImageLike) -> Pixels:
        """The H×W uint8 class indices of `picture`. Nodata and fully transparent pixels are 255."""
        return self.compute_output(picture, "mask")[0]

    def assess(self, picture: ImageLike, confidence: bool = False) -> Prediction:
        """The mask of `picture` with its trust score, and with a confidence map if `confidence` is set."""
        return Prediction(*self.compute_output(picture, "confidence" if confidence else "trust"))

    def probabilities(self, picture: ImageLike) -> NDArray[np.float32]:
        """classes×H×W: the probability of each class at each pixel of `picture`."""
        return self.compute_output(picture, "probabilities")[2]

    def predict_batch(self, pictures: Iterable[ImageLike]) -> list[Pixels]:
        """The result of `predict` for each of `pictures`, which may differ in size and type."""
        outputs = self.iter_outputs(validate_image_batch(pictures), lambda image: image, "mask")
        return [mask for _, (mask, _, _) in outputs]

    def assess_batch(self, pictures: Iterable[ImageLike], confidence: bool = False) -> list[Prediction]:
        """The result of `assess` for each of `pictures`, with confidence maps if `confidence` is set."""
        outputs = self.stream(validate_image_batch(pictures), lambda image: image, confidence)
        return [prediction for _, prediction in outputs]

    def stream[ItemT](
        self,
        items: Iterable[ItemT],
        picture_of: Callable[[ItemT], ImageLike],
        confidence: bool = False,
        *,
        in_pairs: bool = False,
    ) -> Iterator[tuple[ItemT, Prediction]]:
        """Yield each of `items` with its prediction, in order, with a confidence map if `confidence` is set.

        A few batches of items are prefetched, so items must not reuse one buffer. `picture_of` returns an
        item's image, and runs in worker threads. An error is raised after all earlier items have been
        yielded. With `in_pairs`, a CPU may run two batches concurrently, which is faster if the calling loop
        also computes.
        """
        results = self.iter_outputs(items, picture_of, "confidence" if confidence else "trust", in_pairs)
        return ((item, Prediction(*result)) for item, result in results)

    def overlay(self, picture: ImageLike, mask: ArrayLike | None = None) -> Pixels:
        """H×W×3 RGB: `picture` blended 1:1 with the colours of an H×W `mask`, by default its prediction."""
        decoded = self._decode(picture, choose_size=mask is None)
        rgb = decoded.rgb
        indices = self.predict(decoded) if mask is None else np.asarray(mask)
        if indices.shape != rgb.shape[:2] or indices.dtype.kind not in "biu":
            raise DgsegError(
                f"'mask' must hold integer class indices in the image's shape {rgb.shape[:2]}, "
                f"got {indices.dtype} with shape {indices.shape}."
            )
        return draw_overlay(rgb, np.ascontiguousarray(indices, np.uint8), self.colours)

    def save(self, path: PathLike, overwrite: bool = False) -> Path:
        """Write the current weights and resize rule to `path`, a .safetensors model file.

        Without `overwrite`, it replaces only a file that `save` has written.
        """
        from dgseg.inference.saving import save_user_model

        path = expand_path(path)
        save_user_model(self.model, path, overwrite)
        return path

    def preprocess(self, image: ImageLike) -> list["Tensor"]:
        """The network's input for `image` at each scale, largest first: 1×3×h×w in [0, 1]."""
        with self.hardware.use_device():
            return [
                to_image_batch([scaled_image], self.hardware.device)
                for scaled_image in self.prepare_sample(image).scaled_images
            ]

    def split_into_tiles(self, image: ImageLike) -> tuple[Pixels, list[tuple[slice, slice]]]:
        """The resized h×w×3 `image`, and the windows of it that the network receives: one for each tile."""
        sample = self.prepare_sample(image)
        return sample.scaled_images[0], self.tiling.compute_tile_grid(sample.input_size).windows

    @property
    def tiling(self) -> Tiling:
        """The resizing and tiling that the current options prescribe."""
        return Tiling(self.options, self.config.architecture.encoder, self.runner.fixed_size)

    def _decode(self, image: ImageLike, choose_size: bool = True) -> DecodedImage:
        decoded = load_image(image, self.requested_range, self.config.value_range)
        if choose_size and isinstance(image, str | os.PathLike):
            path = expand_path(image)
            return decoded._replace(
                size=self.choose_map_size(decoded.rgb.shape, path, lambda: is_georeferenced(path))
            )
        return decoded

    def choose_map_size(
        self, shape: Sequence[int], name: object, is_map: Callable[[], bool] = lambda: True
    ) -> str | None:
        """For dgseg's schedulers: the `size` for a map of `shape`, or None to keep the current one."""
        if self.is_size_requested:
            return None
        return choose_map_size(self.options, self.config.provenance, shape, name, is_map)

    def with_size(self, size: str | None) -> Self:
        """For dgseg's schedulers: apply a result of `choose_map_size`."""
        return self.with_options({"size": size}) if size else self

    def create_batcher(self, output_type: OutputType, concurrent: bool = False) -> Batcher[InferenceOutput]:
        """For dgseg's schedulers: runs batches of prepared samples, several at once if `concurrent`."""
        runner, tiling = self.runner, self.tiling

        def run_batch(samples: list[InferenceSample]) -> list[InferenceOutput | Exception]:
            batch_runner = copy(runner) if concurrent else runner  # a copy has a separate lock
            return InferenceRequest(batch_runner, tiling, output_type)(samples)

        return Batcher(run_batch, runner.max_batch_pixels)

    def prepare_sample(self, image: ImageLike) -> InferenceSample:
        """For dgseg's schedulers: decode and resize `image`."""
        (rgb, nodata, map_size), options = self._decode(image), self.options
        size, tiling = (len(rgb), rgb.shape[1]), self.with_size(map_size).tiling
        sizes = {tiling.compute_input_size(size, scale) for scale in options.scales}
        return InferenceSample(
            [resize_image(rgb, input_size, options.antialias) for input_size in sorted(sizes, reverse=True)],
            size,
            nodata,
        )

    def compute_output(self, image: ImageLike, output_type: OutputType) -> InferenceOutput:
        """For dgseg's schedulers: the output for one image, without a thread or a batch."""
        (result,) = InferenceRequest(self.runner, self.tiling, output_type)([self.prepare_sample(image)])
        if isinstance(result, Exception):
            raise result
        return result

    def iter_outputs[ItemT](
        self,
        items: Iterable[ItemT],
        get_image: Callable[[ItemT], ImageLike],
        output_type: OutputType,
        concurrent: bool = False,
    ) -> Iterator[tuple[ItemT, InferenceOutput]]:
        """For dgseg's schedulers: like `stream`, for any `output_type`."""
        runner = self.runner
        schedule: BatchSchedule = "sequential"
        if runner.device_type == "cpu":
            if concurrent and runner.is_stateless:
                schedule = "concurrent"
        elif not (runner.tracker and runner.tracker.is_exposed):  # else the calling loop may be training it
            schedule = "prefetch"
        batcher = self.create_batcher(output_type, schedule == "concurrent")
        return batcher.stream(
            items, lambda item: self.prepare_sample(get_image(item)), runner.input_thread_count, schedule
        )
