"""The options of `pick`."""

from typing import Literal

LabelFormat = Literal["labelme", "cvat", "coco"]

DEFAULT_CANDIDATE_COUNT = 2000
MAX_CANDIDATE_COUNT = 5000
"""Selection needs time and memory that are quadratic in the number of candidates."""
