"""What the quick model sees of an image: a network's tokens and logits, and filter responses per pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dgseg.augment.geometry import resize_image
from dgseg.data.cache import compute_cache_key
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.inference.transfers import to_image_batch
from dgseg.labelling.caching import Arrays
from dgseg.labelling.image_source import downsample_image
from dgseg.labelling.strokes import compute_hessian_eigenvalues
from dgseg.media.images import Pixels, decode_image, encode_image
from dgseg.media.sizing import ResizeRule
from dgseg.modelfile.build import ConfiguredModel, build_encoder
from dgseg.modelfile.pretrained import PretrainedWeights, load_pretrained
from dgseg.models.segmenter import Segmenter
from dgseg.models.settings import EncoderSettings, HeadSettings

FILTER_COUNT = 12

_FORMAT_VERSION = 1
"""Part of the cache key. Increase it when `embed` changes."""
_MAX_GRID_PIXELS = 500_000
"""The resolution at which the quick model classifies."""
_ENCODER_PIXELS, _MAX_AREA_UPSCALE = 220_000, 4
"""As the recipe `fast` resizes images."""
_MAX_SINGLE_PASS_PIXELS = 1_000_000
_MAX_TOKEN_WIDTH = 384
_MIN_LOG_PROBABILITY = -8.0


class FeatureExtractor:
    """Embeds an image with a trained model, or with a pretrained encoder alone."""

    def __init__(self, source: ConfiguredModel | EncoderSettings, hardware: Hardware) -> None:
        self._hardware, self._predictor = hardware, None
        if isinstance(source, EncoderSettings):
            weights, rule = load_pretrained(source, seed=0), None
            encoder = build_encoder(weights.layout)
            encoder.load_state_dict(weights.tensors)
            network = Segmenter(encoder, HeadSettings(kind="linear"), ["unused"], weights.normalisation)
        else:
            weights, rule = PretrainedWeights.from_model(source, 0, ""), source.config.resize
            network = source.network
        self.cache_key = compute_cache_key(_FORMAT_VERSION, weights.fingerprint, weights.normalisation, rule)
        if isinstance(source, ConfiguredModel):
            self._predictor = Predictor.from_model(source, hardware)
        self._network = hardware.move_to_device(network).eval()

    @torch.inference_mode()
    def embed(self, image: Pixels) -> Arrays:
        size = len(image), image.shape[1]
        grid_image = downsample_image(image, math.sqrt(_MAX_GRID_PIXELS / math.prod(size)))
        area = min(_ENCODER_PIXELS, max(_MAX_AREA_UPSCALE * math.prod(size), 64**2))
        resized = resize_image(grid_image, ResizeRule(size=f"{area / 1e6:f}MP").compute_size(*size))
        arrays: Arrays = {"image": grid_image}
        is_single_pass = False
        if predictor := self._predictor:
            input_size = predictor.tiling.compute_input_size(size, 1)
            is_untiled = len(predictor.tiling.compute_tile_grid(input_size).windows) == 1
            if is_single_pass := is_untiled and math.prod(input_size) <= _MAX_SINGLE_PASS_PIXELS:
                resized = resize_image(image, input_size, predictor.options.antialias)
            else:  # the model's own protocol keeps details that the grid cannot hold
                mask = predictor.predict(image)
                arrays["mask"] = np.frombuffer(encode_image(mask, "PNG", compress_level=1), np.uint8)
                arrays["logits"] = _compute_mask_logits(mask, len(predictor.classes), grid_image.shape[:2])
        with self._hardware.use_device(), self._hardware.autocast():
            outputs = self._network.outputs(to_image_batch([resized], self._hardware.device))
        if is_single_pass:
            logits = outputs.logits.float()
            if self._network.head.align_corners:
                logits = self._network.upsample_logits(logits, grid_image.shape[:2])
            arrays["logits"] = logits[0].half().cpu().numpy()
        return arrays | {"tokens": _limit_width(outputs.features[-1][0].float().cpu()).half().numpy()}


def _limit_width(tokens: Tensor) -> Tensor:
    """A fixed random projection of wide C×h×w `tokens`, which bounds the time of a refit."""
    if len(tokens) <= _MAX_TOKEN_WIDTH:
        return tokens
    projection = torch.randn(_MAX_TOKEN_WIDTH, len(tokens), generator=torch.Generator().manual_seed(0))
    return torch.tensordot(projection / math.sqrt(len(tokens)), tokens, 1)


def _compute_mask_logits(mask: Pixels, class_count: int, size: Sequence[int]) -> np.ndarray:
    """classes×h×w: the logarithm of each class's fraction of a grid cell."""
    fractions = [
        resize_image((mask == index) * np.uint8(255), (size[0], size[1])) for index in range(class_count)
    ]
    return np.log(np.stack(fractions, dtype=np.float32) / 255 + 0.01).astype(np.float16)


