"""The routes of a Label Studio ML backend, which pre-labels tasks with brush masks."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any, Self
from xml.etree import ElementTree

import numpy as np
from fastapi import APIRouter, Request
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from dgseg.data.classes import normalise_class_name
from dgseg.errors import format_list
from dgseg.web.serving import schemas
from dgseg.web.serving.bodies import cancel_on_disconnect, read_json
from dgseg.web.serving.errors import EXPECTED_ERRORS, describe_failure
from dgseg.web.serving.label_studio_files import TaskImageReader
from dgseg.web.serving.service import LOGGER, ImageResult, PredictionService

_CONCURRENT_TASK_COUNT = 4
_MAX_CONFIG_LENGTH = 10**6
_LENGTH_BIT_COUNTS = (3, 4, 8, 16)
"""The widths that a run may choose for its length. All runs here use the last."""

router = APIRouter(tags=["Label Studio"], responses=schemas.BODY_ERRORS)


class SetupRequest(BaseModel):
    """Label Studio also sends a host name and a token. They are ignored."""

    label_config: str = Field(alias="schema", max_length=_MAX_CONFIG_LENGTH)


class SetupResponse(BaseModel):
    model_version: str


class Task(BaseModel):
    id: int | None = None
    data: dict[str, Any]


class TasksRequest(BaseModel):
    tasks: list[Task] = Field(max_length=10_000)
    label_config: str = Field(max_length=_MAX_CONFIG_LENGTH)


class TaskPrediction(BaseModel):
    model_version: str
    score: float = Field(description="The trust score.")
    result: list[dict[str, Any]]


class TasksResponse(BaseModel):
    results: list[list[TaskPrediction]] = Field(description="One prediction for each task, or none.")
    errors: list[str] = Field(description="The reason for each task without a prediction.")


@dataclass(frozen=True)
class BrushControl:
    """A `BrushLabels` tag of a labelling configuration, with the labels that match a model's classes."""

    name: str
    image_name: str
    data_key: str
    class_indices_by_label: dict[str, list[int]]

    @classmethod
    def from_config(cls, config: str, classes: Sequence[str]) -> Self:
        """A label matches by its value, or by one of its `predicted_values`."""
        try:
            root = ElementTree.fromstring(config)
        except ElementTree.ParseError as error:
            raise HTTPException(
                HTTPStatus.BAD_REQUEST, f"The labelling config is not XML: {error}."
            ) from None
        sources = {image.get("name"): image.get("value", "") for image in root.iter("Image")}
        keys = list(map(normalise_class_name, classes))
        for control in root.iter("BrushLabels"):
            indices_by_label = {}
            for label in control.iter("Label"):
                value = label.get("value", "")
                names = set(map(normalise_class_name, (value, *label.get("predicted_values", "").split(","))))
                if indices := [index for index, key in enumerate(keys) if key in names]:
                    indices_by_label[label.get("alias") or value] = indices
            image_name = control.get("toName", "")
            if indices_by_label and sources.get(image_name, "").startswith("$"):
                return cls(control.get("name", ""), image_name, sources[image_name][1:], indices_by_label)
        raise HTTPException(
            HTTPStatus.BAD_REQUEST,
            'The labelling config needs <BrushLabels> on an <Image value="$...">, with a <Label> for one of '
            f"the model's classes: {format_list(classes, 20)}.",
        )

    def build_prediction(self, model_version: str, result: ImageResult) -> TaskPrediction:
        regions = [
            {
                "id": f"dgseg{indices[0]}",
                "type": "brushlabels",
                "from_name": self.name,
                "to_name": self.image_name,
                "original_width": result.mask.shape[1],
                "original_height": result.mask.shape[0],
                "image_rotation": 0,
                "value": {"format": "rle", "rle": encode_brush_rle(label_mask), "brushlabels": [label]},
            }
            for label, indices in self.class_indices_by_label.items()
            if (label_mask := np.isin(result.mask, indices, kind="sort")).any()
        ]
        return TaskPrediction(model_version=model_version, score=round(result.trust, 5), result=regions)


def encode_brush_rle(mask: NDArray[np.bool_]) -> list[int]:
    """The bytes of Label Studio's bit stream for an H×W mask, as RGBA values of 0 or 255.

    The header has the value count (32 bits), the bits per value (5) and four length widths (4 each). A run
    has a repeat flag (1), the index of its length width (2), its length and its value. Widths and lengths are
    stored minus one.
    """
    flat, length_bit_count = mask.ravel(), _LENGTH_BIT_COUNTS[-1]
    is_start = np.empty(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
    is_start[:: 2**length_bit_count // 4] = True
    starts = np.flatnonzero(is_start)
    lengths = 4 * np.diff(starts, append=flat.size)
    runs = (0b111 << length_bit_count | lengths - 1) << 8 | 255 * flat[starts]
    run_bits = np.unpackbits(runs.astype(">u4").view(np.uint8)).reshape(-1, 32)[:, -(length_bit_count + 11) :]
    header = f"{4 * flat.size:032b}{7:05b}" + "".join(f"{count - 1:04b}" for count in _LENGTH_BIT_COUNTS)
    return np.packbits(np.concatenate([np.array(list(header), np.uint8), run_bits.ravel()])).tolist()


@contextmanager
def _log_rejection() -> Iterator[None]:
    """Label Studio shows only the status of a failed request."""
    try:
        yield
    except HTTPException as error:
        LOGGER.warning("Label Studio: %s", error.detail)
        raise


@router.post("/setup", openapi_extra=schemas.declare_json_body(SetupRequest))
async def set_up_project(request: Request) -> SetupResponse:
    """Check a project's labelling configuration. Nothing is stored."""
    service: PredictionService = request.app.state.service
    with _log_rejection(), service.admit_request():
        body = await read_json(request, SetupRequest, service.settings.max_bytes)
        await asyncio.to_thread(BrushControl.from_config, body.label_config, service.predictor.classes)
    return SetupResponse(model_version=service.model_version)


@router.post("/predict", openapi_extra=schemas.declare_json_body(TasksRequest))
async def predict_tasks(request: Request) -> TasksResponse:
    """Predict a brush mask for each label in each task's image."""
    service: PredictionService = request.app.state.service
    with _log_rejection(), service.admit_request():
        body = await read_json(request, TasksRequest, service.settings.max_bytes)
        return await cancel_on_disconnect(request, _predict_tasks(service, body))


async def _predict_tasks(service: PredictionService, body: TasksRequest) -> TasksResponse:
    """A failed task gets no prediction. Label Studio would store an empty one, and not ask again."""
    control = await asyncio.to_thread(BrushControl.from_config, body.label_config, service.predictor.classes)
    encode = partial(control.build_prediction, service.model_version)
    response = TasksResponse(results=[[] for _ in body.tasks], errors=[])
    pending_tasks = enumerate(body.tasks)

    async def predict_pending_tasks() -> None:
        for index, task in pending_tasks:
            try:
                content = await reader.read_image(task.id, task.data.get(control.data_key))
                response.results[index].append(await service.predict(content, encode))
            except EXPECTED_ERRORS as error:
                response.errors.append(f"Task {task.id}: {describe_failure(error)[1]}")

    async with TaskImageReader(service.settings) as reader, asyncio.TaskGroup() as group:
        for _ in range(_CONCURRENT_TASK_COUNT):
            group.create_task(predict_pending_tasks())
    if response.errors:
        LOGGER.warning("Label Studio: %d task(s) failed. %s", len(response.errors), response.errors[0])
    return response
