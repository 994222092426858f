"""A teacher: a trained model that pseudo-labels full images once, into the user's cache directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dgseg import processes
from dgseg.data.cache import CacheLease, compute_cache_key, evict_entries, write_cache_file
from dgseg.data.classes import build_class_lut, validate_known_classes
from dgseg.data.rle import count_values
from dgseg.data.sampling import compute_class_centroids
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.errors import DgsegError
from dgseg.inference.predictor import Predictor
from dgseg.media.images import Pixels, encode_image, open_pillow_image
from dgseg.modelfile.pretrained import get_inherited_provenance
from dgseg.outputs.provenance import compute_weights_digest
from dgseg.progress import Progress

_CONFIDENCE_STEP = 8
"""Quantising the confidence to this step makes the files several times smaller."""


@dataclass(frozen=True)
class TeacherLabels:
    """A teacher's pseudo-labels for `images`."""

    images: UnlabelledSet
    files: list[Path]
    class_lut: Pixels
    """Maps the teacher's class indices to the student's."""
    centroids: list[NDArray[np.float32]]
    pixel_counts: NDArray[np.int64]
    """The number of pixels by student class."""
    lease: CacheLease

    def read(self, index: int) -> tuple[Pixels, Pixels]:
        """Return the H×W class indices, and their H×W confidence from 0 to 255."""
        return _read_cached_labels(self.files[index], self.class_lut)


class Teacher:
    def __init__(self, predictor: Predictor, name: str) -> None:
        self.predictor, self.name = predictor, name
        self.provenance = get_inherited_provenance(predictor.provenance, name)
        # Defaults are excluded, so that a new setting does not change a stored run's fingerprint.
        config_keys = {"architecture", "classes", "normalisation"}
        config = predictor.config.model_dump(include=config_keys, exclude_defaults=True)
        options = predictor.options.model_dump(exclude_defaults=True)
        self.fingerprint = compute_cache_key(compute_weights_digest(predictor), config, options)
        """A hash of everything that determines the masks, except the device and the precision."""

    def validate_classes(self, classes: Sequence[str]) -> None:
        """The teacher must know all `classes`, or it would assign their pixels to other classes."""
        validate_known_classes(classes, self.predictor.classes, "The source", f"the teacher {self.name}")

    def label_images(
        self, images: UnlabelledSet, classes: Sequence[str], progress: Progress
    ) -> TeacherLabels:
        """The cache key covers the teacher and the image's pixels, so a cached label is never stale.

        The ranks split the images. Then every rank labels those that are missing from its machine's cache.
        """
        lease = CacheLease()
        with processes.synchronize_errors():
            key = compute_cache_key(version("dgseg"), self.fingerprint, self.predictor.protocol)
            directory = lease.open_entry("labels", key)
        files = [directory / f"{digest.hex()[:32]}.png" for digest in images.digests]
        unique_indices = list({file: index for index, file in enumerate(files)}.values())
        for indices in (unique_indices[processes.get_rank() :: processes.get_world_size()], unique_indices):
            with processes.synchronize_errors():
                self._predict_and_cache(
                    images, {index: files[index] for index in indices if not files[index].exists()}, progress
                )
        lut = build_class_lut(self.predictor.classes, classes)
        centroids, pixel_counts = [], np.zeros(256, np.int64)
        with processes.synchronize_errors():
            evict_entries()
            for file in files:
                mask, _ = _read_cached_labels(file, lut)
                centroids.append(compute_class_centroids(mask))
                pixel_counts += count_values(mask)
            if not pixel_counts[: len(classes)].any():
                raise DgsegError(
                    f"The teacher {self.name} finds none of the sources' classes in {images.root}. Pass "
                    "another teacher, or other images."
                )
        return TeacherLabels(images, files, lut, centroids, pixel_counts[: len(classes)], lease)

    def _predict_and_cache(self, images: UnlabelledSet, files: dict[int, Path], progress: Progress) -> None:
        if not files:
            return
        with progress.task(f"Pseudo-labelling {images.root}", len(files)) as advance:
            for index, (mask, _, confidence) in self.predictor.stream(files, images.decode, confidence=True):
                assert confidence is not None
                maps = np.vstack([mask, confidence | (_CONFIDENCE_STEP - 1)])
                write_cache_file(files[index], encode_image(maps, "PNG", compress_level=1))
                advance("")


def _read_cached_labels(file: Path, lut: Pixels) -> tuple[Pixels, Pixels]:
    """The file is a 2H×W image: the mask, with the confidence below it."""
    try:
        with open_pillow_image(file) as image:
            mask, confidence = np.vsplit(np.asarray(image), 2)
    except DgsegError:
        raise DgsegError(
            f"The teacher's cached labels {file} are missing or damaged. Delete their directory."
        ) from None
    return lut[mask], confidence
