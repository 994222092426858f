"""Seeded mutation of files, and a loop that fails on a traceback, a hang or unbounded memory.

DGSEG_FUZZ_SCALE multiplies the number of iterations. An input depends only on the test and the iteration.
"""

import copy
import json
import math
import os
import random
import re
import signal
import sys
import tomllib
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import tomli_w
import yaml

from dgseg import DgsegError

_CPU_TIMEOUT_SECONDS = 10
_MEMORY_LIMIT_BYTES = 2**30

_NUMBERS = (0, 1, -1, 2, 3, 255, 256, 70_000, 2**31, 2**64, 0.5, -0.5, 1e-300, 1e308, math.inf, math.nan)
_STRINGS = ("", " ", "auto", "ignore", "a\0b", "a\nb", "é²٣", "\ud800", "{split}", "{split}{any}", "x" * 5000)
_CONTAINERS = ([], {}, [[]], [None], ["a"], [0, 0, 0], [[1, 2], [3]], {"a": {"b": 1}})
_TOKENS = (
    *(b"\0", b"\xff", b"\xef\xbb\xbf"),
    *(character.encode() for character in "\r\n\t\"',;:#-=\\"),
    *(b"nan", b"1e999", b"null", b"&a ", b"*a", b"!!python/none ", b"\\U99999999", "²".encode()),
    *(b"9" * 5000, b"0x" + b"f" * 5000, b"[" * 200_000, b'{"a":' * 50_000, b"a." * 20_000, b"a/" * 20_000),
    b"[" * 900 + b"]" * 900,
)
_CODECS = {
    ".json": (json.loads, json.dumps),
    ".toml": (tomllib.loads, tomli_w.dumps),
    ".yaml": (yaml.safe_load, yaml.safe_dump),
}


def mutate_bytes(content, rng):
    """Return `content` with one range replaced, deleted, repeated or cut off."""
    words = [match.span() for match in re.finditer(rb"[\w.]+", content)]
    start = rng.randrange(len(content) + 1)
    start, stop = (
        rng.choice(words) if words and rng.random() < 0.6 else (start, start + rng.choice((0, 1, 9)))
    )
    if rng.random() < 0.05:
        return content[:start]
    replacements = (rng.choice(_TOKENS), str(rng.choice(_NUMBERS)).encode(), rng.randbytes(1), b"")
    (replacement,) = rng.choices((*replacements, content[start:stop] * 50), weights=(4, 3, 1, 1, 1))
    return content[:start] + replacement + content[stop:]


def mutate_document(document, rng):
    """Return a copy of nested dicts and lists with one value replaced, deleted or repeated."""
    root = [copy.deepcopy(document)]
    slots = [(root, 0)]
    for parent, key in slots:
        if isinstance(value := parent[key], dict | list):
            slots += [
                (value, child) for child in (value if isinstance(value, dict) else range(len(value))[:4])
            ]
    parent, key = rng.choice(slots)
    operation = rng.random()
    if operation < 0.15 and parent is not root:
        del parent[key]
    elif operation < 0.25:
        other_parent, other_key = rng.choice(slots)
        parent[key] = copy.deepcopy(other_parent[other_key])
    elif operation < 0.7 and isinstance(parent[key], int | float | str):
        parent[key] = rng.choice(_STRINGS if isinstance(parent[key], str) else _NUMBERS)
    else:
        parent[key] = copy.deepcopy(rng.choice((None, True, *_NUMBERS[:4], *_STRINGS[:3], *_CONTAINERS)))
    return root[0]


def mutate_text(content, suffix, rng):
    """Mutate the structure of JSON, TOML and YAML in most calls, and the bytes otherwise."""
    if suffix in _CODECS and rng.random() < 0.7:
        parse, serialize = _CODECS[suffix]
        document = mutate_document(parse(content.decode()), rng)
        with suppress(AttributeError, TypeError, UnicodeError):  # TOML cannot represent every value
            return serialize(document).encode()
    for _ in range(rng.choice((1, 1, 2, 4))):
        content = mutate_bytes(content, rng)
    return content


class CpuTimeout(BaseException):
    """Derives from BaseException, so that no reader catches it."""


@contextmanager
def _limit_resources():
    import resource

    def raise_timeout(*_):
        raise CpuTimeout(f"over {_CPU_TIMEOUT_SECONDS} s of CPU time")

    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, raise_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + _MEMORY_LIMIT_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, _CPU_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def run_fuzz_loop(name, iteration_count, write_mutation, read):
    """Call `write_mutation(rng)` and `read()` repeatedly. `read` may raise only DgsegError."""
    if sys.platform != "linux":
        pytest.skip("the resource limits need Linux")
    read()  # the unmodified input is valid, and imports do not count towards the limits
    failures, rejected_count = {}, 0
    for index in range(iteration_count * int(os.environ.get("DGSEG_FUZZ_SCALE", "1"))):
        write_mutation(random.Random(f"{name}:{index}"))
        try:
            with _limit_resources():
                read()
        except DgsegError:
            rejected_count += 1
        except (Exception, CpuTimeout) as error:
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "dgseg/" in frame.filename
            ]
            location = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[:-4:-1])
            failures.setdefault(location, f"{name}, iteration {index}, {location}: {error!r:.200}")
    assert not failures, "\n".join(failures.values())
    assert rejected_count, "no mutation reached the reader"
