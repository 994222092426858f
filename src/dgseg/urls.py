"""Finding URLs in arguments and messages, and hiding their credentials."""

import os
import re

_SCHEME_PATTERN = re.compile(r"(?<![a-z0-9+.-])([a-z][a-z0-9+.-]+):[/\\]", re.IGNORECASE)
"""`Path` collapses the two slashes to one, on Windows to a backslash. A drive has only one letter."""
_URL_PATTERN = re.compile(
    rf"{_SCHEME_PATTERN.pattern}(?:/?[^\s/@:]*:[^/\n]*@)?\S*[^\s.,;:'\")]", re.IGNORECASE
)
"""The optional group matches a password with spaces."""


def find_url(argument: str) -> str | None:
    """The end of `argument` from a URL's scheme on. A directory whose name ends in a colon is no scheme."""
    for scheme in _SCHEME_PATTERN.finditer(argument):
        if not os.path.isdir(argument[: scheme.end(1) + 1]):  # noqa: PTH112
            return argument[scheme.start() :]
    return None


def redact_url(argument: str) -> str:
    """Hide all that follows a URL's scheme, since even the path may hold a stream key."""
    url = find_url(argument)
    return f"{argument.removesuffix(url)}{url.partition(':')[0]}://***" if url else argument


def redact_credentials(text: str) -> str:
    """Redact each URL in `text` that has user information or a query."""
    return _URL_PATTERN.sub(lambda url: redact_url(url[0]) if {"@", "?"} & set(url[0]) else url[0], text)
