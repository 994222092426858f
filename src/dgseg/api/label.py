"""`dgseg.LabelProject`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dgseg.api.adapt import adapt
from dgseg.api.load import load
from dgseg.api.train import train
from dgseg.data.classes import normalise_class_name
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import open_datasets
from dgseg.errors import DgsegError
from dgseg.evaluation.records import EvalResult, get_primary_score
from dgseg.files import PathLike, expand_path
from dgseg.inference.predictor import Predictor
from dgseg.labelling.manifest import ModelEntry
from dgseg.labelling.records import TestScores
from dgseg.labelling.session import LabelSession
from dgseg.labelling.snapshot import open_snapshot, rename_dataset_classes
from dgseg.labelling.stored_models import decode_model_path, encode_model_path, open_stored_model
from dgseg.modelfile.build import ConfiguredModel
from dgseg.progress import Progress
from dgseg.training.loop import TrainingCallback
from dgseg.training.trainer import DatasetsLike

DEFAULT_STEP_COUNT = 120
_HEAD_STEPS_PER_STEP, _MAX_HEAD_STEPS = 10, 1200
_TARGET_DOMAIN_OVERRIDES = {
    "tuning.keep": 1.0,
    "tuning.calibrate_area": False,
    "loss.thin_recall": 0.0,
    "augment.low_contrast": 0.0,
    "augment.scale": (0.8, 1.4),
    "augment.class_uniform": 0.35,
}
"""The images are of the target domain, and suggestions already favour those with rare classes."""
_SHORT_TRAINING_OVERRIDES = {"auto.crop": 252, "optimizer.lr": 6e-4}
"""Changes to `fast`, for a project without a model."""


class LabelProject(LabelSession):
    """Images, their labels, and a model that learns from each edit. Every method is thread-safe.

    Args:
        directory: a new directory, or an existing project. It is a dataset at every moment.
        images: image files, videos and directories of them, or datasets whose labels are to be corrected.
            They are added to the project, and never changed.
        model: the model that pre-labels the images, and from which training starts.
        classes: class names, in addition to the model's. A single name is preceded by "background".
        sam: the Hub name or directory of the SAM 2.1 model that proposes regions, or None.
        encoder_weights: local weights of DINOv2-S, which a project without a model otherwise downloads.
        device, progress: as `dgseg.train` takes them.
    """

    def train_model(
        self,
        out: PathLike,
        *,
        source: DatasetsLike = (),
        steps: int | None = None,
        seed: int | None = None,
        callbacks: Sequence[TrainingCallback] = (),
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Predictor:
        """Train on the present labels into the run directory `out`, and predict with the result from now on.

        It adapts the project's initial model, or trains `fast` if there is none, and scores the test set.

        Args:
            source: further labelled datasets, such as the one on which the initial model was trained.
            steps: the number of training steps, by default 120.
            seed, callbacks, overwrite, progress: as `dgseg.train` takes them.
        """
        progress, out = progress or self._progress, expand_path(out).absolute()
        initial, sources = self._store.manifest.initial_model, open_datasets(source, "train")
        if initial and expand_path(decode_model_path(self._store, initial)).resolve().is_relative_to(
            out.resolve()
        ):
            raise DgsegError(f"{out} holds the project's initial model. Choose another run directory.")
        source_names = {normalise_class_name(name) for dataset in sources for name in dataset.classes}
        known_indices = {
            i for i, name in enumerate(self.classes) if normalise_class_name(name) in source_names
        }
        known_indices.update(initial.class_indices if initial else ())
        with open_snapshot(self._store, known_indices, progress) as snapshot:
            steps = DEFAULT_STEP_COUNT if steps is None else steps
            head_steps = min(_HEAD_STEPS_PER_STEP * max(steps, 0), _MAX_HEAD_STEPS)
            overrides: dict[str, Any] = {**_TARGET_DOMAIN_OVERRIDES, "tuning.head_steps": head_steps}
            if not sources:  # the specks of accepted predictions must not pass for a renderer's gaps
                overrides["augment.close_gaps"] = 0.0
            options: dict[str, Any] = {
                "eval": [snapshot.test_set] if snapshot.test_set else [],
                "steps": steps,
                "seed": seed,
                "set": overrides,
                "callbacks": callbacks,
                "device": str(self._hardware.device),
                "overwrite": overwrite,
                "progress": progress,
            }
            if initial:
                model, sources = self._apply_renamed_classes(initial, snapshot.classes, sources)
                results = adapt(model, out, source=[*sources, snapshot.training_set], **options)
            else:
                recipe = self._recipe.changed(_SHORT_TRAINING_OVERRIDES)
                results = train(recipe, [*sources, snapshot.training_set], out, **options)
        predictor = load(out, str(self._hardware.device))
        with self._store.lock():
            # A class may have been renamed during the training.
            new_names = dict(zip(map(normalise_class_name, snapshot.classes), self.classes, strict=False))
            names = [new_names.get(normalise_class_name(name), name) for name in predictor.classes]
            entry = ModelEntry(
                path=encode_model_path(self._store, out), class_indices=self._store.include_classes(names)
            )
            with self._store.edit_manifest() as manifest:
                manifest.model = entry
                manifest.test_scores = next((_build_test_scores(out, r) for r in results["results"]), None)
        self.use_model(out)
        return predictor

    def _apply_renamed_classes(
        self, entry: ModelEntry, classes: Sequence[str], sources: list[LabelledDataset]
    ) -> tuple[str | Predictor, list[LabelledDataset]]:
        """The model and `sources` with the project's names for the model's classes, and its colours."""
        model = open_stored_model(self._store, entry)
        names = tuple(classes[index] for index in entry.class_indices)
        colours = tuple(self.colours[index] for index in entry.class_indices)
        if (names, colours) == (model.config.classes, model.config.colours):
            return decode_model_path(self._store, entry), sources
        new_names = {old: new for old, new in zip(model.config.classes, names, strict=True) if old != new}
        config = model.config.model_copy(update={"classes": names, "colours": colours})
        predictor = Predictor.from_model(ConfiguredModel(model.network, config), self._hardware)
        return predictor, [rename_dataset_classes(dataset, new_names) for dataset in sources]


def _build_test_scores(run: Path, result: EvalResult) -> TestScores:
    def to_pair(interval: list[float] | None) -> tuple[float, float] | None:
        return (interval[0], interval[1]) if interval else None

    class_name, score, interval = get_primary_score(result)
    metric = f"{class_name} IoU" if class_name else "mIoU"
    against = result.get("against")
    gain, gain_interval = (against["difference"], against["interval"]) if against else (None, None)
    return TestScores(
        str(run), metric, result["images"], score, to_pair(interval), gain, to_pair(gain_interval)
    )
