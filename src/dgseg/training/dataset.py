"""A torch `Dataset` for custom training loops."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dgseg.data.classes import IGNORE_INDEX, build_class_lut, validate_known_classes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.data.unlabelled import UnlabelledSet
from dgseg.errors import DgsegError
from dgseg.evaluation.scoring import warn_dataset_notes
from dgseg.files import PathLike, expand_path
from dgseg.media.value_range import parse_value_range
from dgseg.progress import DEFAULT_PROGRESS, Progress


class SegDataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a 3×H×W float RGB image in [0, 1] and its H×W int64 label, in which 255 is ignored.

    Args:
        data: `[KIND=]PATH[@SPLIT]`, in any layout that dgseg reads. The split defaults to `train`.
        classes: the names that the labels index, such as `model.classes`. By default, the dataset's.
        labelled: if false, `data` is a video or a directory of images and videos, and all labels are 255.
        bit_depth: the bit depth of 16-bit images, if their values fit it. By default the range is measured.
        value_range: instead of `bit_depth`, a model's range: `model.config.value_range`.
        transform: maps an image and its label to a new pair, such as fixed-size crops.
        progress: reports the validation of the files, whose result is cached.
    """

    def __init__(
        self,
        data: PathLike,
        *,
        classes: Sequence[str] | None = None,
        labelled: bool = True,
        bit_depth: int | None = None,
        value_range: tuple[int, int] | None = None,
        transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
        progress: Progress = DEFAULT_PROGRESS,
    ) -> None:
        self.transform = transform
        self.classes = tuple(classes or ())
        self._data: LabelledDataset | UnlabelledSet
        trained_range = parse_value_range(bit_depth, value_range)
        if not labelled:
            self._data = UnlabelledSet.open([expand_path(data)], trained_range, progress)
            return
        self._labelled_dataset = open_dataset(data, "train")
        stats = compute_dataset_stats(self._labelled_dataset, progress, trained_range)
        warn_dataset_notes(stats, progress)
        self._data = dataset = stats.dataset
        self.classes = self.classes or dataset.classes
        validate_known_classes(dataset.classes, self.classes, dataset.name, "the list 'classes'")
        self._lut = build_class_lut(dataset.classes, self.classes)

    @property
    def dataset(self) -> LabelledDataset:
        """The underlying dataset. dgseg's functions decode its files directly, and match classes by name."""
        if isinstance(self._data, UnlabelledSet):
            raise DgsegError(f"{self._data.root} was opened with labelled=False. Pass a labelled dataset.")
        if self.transform:
            raise DgsegError(
                f"dgseg reads {self._data.name} directly, and would skip its 'transform'. Pass a SegDataset "
                "without one; a recipe's 'augment' sets the augmentation."
            )
        return self._labelled_dataset

    @property
    def directory(self) -> Path:
        """The path of a dataset that was opened with `labelled=False`."""
        if not isinstance(self._data, UnlabelledSet):
            raise DgsegError(
                f"{self._data.name} has labels. Pass its image directory, or use labelled=False."
            )
        return self._data.root

    def __len__(self) -> int:
        return len(self._data.files if isinstance(self._data, UnlabelledSet) else self._data.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if isinstance(self._data, UnlabelledSet):
            image = self._data.read(index)
            label = np.full(image.shape[:2], IGNORE_INDEX, np.uint8)
        else:
            image, label = self._data.read(self._data.pairs[index])
            label = self._lut[label]
        pair = torch.tensor(image).permute(2, 0, 1) / 255, torch.from_numpy(label).long()
        return self.transform(*pair) if self.transform else pair
