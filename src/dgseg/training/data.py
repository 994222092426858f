"""The data of a training: sources, unlabelled images and evaluation sets, validated before the first step."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.augment.gaps import find_gap_classes
from dgseg.augment.mixing_set import MixingSet
from dgseg.data.classes import normalise_class_name, resolve_source_classes, validate_known_classes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.digests import compute_image_digests
from dgseg.data.preconditions import check_no_image_overlap, check_scorable, check_two_classes
from dgseg.data.prelabels import is_pick_directory
from dgseg.data.sampling import subsample_evenly
from dgseg.data.stats import DatasetStats, compute_dataset_stats, iter_stats_by_range
from dgseg.data.unlabelled import UnlabelledSet, open_unlabelled_sets
from dgseg.errors import DgsegError, escape_non_utf8, suggest_choice
from dgseg.evaluation.scoring import warn_dataset_notes
from dgseg.files import PathLike, expand_path
from dgseg.media.errors import OutOfRangeError
from dgseg.media.images import find_setting_images, resolve_file_value_range
from dgseg.media.sizing import ResizeRule
from dgseg.media.value_range import MIN_BIT_DEPTH_RANGE, ValueRange, resolve_value_range
from dgseg.messages import Message, format_option, format_overrides
from dgseg.modelfile.config import ModelConfig, Provenance
from dgseg.modelfile.leakage import find_training_overlap
from dgseg.modelfile.records import SourceRecord
from dgseg.progress import Progress
from dgseg.recipes.recipe import Recipe
from dgseg.training.added_classes import AddedClasses

_MAX_REFERENCE_COUNT = 100_000
"""Reference images are decoded before training, which would take an hour for all of ImageNet."""
_MAX_HOLDOUT_COUNT, _MAX_HOLDOUT_FRACTION = 8, 0.05
_DATASET_RANGE_HINT = "Set value_range in the dataset.toml of that dataset."


class TrainingInputs(NamedTuple):
    sources: Sequence[LabelledDataset]
    targets: Sequence[LabelledDataset] = ()
    """The evaluation sets. The first `dev_count` are also scored during training."""
    dev_count: int = 0
    unlabelled: Sequence[PathLike] = ()
    initial_config: ModelConfig | None = None
    """The configuration of the model that is fine-tuned or adapted."""


@dataclass(frozen=True)
class TrainingSource:
    stats: DatasetStats
    gap_classes: Sequence[str]
    """The classes whose see-through gaps are closed in the labels."""
    holdout_indices: Sequence[int] = ()
    """The pairs that are excluded from training, for collapse detection."""

    @property
    def training_stats(self) -> DatasetStats:
        if not self.holdout_indices:
            return self.stats
        return self.stats.select(
            [index for index in range(len(self.stats.pair_stats)) if index not in self.holdout_indices]
        )

    def find_thin_classes(self, rule: ResizeRule, max_width: float) -> NDArray[np.bool_]:
        """Return a mask of the source's classes that are narrower than `max_width` after resizing."""
        scale = np.median([rule.compute_scale_factor(*stats.size) for stats in self.stats.pair_stats])
        return np.asarray(scale * self.stats.class_widths < max_width)

    def to_record(self) -> SourceRecord:
        dataset = self.stats.dataset
        sizes = sorted((pair_stats.size for pair_stats in self.stats.pair_stats), key=math.prod)
        return SourceRecord(
            name=escape_non_utf8(dataset.root.resolve().name),
            kind=dataset.kind,
            split=dataset.split,
            images=len(dataset.pairs),
            skipped=[escape_non_utf8(PurePath(file).name) for file in dataset.skipped],
            fingerprint=self.stats.fingerprint,
            bit_depth=dataset.value_range.bit_depth if dataset.value_range else None,
            value_range=list(dataset.value_range) if dataset.value_range else None,
            gap_classes=list(self.gap_classes),
            image_size=list(sizes[len(sizes) // 2]),
        )


@dataclass(frozen=True)
class TrainingData:
    """The result of `load_training_data`. No image of `targets` occurs in any training input."""

    inputs: TrainingInputs
    classes: tuple[str, ...]
    added_classes: AddedClasses
    sources: Sequence[TrainingSource]
    unlabelled: Sequence[UnlabelledSet]
    targets: Sequence[DatasetStats]
    value_range: ValueRange | None
    """The range for 16-bit images that the trained model records."""
    frame_cache: Path | None
    reference_files: Sequence[Path]
    reference_range: ValueRange | None
    unlabelled_digests: Sequence[bytes]
    """The digests of the PixMix images, the reference images and the unlabelled images, in that order."""

    @property
    def new_sources(self) -> list[TrainingSource]:
        """The sources that differ in any image or label from those of the initial model."""
        config = self.inputs.initial_config
        trained = {source.fingerprint for source in config.provenance.sources} if config else set()
        return [source for source in self.sources if source.stats.fingerprint not in trained]

    @property
    def has_new_labels(self) -> bool:
        return bool(self.new_sources or self.added_classes.new)

    @property
    def unlabelled_fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.unlabelled_digests)).hexdigest()


