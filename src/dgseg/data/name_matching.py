"""Resolving a line of a split list, or another tool's file name, to a sample."""

import unicodedata
from collections.abc import Iterable
from functools import partial

from dgseg.errors import DgsegError
from dgseg.media.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES

_AMBIGUOUS = -1
_MAX_TAIL_DEPTH = 32
_MAX_PATH_DEPTH = 5
"""The number of extra trailing components of an image path that are indexed. More would only cost memory."""


normalise_nfc = partial(unicodedata.normalize, "NFC")
"""Normalises file names for comparison. macOS stores "é" as two code points, and other systems as one."""


def strip_image_suffix(path: str) -> str:
    if path.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES):
        return path.rpartition(".")[0]
    return path


class SampleNameIndex:
    """A reference matches a sample if it is a suffix of the sample's path, or ends with the sample's name.

    So `a`, `town/a.png` and `/data/images/town/a.png` all find the sample `town/a`, but `city/a` does not.
    """

    def __init__(self, samples: Iterable[tuple[str, str]]) -> None:
        """`samples` are pairs of a sample name and its image path."""
        self._index_by_name: dict[str, int] = {}
        self._index_by_tail: dict[str, int] = {}
        for index, (name, image) in enumerate(samples):
            name, path = normalise_nfc(name), strip_image_suffix(normalise_nfc(image).replace("\\", "/"))
            directory, slash, _ = name.rpartition("/")
            for key in {name, directory + slash + path.rpartition("/")[2]}:  # also with its `_leftImg8bit`
                self._index_by_name[key] = _AMBIGUOUS if key in self._index_by_name else index
            for key in {*list_path_tails(name), *list_path_tails(path)[-name.count("/") - _MAX_PATH_DEPTH :]}:
                self._index_by_tail[key] = _AMBIGUOUS if key in self._index_by_tail else index

    def find(self, reference: str, origin: object) -> int | None:
        """Return the index of the sample that matches `reference`. `origin` names its file in errors."""
        normalised = normalise_nfc(reference).replace("\\", "/").removeprefix("./")
        for text in dict.fromkeys((normalised, strip_image_suffix(normalised))):
            candidates = (
                self._index_by_name.get(text),
                self._index_by_tail.get(text),
                *map(self._index_by_name.get, list_path_tails(text)[1:]),
            )
            for index in candidates:
                if index not in (None, _AMBIGUOUS):
                    return index
            if _AMBIGUOUS in candidates:
                raise DgsegError(
                    f"'{reference}' in {origin} matches several samples. Prefix it with its directory."
                )
        return None


def list_path_tails(path: str) -> list[str]:
    """Return `path` and its suffixes of at most `_MAX_TAIL_DEPTH` components: `a/b/c`, `b/c` and `c`."""
    parts = path.rsplit("/", _MAX_TAIL_DEPTH)
    return ["/".join(parts[start:]) for start in range(len(parts))]
