"""Resolving the `data` argument of `reproduce` to the papers' datasets or their substitutes."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import DataLike, open_dataset
from dgseg.data.discovery.recognition import detect_dataset
from dgseg.data.discovery.splits import DefaultSplit, MissingSplitError
from dgseg.errors import DgsegError, suggest_choice
from dgseg.experiments.published.registry import PAPER_TABLES
from dgseg.experiments.published.schema import PaperSplit
from dgseg.files import expand_path
from dgseg.messages import Message, format_alternatives

REFERENCES_KEY = "imagenet"
_SPLIT_LISTS_KEY = "lists"


def list_table_splits(table: str) -> list[PaperSplit]:
    """Return the training splits, followed by the evaluation splits. A table of costs has none."""
    sources = (source for row in PAPER_TABLES[table].rows for source in row.sources)
    columns = PAPER_TABLES[table].eval_splits
    return list(dict.fromkeys([*sources, *columns])) if columns else []


def format_data_hint(key: str) -> Message:
    return format_alternatives(f"Pass data={{'{key}': PATH}}.", f"Pass --data {key}=PATH.")


class PaperData:
    """The datasets that `tables` need.

    Attributes:
        datasets: the splits that could be opened.
        missing: a hint for every key of `data` that is absent or invalid.
        errors: the messages for the invalid ones.
    """

    def __init__(self, data: Mapping[str, DataLike], tables: Iterable[str]) -> None:
        all_splits = [split for table in PAPER_TABLES for split in list_table_splits(table)]
        keys = dict.fromkeys(
            [
                *(split.kind for split in all_splits),
                _SPLIT_LISTS_KEY,
                REFERENCES_KEY,
                *(split.name for split in all_splits),
            ]
        )
        for key in data:
            if key not in keys:
                raise DgsegError(f"The tables use no data called '{key}'. {suggest_choice(key, keys)}")
        self._data_arguments = data
        self.datasets: dict[PaperSplit, LabelledDataset] = {}
        self.missing: dict[str, str] = {}
        self.errors: list[Message] = []
        self._split_list_directory = self._resolve_directory(_SPLIT_LISTS_KEY)
        self.reference_directory = self._resolve_directory(REFERENCES_KEY)
        for split in dict.fromkeys(split for table in tables for split in list_table_splits(table)):
            try:
                self._resolve_split(split)
            except DgsegError as error:
                self._record_error(split.name, Message(error))

    def describe_difference(self, split: PaperSplit) -> str:
        """Describe how the dataset for `split` differs from the paper's, or return "" if it does not."""
        dataset = self.datasets[split]
        if not _matches_kind(dataset.kind, split):
            return f"{dataset.root.resolve().name} replaces {split.title}: {dataset.format_summary()}."
        is_same_split = dataset.kind == split.kind and dataset.split in (split.split, split.list_file)
        if is_same_split and split.image_count in (None, len(dataset.pairs)):
            return ""
        published = f" The paper's has {split.image_count}." if split.image_count else ""
        return f"{split.title} has {dataset.format_summary()}.{published}"

    def _record_error(self, key: str, message: str) -> None:
        self.missing[key] = message
        self.errors.append(Message(f"{key}: ", message))

    def _resolve_directory(self, key: str) -> Path | None:
        if (argument := self._data_arguments.get(key)) is None:
            return None
        if isinstance(argument, str | os.PathLike) and expand_path(argument).is_dir():
            return expand_path(argument)
        self._record_error(key, f"{argument} is not a directory. Check the path.")
        return None

    def _resolve_split(self, split: PaperSplit) -> None:
        default: DefaultSplit = "train" if split.split == "train" else "val"
        if split.name in self._data_arguments:
            self.datasets[split] = open_dataset(self._data_arguments[split.name], default)
        elif split.kind not in self._data_arguments:
            self.missing[split.name] = format_data_hint(split.kind)
        else:
            dataset = self._open_split(self._data_arguments[split.kind], split, default)
            sources = (
                source
                for other, source in self.datasets.items()
                if other.kind == split.kind and other.split == "train"
            )
            if default == "val" and any(set(dataset.pairs) & set(source.pairs) for source in sources):
                self.missing[split.name] = Message(
                    f"The substitute for {split.kind} has no held-out split. ", format_data_hint(split.name)
                )
            else:
                self.datasets[split] = dataset

    def _open_split(self, argument: DataLike, split: PaperSplit, default: DefaultSplit) -> LabelledDataset:
        """Open `split` if `argument` is the root of the paper's dataset, and otherwise the `default` one."""
        path = expand_path(argument) if isinstance(argument, str | os.PathLike) else None
        if not (path and path.exists() and _matches_kind(detect_dataset(path, None).spec.name, split)):
            return open_dataset(argument, default)
        if split.list_file and self._split_list_directory:
            return open_dataset(f"{path}@{self._split_list_directory / split.list_file}", default)
        try:
            return open_dataset(f"{path}@{split.split}", default)
        except MissingSplitError as error:
            if not split.list_file:
                raise
            raise DgsegError(
                error,
                " The paper uses RobustNet's directory of split lists. ",
                format_data_hint(_SPLIT_LISTS_KEY),
            ) from None


def _matches_kind(kind: str, split: PaperSplit) -> bool:
    """Match by prefix, because Mapillary has a second kind for its alternative class mapping."""
    return kind.startswith(split.kind)
