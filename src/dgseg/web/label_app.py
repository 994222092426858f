"""The HTTP routes of `dgseg label`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response

from dgseg.labelling.records import CorruptImageError, RevisionConflictError, SaveError, UnknownImageError
from dgseg.media.images import Pixels, encode_image
from dgseg.web import label_requests as requests
from dgseg.web.label_service import ExpiredPredictionError, LabelService, compress_mask
from dgseg.web.label_status import describe_model, describe_project, describe_status
from dgseg.web.server import create_app, mount_static_files

_PAGE_DIRECTORY = Path(__file__).parent / "static" / "label"
_MAX_BODY_BYTES = 64 << 20
_THUMBNAIL_SIDE_PIXELS = 320
_MAX_PNG_PIXELS = 500_000
"""Images up to this size are sent losslessly, because they are viewed magnified."""
_MAX_JPEG_SIDE_PIXELS = 65_500
_STATUS_BY_ERROR: dict[type[Exception], HTTPStatus] = {
    UnknownImageError: HTTPStatus.NOT_FOUND,
    RevisionConflictError: HTTPStatus.CONFLICT,
    ExpiredPredictionError: HTTPStatus.CONFLICT,
    CorruptImageError: HTTPStatus.UNPROCESSABLE_ENTITY,
    SaveError: HTTPStatus.INSUFFICIENT_STORAGE,
}

_router = APIRouter(prefix="/api")


def create_label_app(service: LabelService, inputs: Sequence[str] = ()) -> FastAPI:
    """`inputs` are the command's IMAGES, which the page repeats in its `dgseg predict` command."""
    app = create_app(_STATUS_BY_ERROR, _MAX_BODY_BYTES)
    app.state.service, app.state.inputs = service, inputs
    app.include_router(_router)
    mount_static_files(app, "/", _PAGE_DIRECTORY)
    return app


async def _get_service(request: Request) -> LabelService:
    return request.app.state.service


Service = Annotated[LabelService, Depends(_get_service)]


@_router.get("/project")
def get_project(service: Service) -> dict[str, Any]:
    return describe_project(service)


@_router.get("/status")
def get_status(service: Service, image_id: str | None = None, cursor: int | None = None) -> dict[str, Any]:
    return describe_status(service, image_id, cursor)


@_router.get("/model")
def get_model(service: Service, request: Request) -> dict[str, Any]:
    return describe_model(service.project, request.app.state.inputs)


@_router.get("/suggestion")
def suggest_image(service: Service, exclude: Annotated[Sequence[str], Query()] = ()) -> dict[str, str | None]:
    return {"image_id": service.project.suggest_image(exclude)}


@_router.post("/classes")
def add_class(service: Service, body: requests.NewClassRequest) -> dict[str, int]:
    return {"class_index": service.project.add_class(body.name)}


@_router.patch("/classes/{class_index}", status_code=HTTPStatus.NO_CONTENT)
def change_class(service: Service, class_index: int, body: requests.ClassChangeRequest) -> None:
    name = service.get_class_name(class_index)
    if body.colour is not None:
        service.project.set_class_colour(name, body.colour)
    if body.name is not None:
        service.project.rename_class(name, body.name)


@contextmanager
def _record_corruption(service: LabelService, image_id: str) -> Iterator[None]:
    try:
        yield
    except CorruptImageError:
        service.record_change(image_id)
        raise


def _build_image_response(pixels: Pixels, image_format: str, **options: object) -> Response:
    """The browser may cache it, since the token in its URL ends with this server."""
    content = encode_image(pixels, image_format, **options)
    return Response(
        content, 200, {"Cache-Control": "private, max-age=86400"}, f"image/{image_format.lower()}"
    )


