"""Access control for the inference server."""

from base64 import b64decode
from http import HTTPStatus
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from dgseg.web.access import add_security_headers, find_origin_error, is_same_token
from dgseg.web.serving.settings import TOKEN_VARIABLE

_TOKEN_HINT = f"For other addresses, start the server with a token in {TOKEN_VARIABLE}."


class TokenGuard:
    """Requires `token` as a bearer token or a Basic password. Without one, it admits only loopback requests.

    The health check is open, for load balancers. Requests from other websites are rejected, because a browser
    adds a Basic password to them.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._find_rejection(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, add_security_headers(send))

    def _find_rejection(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return None
        if not self._token:
            error = find_origin_error(headers) if _is_local_socket(scope) else "The request is not local."
            return JSONResponse({"error": f"{error} {_TOKEN_HINT}"}, HTTPStatus.FORBIDDEN) if error else None
        if _is_cross_origin(headers):
            return JSONResponse({"error": "The Origin header must be this server."}, HTTPStatus.FORBIDDEN)
        if is_same_token(_parse_credential(headers), self._token):
            return None
        response = JSONResponse(
            {"error": "Send the server's token as 'Authorization: Bearer TOKEN', or as a Basic password."},
            HTTPStatus.UNAUTHORIZED,
        )
        for scheme in ("Basic", "Bearer"):
            response.headers.append("WWW-Authenticate", f'{scheme} realm="dgseg"')
        return response


def _is_local_socket(scope: Scope) -> bool:
    """Another ASGI server may listen on any address. A Unix socket or a test client has no IP address."""
    try:
        return ip_address((scope.get("server") or [""])[0]).is_loopback
    except ValueError:
        return True


def _is_cross_origin(headers: Headers) -> bool:
    """A proxy may rewrite the Host header, so the browser's own verdict comes first."""
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    return headers["origin"].partition("://")[2] != headers.get("host")


def _parse_credential(headers: Headers) -> str:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            return b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""
    return value.strip() if scheme.lower() == "bearer" else ""
