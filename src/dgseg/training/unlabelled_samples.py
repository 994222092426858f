"""The stream of crops from unlabelled images."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dgseg.augment.pipeline import Augmentation
from dgseg.data.sampling import EpochSampler, RoundRobinSampler, compute_class_sampling_weights
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.media.images import Pixels
from dgseg.training.memory_cache import MemoryCache
from dgseg.training.teacher import TeacherLabels


class UnlabelledSamples:
    """Samples `sets` in round-robin order. Its separate seed leaves the labelled samples unchanged.

    With `teacher_labels` for every set, crops are placed on rare classes like those of a source.
    """

    def __init__(
        self,
        sets: Sequence[UnlabelledSet],
        teacher_labels: Sequence[TeacherLabels],
        augmentation: Augmentation,
        memory_cache: MemoryCache,
        seed: int,
    ) -> None:
        self.sets, self.teacher_labels, self.augmentation = sets, teacher_labels, augmentation
        self._memory_cache = memory_cache
        settings = augmentation.settings
        samplers = [
            EpochSampler(
                len(labels.files),
                settings.class_uniform,
                labels.centroids,
                compute_class_sampling_weights(labels.pixel_counts, settings.rarity),
            )
            for labels in teacher_labels
        ]
        self.sampler = RoundRobinSampler(
            samplers or [EpochSampler(len(images.files)) for images in sets], seed + 1
        )

    def __getitem__(self, position: int) -> list[np.ndarray]:
        """Return the weak view, the strong view and the valid mask, then any teacher labels and confidence.

        The mask is false on padding and on nodata.
        """
        set_index, index, anchor = self.sampler[position]
        rng = np.random.default_rng([self.sampler.seed, position, 0, 4])
        image, nodata, *teacher_maps = self._read(set_index, index)
        maps = [*teacher_maps, nodata] if nodata.size else teacher_maps
        weak, strong, valid, *crops = self.augmentation.make_weak_and_strong_views(image, rng, maps, anchor)
        if nodata.size:
            valid = valid & (crops.pop() == 0)
        return [weak, strong, valid, *crops]

    def list_readers(self) -> list[Callable[[], object]]:
        """Return one function per image, which loads it into the memory cache."""
        return [
            partial(self._read, set_index, index)
            for set_index, images in enumerate(self.sets)
            for index in range(len(images.files))
        ]

    def _read(self, set_index: int, index: int) -> tuple[Pixels, ...]:
        """Return an H×W×3 image, its H×W nodata mask (empty without nodata), and any H×W teacher maps."""

        def decode() -> tuple[Pixels, ...]:
            teacher_maps = self.teacher_labels[set_index].read(index) if self.teacher_labels else ()
            image = self.sets[set_index].decode(index)
            nodata = np.empty(0, np.uint8) if image.nodata is None else image.nodata.astype(np.uint8)
            return image.rgb, nodata, *teacher_maps

        return self._memory_cache.get((set_index, index), decode)

    def get_image_path(self, position: int) -> Path:
        set_index, index, _ = self.sampler[position]
        return self.sets[set_index].files[index]

    def sample_image(self, rng: np.random.Generator) -> Pixels:
        images = self.sets[int(rng.integers(len(self.sets)))]
        return images.read(int(rng.integers(len(images.files))))