@_router.get("/images/{image_id}/pixels")
def get_pixels(service: Service, image_id: str) -> Response:
    with _record_corruption(service, image_id):
        pixels = service.project.read_image(image_id)
    height, width = pixels.shape[:2]
    if height * width <= _MAX_PNG_PIXELS or max(height, width) > _MAX_JPEG_SIDE_PIXELS:
        return _build_image_response(pixels, "PNG", compress_level=1)
    return _build_image_response(pixels, "JPEG", quality=95, subsampling=0)


@_router.get("/images/{image_id}/thumbnail")
def get_thumbnail(service: Service, image_id: str) -> Response:
    with _record_corruption(service, image_id):
        pixels = service.project.read_thumbnail(image_id, _THUMBNAIL_SIDE_PIXELS)
    return _build_image_response(pixels, "JPEG", quality=80)


def _build_mask_response(compressed_mask: bytes, headers: dict[str, str]) -> Response:
    """After the browser's decoding, the body has one class index for each pixel, in row-major order."""
    return Response(
        compressed_mask, 200, {"Content-Encoding": "deflate", **headers}, "application/octet-stream"
    )


@_router.get("/images/{image_id}/labels")
def get_labels(service: Service, image_id: str) -> Response:
    with _record_corruption(service, image_id):
        labels = service.project.read_labels(image_id)
    return _build_mask_response(compress_mask(labels.mask), {"X-Revision": str(labels.revision)})


@_router.get("/images/{image_id}/prediction")
def get_prediction(service: Service, image_id: str) -> Response:
    if prediction := service.compute_prediction(image_id):
        prediction_id, compressed_mask = prediction
        return _build_mask_response(compressed_mask, {"X-Prediction-Id": prediction_id})
    return Response(status_code=HTTPStatus.NO_CONTENT)


@_router.post("/images/{image_id}/prefetch", status_code=HTTPStatus.NO_CONTENT)
def prefetch_image(service: Service, image_id: str) -> None:
    service.project.prefetch(image_id)


@_router.post("/images/{image_id}/proposals")
def propose_regions(service: Service, image_id: str, body: requests.ProposalRequest) -> dict[str, Any]:
    proposals = service.project.propose(image_id, body.points, body.negative_points, wait=False)
    return {
        "proposals": [
            {
                "source": proposal.source,
                "region": requests.encode_region(proposal.crop, proposal.size[1], *proposal.box[:2]),
            }
            for proposal in proposals
        ]
    }


@_router.post("/images/{image_id}/trace")
def trace_line(service: Service, image_id: str, body: requests.TraceRequest) -> dict[str, list[int]]:
    mask = service.project.trace_stroke(image_id, body.start, body.end, body.width)
    return {"region": requests.encode_region(mask, mask.shape[1])}


@_router.post("/images/{image_id}/edits")
def apply_edit(
    service: Service,
    image_id: str,
    edit: Annotated[requests.PaintEdit | requests.AcceptEdit, Body(discriminator="kind")],
) -> dict[str, int]:
    """Responds only when the edit is on disk."""
    return {"revision": service.apply_edit(image_id, edit)}


@_router.post("/images/{image_id}/history/{direction}")
def step_history(
    service: Service, image_id: str, direction: Literal["undo", "redo"], body: requests.HistoryRequest
) -> dict[str, int]:
    step = service.project.undo if direction == "undo" else service.project.redo
    revision = step(image_id, revision=body.revision)
    service.finish_edit(image_id)
    return {"revision": revision}


@_router.put("/images/{image_id}/split", status_code=HTTPStatus.NO_CONTENT)
def set_split(service: Service, image_id: str, body: requests.SplitRequest) -> None:
    service.project.set_test_image(image_id, body.is_test)
    service.finish_edit(image_id)


@_router.post("/training", status_code=HTTPStatus.NO_CONTENT)
def start_training(service: Service, body: requests.TrainingRequest) -> None:
    service.start_training(body.steps)


@_router.delete("/training", status_code=HTTPStatus.NO_CONTENT)
def cancel_training(service: Service) -> None:
    service.cancel_training()
