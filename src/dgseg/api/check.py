"""`dgseg check`."""

from collections.abc import Sequence

from dgseg.data.discovery.loading import DataLike, deduplicate_datasets
from dgseg.data.validation import CheckReport, check_datasets
from dgseg.progress import DEFAULT_PROGRESS, Progress


def check(data: DataLike | Sequence[DataLike], *, progress: Progress = DEFAULT_PROGRESS) -> CheckReport:
    """Decode every file of the datasets. Errors are returned in a result's `problems` instead of raised.

    Args:
        data: one or several datasets, as `[KIND=]PATH[@SPLIT]` or as `SegDataset`s.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
    """
    return check_datasets(deduplicate_datasets(data), progress)
