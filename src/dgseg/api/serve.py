"""`dgseg serve`, and `dgseg.create_app`, which returns its ASGI application."""

from contextlib import suppress
from typing import Unpack

from fastapi import FastAPI

from dgseg.api.load import load
from dgseg.api.model_reference import ModelLike
from dgseg.errors import DgsegError
from dgseg.inference.settings import InferenceKeywords
from dgseg.messages import format_option
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.signals import raise_on_signals, sleep_forever
from dgseg.web.server import LOOPBACK_ADDRESS, is_loopback_host, open_listener, serve_app
from dgseg.web.serving.app import create_serving_app
from dgseg.web.serving.settings import (
    DEFAULT_MAX_MEGABYTES,
    DEFAULT_MAX_MEGAPIXELS,
    DEFAULT_PORT,
    DEFAULT_QUEUE_SIZE,
    TOKEN_VARIABLE,
    ServerSettings,
)


def serve(
    model: ModelLike,
    host: str = LOOPBACK_ADDRESS,
    port: int = DEFAULT_PORT,
    *,
    device: str = "auto",
    precision: str = "auto",
    queue_size: int = DEFAULT_QUEUE_SIZE,
    max_megabytes: float = DEFAULT_MAX_MEGABYTES,
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
    label_studio_url: str | None = None,
    progress: Progress = DEFAULT_PROGRESS,
    **options: Unpack[InferenceKeywords],
) -> None:
    """Serve a model over HTTP, and print the URL. On SIGINT or SIGTERM, finish all requests and return.

    Args:
        model, device, precision, progress, options: see `predict`.
        host: the address to listen on. Any other than loopback needs a token in `DGSEG_SERVE_TOKEN`.
        port: the port to listen on, or 0 for a free one.
        queue_size: the number of requests that may wait or be in progress. Further ones get status 503.
        max_megabytes, max_megapixels: a larger body or image gets status 413.
        label_studio_url: the Label Studio whose files are fetched, with the token in `LABEL_STUDIO_API_KEY`.
    """
    settings = ServerSettings(queue_size, max_megabytes, max_megapixels, label_studio_url)
    if not (settings.token or is_loopback_host(host)):
        raise DgsegError(
            format_option("host", host),
            f" needs a token. Set the environment variable {TOKEN_VARIABLE} to a long random secret, such as "
            "the output of 'openssl rand -hex 24'.",
        )
    with raise_on_signals(), open_listener(port, port, host) as listener:
        predictor = load(model, device, precision, **options)
        with serve_app(create_serving_app(predictor, settings), listener, shutdown_timeout=None) as origin:
            with suppress(KeyboardInterrupt, SystemExit):  # a signal is the normal way to stop
                progress.note(f"Serving {len(predictor.classes)} classes on {predictor.runner} at this URL:")
                print(origin, flush=True)
                sleep_forever()
            progress.note("Finishing the requests in progress. A second signal stops at once.")


def create_app(
    model: ModelLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    queue_size: int = DEFAULT_QUEUE_SIZE,
    max_megabytes: float = DEFAULT_MAX_MEGABYTES,
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS,
    label_studio_url: str | None = None,
    **options: Unpack[InferenceKeywords],
) -> FastAPI:
    """The ASGI application of `serve`, to run with any ASGI server or to mount in another application.

    Without a token in `DGSEG_SERVE_TOKEN`, it answers only requests to a loopback address.

    Args:
        model, device, precision, queue_size, max_megabytes, max_megapixels, label_studio_url, options:
            see `serve`.
    """
    settings = ServerSettings(queue_size, max_megabytes, max_megapixels, label_studio_url)
    return create_serving_app(load(model, device, precision, **options), settings)
