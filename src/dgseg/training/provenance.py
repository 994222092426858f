"""The configuration of a model that is about to be trained, including its provenance."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from dgseg.data.cache import compute_cache_key
from dgseg.data.classes import assign_class_colours
from dgseg.data.prelabels import is_pick_directory
from dgseg.errors import escape_non_utf8
from dgseg.files import expand_path
from dgseg.inference.predictor import Predictor
from dgseg.methods.protocol import Method
from dgseg.modelfile.config import Architecture, ModelConfig, Provenance, TargetData
from dgseg.modelfile.leakage import find_training_overlap, merge_provenance
from dgseg.modelfile.pretrained import PretrainedWeights
from dgseg.modelfile.records import RecipeRecord, TrainingRecord
from dgseg.models.segmenter import Segmenter
from dgseg.models.settings import EncoderLayout
from dgseg.models.timm_encoders import is_plain_vit
from dgseg.recipes.recipe import Recipe
from dgseg.training.data import TrainingData


def build_model_config(
    recipe: Recipe,
    data: TrainingData,
    initial_weights: PretrainedWeights,
    custom_methods: Sequence[Method],
    teacher: Provenance | None,
) -> ModelConfig:
    pair_stats = [stats for source in data.sources for stats in source.stats.pair_stats]
    layout = initial_weights.layout
    if is_plain_vit(layout.name):
        layout = layout.model_copy(update=recipe.encoder.pruning)
    references = escape_non_utf8(expand_path(recipe.augment.references).resolve().name)
    details = TrainingRecord(
        recipe=RecipeRecord(**_dump_recipe_without_paths(recipe)),
        sources=[source.to_record() for source in data.sources],
    )
    if custom_methods:
        names = [type(method).__name__ for method in custom_methods]
        details = details.model_copy(update={"own_methods": names})
    if data.added_classes.all:
        details = details.model_copy(update={"added_classes": list(data.added_classes.all)})
    distillers = [type(method).__name__ for method in custom_methods if _has_teacher(method)]
    provenance = Provenance(
        made_by="train",
        start=_compute_start_fingerprint(recipe, data, initial_weights, layout),
        reference_pictures=f"{len(data.reference_files)} from {references}" if data.reference_files else None,
        target=tuple(_iter_target_data(data, initial_weights.provenance if recipe.adapt else None)),
        details=details,
        unknown_training=f"distillation by {distillers[0]}" if distillers else None,
    )
    ancestors = [ancestor for ancestor in (initial_weights.provenance, teacher) if ancestor]
    labelled_digests = (stats.image_digest for stats in pair_stats)
    unlabelled_digests = chain(
        data.unlabelled_digests, *(images.skipped_digests for images in data.unlabelled)
    )
    return ModelConfig(
        architecture=Architecture(
            encoder=layout,
            head=recipe.head,
            mit=initial_weights.mit,
            methods={name: settings for name, settings in recipe.methods.items() if settings.stored},
            domains=recipe.count_domains(len(data.sources)),
        ),
        classes=data.classes,
        colours=assign_class_colours(data.classes),
        normalisation=initial_weights.normalisation,
        resize=recipe.inference.resolve_rule(recipe.augment, [stats.size for stats in pair_stats]),
        value_range=data.value_range,
        provenance=merge_provenance(provenance, ancestors, labelled_digests, unlabelled_digests),
    )


def _compute_start_fingerprint(
    recipe: Recipe, data: TrainingData, weights: PretrainedWeights, layout: EncoderLayout
) -> str:
    """Only models with the same start can be averaged. Pruning's result depends on the crops that it sees."""
    if layout == weights.layout:
        return weights.fingerprint
    sources = [source.stats.fingerprint for source in data.sources]
    # Stored fingerprints do not cover this setting.
    unused = {} if recipe.augment.low_contrast else {"augment": {"low_contrast"}}
    settings = recipe.model_dump_json(include={"seed", "augment", "members"}, exclude=unused)
    return compute_cache_key(weights.fingerprint, sources, data.unlabelled_fingerprint, settings)


def _iter_target_data(data: TrainingData, adapted: Provenance | None) -> Iterator[TargetData]:
    """Target data is unlabelled images, frames from `pick`, and images that are new to an `adapted` model."""
    for images in data.unlabelled:
        yield TargetData(name=images.name, pictures=len(images.files), labelled=False)
    for source in data.sources:
        stats = source.stats
        if adapted:
            image_count = len(stats.pair_stats) - len(find_training_overlap(adapted, stats).labelled)
        else:
            image_count = len(stats.pair_stats) if is_pick_directory(stats.dataset.root) else 0
        if image_count:
            yield TargetData(name=source.to_record().name, pictures=image_count, labelled=True)


def _dump_recipe_without_paths(recipe: Recipe) -> dict[str, Any]:
    """Reduce paths to base names, since a published model must not reveal local paths."""
    settings = recipe.model_dump(mode="json", exclude={"frame_cache"})
    for table, key in (
        (settings, "init"),
        (settings, "teacher"),
        (settings["encoder"], "weights"),
        (settings["augment"], "references"),
        (settings["augment"]["pixmix"], "pictures"),
    ):
        path = expand_path(table[key])
        if path.is_absolute() or (table[key] and path.exists()):
            table[key] = escape_non_utf8(path.name)
    return settings


def _has_teacher(method: Method) -> bool:
    """Whether `method` holds a trained model, whose training images dgseg does not track."""
    return any(
        isinstance(value, Segmenter | Predictor) for value in (*method.modules(), *vars(method).values())
    )
