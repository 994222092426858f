"""The stream of training samples.

A sample is a pure function of the seed and its stream position. Batches therefore depend neither on the
number of processes and loader workers nor on where a run was resumed.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dgseg.augment.gaps import GapCloser
from dgseg.augment.geometry import resize_image
from dgseg.augment.pipeline import Augmentation, AugmentedCrop
from dgseg.augment.settings import Preset
from dgseg.data.classes import IGNORE_INDEX, build_class_lut
from dgseg.data.sampling import EpochSampler, RoundRobinSampler, compute_class_sampling_weights
from dgseg.errors import DgsegError
from dgseg.media.images import Pixels, read_image
from dgseg.methods.protocol import Method
from dgseg.models.settings import Normalisation
from dgseg.recipes.recipe import Recipe
from dgseg.threads import get_io_thread_count, map_with_prefetch
from dgseg.training.data import TrainingData
from dgseg.training.frame_loader import FrameLoader
from dgseg.training.memory_cache import MemoryCache
from dgseg.training.teacher import TeacherLabels
from dgseg.training.unlabelled_samples import UnlabelledSamples


class TrainingSamples:
    """Augmented crops from all sources, labelled with indices into `data.classes`."""

    def __init__(
        self,
        data: TrainingData,
        recipe: Recipe,
        preset: Preset,
        normalisation: Normalisation,
        methods: Sequence[Method],
        seed: int,
        teacher_labels: Sequence[TeacherLabels] = (),
    ) -> None:
        mean_colour = tuple(np.rint(np.multiply(normalisation.mean, 255)).astype(int))
        self.augmentation = Augmentation(recipe.augment, preset, mean_colour)
        self.sources = [source.training_stats for source in data.sources]
        self.class_luts = [build_class_lut(source.dataset.classes, data.classes) for source in self.sources]
        self.new_class_count = len(data.added_classes.new)
        self._unannotated_masks = [
            data.added_classes.build_unannotated_mask(source.dataset, data.classes)
            for source in self.sources
            if data.added_classes.all
        ]
        samplers = [
            EpochSampler(
                len(source.pair_stats),
                recipe.augment.class_uniform,
                [pair_stats.centroids for pair_stats in source.pair_stats],
                compute_class_sampling_weights(source.pixel_counts, recipe.augment.rarity),
            )
            for source in self.sources
        ]
        self.gap_closers = [
            GapCloser.from_source(source.gap_classes, source.stats.dataset.classes, source.stats.pixel_counts)
            for source in data.sources
        ]
        self.sampler = RoundRobinSampler(samplers, seed, recipe.batch_size if recipe.alternate_sources else 1)
        self.memory_cache = MemoryCache()
        self.frame_loader = FrameLoader(self.augmentation, data.frame_cache, self.memory_cache)
        self.has_teacher = bool(teacher_labels)
        sets = [labels.images for labels in teacher_labels] or data.unlabelled
        self.unlabelled = (
            UnlabelledSamples(sets, teacher_labels, self.augmentation, self.memory_cache, seed)
            if sets
            else None
        )
        self.views = {name: view for method in methods for name, view in method.views().items()}
        self.domain_mode, self.seed = recipe.domains, seed
        self.reference_count, self.reference_files = recipe.reference_count, data.reference_files
        self._reference_range = data.reference_range

    def preload(self, sample_count: int) -> None:
        """Fill the memory cache before workers are forked, if `sample_count` samples will reuse frames."""
        readers: list[Callable[[], object]] = [
            partial(self.frame_loader.read, source, index)
            for source in self.sources
            for index in range(len(source.pair_stats))
        ]
        if self.unlabelled:
            readers += self.unlabelled.list_readers()
        if len(readers) <= sample_count:
            results = map_with_prefetch(lambda read: read(), readers, get_io_thread_count())
            with suppress(DgsegError, OSError), closing(results):  # the step that needs the file reports it
                for _ in results:
                    if self.memory_cache.free_bytes <= 0:
                        break

    def compute_class_frequencies(self, class_count: int) -> NDArray[np.float64]:
        """Return the fraction of labelled pixels by class. The sources have equal weights, as in a batch."""
        frequencies = np.zeros(IGNORE_INDEX + 1)
        for source, lut in zip(self.sources, self.class_luts, strict=True):
            np.add.at(
                frequencies, lut[: len(source.pixel_counts)], source.pixel_counts / source.pixel_counts.sum()
            )
        return frequencies[:class_count] / len(self.sources)

    def sample_source_image(self, rng: np.random.Generator) -> Pixels:
        """Return a random frame of a random source, resized by the recipe's resize rule."""
        if self.unlabelled and not self.sources:
            image = self.unlabelled.sample_image(rng)
            return resize_image(image, self.augmentation.settings.resize.compute_size(*image.shape[:2]))
        stats = self.sources[int(rng.integers(len(self.sources)))]
        index = int(rng.integers(len(stats.pair_stats)))
        size = self.augmentation.settings.resize.compute_size(*stats.pair_stats[index].size)
        return resize_image(self.frame_loader.read(stats, index)[0], size)

    def _sample_reference_crop(self, rng: np.random.Generator) -> Pixels:
        files = self.reference_files
        image = (
            read_image(files[int(rng.integers(len(files)))], self._reference_range)
            if files
            else self.sample_source_image(rng)
        )
        return self.augmentation.make_reference_crop(image, rng)

    def get_image_path(self, position: int) -> Path:
        if self.unlabelled and not self.sources:
            return self.unlabelled.get_image_path(position)
        source, index, _ = self.sampler[position]
        return self.sources[source].dataset.pairs[index].image_path

    def __getitem__(self, position: int) -> dict[str, Any]:
        rng = np.random.default_rng([self.seed, position])
        unlabelled = self.unlabelled[position] if self.unlabelled else []
        if self.sources:
            source, crop = self._load_labelled_crop(position, rng)
        else:  # an adaptation to unlabelled images only
            weak, _, valid, *_ = unlabelled
            source, crop = 0, AugmentedCrop(weak, np.full_like(valid, IGNORE_INDEX, np.uint8), 0)
        sample = {
            "image": crop.image,
            "label": crop.label,
            "domain": {"sources": source, "effects": crop.effect, "single": 0}[self.domain_mode],
            "views": {name: np.array(view(crop.image, rng)) for name, view in self.views.items()},
            "references": [self._sample_reference_crop(rng) for _ in range(self.reference_count)],
            "unlabelled": unlabelled,
        }
        if self._unannotated_masks:
            sample["unannotated_classes"] = self._unannotated_masks[source]
        return sample

    def _load_labelled_crop(self, position: int, rng: np.random.Generator) -> tuple[int, AugmentedCrop]:
        source, index, anchor = self.sampler[position]
        stats = self.sources[source]
        frame, size = self.frame_loader.read(stats, index), stats.pair_stats[index].size
        crop = self.augmentation(*frame, rng, anchor, size, self.gap_closers[source])
        return source, crop._replace(label=np.asarray(cv2.LUT(crop.label, self.class_luts[source])))
