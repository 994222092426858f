"""Resolving a recipe's "auto" settings from its sources, such as the size, crop and step count."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from dgseg.data.stats import DatasetStats
from dgseg.inference.tiling import get_max_untiled_pixels
from dgseg.media.sizing import MIN_SIDE, ResizeRule, Size, TilingRule, format_area
from dgseg.recipes.recipe import Recipe
from dgseg.training.data import TrainingSource
from dgseg.training.losses import THIN_WINDOW

_MIN_QUARTILE_CLASS_WIDTH, _MIN_CLASS_WIDTH = 4.0, 2.0
"""The minimum widths in pixels after downsampling, for the lower-quartile class and for the thinnest."""
_MAX_AREA_UPSCALE = 4
_FIXED_SCALE_AREA_THRESHOLD = 2e6
"""Images that need more pixels than this and than `auto.size` are scaled by a factor, not to an area."""
_MIN_SIZE_GROUP_FRACTION = 0.1
"""An image size that is rarer than this fraction of the images is ignored as an outlier."""
_MAX_DEFAULT_WINDOW_PATCHES, _WINDOW_MARGIN_PATCHES = 32, 10
"""`window = min(2 * crop, max(32 * patch, crop + 10 * patch))`, which limits the cost of attention."""
_MAX_UNTILED_WINDOW_COUNT = 3
"""Up to the area of this many windows, one pass is no slower than overlapping tiles."""
_REFERENCE_EPOCH_COUNT = 8
"""If `auto.steps` amounts to this many epochs, `steps` is exactly `auto.steps`."""
_MIN_STEP_FACTOR, _MAX_GPU_STEP_FACTOR = 1 / 3, 8
"""The bounds of `steps / auto.steps`. On a CPU, the upper bound is 1."""
_HEAD_STEPS_PER_STEP, _MAX_HEAD_STEPS = 10, 1000
_THIN_OBJECT_SETTINGS = {"augment.low_contrast": 0.5, "loss.thin_recall": 0.3}
_PARTLY_THIN_WIDTHS = (THIN_WINDOW, 2 * THIN_WINDOW)
"""Objects of this mean width have thin and wide parts. On others, those settings do not help."""


def resolve_auto_settings(
    recipe: Recipe, sources: Sequence[TrainingSource], on_cpu: bool, has_new_labels: bool = False
) -> Recipe:
    """Return `recipe` with its "auto" settings resolved in order: size, crop, steps and window."""
    values, unresolved = recipe.to_flat_dict(), recipe.unresolved_keys
    sizes = _list_image_sizes(sources)
    if "augment.resize.size" in unresolved:
        values["augment.resize.size"] = _choose_size(sources, sizes, ResizeRule(size=recipe.auto.size))
    augment = recipe.changed({"augment.resize.size": values["augment.resize.size"]}).augment
    resized = [augment.resize.compute_size(*size, augment.typical_scale) for size in sizes]
    patch = recipe.encoder.patch_size or MIN_SIDE
    if "augment.crop" in unresolved:
        long_side = median(map(max, resized))
        max_crop = patch * max(int(long_side // patch), math.ceil(MIN_SIDE / patch))
        values["augment.crop"] = min(recipe.auto.crop, max_crop)
    crop = values["augment.crop"]
    if _THIN_OBJECT_SETTINGS.keys() & unresolved:
        is_enabled = _has_partly_thin_objects(sources, augment.resize)
        values |= _THIN_OBJECT_SETTINGS if is_enabled else dict.fromkeys(_THIN_OBJECT_SETTINGS, 0.0)
    if "steps" in unresolved:
        batches_per_epoch = sum(map(math.prod, resized)) / (recipe.batch_size * crop**2)
        values["steps"] = _choose_step_count(batches_per_epoch, recipe.auto.steps, on_cpu)
    if "tuning.head_steps" in unresolved:
        values["tuning.head_steps"] = choose_head_step_count(recipe, values["steps"])
    if "self_teacher" in unresolved:  # only a moving average learns from new labels
        values["self_teacher"] = "average" if has_new_labels else "initial"
    if "inference.window" in unresolved:
        crop = max(crop, recipe.auto.crop)
        window = min(
            2 * crop, max(_MAX_DEFAULT_WINDOW_PATCHES * patch, crop + _WINDOW_MARGIN_PATCHES * patch)
        )
        rule = recipe.inference.model_copy(update={"window": window}).resolve_rule(augment, sizes)
        areas = [math.prod(rule.compute_size(*size)) for size in sizes]
        large_area = np.quantile(areas, 1 - _MIN_SIZE_GROUP_FRACTION, method="higher")
        max_untiled_area = min(_MAX_UNTILED_WINDOW_COUNT * window**2, get_max_untiled_pixels(recipe.encoder))
        values["inference.window"] = 0 if large_area <= max_untiled_area else window
    return recipe.resolve_auto(values)


def _list_image_sizes(sources: Sequence[TrainingSource]) -> list[Size]:
    return [pair_stats.size for source in sources for pair_stats in source.stats.pair_stats]


def _choose_size(sources: Sequence[TrainingSource], sizes: Sequence[Size], default_rule: ResizeRule) -> str:
    """Return the size of `default_rule`, or a larger one if thin objects need it, up to the native size."""
    default_area, native_area = default_rule.compute_scale_factor(1, 1) ** 2, median(map(math.prod, sizes))
    scales = [_compute_required_scale(group) for source in sources for group in _group_by_size(source)]
    area, percentage = max(area for area, _ in scales), max(percentage for _, percentage in scales)
    if area > max(_FIXED_SCALE_AREA_THRESHOLD, default_area):
        return "native" if percentage == 100 else f"{percentage}%"
    if default_area <= _MAX_AREA_UPSCALE * native_area:
        return format_area(area) if area > default_area else default_rule.size
    return format_area(max(area, _MAX_AREA_UPSCALE * native_area))


def _group_by_size(source: TrainingSource) -> Iterator[TrainingSource]:
    """Split `source` into groups of images whose sides are within a factor of two, and skip outliers."""
    groups = defaultdict(list)
    for pair_stats in source.stats.pair_stats:
        groups[int(math.log(math.prod(pair_stats.size), 4))].append(pair_stats)
    min_count = min(_MIN_SIZE_GROUP_FRACTION * len(source.stats.pair_stats), max(map(len, groups.values())))
    for group in groups.values():
        if len(group) >= min_count:
            yield TrainingSource(DatasetStats(source.stats.dataset, tuple(group)), source.gap_classes)


def _compute_required_scale(group: TrainingSource) -> tuple[float, int]:
    """Return the smallest area that preserves the thin objects of `group`, and its scale in percent.

    The thinnest class has a lower minimum width, because a larger scale leaves less context in a crop.
    """
    native_area = median(map(math.prod, _list_image_sizes([group])))
    widths = sorted(width for width, _ in _list_class_widths(group)) or [math.inf]
    factor = max(_MIN_QUARTILE_CLASS_WIDTH / widths[(len(widths) - 1) // 4], _MIN_CLASS_WIDTH / widths[0])
    percentage = min(100, 5 * math.ceil(round(20 * factor, 3)))
    return native_area * (1 if percentage == 100 else factor**2), percentage


def _list_class_widths(source: TrainingSource) -> list[tuple[float, str]]:
    """Return (width, name) pairs. Gap classes are skipped, since closing their gaps makes them wider."""
    pairs = zip(source.stats.class_widths.tolist(), source.stats.dataset.classes, strict=True)
    return [(width, name) for width, name in pairs if math.isfinite(width) and name not in source.gap_classes]


def _has_partly_thin_objects(sources: Sequence[TrainingSource], rule: ResizeRule) -> bool:
    """Whether classes within `_PARTLY_THIN_WIDTHS` have most pixels outside each source's largest class."""
    balance = 0.0
    for source in sources:
        is_too_thin, is_thin = (source.find_thin_classes(rule, width) for width in _PARTLY_THIN_WIDTHS)
        counts = source.stats.pixel_counts
        signed_counts = np.where(is_thin & ~is_too_thin, counts, -counts)
        balance += np.delete(signed_counts, counts.argmax()).sum() / max(1, counts.sum())
    return bool(balance > 0)


