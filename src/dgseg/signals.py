"""SIGINT, SIGTERM and SIGHUP: raising an exception for them, or deferring them until work is saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = tuple(member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP"))
"""Windows has no SIGHUP."""


def raise_for_signal(number: int, _frame: FrameType | None = None) -> NoReturn:
    """Exit with the signal's status, through an exception so that clean-up code runs."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def sleep_forever() -> NoReturn:
    """Wait until a signal's handler raises."""
    while True:
        time.sleep(0.5)  # a signal that another thread receives does not interrupt a longer wait


class DeferredSignal:
    signal_number = 0
    """The number of the received signal, or 0."""

    def record_signal(self, number: int, _frame: FrameType | None) -> None:
        if self.signal_number == number == signal.SIGINT:  # a second Ctrl-C stops at once
            raise_for_signal(number)
        self.signal_number = number


@contextmanager
def _use_signal_handler(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` within the block, if this is the main thread. Under nohup, SIGHUP stays ignored."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {
        number: signal.signal(number, handler)
        for number in numbers
        if (number.name, signal.getsignal(number)) != ("SIGHUP", signal.SIG_IGN)
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if previous_handler is None else previous_handler)


def raise_on_signals() -> AbstractContextManager[None]:
    """Within the block, a signal that would end the process raises instead."""
    return _use_signal_handler(raise_for_signal)


@contextmanager
def defer_signals() -> Iterator[DeferredSignal]:
    """A signal that arrives within the block takes effect at its end."""
    deferred = DeferredSignal()
    with _use_signal_handler(deferred.record_signal):
        yield deferred
    if deferred.signal_number:
        raise_for_signal(deferred.signal_number)
