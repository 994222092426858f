"""The result types of `dgseg.reproduce`: reproduced and published values, and the planned runs."""

from typing import TypedDict


class TableValue(TypedDict):
    value: float
    deviation: float | None


class ReproducedRow(TypedDict):
    title: str
    ours: dict[str, TableValue]
    published: dict[str, TableValue]
    """`ours` and `published` are keyed by column title, and omit empty cells."""
    remarks: list[str]
    """Deviations from the paper that apply to this row."""
    curve: str
    members: int
    """In a plot, `curve` names the row's line and `members` is its x coordinate."""


class ReproducedTable(TypedDict):
    name: str
    title: str
    columns: list[str]
    digits: int
    rows: list[ReproducedRow]
    notes: list[str]


class PlannedRun(TypedDict):
    folder: str
    """The run directory, relative to `out`."""
    members: int
    trained: int
    """How many of the required `members` are already trained."""
    steps: int
    batch_size: int
    crop: int


class Reproduction(TypedDict):
    runs: list[PlannedRun]
    missing: dict[str, str]
    """A hint for every key of `data` that the tables need and lack."""
    scores: int
    scored_pictures: int
    """`scores` counts the model-dataset pairs with available data, cached or not; this sums their images."""
    tables: list[ReproducedTable]
    """Empty while other jobs are still running. In a dry run, they have only the published values."""
