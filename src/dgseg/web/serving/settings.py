"""The settings of the inference server."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from dgseg.errors import DgsegError
from dgseg.messages import format_option

TOKEN_VARIABLE = "DGSEG_SERVE_TOKEN"
LABEL_STUDIO_KEY_VARIABLE = "LABEL_STUDIO_API_KEY"
DEFAULT_PORT = 8000
DEFAULT_QUEUE_SIZE = 64
DEFAULT_MAX_MEGABYTES = 64.0
DEFAULT_MAX_MEGAPIXELS = 64.0
_MIN_TOKEN_LENGTH = 16


def _read_secret(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise DgsegError(f"The environment variable {variable} must hold only printable ASCII characters.")
    return secret


@dataclass(frozen=True)
class ServerSettings:
    """`dgseg.serve` documents the fields. The secrets come from the environment, and are empty if unset."""

    queue_size: int = DEFAULT_QUEUE_SIZE
    max_megabytes: float = DEFAULT_MAX_MEGABYTES
    max_megapixels: float = DEFAULT_MAX_MEGAPIXELS
    label_studio_url: str | None = None
    token: str = field(default_factory=lambda: _read_secret(TOKEN_VARIABLE), repr=False)
    label_studio_key: str = field(default_factory=lambda: _read_secret(LABEL_STUDIO_KEY_VARIABLE), repr=False)

    def __post_init__(self) -> None:
        for name, minimum in (("queue_size", 1), ("max_megabytes", 0.001), ("max_megapixels", 0.001)):
            if not minimum <= (value := getattr(self, name)) <= 10**6:
                raise DgsegError(format_option(name), f" must be from {minimum} to 1000000, got {value}.")
        if 0 < len(self.token) < _MIN_TOKEN_LENGTH:
            raise DgsegError(
                f"{TOKEN_VARIABLE} has {len(self.token)} characters, but needs at least {_MIN_TOKEN_LENGTH}."
            )
        if self.label_studio_url is None:
            return
        url = urlsplit(self.label_studio_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.query or url.username:
            raise DgsegError(
                format_option("label_studio_url"),
                f" must be a base URL such as http://localhost:8080, got {self.label_studio_url}.",
            )
        if not self.label_studio_key:
            raise DgsegError(
                format_option("label_studio_url"),
                f" needs a Label Studio access token in the variable {LABEL_STUDIO_KEY_VARIABLE}.",
            )

    @property
    def max_bytes(self) -> int:
        return round(self.max_megabytes * 10**6)

    @property
    def max_pixels(self) -> int:
        return round(self.max_megapixels * 10**6)
