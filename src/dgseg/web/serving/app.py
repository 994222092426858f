"""The HTTP routes of `dgseg serve`."""

from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dgseg.inference.predictor import Predictor
from dgseg.web.server import create_app, mount_static_files
from dgseg.web.serving import label_studio, schemas
from dgseg.web.serving.bodies import cancel_on_disconnect, read_image_file
from dgseg.web.serving.errors import EXPECTED_ERRORS, build_error_response
from dgseg.web.serving.formats import MEDIA_TYPES, ResponseEncoder
from dgseg.web.serving.guard import TokenGuard
from dgseg.web.serving.metrics import MetricsMiddleware
from dgseg.web.serving.service import PredictionService
from dgseg.web.serving.settings import ServerSettings

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
_SWAGGER_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; frame-ancestors 'none'"
)
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]}
_IMAGE_BODY = {
    "required": True,
    "description": "A JPEG, PNG, WebP, AVIF, TIFF, BMP or PPM file: its bytes, or a form with one file.",
    "content": {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}
_PREDICTION_RESPONSE = {
    "model": schemas.RleResult | schemas.GeoJsonResult,
    "description": "The mask, in the image's size after its EXIF orientation.",
    "content": {
        MEDIA_TYPES["png"]: {"schema": _BINARY_SCHEMA},
        MEDIA_TYPES["geojson"]: {"schema": {"$ref": "#/components/schemas/GeoJsonResult"}},
    },
    "headers": {
        "X-Trust": {"description": "The trust score, from 0 to 1.", "schema": {"type": "number"}},
        "X-Value-Range": {
            "description": "For a 16-bit image, the values that were read as black and white.",
            "schema": {"type": "string"},
        },
    },
}

_public_router, _router = APIRouter(tags=["Server"]), APIRouter()


def create_serving_app(predictor: Predictor, settings: ServerSettings) -> FastAPI:
    service = PredictionService(predictor, settings)
    app = create_app({}, max_body_bytes=None)  # the routes limit their bodies
    app.title, app.version, app.summary = "dgseg", version("dgseg"), "Semantic segmentation over HTTP."
    app.state.service, app.state.encoder = service, ResponseEncoder(predictor)
    app.include_router(_router, responses=schemas.ACCESS_ERRORS)
    app.include_router(_public_router)
    app.include_router(label_studio.router, responses=schemas.ACCESS_ERRORS)
    mount_static_files(app, "/static/swagger", Path(str(files("fastapi_offline") / "static")))
    mount_static_files(app, "/static", _STATIC_DIRECTORY)
    for error_type in (*EXPECTED_ERRORS, Exception):
        app.add_exception_handler(error_type, build_error_response)
    app.add_middleware(TokenGuard, token=settings.token)
    app.add_middleware(MetricsMiddleware, metrics=service.metrics)
    return app


@_router.post(
    "/v1/predict",
    tags=["Prediction"],
    response_class=Response,
    responses={
        200: _PREDICTION_RESPONSE,
        **schemas.BODY_ERRORS,
        **schemas.declare_errors({501: "The server lacks the packages for this format."}),
    },
    openapi_extra={"requestBody": _IMAGE_BODY},
)
async def predict_image(
    request: Request,
    response_format: Annotated[schemas.ResponseFormat, Query(alias="format")] = "png",
    coordinates: Literal["pixels"] | None = None,
) -> Response:
    """Segment one image.

    `png` is a palette PNG of class indices, `rle` has a COCO run-length mask for each class, and `geojson`
    has a polygon for each object, in pixel coordinates. For a GeoTIFF, `geojson` needs `coordinates=pixels`.
    """
    service: PredictionService = request.app.state.service
    encode = request.app.state.encoder.get_encoder(response_format)
    reject_geotiff = response_format == "geojson" and coordinates is None
    with service.admit_request():
        content = await read_image_file(request, service.settings.max_bytes)
        return await cancel_on_disconnect(request, service.predict(content, encode, reject_geotiff))


@_router.get("/info", tags=["Prediction"])
async def get_info(request: Request) -> schemas.ServerInfo:
    """The model's classes and options, and the server's limits."""
    service: PredictionService = request.app.state.service
    predictor = service.predictor
    return schemas.ServerInfo(
        version=request.app.version,
        model_version=service.model_version,
        encoder=predictor.config.architecture.encoder.name,
        classes=list(predictor.classes),
        colours=[f"#{bytes(colour).hex()}" for colour in predictor.colours],
        protocol=predictor.protocol,
        formats=request.app.state.encoder.formats,
        limits=schemas.Limits.model_validate(service.settings, from_attributes=True),
    )


@_public_router.get(
    "/health",
    responses=schemas.declare_errors({503: "The model cannot run. Restart the server."}),
    openapi_extra={"security": []},
)
async def get_health(request: Request) -> schemas.Health:
    """Needs no token, and does not depend on the load."""
    await request.app.state.service.check_health()
    return schemas.Health(status="ok")


@_router.get("/metrics", tags=["Server"], response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Metrics in Prometheus's text format."""
    return Response(
        generate_latest(request.app.state.service.metrics.registry), media_type=CONTENT_TYPE_LATEST
    )


@_router.get("/", include_in_schema=False)
async def get_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "serve" / "index.html")


@_router.get("/docs", include_in_schema=False)
async def get_docs() -> Response:
    headers = {"Content-Security-Policy": _SWAGGER_POLICY}
    return FileResponse(_STATIC_DIRECTORY / "serve" / "docs.html", headers=headers)


@_router.get("/openapi.json", include_in_schema=False)
async def get_schema(request: Request) -> dict[str, Any]:
    schema = request.app.openapi()
    for operations in schema["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's default; this server answers 400
    for name in ("HTTPValidationError", "ValidationError"):
        schema["components"]["schemas"].pop(name, None)
    if request.app.state.service.settings.token:
        schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
        schema["components"]["securitySchemes"] = schemes
        schema["security"] = [{name: []} for name in schemes]
    return schema | {"servers": [{"url": request.scope.get("root_path") or "/"}]}
