"""The response formats of `/v1/predict`."""

import json
from collections.abc import Callable
from http import HTTPStatus
from importlib.util import find_spec

import numpy as np
from pycocotools import mask as coco_mask
from starlette.exceptions import HTTPException
from starlette.responses import Response

from dgseg.inference.predictor import Predictor
from dgseg.outputs.formats import build_mask_encoder
from dgseg.outputs.pixel_geometry import PixelGeometry
from dgseg.outputs.polygons import iter_features
from dgseg.web.serving.schemas import ResponseFormat
from dgseg.web.serving.service import ImageResult

MEDIA_TYPES: dict[ResponseFormat, str] = {
    "png": "image/png",
    "rle": "application/json",
    "geojson": "application/geo+json",
}


class ResponseEncoder:
    def __init__(self, predictor: Predictor) -> None:
        self._classes = predictor.classes
        encode_mask = build_mask_encoder(predictor.classes, predictor.colours)
        self._encoders: dict[ResponseFormat, Callable[[ImageResult], bytes]] = {
            "png": lambda result: encode_mask(result.mask),
            "rle": self._encode_rle,
        }
        if find_spec("rasterio") and find_spec("shapely"):
            self._encoders["geojson"] = self._encode_geojson
        self.formats = list(self._encoders)

    def get_encoder(self, response_format: ResponseFormat) -> Callable[[ImageResult], Response]:
        if response_format not in self._encoders:
            raise HTTPException(
                HTTPStatus.NOT_IMPLEMENTED, 'GeoJSON needs an extra on the server: pip install "dgseg[geo]"'
            )

        def build_response(result: ImageResult) -> Response:
            headers = {"X-Trust": f"{result.trust:.5f}"}
            if result.value_range:
                headers["X-Value-Range"] = "{} {}".format(*result.value_range)
            content = self._encoders[response_format](result)
            return Response(content, HTTPStatus.OK, headers, MEDIA_TYPES[response_format])

        return build_response

    def _encode_rle(self, result: ImageResult) -> bytes:
        masks, column_major = [], np.asfortranarray(result.mask)
        for index, name in enumerate(self._classes):
            class_mask = column_major == index
            if area := int(np.count_nonzero(class_mask)):
                rle = coco_mask.encode(class_mask.view(np.uint8))
                segmentation = {"size": rle["size"], "counts": rle["counts"].decode()}
                masks.append(
                    {"class": name, "class_index": index, "area": area, "segmentation": segmentation}
                )
        return _encode_json(result, f'"masks":{json.dumps(masks, separators=(",", ":"))}')

    def _encode_geojson(self, result: ImageResult) -> bytes:
        """The features stay text, which takes a fraction of the memory of nested lists."""
        features = ",".join(iter_features(result.mask, self._classes, PixelGeometry(), simplify=0))
        return _encode_json(result, f'"type":"FeatureCollection","unit":"px","features":[{features}]')


def _encode_json(result: ImageResult, members_text: str) -> bytes:
    height, width = result.mask.shape
    return f'{{"width":{width},"height":{height},"trust":{result.trust:.5f},{members_text}}}'.encode()