def load_training_data(
    recipe: Recipe,
    inputs: TrainingInputs,
    progress: Progress,
    stored_bit_depths: Sequence[int | None] | None = None,
) -> TrainingData:
    """Decode and validate all `inputs`.

    With `stored_bit_depths`, one per source, 16-bit images are decoded like those of a stored run that has
    these bit depths and no narrow range.
    """
    trained_range = inputs.initial_config.value_range if inputs.initial_config else None
    adapted_config = inputs.initial_config if recipe.adapt else None
    _validate_has_training_images(inputs, bool(adapted_config))
    added_classes = AddedClasses(adapted_config, inputs.sources)
    adapted_classes = (*adapted_config.classes, *added_classes.new) if adapted_config else None
    classes = _resolve_classes(recipe, inputs, adapted_classes)
    frame_cache = _prepare_frame_cache(recipe, inputs.sources)
    reference_files = _find_reference_files(recipe)
    reference_range = resolve_file_value_range(reference_files, None, MIN_BIT_DEPTH_RANGE)
    mixing_set = MixingSet(recipe.augment.pixmix)
    digests_by_origin = {
        f"the setting 'augment.{key}'": compute_image_digests(files, progress, file_range)
        for key, files, file_range in (
            ("pixmix.pictures", mixing_set.files, mixing_set.value_range),
            ("references", reference_files, reference_range),
        )
    }

    source_stats = _compute_source_stats(inputs.sources, trained_range, stored_bit_depths or (), progress)
    sources = [_build_source(stats, recipe, progress) for stats in source_stats]
    added_classes.check_sources(source_stats, progress)
    if not recipe.adapt:  # the few frames of an adaptation may contain one class
        check_two_classes(source_stats)

    source_range = _get_common_range(stats.dataset.value_range for stats in source_stats)
    labelled_range = source_range or trained_range
    default_range = None if stored_bit_depths is None else MIN_BIT_DEPTH_RANGE
    hint = "Convert the unlabelled images to 8 bits"
    if source_range:
        hint += ", or set a value_range that covers them in the dataset.toml of every source"
    with _translate_range_errors(f"{hint}."):
        unlabelled = open_unlabelled_sets(inputs.unlabelled, labelled_range or default_range, progress)
    digests_by_origin |= {f"the unlabelled images {images.root}": images.digests for images in unlabelled}
    if adapted_config and unlabelled:
        sources = _reserve_holdout_images(sources, adapted_config.provenance)

    value_range = labelled_range or _get_common_range(images.value_range for images in unlabelled)
    with _translate_range_errors(_DATASET_RANGE_HINT):
        targets = [compute_dataset_stats(target, progress, value_range) for target in inputs.targets]
    data = TrainingData(
        inputs=inputs,
        classes=classes,
        added_classes=added_classes,
        sources=sources,
        unlabelled=unlabelled,
        targets=targets,
        value_range=value_range,
        frame_cache=frame_cache,
        reference_files=reference_files,
        reference_range=reference_range,
        unlabelled_digests=list(chain.from_iterable(digests_by_origin.values())),
    )
    _check_targets(data, digests_by_origin, progress)
    return data


def _validate_has_training_images(inputs: TrainingInputs, is_adaptation: bool) -> None:
    if inputs.sources or (is_adaptation and inputs.unlabelled):
        return
    if is_adaptation:
        options = Message(format_option("source"), ", ", format_option("unlabelled"), " or both")
    else:
        options = Message("at least one ", format_option("source"))
    raise DgsegError("There is nothing to train on. Pass ", options, ".")


def _check_targets(
    data: TrainingData, digests_by_origin: Mapping[str, Sequence[bytes]], progress: Progress
) -> None:
    """Reject an evaluation set that cannot be scored, or that contains a training image."""
    training_digests = {
        f"the source {source.stats.dataset.name}": source.stats.image_digests for source in data.sources
    }
    training_digests |= {origin: set(digests) for origin, digests in digests_by_origin.items()}
    training_digests |= {
        f"the unlabelled frames of {images.root}": set(images.skipped_digests) for images in data.unlabelled
    }
    value_ranges = {source.stats.dataset.value_range for source in data.sources}
    value_ranges |= {images.value_range for images in data.unlabelled}
    for target in data.targets:
        check_scorable(target.dataset, target.pixel_counts, target.ignored_pixel_count)
        for stats in iter_stats_by_range(target, value_ranges, progress):
            check_no_image_overlap(stats, training_digests)
        warn_dataset_notes(target, progress)


