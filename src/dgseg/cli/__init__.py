"""The command line: parse arguments, call the library, show progress and errors."""

import atexit
import ctypes
import errno
import gc
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from dgseg.cli.commands import app
from dgseg.cli.progress import ConsoleProgress
from dgseg.errors import DgsegError, DgsegWarning, is_out_of_memory
from dgseg.launch import OtherRankError
from dgseg.messages import get_cli_text
from dgseg.threads import limit_spin_wait

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_malloc() -> None:
    """Make glibc reuse the memory of freed tensors instead of returning it to the operating system.

    The page faults of reallocation take up to a third of a CPU training step. The setting is process-wide,
    so only the command line applies it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # Before glibc 2.35, the maximum threshold is 32 MB.
        if any(libc.mallopt(_M_MMAP_THRESHOLD, megabytes << 20) for megabytes in (128, 32)):
            libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
            libc.mallopt(_M_ARENA_MAX, 1)  # lets a thread reuse memory that another thread freed


@contextmanager
def _redirect_warnings() -> Iterator[None]:
    """Print every distinct `DgsegWarning` once, without its source location."""
    default_handler, progress = warnings.showwarning, ConsoleProgress()

    def show_warning(message: Warning | str, *args: Any) -> None:
        if isinstance(message, DgsegWarning):
            progress.warn(get_cli_text(message))
        else:
            default_handler(message, *args)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


@contextmanager
def _disable_pillow_pixel_limit() -> Iterator[None]:
    """Pillow's default limit rejects the largest phone photos. `dgseg.media` applies a higher one."""
    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


@contextmanager
def _flush_stdout_on_exit() -> Iterator[None]:
    """Flush stdout and ignore a closed pipe (`| head`), which the interpreter's final flush would report."""
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises EINVAL
                raise


def _skip_final_collection() -> None:
    """That collection takes a sixth of a short command. Without it, PyTorch's extensions report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def main() -> None:
    configure_malloc()
    atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected TOML and JSON must be UTF-8 in any locale. Invalid bytes in file names are escaped.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # The hub client's warnings about retries and tokens would obscure the error message.
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)
    os.environ.pop("MPLBACKEND", None)  # Jupyter sets a backend that may not be installed here
    try:
        with (
            limit_spin_wait(),
            _redirect_warnings(),
            _flush_stdout_on_exit(),
            _disable_pillow_pixel_limit(),
        ):
            app(prog_name="dgseg")
    except OtherRankError:
        sys.exit(1)
    except DgsegError as error:
        sys.exit(f"Error: {get_cli_text(error)}")
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(
            f"Error: {prefix}{error.strerror or error}. Check the path, its permissions and the free space."
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("Error: Out of memory. Lower 'batch_size' or 'augment.crop' to train, or --size to predict.")
