"""A labelled dataset: its image and label file pairs, and how to read them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.label_map import LabelMap
from dgseg.data.palettes import PaletteUsage
from dgseg.errors import DgsegError, format_list
from dgseg.media.images import IMAGE_SUFFIXES, Pixels, read_exif_orientation, read_raster
from dgseg.media.raster import DecodedImage, apply_exif_orientation
from dgseg.media.value_range import ValueRange
from dgseg.messages import format_dataset_kind

NoteCallback = Callable[[str], object]
"""Receives a warning that does not invalidate the file being read."""


class FileProblem(TypedDict):
    file: str
    message: str


class FilePair(NamedTuple):
    """Paths are strings, since building `Path` objects for a large dataset is slower than listing it."""

    name: str
    image_file: str
    label_file: str
    condition: str = ""
    """The subset that is also scored separately, such as ACDC's fog."""

    @property
    def image_path(self) -> Path:
        return Path(self.image_file)

    @property
    def label_path(self) -> Path:
        return Path(self.label_file)


def ignore_nodata(label: Pixels, nodata: NDArray[np.bool_] | None) -> Pixels:
    """Return the H×W `label` with `IGNORE_INDEX` at the image's H×W `nodata` pixels."""
    return label if nodata is None else np.where(nodata, np.uint8(IGNORE_INDEX), label)


@dataclass(frozen=True)
class LabelReader:
    """Decodes one label format. Its repr is a cache key, so it must cover all that affects the result."""

    suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    label_map: LabelMap

    def read(self, pair: FilePair, note: NoteCallback) -> Pixels:
        """Return H×W indices into `label_map.classes`."""
        raise NotImplementedError

    def read_with_palette(self, pair: FilePair, note: NoteCallback) -> tuple[Pixels, PaletteUsage]:
        """Return the label, and the palette usage that must be consistent across the dataset."""
        return self.read(pair, note), PaletteUsage()


@dataclass(frozen=True)
class LabelledDataset:
    name: str
    """The DATA argument, verbatim."""
    root: Path
    kind: str
    split: str
    reader: LabelReader
    pairs: tuple[FilePair, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)
    """The reason for every intentionally skipped file."""
    problems: tuple[FileProblem, ...] = ()
    """The errors from pairing the files."""
    edition: str = ""
    """The dataset's release, if scores differ between its releases."""
    predicted_as: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The additional model classes that count as a correct prediction, per class."""
    labels_ignore_exif: bool = False
    """Whether labels match the unrotated pixel data, and thus need the image's EXIF rotation."""
    value_range: ValueRange | None = None
    """The value range of 16-bit images. None until it is configured or measured."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.reader.label_map.classes

    def format_summary(self) -> str:
        skipped = f"; skipped {format_list(self.skipped, 3)}" if self.skipped else ""
        return f"{len(self.pairs)} images ({format_dataset_kind(self.kind)}, split {self.split}){skipped}"

    def read(self, pair: FilePair) -> tuple[Pixels, Pixels]:
        """Return the H×W×3 image and its H×W indices into `classes`. Nodata pixels are ignored."""
        image, label = self.read_decoded(pair)
        return image.rgb, label

    def read_decoded(self, pair: FilePair) -> tuple[DecodedImage, Pixels]:
        """Like `read`, but the image keeps its nodata mask."""
        image = read_raster(pair.image_path).decode(self.value_range, pair.image_path)
        label = self.read_label(pair)
        self.validate_label_size(pair, image.rgb, label)
        return image, ignore_nodata(label, image.nodata)

    def read_label(self, pair: FilePair) -> Pixels:
        return self.read_label_with_palette(pair)[0]

    def read_label_with_palette(
        self, pair: FilePair, note: NoteCallback = lambda _: None
    ) -> tuple[Pixels, PaletteUsage]:
        label, palette = self.reader.read_with_palette(pair, note)
        is_mask = pair.label_file.lower().endswith(IMAGE_SUFFIXES)
        # If a mask has an EXIF orientation itself, decoding has already applied it.
        if self.labels_ignore_exif and not (is_mask and read_exif_orientation(pair.label_path) > 1):
            label = apply_exif_orientation(label, read_exif_orientation(pair.image_path))
        return label, palette

    def validate_label_size(self, pair: FilePair, image: Pixels, label: Pixels) -> None:
        if image.shape[:2] == label.shape:
            return
        hint = "Save both at the same size, or list the sample under 'skip' in a dataset.toml."
        if image.shape[1::-1] == label.shape and read_exif_orientation(pair.image_path) > 4:
            drawn_on = "upright" if self.labels_ignore_exif else "stored"
            displayed = "with" if self.labels_ignore_exif else "without"
            hint = (
                f"If the labelling tool displayed the image {displayed} its EXIF rotation, "
                f'set drawn_on = "{drawn_on}" in a dataset.toml.'
            )
            if pair.label_file.lower().endswith(".json") and not self.labels_ignore_exif:
                hint += (
                    " Label Studio displays it rotated: its COCO export needs no setting, but must keep "
                    'its "info": {"contributor": "Label Studio"}.'
                )
        raise DgsegError(
            f"{pair.label_path} is {label.shape[1]}×{label.shape[0]}, but its image {pair.image_path} is "
            f"{image.shape[1]}×{image.shape[0]} as displayed. {hint}"
        )
