"""Reading request bodies within limits on size and time, and noticing that a client has disconnected."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

_INITIAL_TIMEOUT_SECONDS = 20.0
_MIN_BYTES_PER_SECOND = 20_000
"""Received bytes extend the timeout at this rate, so that a stalled upload frees its slot in the queue."""
_MAX_FORM_FIELD_COUNT = 16


def _validate_byte_count(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HTTPException(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The data exceeds this server's limit of {max_bytes / 10**6:g} MB (--max-megabytes).",
        )


async def join_chunks(chunks: AsyncIterable[bytes], max_bytes: int) -> bytes:
    parts, byte_count, loop = [], 0, asyncio.get_running_loop()
    deadline = loop.time() + _INITIAL_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in chunks:
                parts.append(chunk)
                _validate_byte_count(byte_count := byte_count + len(chunk), max_bytes)
                deadline += len(chunk) / _MIN_BYTES_PER_SECOND
                if not timeout.expired():
                    timeout.reschedule(deadline := min(deadline, loop.time() + _INITIAL_TIMEOUT_SECONDS))
    except TimeoutError:
        raise HTTPException(
            HTTPStatus.REQUEST_TIMEOUT,
            f"The transfer was slower than {_MIN_BYTES_PER_SECOND // 1000} kB/s after {byte_count} bytes.",
            {"Connection": "close"},
        ) from None
    return b"".join(parts)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    if (declared_length := request.headers.get("content-length", "")).isdecimal():
        _validate_byte_count(int(declared_length), max_bytes)
    async with aclosing(request.stream()) as chunks:
        return await join_chunks(chunks, max_bytes)


async def read_image_file(request: Request, max_bytes: int) -> bytes:
    """The file of a multipart form, or the body for any other content type."""
    body = await _read_body(request, max_bytes)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return body

    async def iter_body() -> AsyncGenerator[bytes, None]:
        yield body

    parser = MultiPartParser(request.headers, iter_body(), max_files=1, max_fields=_MAX_FORM_FIELD_COUNT)
    parser.spool_max_size = max_bytes  # nothing is written to disk
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"The form is not valid. {error.message}") from None
    for _, value in form.multi_items():
        if isinstance(value, UploadFile):
            with value.file as file:
                return file.read()
    raise HTTPException(HTTPStatus.BAD_REQUEST, "The form has no file. With curl, pass -F file=@image.jpg.")


async def read_json[ModelT: BaseModel](request: Request, model: type[ModelT], max_bytes: int) -> ModelT:
    try:
        return model.model_validate_json(await _read_body(request, max_bytes))
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
        location = ".".join(map(str, ("body", *detail["loc"])))
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"{location}: {detail['msg']}") from None


async def cancel_on_disconnect[ResultT](request: Request, work: Coroutine[Any, Any, ResultT]) -> ResultT:
    """Await `work`, or cancel it and raise `ClientDisconnect`. The body of `request` must have been read."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        work_task.cancel()

    work_task, watcher = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        return await work_task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
