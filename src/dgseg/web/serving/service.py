"""The model behind the server's routes: admission, decoding, batching and health."""

import asyncio
import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple

import numpy as np
from starlette.exceptions import HTTPException

from dgseg.inference.dynamic_batching import DynamicBatcher, InferenceError
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.media.errors import MediaError, SizeLimitError
from dgseg.media.georeference import is_geotiff
from dgseg.media.images import Pixels, decode_raster
from dgseg.media.raster import DecodedImage
from dgseg.media.value_range import ValueRange, resolve_value_range
from dgseg.outputs.provenance import compute_weights_digest
from dgseg.threads import get_io_thread_count
from dgseg.web.serving.metrics import ServerMetrics
from dgseg.web.serving.settings import ServerSettings

LOGGER = logging.getLogger("dgseg.serve")

_IMAGE_NAME = "The image"
_PROBE_IMAGE = DecodedImage(np.full((64, 64, 3), 128, np.uint8))
_RETRY_AFTER_SECONDS = 1


class ImageResult(NamedTuple):
    mask: Pixels
    trust: float
    value_range: ValueRange | None
    """The range in which a 16-bit image was read."""


class PredictionService:
    """Its methods belong to one event loop. Decoding, the network and encoding run in threads."""

    def __init__(self, predictor: Predictor, settings: ServerSettings) -> None:
        """Runs the model once, so that a broken one fails here and the first request is not slow."""
        self.predictor, self.settings, self.metrics = predictor, settings, ServerMetrics()
        self._batcher = DynamicBatcher(predictor, self.metrics.record_batch)
        self._encoders = ThreadPoolExecutor(max(2, get_io_thread_count()), "dgseg-encode")
        self._request_count, self._has_failed = 0, False
        self.metrics.queued_requests.set_function(lambda: self._request_count)
        self._batcher.submit(lambda: _PROBE_IMAGE).result()
        options = predictor.options.model_dump_json(), predictor.classes, predictor.config.value_range
        identity = f"{compute_weights_digest(predictor)} {options}"
        self.model_version = f"dgseg-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    @contextmanager
    def admit_request(self) -> Iterator[None]:
        """Hold one slot of the queue. Enter it before reading the body, to bound the memory."""
        if self._request_count >= self.settings.queue_size:
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The queue of {self.settings.queue_size} requests is full. Retry later.",
                {"Retry-After": str(_RETRY_AFTER_SECONDS)},
            )
        self._request_count += 1
        try:
            yield
        finally:
            self._request_count -= 1

    async def predict[ResultT](
        self, content: bytes, encode: Callable[[ImageResult], ResultT], reject_geotiff: bool = False
    ) -> ResultT:
        """Segment the image file `content` as `dgseg predict` would, and `encode` the result in a thread.

        `reject_geotiff` is for GeoJSON, whose pixel coordinates a GIS would read as longitude and latitude.
        Uploads are not passed to GDAL, since a CRS can name files for it to open.
        """
        predictor, value_range = self.predictor, None

        def decode() -> DecodedImage:
            nonlocal value_range
            raster = decode_raster(content, _IMAGE_NAME, self.settings.max_pixels)
            if reject_geotiff and is_geotiff(content):
                raise MediaError(
                    _IMAGE_NAME,
                    "is georeferenced, but this server's GeoJSON has pixel coordinates. Add "
                    "coordinates=pixels to the query to accept them, or use 'dgseg predict --polygons' for "
                    "longitude and latitude.",
                )
            height, width = raster.samples.shape[:2]
            map_size = predictor.choose_map_size((height, width), _IMAGE_NAME, lambda: is_geotiff(content))
            self._validate_input_size(height, width, map_size)
            stats = [(_IMAGE_NAME, raster.compute_sample_stats())]
            value_range = resolve_value_range(stats, predictor.requested_range, predictor.config.value_range)
            return raster.decode(value_range, _IMAGE_NAME)._replace(size=map_size)

        mask, trust, _ = await self._run_network(decode)
        self.metrics.trust.observe(trust)
        result = ImageResult(mask, trust, value_range)
        return await asyncio.get_running_loop().run_in_executor(self._encoders, encode, result)

    async def check_health(self) -> None:
        """After a failure of the network, such as a lost GPU, raise until it can run again."""
        if self._has_failed:
            try:
                await self._run_network(lambda: _PROBE_IMAGE)
            except InferenceError:
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The model cannot run.") from None

    async def _run_network(self, decode: Callable[[], DecodedImage]) -> Prediction:
        try:
            prediction = await asyncio.wrap_future(self._batcher.submit(decode))
        except InferenceError as error:
            self._has_failed = True
            LOGGER.error("The model failed on an image.", exc_info=error.__cause__)
            raise
        self._has_failed = False
        return prediction

    def _validate_input_size(self, height: int, width: int, map_size: str | None) -> None:
        """Resizing enlarges an image with an extreme aspect ratio, whatever its own pixel count."""
        size = self.predictor.with_size(map_size).tiling.compute_input_size((height, width), 1)
        if math.prod(size) > self.settings.max_pixels:
            raise SizeLimitError(
                _IMAGE_NAME,
                f"has {width}×{height} pixels, which the model would resize to {size[1]}×{size[0]}. "
                f"The limit is {self.settings.max_megapixels:g} megapixels.",
            )
