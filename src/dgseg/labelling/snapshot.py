"""A fixed copy of a project's labels, on which a training runs while labelling goes on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.label_map import IGNORE_CLASS_NAME
from dgseg.data.stats import compute_dataset_stats
from dgseg.errors import DgsegError
from dgseg.labelling.store import LabelStore, link_or_copy
from dgseg.progress import Progress


@dataclass(frozen=True)
class Snapshot:
    classes: tuple[str, ...]
    """All of the project's classes. The datasets list only those that the trained model will have."""
    training_set: LabelledDataset
    test_set: LabelledDataset | None


@contextmanager
def open_snapshot(store: LabelStore, known_indices: set[int], progress: Progress) -> Iterator[Snapshot]:
    """Hard-link the labelled images. Classes outside `known_indices` that have no pixels are ignored."""
    directory = store.root / ".training"
    try:
        lock = FileLock(store.root / ".training.lock").acquire(blocking=False)
    except Timeout:
        raise DgsegError(f"A training on {store.root} is already running. Wait for it, or stop it.") from None
    with lock:
        try:
            shutil.rmtree(directory, ignore_errors=True)
            yield _create_snapshot(store, directory / store.root.resolve().name, known_indices, progress)
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _create_snapshot(store: LabelStore, root: Path, known_indices: set[int], progress: Progress) -> Snapshot:
    with store.lock():
        classes, pixel_counts = store.classes, store.count_class_pixels()
        ids_by_split = {is_test: list(store.read_summaries(is_test)) for is_test in (False, True)}
        paths = [store.root / name for name in ("classes.txt", "dataset.toml", "test/dataset.toml")]
        for image_id in ids_by_split[False] + ids_by_split[True]:
            paths += [store.get_copy_path(image_id), store.get_label_path(image_id)]
        for path in paths:
            (destination := root / path.relative_to(store.root)).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path, destination)
    if not ids_by_split[False]:
        raise DgsegError(f"{store.root} has no labels outside its test set. Label some images first.")
    unused = [name for i, name in enumerate(classes) if not pixel_counts[i] and i not in known_indices]
    if len(classes) - len(unused) < 2:
        raise DgsegError(
            f"The labels of {store.root} hold only one class, but two are needed. Label some '{unused[0]}', "
            "or accept a prediction."
        )

    def open_split(is_test: bool) -> LabelledDataset:
        dataset = open_dataset(root / "test" if is_test else root)
        dataset = rename_dataset_classes(dataset, dict.fromkeys(unused, IGNORE_CLASS_NAME))
        return replace(dataset, name=str(store.get_split_directory(is_test)))

    training_set = open_split(is_test=False)
    if not ids_by_split[True]:
        return Snapshot(classes, training_set, None)
    # An input may occur twice, under two names. Its copy in the test set takes precedence.
    test_set = open_split(is_test=True)
    test_digests = compute_dataset_stats(test_set, progress).image_digests
    stats = compute_dataset_stats(training_set, progress)
    kept = [index for index, pair in enumerate(stats.pair_stats) if pair.image_digest not in test_digests]
    if not kept:
        raise DgsegError(f"Every labelled image of {store.root} is also in its test set. Label other images.")
    return Snapshot(classes, replace(training_set, pairs=stats.select(kept).dataset.pairs), test_set)


def rename_dataset_classes(dataset: LabelledDataset, new_names: dict[str, str]) -> LabelledDataset:
    if not new_names:
        return dataset
    label_map = dataset.reader.label_map.rename_classes(new_names)
    return replace(dataset, reader=replace(dataset.reader, label_map=label_map))