@dataclass(frozen=True)
class PixelSamples:
    """The features at N points."""

    inputs: Tensor
    """N×(token width + filter count), in half precision."""
    log_probabilities: Tensor
    """N×model classes. It has no columns without a model."""


class ImageFeatures:
    """The result of `FeatureExtractor.embed` as tensors. The grid is the image at up to 0.5 MP."""

    def __init__(self, arrays: Arrays) -> None:
        self.grid_image: Pixels = arrays["image"]
        self.grid_size = len(self.grid_image), self.grid_image.shape[1]
        self.tokens = torch.from_numpy(arrays["tokens"]).float()
        """C×h×w."""
        self.has_logits = "logits" in arrays
        self._arrays = arrays

    def decode_model_mask(self) -> Pixels | None:
        """The model's H×W prediction, if it has more detail than `compute_log_probabilities`."""
        return decode_image(self._arrays["mask"].tobytes()) if "mask" in self._arrays else None

    @cached_property
    def filters(self) -> Tensor:
        """The grid × `FILTER_COUNT`: colour, local contrast, and line detectors at three scales."""
        lab = cv2.cvtColor(self.grid_image, cv2.COLOR_RGB2LAB).astype(np.float32)
        fine, coarse = cv2.GaussianBlur(lab, (0, 0), 0.8), cv2.blur(cv2.blur(lab, (15, 15)), (15, 15))
        lightness = np.ascontiguousarray(lab[..., 0])
        responses = [
            value
            for sigma in (1, 2, 4)
            for value in compute_hessian_eigenvalues(cv2.GaussianBlur(lightness, (0, 0), sigma), sigma)
        ]
        contrasts = torch.from_numpy(np.dstack([fine - coarse, *responses]))
        colours = torch.from_numpy(np.asarray(fine - 128))
        return torch.cat([colours, contrasts / (contrasts.abs() + 16)], 2)

    def compute_log_probabilities(self) -> Tensor:
        """grid pixels × model classes."""
        if not self.has_logits:
            return torch.zeros(math.prod(self.grid_size), 0)
        return _normalise_logits(self.upsample(torch.from_numpy(self._arrays["logits"]).float()))

    def upsample(self, maps: Tensor) -> Tensor:
        """From C×h×w to grid pixels × C."""
        batch = maps[None].contiguous(memory_format=torch.channels_last)
        return F.interpolate(batch, self.grid_size, mode="bilinear")[0].permute(1, 2, 0).flatten(0, 1)

    def sample(self, points: Tensor) -> PixelSamples:
        """At N×2 (x, y) from 0 to 1."""

        def interpolate(maps: Tensor) -> Tensor:
            grid = 2 * points[None, None] - 1
            return F.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T

        inputs = torch.cat([interpolate(self.tokens), interpolate(self.filters.permute(2, 0, 1))], 1).half()
        if not self.has_logits:
            return PixelSamples(inputs, torch.zeros(len(points), 0))
        logits = interpolate(torch.from_numpy(self._arrays["logits"]).float())
        return PixelSamples(inputs, _normalise_logits(logits))


def _normalise_logits(logits: Tensor) -> Tensor:
    """The lower bound lets a few labels overrule a confident model."""
    return logits.log_softmax(1).clamp_(min=_MIN_LOG_PROBABILITY)
