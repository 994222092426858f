"""Opening a labelling project, and its model assistance: proposals, predictions and suggestions."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.formats.masks import read_mask
from dgseg.errors import DgsegError
from dgseg.files import PathLike, PathOrPaths, ensure_list, expand_path, to_path_strings
from dgseg.hardware import resolve_hardware
from dgseg.labelling import strokes
from dgseg.labelling.background import BackgroundWorker, EmbeddingCache
from dgseg.labelling.caching import LruCache
from dgseg.labelling.features import FeatureExtractor
from dgseg.labelling.importing import add_inputs, find_project_inputs
from dgseg.labelling.live_model import LiveModel
from dgseg.labelling.manual_session import ManualSession
from dgseg.labelling.prefetching import prefetch_next
from dgseg.labelling.proposals import iter_model_regions, propose_sam_regions, remove_duplicates
from dgseg.labelling.records import (
    DEFAULT_SAM,
    BoolMask,
    CorruptImageError,
    Point,
    ProjectStatus,
    Proposal,
    TestScores,
)
from dgseg.labelling.sam import RegionModel, SamModel
from dgseg.labelling.store import (
    is_label_project,
    validate_class_names,
    validate_project_directory,
)
from dgseg.labelling.stored_models import (
    decode_model_path,
    encode_model_path,
    open_stored_model,
    register_model,
)
from dgseg.media.images import Pixels
from dgseg.messages import Message
from dgseg.modelfile.loading import open_model
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.recipes.recipe import Recipe

BASE_RECIPE = "fast"
"""Without a model, its encoder gives the features, and training starts from it."""
_SHOWN_PREDICTION_COUNT = 8


class LabelSession(ManualSession):
    """See `dgseg.LabelProject`."""

    def __init__(
        self,
        directory: PathLike,
        images: PathOrPaths = (),
        model: PathLike | None = None,
        classes: Sequence[str] = (),
        *,
        sam: PathLike | RegionModel | None = DEFAULT_SAM,
        encoder_weights: PathLike | None = None,
        device: str = "auto",
        progress: Progress = DEFAULT_PROGRESS,
    ) -> None:
        self.directory = expand_path(directory).absolute()
        self._progress, self._hardware = progress, resolve_hardware(device, "auto")
        self._recipe = Recipe.named(BASE_RECIPE)
        if encoder_weights:
            self._recipe = self._recipe.changed({"encoder.weights": os.fspath(encoder_weights)})

        # The arguments are validated before the directory is created.
        validate_project_directory(self.directory)
        classes = ensure_list(classes)
        validate_class_names(classes)
        inputs = find_project_inputs(
            list(map(expand_path, to_path_strings(images))), self.directory, progress
        )
        if not (inputs.files or is_label_project(self.directory)):
            raise DgsegError(f"{self.directory} is not a labelling project yet. Pass the images to label.")
        opened_model = open_model(to_path_strings(model)[0]) if model is not None else None

        super().__init__(self.directory)
        if model is not None and opened_model:
            initial = self._store.manifest.initial_model
            if not initial or initial.path != encode_model_path(self._store, model):
                entry = register_model(self._store, model, opened_model)
                with self._store.edit_manifest() as manifest:
                    manifest.initial_model = manifest.model = entry
        self._include_requested_classes(classes, is_complete=not inputs.datasets)
        add_inputs(self._store, self._images, inputs, progress)

        load_sam = None if sam is None else partial(self._load_sam, sam)
        self._sam = EmbeddingCache[RegionModel](load_sam, self._images, capacity=3)
        self._live = self._build_live_model()
        self._shown_predictions = LruCache[Pixels | None](_SHOWN_PREDICTION_COUNT)
        self._worker = BackgroundWorker(lambda: prefetch_next(self._live, self._sam, self._list_focus_ids()))
        self._sam_loader = BackgroundWorker(self._preload_sam)
        self._focus_id: str | None = None

    def close(self) -> None:
        """Stop the background threads. Nothing is left to save."""
        self._worker.close()
        self._sam_loader.close()
        self._images.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    # Edits that use the prediction

    def assign_class(
        self, image_id: str, region: BoolMask, class_name: str, *, revision: int | None = None
    ) -> int:
        """Label the H×W boolean `region`.

        Like every edit, it is on disk when it returns the image's new revision, and raises
        `RevisionConflictError` if `revision` is given and is not the current one.
        """
        index = self._store.get_class_index(class_name)
        if len(self.classes) < 2:
            raise DgsegError(f"'{class_name}' is the only class. Add a second one, such as 'background'.")
        return self._editor.paint(image_id, region, index, revision, self._shown_predictions.get(image_id))

    def accept_prediction(
        self, image_id: str, *, revision: int | None = None, prediction: Pixels | None = None
    ) -> int:
        """Fill the undecided pixels from `prediction`, by default the one that `predict_mask` last used."""
        if prediction is None:
            prediction = self._shown_predictions.get(image_id)
        if prediction is None:
            prediction = self._predict(image_id, wait=True)
        return self._editor.accept(image_id, prediction, revision)

    # Region proposals

    def propose_regions(
        self,
        image_id: str,
        points: Sequence[Point],
        negative_points: Sequence[Point] = (),
        *,
        wait: bool = True,
    ) -> list[BoolMask]:
        """H×W boolean masks of what the (x, y) `points` may refer to, best first.

        Without `wait`, SAM's masks are left out until its embedding of the image is ready.
        """
        return [proposal.to_mask() for proposal in self.propose(image_id, points, negative_points, wait=wait)]

    def propose(
        self,
        image_id: str,
        points: Sequence[Point],
        negative_points: Sequence[Point] = (),
        *,
        wait: bool = True,
    ) -> list[Proposal]:
        """`propose_regions`, with each region's source and score, and cropped to its bounding box."""
        size = self._images.get_size(image_id)
        positives = strokes.validate_inside(strokes.validate_points("points", points, 1), size)
        negatives = strokes.validate_inside(
            strokes.validate_points("negative_points", negative_points, 0), size
        )
        proposals = []
        if self._sam.is_ready(image_id) or (wait and self._sam.is_available):
            try:
                embedding, model = self._sam.get(image_id), self._sam.load_embedder()
            except DgsegError as error:
                self._progress.warn(Message("SAM proposes no regions. ", error))
            else:
                clicks = np.concatenate([positives, negatives])
                is_positive = np.arange(len(clicks)) < len(positives)
                proposals = propose_sam_regions(model, embedding, clicks, is_positive, size)
        elif self._sam.is_available:
            self.prefetch(image_id)
        prediction = self._shown_predictions.get(image_id)
        if prediction is None:
            prediction = self._predict(image_id, wait and self._live.embeddings.is_available)
        regions = iter_model_regions(self._overlay_labels(image_id, prediction), positives, proposals)
        return remove_duplicates([*proposals, *regions])

    def _load_sam(self, source: PathLike | RegionModel) -> RegionModel:
        if isinstance(source, str | os.PathLike):
            return SamModel(os.fspath(source), self._hardware)
        return source

    # The live model

    def predict_mask(self, image_id: str, *, wait: bool = True, with_labels: bool = True) -> Pixels:
        """H×W class indices: the labels, and the live model elsewhere. It is 255 where neither has a class.

        Without `wait`, the prediction is left out until the image's features are ready. Without
        `with_labels`, the labels are left out.
        """
        prediction = self._predict(image_id, wait)
        # An empty prediction is not stored, so that `accept_prediction` computes a new one.
        is_untrained = wait and prediction.min() == IGNORE_INDEX
        self._shown_predictions.put(image_id, None if is_untrained else prediction)
        return self._overlay_labels(image_id, prediction) if with_labels else prediction.copy()

    def _overlay_labels(self, image_id: str, prediction: Pixels) -> Pixels:
        labels = self._editor.read_labels(image_id).mask
        return np.where(labels == IGNORE_INDEX, prediction, labels)

    def _predict(self, image_id: str, wait: bool) -> Pixels:
        size, live = self._images.get_size(image_id), self._live
        if not self.model_path and (prelabel_path := self._store.get_prelabel_path(image_id)).exists():
            return read_mask(prelabel_path)
        if wait and not live.is_fitted:  # a reopened project learns its stored labels
            self.update_model()
        if wait or self._is_prediction_ready(image_id):
            return live.predict(image_id)
        self.prefetch(image_id)
        return np.full(size, IGNORE_INDEX, np.uint8)

    def _is_prediction_ready(self, image_id: str) -> bool:
        return not self._live.needs_features or self._live.embeddings.is_ready(image_id)

    def update_model(self) -> None:
        """Refit the quick model. While prefetching, images without features are learned in the background."""
        self._live.refit(wait=not self._worker.is_started)
        self._worker.wake()

    def suggest_image(self, exclude: Collection[str] = ()) -> str | None:
        """The most useful unlabelled image that is not in `exclude`, or else a partly labelled one."""
        exclude = set(ensure_list(exclude))
        wait = not self._worker.is_started and self._live.embeddings.is_available
        while ranked := self._live.rank_candidates(exclude, wait):
            with suppress(CorruptImageError):
                self._images.get_size(ranked[0])
                return ranked[0]
        infos = (info for info in self.list_images() if not info.is_test and info.id not in exclude)
        return next((info.id for info in infos if info.state == "partial"), None)

    def get_status(self, image_id: str | None = None) -> ProjectStatus:
        sam, features = self._sam, self._live.embeddings
        return ProjectStatus(
            sam=sam.state,
            sam_error=str(sam.error) if sam.error else None,
            model=features.state,
            model_error=str(features.error) if features.error else None,
            model_revision=self._live.revision,
            is_embedding_ready=image_id is not None and sam.is_ready(image_id),
            is_prediction_ready=image_id is not None and self._is_prediction_ready(image_id),
            class_pixel_counts=tuple(self._store.count_class_pixels()),
        )

    def prefetch(self, image_id: str | None = None) -> None:
        """Prepare `image_id`, and then the next suggestions, in a background thread."""
        if image_id is not None:
            self._store.get_entry(image_id)
            self._focus_id = image_id
            self._sam.request(image_id)
            self._live.embeddings.request(image_id)
        self._worker.start()
        self._sam_loader.start()

    def pause_prefetch(self) -> None:
        """Leave the cores to other work until the next `prefetch`."""
        self._worker.pause()

    def _preload_sam(self) -> bool:
        """It has a thread of its own, so that a slow download delays no prediction."""
        if self._sam.state == "idle":
            self._sam.load_embedder()
            self._worker.wake()
        return False

    def _list_focus_ids(self) -> list[str]:
        return [key for key in [self._focus_id] if key and key not in self._images.errors]

    # Models

    @property
    def model_path(self) -> str | None:
        """The trained model below the quick model."""
        entry = self._store.manifest.model
        return decode_model_path(self._store, entry) if entry else None

    def use_model(self, path: PathLike) -> None:
        """Predict with this model from now on. Its classes are matched by name, and new ones are added."""
        name = to_path_strings(path)[0]
        current = self._store.manifest.model
        model = open_model(name)
        # A training has stored its own entry already.
        if not current or current.path != encode_model_path(self._store, name):
            entry = register_model(self._store, name, model)
            with self._store.edit_manifest() as manifest:
                manifest.model = entry
        self._live = self._build_live_model()
        self._worker.wake()

    def get_next_run_directory(self) -> Path:
        """The first of `runs/1`, `runs/2`, ... in the project's directory that does not exist."""
        paths = (self.directory / "runs" / str(index) for index in count(1))
        return next(path for path in paths if not path.exists())

    def get_test_scores(self) -> TestScores | None:
        """The result of the last training, if the test set had labels then."""
        return self._store.manifest.test_scores

    def _build_live_model(self) -> LiveModel:
        entry = self._store.manifest.model

        def load_extractor() -> FeatureExtractor:
            source = open_stored_model(self._store, entry) if entry else self._recipe.encoder
            return FeatureExtractor(source, self._hardware)

        return LiveModel(self._store, self._images, load_extractor, entry.class_indices if entry else ())