def _choose_step_count(batches_per_epoch: float, default_steps: int, on_cpu: bool) -> int:
    """Scale `default_steps` with `sqrt(batches_per_epoch)`, and round to two significant digits."""
    factor = math.sqrt(_REFERENCE_EPOCH_COUNT * batches_per_epoch / default_steps)
    steps = default_steps * min(max(factor, _MIN_STEP_FACTOR), 1 if on_cpu else _MAX_GPU_STEP_FACTOR)
    return default_steps if steps == default_steps else max(1, round(float(f"{steps:.2g}")))


def choose_head_step_count(recipe: Recipe, step_count: int) -> int:
    """A trained head needs no such steps, and a method in the network gets no hook calls during them."""
    if recipe.init or any(method.stored for method in recipe.methods.values()):
        return 0
    return min(_HEAD_STEPS_PER_STEP * step_count, _MAX_HEAD_STEPS)


def describe_auto_settings(recipe: Recipe, rule: TilingRule, sources: Sequence[TrainingSource]) -> str:
    """Return one line with the median image size, the thinnest class and the resolved settings."""
    sizes = sorted(_list_image_sizes(sources), key=math.prod)
    height, width = sizes[len(sizes) // 2]
    widths = [class_width for source in sources for class_width in _list_class_widths(source)]
    thinnest = ", with {1} {0:.1f} pixels wide".format(*min(widths)) if widths else ""
    size = recipe.augment.resize.size
    tiling = f"in tiles of {rule.window}" if rule.window else "without tiling"
    return (
        f"For images of {width}×{height}{thinnest}: {recipe.steps:,} steps on crops of {recipe.augment.crop} "
        f"at {'native size' if size == 'native' else size}, predicted {tiling}."
    )
