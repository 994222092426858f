"""Scoring a dataset under corruptions of increasing severity."""

from contextlib import suppress
from functools import partial
from itertools import chain
from statistics import fmean

from dgseg.augment.corruptions import CORRUPTIONS, SEVERITY_LEVEL_COUNT, corrupt_image
from dgseg.augment.settings import PRESETS
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError
from dgseg.evaluation.findings import CorruptionScores, SweepRecord
from dgseg.evaluation.loop import ScoringCase, run_scoring_loop
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels
from dgseg.methods.settings import find_method
from dgseg.modelfile.records import TrainingRecord
from dgseg.progress import Progress

_SIMILAR_AUGMENTATIONS = {
    "fog": {"fog": "the fog effect"},
    "rain": {"rain": "the rain effect"},
    "darkness": {
        "photo": "PhotoAug's mild darkening",
        "pixmix": "PixMix's darkening",
        "jitter": "the colour jitter's darkening",
        "brightness": "the brightness effect",
    },
    "blur": {"blur": "mild Gaussian blur", "bilateral": "the bilateral filter", "speed": "the speed effect"},
}
"""For each corruption, the descriptions of similar augmentation steps and effects, by their name."""


def sweep_dataset(
    predictor: Predictor, model_name: str, target: DatasetStats, max_image_count: int, progress: Progress
) -> SweepRecord:
    """Score an even subsample of `target`, clean and at every severity level of every corruption."""
    dataset = target.subsample(max_image_count).dataset
    clean_case = ScoringCase(predictor, dataset)
    cases_by_corruption = {
        name: [
            ScoringCase(predictor, dataset, partial(_apply_corruption, name, level))
            for level in range(1, SEVERITY_LEVEL_COUNT + 1)
        ]
        for name in CORRUPTIONS
    }
    all_cases = [clean_case, *chain.from_iterable(cases_by_corruption.values())]
    run_scoring_loop(all_cases, dataset, progress, f"Sweeping {dataset.name}")
    results = {case: case.metrics.build_result(model_name, predictor.protocol) for case in all_cases}

    provenance = predictor.provenance
    augmentations = _collect_augmentations(provenance.trainings)
    is_training_known = (
        bool(provenance.trainings)
        and not provenance.unknown_training
        and not any(training.recipe.init for training in provenance.trainings)
    )
    corruptions = {}
    for name, cases in cases_by_corruption.items():
        similar = [text for key, text in _SIMILAR_AUGMENTATIONS.get(name, {}).items() if key in augmentations]
        corruptions[name] = CorruptionScores(
            miou=[results[case]["miou"] for case in (clean_case, *cases)],
            trust=[fmean(case.image_trust) for case in (clean_case, *cases)],
            seen_in_training=similar if similar or is_training_known else None,
        )
    return SweepRecord(
        model=model_name,
        dataset=dataset.name,
        fingerprint=target.fingerprint,
        images=len(dataset.pairs),
        protocol=results[clean_case]["protocol"],
        corruptions=corruptions,
    )


def _apply_corruption(name: str, level: int, image: Pixels, seed: int) -> Pixels:
    return corrupt_image(image, name, level, seed)


def _collect_augmentations(trainings: list[TrainingRecord]) -> set[str]:
    """The names of the augmentation steps and effects that any of `trainings` used."""
    augmentations: set[str] = set()
    for training in trainings:
        recipe = training.recipe
        if training.preset is not None:
            augmentations.update(PRESETS[training.preset])
        if recipe.augment.effects.probability:
            augmentations.update(recipe.augment.effects.kinds)
        for name in recipe.methods:
            with suppress(DgsegError):  # an export runs even if its methods are not installed
                augmentations.update(find_method(name).trains_on)
    return augmentations
