"""The JSON responses of the server, as its OpenAPI schema declares them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

ResponseFormat = Literal["png", "rle", "geojson"]


class _Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ErrorResponse(_Schema):
    error: str


class Health(_Schema):
    status: Literal["ok"]


class Limits(_Schema):
    queue_size: int
    max_bytes: int
    max_pixels: int


class ServerInfo(_Schema):
    version: str
    """The version of dgseg."""
    model_version: str
    """Changes with the weights, the classes and the inference options."""
    encoder: str
    classes: list[str]
    """A mask's value is an index into this list, or 255 for nodata and transparent pixels."""
    colours: list[str]
    """The #rrggbb of each class."""
    protocol: dict[str, Any]
    """The resize rule, tiling, precision, device and runtime."""
    formats: list[ResponseFormat]
    """GeoJSON needs the server's `geo` extra."""
    limits: Limits


class _Result(_Schema):
    width: int
    height: int
    trust: float
    """A score from 0 to 1 that ranks this model's masks by their expected accuracy."""


class CocoRle(_Schema):
    size: list[int]
    """Height and width."""
    counts: str
    """COCO's compressed run lengths, in column-major order."""


class ClassMask(_Schema):
    name: str = Field(serialization_alias="class", validation_alias="class")
    class_index: int
    area: int
    """In pixels."""
    segmentation: CocoRle


class RleResult(_Result):
    masks: list[ClassMask]
    """One for each class that is present."""


class GeoJsonResult(_Result):
    type: Literal["FeatureCollection"]
    unit: Literal["px"]
    """Coordinates are the column and row from the image's top left corner, never longitude and latitude."""
    features: list[dict[str, Any]]
    """One for each object, with the properties `class` and `area`, in pixel coordinates."""


def declare_errors(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": ErrorResponse, "description": text} for status, text in descriptions.items()}


def declare_json_body(model: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI entry of a body that the route reads itself. Nested models are inlined."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})
    for field in schema["properties"].values():
        if reference := field.get("items", {}).get("$ref"):
            field["items"] = definitions[reference.rpartition("/")[2]]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


BODY_ERRORS = declare_errors(
    {
        400: "The request or its image is not valid.",
        408: "The upload was too slow.",
        413: "The body has too many bytes, or the image too many pixels.",
        503: "The queue is full. Retry after the number of seconds in the Retry-After header.",
    }
)
ACCESS_ERRORS = declare_errors(
    {
        401: "The server has a token, and the request lacks it.",
        403: "The request comes from another website, or is not local although the server has no token.",
    }
)
