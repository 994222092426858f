"""Messages that name an option as a keyword for Python callers, and as a flag on the command line."""

import json
from collections.abc import Mapping
from typing import Self

from dgseg.urls import redact_credentials

_FUNCTION_BY_COMMAND = {"eval": "evaluate", "report": "write_report"}


class Message(str):
    """The concatenation of `parts` for Python callers. `cli_text` is the same for the command line.

    A part is text, another `Message`, or an exception whose argument is one. URL credentials are redacted.
    """

    cli_text: str

    def __new__(cls, *parts: object) -> Self:
        message = super().__new__(cls, redact_credentials("".join(map(str, parts))))
        message.cli_text = redact_credentials("".join(map(get_cli_text, parts)))
        return message


def get_cli_text(part: object) -> str:
    if isinstance(part, BaseException) and len(part.args) == 1 and isinstance(part.args[0], Message):
        part = part.args[0]
    return part.cli_text if isinstance(part, Message) else str(part)


def format_alternatives(python_text: str, cli_text: str) -> Message:
    """A message that is worded differently for the two interfaces."""
    message = Message(python_text)
    message.cli_text = redact_credentials(cli_text)
    return message


def format_option(name: str, value: object = None) -> Message:
    """`'bit_depth'` or `--bit-depth`; with a value, `bit_depth=12` or `--bit-depth 12`. True is a switch."""
    flag = f"--{name.replace('_', '-')}"
    if value is None:
        return format_alternatives(f"'{name}'", flag)
    return format_alternatives(f"{name}={value!r}", flag if value is True else f"{flag} {value}")


def format_overrides(overrides: Mapping[str, object]) -> Message:
    """Recipe overrides, as `set={'accumulate': 2}` or `--set accumulate=2`."""
    flags = (
        f"--set {key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in overrides.items()
    )
    return format_alternatives(f"set={dict(overrides)}", " ".join(flags))


def format_command(name: str) -> Message:
    """`dgseg.evaluate` or `'dgseg eval'`."""
    return format_alternatives(f"dgseg.{_FUNCTION_BY_COMMAND.get(name, name)}", f"'dgseg {name}'")


def format_dataset_kind(kind: str) -> str:
    """The display name of a stored dataset kind."""
    return {"folder": "plain directory", "toml": "dataset.toml"}.get(kind, kind)