@contextmanager
def _translate_range_errors(hint: str) -> Iterator[None]:
    """Replace the error's hint, which names an option that `train` and `adapt` do not have."""
    try:
        yield
    except OutOfRangeError as error:
        raise DgsegError(f"{error.path} {error.problem}. {hint}") from None


def _get_common_range(value_ranges: Iterable[ValueRange | None]) -> ValueRange | None:
    distinct_ranges = set(value_ranges) - {None}
    return distinct_ranges.pop() if len(distinct_ranges) == 1 else None


def _compute_source_stats(
    datasets: Sequence[LabelledDataset],
    trained_range: ValueRange | None,
    stored_bit_depths: Sequence[int | None],
    progress: Progress,
) -> list[DatasetStats]:
    """The sources use one narrow range if all their images fit it, and otherwise a range per source."""
    with _translate_range_errors(_DATASET_RANGE_HINT):
        source_stats = [compute_dataset_stats(dataset, progress, trained_range) for dataset in datasets]
    sample_stats = chain.from_iterable(stats.iter_sample_stats() for stats in source_stats)
    pooled_range = None if trained_range or len(datasets) < 2 else resolve_value_range(sample_stats)
    if pooled_range and not pooled_range.bit_depth:
        source_stats = [compute_dataset_stats(dataset, progress, pooled_range) for dataset in datasets]
    for index, (dataset, bit_depth) in enumerate(zip(datasets, stored_bit_depths, strict=False)):
        if bit_depth:
            source_stats[index] = compute_dataset_stats(
                dataset, progress, ValueRange.from_bit_depth(bit_depth)
            )
    return source_stats


def _build_source(stats: DatasetStats, recipe: Recipe, progress: Progress) -> TrainingSource:
    dataset, augment = stats.dataset, recipe.augment
    check_scorable(dataset, stats.pixel_counts, stats.ignored_pixel_count)
    progress.note(f"Source {dataset.name}: {dataset.format_summary()}")
    warn_dataset_notes(stats, progress)
    gap_classes = (
        find_gap_classes(stats, augment.gap_classes, augment.close_gaps) if augment.close_gaps else ()
    )
    return TrainingSource(stats, gap_classes)


def _reserve_holdout_images(sources: Sequence[TrainingSource], initial: Provenance) -> list[TrainingSource]:
    """Hold out a few of the `initial` model's training images, from the source with the most of them.

    Images that `pick` selected are never held out.
    """

    def list_overlap_indices(stats: DatasetStats) -> list[int]:
        if is_pick_directory(stats.dataset.root):
            return []
        files = set(find_training_overlap(initial, stats).labelled)
        return [index for index, pair in enumerate(stats.dataset.pairs) if pair.image_file in files]

    overlaps = [list_overlap_indices(source.stats) for source in sources]
    largest = max(overlaps, key=len, default=[])
    count = min(_MAX_HOLDOUT_COUNT, int(_MAX_HOLDOUT_FRACTION * len(largest)))
    return [
        replace(source, holdout_indices=subsample_evenly(overlap, count)) if overlap is largest else source
        for source, overlap in zip(sources, overlaps, strict=True)
    ]


def _resolve_classes(
    recipe: Recipe, inputs: TrainingInputs, adapted_classes: tuple[str, ...] | None
) -> tuple[str, ...]:
    classes = adapted_classes or resolve_source_classes(
        {source.name: source.classes for source in inputs.sources}
    )
    owner = "the model" if adapted_classes else "the source"
    for source in inputs.sources:
        validate_known_classes(source.classes, classes, source.name, owner)
    for target in inputs.targets:
        validate_known_classes(target.classes, classes, target.name, owner, target.predicted_as)
    for name in recipe.loss.class_weights:
        if normalise_class_name(name) not in map(normalise_class_name, classes):
            raise DgsegError(
                f"'loss.class_weights' names '{name}', which no source has. {suggest_choice(name, classes)}"
            )
    return classes


def _prepare_frame_cache(recipe: Recipe, sources: Sequence[LabelledDataset]) -> Path | None:
    if not recipe.frame_cache:
        return None
    directory = expand_path(recipe.frame_cache).resolve()
    for source in sources:
        if directory.is_relative_to(source.root.resolve()):
            raise DgsegError(
                f"'frame_cache' is {directory}, but dgseg never writes into the source {source.root}. "
                "Choose a directory outside it."
            )
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _find_reference_files(recipe: Recipe) -> list[Path]:
    if not recipe.augment.references:
        return []
    hint = Message(
        "Pass one with ",
        format_overrides({"augment.references": "DIRECTORY"}),
        ', or set it to "" to sample references from the sources.',
    )
    files = find_setting_images("augment.references", recipe.augment.references, hint)
    return files[:: math.ceil(len(files) / _MAX_REFERENCE_COUNT)]
