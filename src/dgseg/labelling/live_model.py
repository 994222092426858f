"""The model that follows the labels: refitting it, predicting with it, and choosing the next image."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice

import cv2
import numpy as np
import torch
from torch import Tensor

from dgseg.augment.geometry import resize_label
from dgseg.data.classes import IGNORE_INDEX, normalise_class_name
from dgseg.labelling.background import EmbeddingCache
from dgseg.labelling.caching import LruCache
from dgseg.labelling.features import FeatureExtractor, ImageFeatures, PixelSamples
from dgseg.labelling.image_source import ImageSource
from dgseg.labelling.quick_model import LabelSamples, QuickModel, sample_labels
from dgseg.labelling.records import CorruptImageError
from dgseg.labelling.selection import compute_descriptor, select_candidates
from dgseg.labelling.store import LabelStore
from dgseg.media.images import Pixels

_MAX_TRAINING_IMAGE_COUNT = 48
"""The quick model learns from the most recently edited images."""
_CANDIDATE_COUNT, _SHORTLIST_COUNT = 40, 5
_COVERAGE_IMAGE_COUNT = 3
"""Until so many images are labelled, coverage alone decides."""
_PROBE_SIDE = 32
_revisions = count(1)


@dataclass(frozen=True)
class _Probe:
    """What the choice of the next image needs of a candidate."""

    descriptor: np.ndarray
    samples: PixelSamples


class LiveModel:
    """`model_indices` has the project's index for each class of the trained model, if there is one."""

    def __init__(
        self,
        store: LabelStore,
        images: ImageSource,
        load_extractor: Callable[[], FeatureExtractor],
        model_indices: Sequence[int],
    ) -> None:
        self._store, self._images, self._model_indices = store, images, model_indices
        self.embeddings = EmbeddingCache(load_extractor, images, capacity=4)
        self._features = LruCache[ImageFeatures](3)
        self._probes = LruCache[_Probe](2 * (_CANDIDATE_COUNT + _MAX_TRAINING_IMAGE_COUNT))
        self._samples: dict[tuple[str, int], LabelSamples] = {}
        self._predictions = LruCache[Pixels](3)
        self._fit_lock = threading.Lock()
        self._fitted_key: object = None
        self._quick_model = QuickModel([], max(model_indices, default=0) + 1, model_indices, None)
        self._background_index: int | None = None
        self.revision = next(_revisions)

    @property
    def is_fitted(self) -> bool:
        return self._fitted_key is not None

    @property
    def needs_features(self) -> bool:
        return len(self._quick_model.class_indices) > 1

    def list_training_images(self) -> list[tuple[str, int]]:
        """The id and revision of each image that the quick model learns from, most recent first."""
        summaries = reversed(self._store.read_valid_summaries().items())
        readable = ((key, summary.revision) for key, summary in summaries if key not in self._images.errors)
        return list(islice(readable, _MAX_TRAINING_IMAGE_COUNT))

    def refit(self, wait: bool) -> None:
        """Without `wait`, images whose features are not ready are left out."""
        with self._fit_lock:
            samples = {}
            for key in sorted(self.list_training_images()):
                if key in self._samples:
                    samples[key] = self._samples[key]
                elif wait or self.embeddings.is_ready(key[0]):
                    with suppress(CorruptImageError):
                        features = self._get_features(key[0])
                        if labels := self._store.read_labels(key[0]):
                            samples[key] = sample_labels(features, labels)
            names = [normalise_class_name(name) for name in self._store.classes]
            background_index = names.index("background") if "background" in names else None
            if (fitted_key := (list(samples), len(names), background_index)) == self._fitted_key:
                return
            self._quick_model = QuickModel(
                list(samples.values()), max(len(names), 1), self._model_indices, background_index
            )
            self._samples, self._fitted_key, self._background_index = samples, fitted_key, background_index
            self.revision = next(_revisions)

    def predict(self, image_id: str) -> Pixels:
        """The H×W prediction. One class alone predicts nothing, unless it is the background."""
        size = self._images.get_size(image_id)
        if not self.needs_features:
            is_background = self._quick_model.class_indices == {self._background_index}
            return np.full(size, self._background_index if is_background else IGNORE_INDEX, np.uint8)
        return self._predictions.get_or_compute(
            (image_id, self.revision), lambda: self._predict(image_id, size)
        )

    def _predict(self, image_id: str, size: tuple[int, int]) -> Pixels:
        features = self._get_features(image_id)
        logits = self._quick_model.predict_grid(features, any(key[0] == image_id for key in self._samples))
        if (model_mask := features.decode_model_mask()) is None:
            return _upsample_to_mask(logits, size)
        # The model's detailed mask stays wherever the quick model agrees with it on the grid.
        lut = np.full(256, IGNORE_INDEX, np.uint8)
        lut[: len(self._model_indices)] = self._model_indices
        before = lut[features.compute_log_probabilities().numpy().argmax(1)].reshape(features.grid_size)
        after = logits.numpy().argmax(2).astype(np.uint8)
        is_changed = resize_label((before != after).view(np.uint8), size).view(bool)
        return np.where(is_changed, resize_label(after, size), cv2.LUT(model_mask, lut))

    def _get_features(self, image_id: str) -> ImageFeatures:
        return self._features.get_or_compute(image_id, lambda: ImageFeatures(self.embeddings.get(image_id)))

    def list_candidates(self, exclude: Collection[str] = ()) -> list[str]:
        """Unlabelled training images, spread evenly over the inputs. Labelling one admits another."""
        labelled, images = self._store.read_summaries(is_test=False), self._store.manifest.images
        ids = list(images)
        order = np.argsort(np.arange(len(ids)) * (5**0.5 - 1) / 2 % 1)
        skipped = labelled.keys() | self._images.errors.keys() | set(exclude)
        eligible = (ids[i] for i in order if ids[i] not in skipped and not images[ids[i]].is_test)
        return list(islice(eligible, _CANDIDATE_COUNT))

    def probe_next(self, image_ids: Sequence[str]) -> bool:
        """Compute the first missing probe, and return whether there was one."""
        missing = [image_id for image_id in image_ids if self._probes.get(image_id) is None]
        return bool(missing and self.embeddings.is_available and self._get_probe(missing[0]))

    def _get_probe(self, image_id: str) -> _Probe:
        def compute_probe() -> _Probe:
            features = ImageFeatures(self.embeddings.get(image_id))
            thumbnail = compute_descriptor(features.grid_image, np.zeros((1, 1), np.uint8), 0)
            axis = (torch.arange(_PROBE_SIDE) + 0.5) / _PROBE_SIDE
            descriptor = np.concatenate([thumbnail, features.tokens.mean((1, 2)).numpy()])
            return _Probe(descriptor, features.sample(torch.cartesian_prod(axis, axis)))

        return self._probes.get_or_compute(image_id, compute_probe)

    def rank_candidates(self, exclude: Collection[str], wait: bool) -> list[str]:
        """A shortlist that best covers the candidates, ordered by margin once some images are labelled.

        Without `wait`, only images that already have a probe are compared.
        """
        labelled_ids = [image_id for image_id, _ in self.list_training_images()]
        candidate_ids, probes = self.list_candidates(exclude), {}
        for image_id in candidate_ids + labelled_ids:
            if wait or self._probes.get(image_id):
                with suppress(CorruptImageError):
                    probes[image_id] = self._get_probe(image_id)
        ids = [image_id for image_id in candidate_ids if image_id in probes]
        if not ids:
            has_new_errors = any(image_id in self._images.errors for image_id in candidate_ids)
            return self.rank_candidates(exclude, wait) if has_new_errors else candidate_ids[:_SHORTLIST_COUNT]
        descriptors = np.stack([probe.descriptor for probe in probes.values()])
        uncertainties = np.zeros(len(ids), np.float32)
        if self.needs_features and len(labelled_ids) >= _COVERAGE_IMAGE_COUNT:
            uncertainties = self._compute_uncertainties([probes[image_id].samples for image_id in ids])
        shortlist = select_candidates(
            descriptors[: len(ids)], -uncertainties, descriptors[len(ids) :], _SHORTLIST_COUNT
        )
        return [ids[index] for index in sorted(shortlist, key=lambda index: -uncertainties[index])]

    def _compute_uncertainties(self, samples: Sequence[PixelSamples]) -> np.ndarray:
        """Each image's mean of `1 - margin`, weighted by the inverse root of the classes' frequencies."""
        quick_model = self._quick_model
        probabilities = torch.stack([quick_model.predict_samples(image).softmax(1) for image in samples])
        counts = torch.tensor(self._store.count_class_pixels()[: probabilities.shape[2]], dtype=torch.float32)
        rarities = (counts / counts.sum().clamp(min=1) + 1e-3).rsqrt()
        best, second = probabilities.topk(2).values.unbind(2)
        return ((1 - best + second) * (probabilities @ rarities)).mean(1).numpy()


def _upsample_to_mask(logits: Tensor, size: tuple[int, int]) -> Pixels:
    """From h×w×classes to H×W indices. Classes are upsampled one at a time, as bytes, to bound the memory."""
    mask = logits.numpy().argmax(2).astype(np.uint8)
    if mask.shape == size:
        return mask
    levels = (255 * logits.softmax(2)).byte().numpy()
    indices, mask, best = np.unique(mask).tolist(), np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    mask += np.uint8(indices[0])
    for index in indices:
        level = cv2.resize(
            np.ascontiguousarray(levels[..., index]), size[::-1], interpolation=cv2.INTER_LINEAR
        )
        np.copyto(mask, np.uint8(index), where=level > best)
        np.maximum(best, level, out=best)
    return mask
