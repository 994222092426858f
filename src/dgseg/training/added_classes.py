"""Classes that an adaptation adds to its initial model, and the sources whose labels lack them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX, build_class_lut, normalise_class_name
from dgseg.data.dataset import LabelledDataset
from dgseg.data.stats import DatasetStats
from dgseg.errors import DgsegError, format_list, suggest_choice
from dgseg.modelfile.config import ModelConfig
from dgseg.progress import Progress


class AddedClasses:
    """`initial` is the configuration of the adapted model, or None outside an adaptation."""

    def __init__(self, initial: ModelConfig | None, sources: Sequence[LabelledDataset]) -> None:
        self._initial_classes = initial.classes if initial else ()
        self.new = _find_new_classes(initial.classes, sources) if initial else ()
        """The classes that this adaptation appends to the model's."""
        trainings = initial.provenance.trainings if initial else []
        self.all: tuple[str, ...] = (*(trainings[0].added_classes if trainings else ()), *self.new)
        """The classes that earlier adaptations added, followed by `new`."""

    def check_sources(self, sources: Sequence[DatasetStats], progress: Progress) -> None:
        """Check that each new class has labelled pixels, and report which sources lack an added class."""
        for name in self.all:
            pixel_counts = {source.dataset.name: _count_pixels(source, name) for source in sources}
            listed_in = [source for source, count in pixel_counts.items() if count is not None]
            if name in self.new:
                if not any(pixel_counts.values()):
                    raise DgsegError(
                        f"{format_list(listed_in)} lists the class '{name}', which the model lacks, but no "
                        "pixel is labelled with it. Label some, or map it under [rename] in a dataset.toml. "
                        f"{suggest_choice(name, self._initial_classes)}"
                    )
                progress.note(f"Adding the class '{name}' of {format_list(listed_in)} to the model.")
            if unlisted_in := [source for source in pixel_counts if source not in listed_in]:
                progress.note(
                    f"The class '{name}' is not listed in {format_list(unlisted_in)}, whose pixels therefore "
                    "count neither for nor against it. If it never occurs there, add it to the class list."
                )

    def build_unannotated_mask(self, source: LabelledDataset, classes: Sequence[str]) -> NDArray[np.bool_]:
        """Return a mask over `classes` that is true for the added classes that `source` does not list."""
        unlisted = set(map(normalise_class_name, self.all)) - set(map(normalise_class_name, source.classes))
        return np.array([normalise_class_name(name) in unlisted for name in classes])


def _find_new_classes(model_classes: Sequence[str], sources: Sequence[LabelledDataset]) -> tuple[str, ...]:
    """Labelling tools call unannotated pixels "background", so that is never added, nor is a merged class."""
    excluded = {"background", *map(normalise_class_name, model_classes)}
    excluded |= {normalise_class_name(name) for source in sources for name in source.predicted_as}
    names: dict[str, str] = {}
    for source in sources:
        for name in source.classes:
            if (key := normalise_class_name(name)) not in excluded:
                names.setdefault(key, name)
    if len(model_classes) + len(names) > IGNORE_INDEX:
        raise DgsegError(
            f"The sources add {len(names)} classes to the model's {len(model_classes)}, and the limit is "
            f"{IGNORE_INDEX}. Merge some under [rename] in a dataset.toml."
        )
    return tuple(names.values())


def _count_pixels(source: DatasetStats, name: str) -> int | None:
    """Return None if `source` does not list the class `name`."""
    index = build_class_lut([name], source.dataset.classes)[0]
    return None if index == IGNORE_INDEX else int(source.pixel_counts[index])
