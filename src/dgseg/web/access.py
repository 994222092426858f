"""Access control for a server on the loopback interface."""

import re
import secrets
from http import HTTPStatus

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
"""Matches any port, because an SSH tunnel may change it."""
_DEFAULT_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def find_origin_error(headers: Headers) -> str | None:
    """Describe why the request comes from another website, through DNS rebinding or directly, if it does."""
    host = headers.get("host", "")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        return "The Host header must be 127.0.0.1, localhost or [::1]."
    if headers.get("origin") not in (None, f"http://{host}"):
        return "The Origin header must be this server."
    return None


def add_security_headers(send: Send) -> Send:
    """Wrap `send`. A response's own headers take precedence."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in _DEFAULT_RESPONSE_HEADERS.items():
                headers.setdefault(name, value)
        await send(message)

    return send_with_headers


class AccessGuard:
    """Serves `app` below a random path, to same-origin requests only, and adds the security headers.

    The token is in the path and not in a cookie, because a cookie is sent to every port of the host.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._launch_token: str | None = None
        self.token = secrets.token_urlsafe(24)

    def create_launch_token(self) -> str:
        """A token that redirects once. It is for a browser's command line, which other users can read."""
        self._launch_token = secrets.token_urlsafe(24)
        return self._launch_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._intercept_request(scope) or self._app
        await handler({**scope, "root_path": f"/{self.token}"}, receive, add_security_headers(send))

    def _intercept_request(self, scope: Scope) -> Response | None:
        """The rejection or redirect, or None if the request may reach the application."""
        token, slash, _ = scope["path"].removeprefix("/").partition("/")
        if not (error := find_origin_error(Headers(scope=scope))):
            if is_same_token(token, self.token):
                return None if slash else RedirectResponse(f"/{self.token}/")
            if self._launch_token and is_same_token(token, self._launch_token):
                self._launch_token = None
                return RedirectResponse(f"/{self.token}/")
            error = (
                "The token in this URL is not valid. Open the URL that dgseg printed when it last started."
            )
        return JSONResponse({"error": error}, HTTPStatus.FORBIDDEN)


def is_same_token(actual: str, expected: str) -> bool:
    return secrets.compare_digest(actual.encode(), expected.encode())
