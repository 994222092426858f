"""Getting the image of a Label Studio task: from a data URI, or from the configured Label Studio."""

import asyncio
import re
from base64 import b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple, Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx2
from starlette.exceptions import HTTPException

from dgseg.web.serving.bodies import join_chunks
from dgseg.web.serving.settings import LABEL_STUDIO_KEY_VARIABLE, ServerSettings

_DATA_URI_PATTERN = re.compile(r"data:[^,]{0,200};base64,")
_UPLOAD_PATTERN = re.compile(r"(?:/data/|/)?upload/([0-9]+/\w[^/\\]*)")
_BUCKET_SCHEMES = ("s3://", "gs://", "azure-blob://")
_MAX_REFERENCE_LENGTH = 4096
_TIMEOUT_SECONDS = 20


class _FileRequest(NamedTuple):
    """A request to one of Label Studio's file endpoints."""

    path: str
    query: dict[str, str]
    may_redirect: bool = False
    """Whether Label Studio may answer with a presigned URL of its own storage."""


def _parse_reference(task_id: int | None, reference: str, base_url: str) -> _FileRequest | None:
    """The endpoint for a file that Label Studio stores. `reference` supplies only the file's name."""
    if reference.startswith(_BUCKET_SCHEMES) and task_id is not None:
        query = {"fileuri": urlsafe_b64encode(reference.encode()).decode()}
        return _FileRequest(f"tasks/{task_id}/presign/", query, may_redirect=True)
    if reference.startswith(f"{base_url}/"):
        reference = reference.removeprefix(base_url)
    path, _, query_text = reference.removeprefix(urlsplit(base_url).path).partition("?")
    if upload := _UPLOAD_PATTERN.fullmatch(unquote(path)):
        if path.startswith("/data/"):
            return _FileRequest(f"data/upload/{quote(upload[1])}", {})
        return _FileRequest("storage-data/uploaded/", {"filepath": f"upload/{upload[1]}"}, may_redirect=True)
    for endpoint, key in (("data/local-files/", "d"), ("storage-data/uploaded/", "filepath")):
        if path.strip("/") == endpoint.strip("/") and (values := parse_qs(query_text).get(key)):
            return _FileRequest(endpoint, {key: values[0]}, may_redirect=key == "filepath")
    return None


class TaskImageReader:
    """Reads the images of one request. It contacts only `label_studio_url`, and the storage that it names."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._base_url = settings, (settings.label_studio_url or "").rstrip("/")
        self._client: httpx2.AsyncClient | None = None
        self._lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        if self._client:
            await self._client.aclose()

    async def read_image(self, task_id: int | None, reference: object) -> bytes:
        """`reference` is the value of the task's image field."""
        if not isinstance(reference, str):
            raise HTTPException(HTTPStatus.BAD_REQUEST, "Its data lacks the image that the config names.")
        if prefix := _DATA_URI_PATTERN.match(reference):
            try:
                return b64decode(reference[prefix.end() :])
            except ValueError:
                raise HTTPException(HTTPStatus.BAD_REQUEST, "Its data URI is not valid Base64.") from None
        is_short = len(reference) <= _MAX_REFERENCE_LENGTH
        if not (is_short and (file_request := _parse_reference(task_id, reference, self._base_url))):
            raise HTTPException(
                HTTPStatus.BAD_REQUEST,
                "Its image is not an upload, a local or cloud storage file of Label Studio, or a data URI. "
                "The server opens no other URLs.",
            )
        if not self._base_url:
            raise HTTPException(
                HTTPStatus.BAD_REQUEST,
                "Its image is in Label Studio. Start the server with --label-studio-url.",
            )
        with _translate_http_errors():
            client = await self._get_client()
            path, query, may_redirect = file_request
            # httpx drops the Authorization header when a redirect leaves the origin.
            async with client.stream("GET", path, params=query, follow_redirects=may_redirect) as response:
                return await join_chunks(response.raise_for_status().aiter_bytes(), self._settings.max_bytes)

    async def _get_client(self) -> httpx2.AsyncClient:
        """A personal access token is a JWT that buys a short-lived token. A legacy token is sent as it is."""
        async with self._lock:
            self._client = self._client or httpx2.AsyncClient(
                base_url=self._base_url, timeout=_TIMEOUT_SECONDS
            )
            if "Authorization" not in self._client.headers:
                key = self._settings.label_studio_key
                if key.count(".") == 2:
                    response = await self._client.post("api/token/refresh/", json={"refresh": key})
                    authorization = f"Bearer {response.raise_for_status().json()['access']}"
                else:
                    authorization = f"Token {key}"
                self._client.headers["Authorization"] = authorization
            return self._client


@contextmanager
def _translate_http_errors() -> Iterator[None]:
    """httpx's messages hold URLs, which may be presigned."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        raise HTTPException(
            HTTPStatus.BAD_GATEWAY,
            f"Label Studio answered {error.response.status_code} for its image. "
            f"Check the file, and the token in {LABEL_STUDIO_KEY_VARIABLE}.",
        ) from None
    except (httpx2.HTTPError, ValueError, KeyError) as error:
        raise HTTPException(
            HTTPStatus.BAD_GATEWAY,
            f"The request to Label Studio failed ({type(error).__name__}). Check --label-studio-url.",
        ) from None
