"""Decoding image and label pairs, to find invalid files and to compute the statistics of valid ones."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.dataset import FilePair, FileProblem, LabelledDataset, ignore_nodata
from dgseg.data.digests import hash_pixels
from dgseg.data.palettes import PaletteValidator
from dgseg.data.rle import compute_boundary_lengths, count_values
from dgseg.data.sampling import compute_class_centroids
from dgseg.data.stats_cache import PairStats, StatsCache, get_pair_signature
from dgseg.errors import DgsegError
from dgseg.media.images import open_image, read_page
from dgseg.media.value_range import resolve_value_range
from dgseg.messages import Message
from dgseg.progress import Progress
from dgseg.threads import get_io_thread_count, map_with_prefetch


@dataclass
class PairCheck:
    """The result of decoding one pair: `stats` if it is valid, and `problems` otherwise."""

    pair: FilePair
    stats: PairStats | None = None
    problems: list[FileProblem] = field(default_factory=list)

    @contextmanager
    def record_errors(self, file: Path) -> Iterator[None]:
        """Suppress an input error, and append it to `problems` as a problem of `file`."""
        try:
            yield
        except DgsegError as error:
            self.problems.append(FileProblem(file=str(file), message=Message(error)))
        except OSError as error:
            message = f"{error.filename or file} cannot be opened ({error.strerror}). Restore it."
            self.problems.append(FileProblem(file=str(error.filename or file), message=message))


def check_pairs(
    dataset: LabelledDataset, pairs: Sequence[FilePair], cache: StatsCache, progress: Progress
) -> Generator[PairCheck, None, None]:
    """Decode `pairs` in a thread pool. `cache` is saved even if the generator is closed early."""
    if not pairs:
        return
    palettes = PaletteValidator()
    try:
        with progress.task(f"Checking {dataset.name}", len(pairs)) as advance:
            for check in map_with_prefetch(partial(_check_pair, dataset), pairs, get_io_thread_count()):
                cache.put(check.pair, check.stats)
                if check.stats:
                    with check.record_errors(check.pair.label_path):
                        palettes.add(check.pair.label_file, check.stats.palette)
                advance("")
                yield replace(check, stats=None) if check.problems else check
    finally:
        cache.save()


def _check_pair(dataset: LabelledDataset, pair: FilePair) -> PairCheck:
    check, notes = PairCheck(pair), []
    with check.record_errors(pair.image_path):
        signature = get_pair_signature(pair)
    if check.problems:
        return check
    with check.record_errors(pair.image_path):
        with open_image(pair.image_path) as file:
            raster, orientation = read_page(file, pair.image_path), file.read_orientation()
        # One image usually has the dataset's range. `compute_dataset_stats` decodes the exceptions again.
        sample_stats = raster.compute_sample_stats()
        value_range = resolve_value_range([(pair.image_path, sample_stats)], dataset.value_range)
        image, nodata, _ = raster.decode(value_range, pair.image_path)
        if orientation > 1 and not dataset.labels_ignore_exif:
            notes.append("Labels are assumed to match the image after its EXIF rotation is applied")
        if raster.note:
            notes.append(raster.note)
    with check.record_errors(pair.label_path):
        label, palette = dataset.read_label_with_palette(pair, notes.append)
        if not check.problems:
            dataset.validate_label_size(pair, image, label)
    if check.problems:
        return check
    annotation_digest, label = hash_pixels(label), ignore_nodata(label, nodata)
    pixel_counts = count_values(label)
    # In a sparse label, the border to ignored pixels has the shape of a brush, and not that of an object.
    is_sparse = 2 * int(pixel_counts[IGNORE_INDEX]) > label.size
    boundary_lengths = compute_boundary_lengths(label, IGNORE_INDEX if is_sparse else None)
    check.stats = PairStats(
        signature=signature,
        size=(label.shape[0], label.shape[1]),
        pixel_counts=pixel_counts[: len(dataset.classes)].copy(),
        boundary_lengths=boundary_lengths[: len(dataset.classes)].copy(),
        image_digest=hash_pixels(image),
        label_digest=annotation_digest if nodata is None else hash_pixels(label),
        centroids=compute_class_centroids(label, is_sparse),
        notes=tuple(dict.fromkeys(notes)),
        palette=palette,
        sample_stats=sample_stats,
        value_range=value_range,
        annotation_digest=annotation_digest,
    )
    return check
