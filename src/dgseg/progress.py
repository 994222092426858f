"""Progress reporting from the library to its caller."""

import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from dgseg.errors import DgsegWarning
from dgseg.messages import Message

AdvanceCallback = Callable[[str], None]
"""Counts one unit of work as done, and shows a short status such as the loss."""


class Progress:
    """Reports through `logging` and `warnings`. The command line subclasses it to draw bars."""

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[AdvanceCallback]:
        yield lambda status: None

    def note(self, message: str) -> None:
        """Report an informational message."""
        logging.getLogger("dgseg").info(Message(message))

    def warn(self, message: str) -> None:
        """Report a condition that the caller must not miss, such as skipped files."""
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        depth = len(list(takewhile(lambda module: module.partition(".")[0] == "dgseg", callers)))
        # The stack level attributes the warning to the caller's line.
        warnings.warn(Message(message), DgsegWarning, stacklevel=depth + 1)

    def alert(self, message: str) -> None:
        """Like `warn`, for a condition that only one rank may know."""
        self.warn(message)

    def brief(self) -> "Progress":
        """A reporter for a subtask of a larger job, which may omit notes."""
        return self


DEFAULT_PROGRESS = Progress()
