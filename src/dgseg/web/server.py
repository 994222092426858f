"""Creating a FastAPI application, and running it with uvicorn."""

import errno
import mimetypes
import os
import socket
import sys
import webbrowser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from threading import Thread

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from dgseg.errors import DgsegError
from dgseg.messages import format_option
from dgseg.web.redaction import describe_error

LOOPBACK_ADDRESS = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 5
_KEEP_ALIVE_SECONDS = 75
"""Above load balancers' typical 60 seconds, so that they do not reuse a closed connection."""


def create_app(status_by_error: Mapping[type[Exception], HTTPStatus], max_body_bytes: int | None) -> FastAPI:
    """An application without generated pages or telemetry, whose errors are `{"error": message}`.

    A `DgsegError` that is not in `status_by_error` has status 400.
    """
    app = FastAPI(
        openapi_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    if max_body_bytes is not None:
        app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_bytes)
    defaults: dict[type[Exception], HTTPStatus] = {
        DgsegError: HTTPStatus.BAD_REQUEST,
        OSError: HTTPStatus.INTERNAL_SERVER_ERROR,
    }
    for error_type, status in {**defaults, **status_by_error}.items():
        app.add_exception_handler(error_type, partial(_build_error_response, status))

    @app.exception_handler(RequestValidationError)
    def reject_invalid_request(_request: Request, error: RequestValidationError) -> JSONResponse:
        detail = error.errors()[0]
        message = f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        return JSONResponse({"error": message}, HTTPStatus.BAD_REQUEST)

    return app


def _build_error_response(status: HTTPStatus, _request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": describe_error(error)}, status)


def mount_static_files(app: FastAPI, path: str, directory: Path) -> None:
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may map it to text/plain
    app.mount(path, StaticFiles(directory=directory, html=True))


def is_loopback_host(host: str) -> bool:
    return host.lower() in (LOOPBACK_ADDRESS, "localhost", "::1")


def open_listener(port: int | None, default_port: int, host: str = LOOPBACK_ADDRESS) -> socket.socket:
    """Listen on `port`. Without one, use `default_port`, or any free port if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, default_port if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return socket.create_server((host, 0), family=family)
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise DgsegError(
                f"Cannot listen on {host}, which is not an address of this machine. Change ",
                format_option("host"),
                ".",
            ) from None
        raise DgsegError(
            f"Cannot listen on port {port}: {os.strerror(error.errno)}. Change ", format_option("port"), "."
        ) from None


@contextmanager
def serve_app(
    app: ASGIApp, listener: socket.socket, shutdown_timeout: int | None = _SHUTDOWN_TIMEOUT_SECONDS
) -> Iterator[str]:
    """Serve `app` in a thread, and yield its origin.

    On exit, the requests in progress have `shutdown_timeout` seconds to complete, or unlimited time for None.
    """
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # it would contain the token
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=shutdown_timeout,
    )
    server = uvicorn.Server(config)
    # Accepted sockets inherit this. Without it, a response's body waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, port = listener.getsockname()[:2]
    thread = Thread(target=server.run, args=([listener],), name="dgseg-http", daemon=True)
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()


def open_browser(url: str) -> None:
    """Do nothing on Linux without a display, where a text browser would take over the terminal."""
    if sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        Thread(target=webbrowser.open, args=(url,), daemon=True).start()
