"""The errors about one image, video or stream."""

from pathlib import Path
from typing import Self

from dgseg.errors import DgsegError
from dgseg.messages import Message, format_option


class MediaError(DgsegError):
    """An input that cannot be used. The message is `f"{path} {reason}"`.

    Attributes:
        path: the file, or the display name of a stream or of an image in memory.
        reason: the problem and its fix, as a predicate such as "is too large: ...". It holds no local path,
            so a server can show it after a subject of its own.
    """

    def __init__(self, path: object, *reason_parts: object) -> None:
        self.path = path if isinstance(path, Path) else str(path)
        self.reason = Message(*reason_parts)
        super().__init__(Message(self.path, " ", self.reason))

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.path, self.reason)


class DecodeError(MediaError):
    """The content is corrupt, or has an unsupported format, sample type or layout."""


class SizeLimitError(MediaError):
    """The image exceeds a limit on its pixel count."""


class OutOfRangeError(MediaError):
    """The 16-bit samples lie outside a trained value range. `problem` is `reason` without the fix."""

    def __init__(self, path: object, problem: str) -> None:
        self.problem = problem
        super().__init__(
            path,
            f"{problem}. Set the range of these images with ",
            format_option("value_range"),
            ", or with value_range in a dataset.toml.",
        )

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.path, self.problem)
