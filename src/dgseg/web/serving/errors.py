"""The status and the message with which the server reports each error."""

import traceback
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from dgseg.errors import DgsegError, escape_non_utf8
from dgseg.inference.dynamic_batching import InferenceError
from dgseg.media.errors import MediaError, SizeLimitError
from dgseg.messages import get_cli_text
from dgseg.web.redaction import describe_error

EXPECTED_ERRORS = (HTTPException, ClientDisconnect, DgsegError)
_CLIENT_CLOSED_REQUEST = 499
"""nginx's status. It appears only in the metrics."""
_MAX_MESSAGE_LENGTH = 1000


def describe_failure(error: Exception) -> tuple[int, str]:
    """The status and the message. An expected error loses its traceback."""
    if isinstance(error, EXPECTED_ERRORS):
        # Its frames hold the upload, and a future with the error. That cycle would outlive the request.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = error.__context__ = error.__cause__ = None
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case ClientDisconnect():
            return _CLIENT_CLOSED_REQUEST, "The client has disconnected."
        case MediaError():
            # It has no local path. It may quote the upload, and redaction would look that text up on disk.
            message = escape_non_utf8(get_cli_text(error))[:_MAX_MESSAGE_LENGTH]
            is_too_large = isinstance(error, SizeLimitError)
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_too_large else HTTPStatus.BAD_REQUEST, message
        case InferenceError():
            return HTTPStatus.INTERNAL_SERVER_ERROR, describe_error(error)
        case DgsegError():
            return HTTPStatus.BAD_REQUEST, describe_error(error)
    return HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. The server's log has the details."


async def build_error_response(_request: Request, error: Exception) -> JSONResponse:
    status, message = describe_failure(error)
    return JSONResponse(
        {"error": message}, status, error.headers if isinstance(error, HTTPException) else None
    )
