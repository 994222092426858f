"""The command `serve`."""

from typing import Annotated, Unpack

import typer

import dgseg
from dgseg.cli.options import (
    DeviceOption,
    ModelArgument,
    PrecisionOption,
    WithModelsOption,
    add_inference_options,
)
from dgseg.cli.progress import ConsoleProgress
from dgseg.inference.settings import InferenceKeywords
from dgseg.web.serving import settings


@add_inference_options
def serve(
    model: ModelArgument,
    host: Annotated[
        str,
        typer.Option(
            help=f"Address to listen on. A non-loopback one needs a token in {settings.TOKEN_VARIABLE}."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="Port to listen on, or 0 for a free one.")
    ] = settings.DEFAULT_PORT,
    queue_size: Annotated[
        int, typer.Option(help="Maximum number of pending requests. Excess requests get status 503.")
    ] = settings.DEFAULT_QUEUE_SIZE,
    max_megabytes: Annotated[
        float, typer.Option(help="Maximum size of a request body.")
    ] = settings.DEFAULT_MAX_MEGABYTES,
    max_megapixels: Annotated[
        float, typer.Option(help="Maximum size of an image.")
    ] = settings.DEFAULT_MAX_MEGAPIXELS,
    label_studio_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help=f"Label Studio URL for files, with its token in {settings.LABEL_STUDIO_KEY_VARIABLE}.",
        ),
    ] = None,
    other_models: WithModelsOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    **options: Unpack[InferenceKeywords],
) -> None:
    """Serve a model over HTTP, also as a Label Studio ML backend."""
    dgseg.serve(
        [model, *(other_models or [])],
        host,
        port,
        device=device,
        precision=precision,
        queue_size=queue_size,
        max_megabytes=max_megabytes,
        max_megapixels=max_megapixels,
        label_studio_url=label_studio_url,
        progress=ConsoleProgress(),
        **options,
    )
