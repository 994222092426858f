"""The part of a labelling project that needs no network: classes, images, edits and drawing tools."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dgseg.data.classes import IGNORE_INDEX, Colour, normalise_class_name
from dgseg.errors import DgsegError, escape_non_utf8
from dgseg.labelling import strokes
from dgseg.labelling.editing import LabelEditor
from dgseg.labelling.image_source import ImageSource
from dgseg.labelling.label_file import LabelSummary
from dgseg.labelling.manifest import ImageEntry
from dgseg.labelling.records import (
    BoolMask,
    ImageInfo,
    ImageLabels,
    ImageState,
    Point,
)
from dgseg.labelling.store import (
    LabelStore,
)
from dgseg.media.images import Pixels


class ManualSession:
    def __init__(self, directory: Path) -> None:
        self._store = LabelStore(directory)
        self._images = ImageSource(self._store)
        self._editor = LabelEditor(self._store, self._images)

    # Classes

    @property
    def classes(self) -> tuple[str, ...]:
        return self._store.classes

    @property
    def colours(self) -> tuple[Colour, ...]:
        return self._store.colours

    def add_class(self, name: str, colour: Colour | None = None) -> int:
        """Append a class, and return its index."""
        with self._store.lock():
            colours = [*self.colours, *([] if colour is None else [_validate_colour(colour)])]
            self._store.write_classes([*self.classes, name], colours)
            return len(self.classes) - 1

    def rename_class(self, name: str, new_name: str) -> None:
        with self._store.lock():
            classes = list(self.classes)
            classes[self._store.get_class_index(name)] = new_name
            self._store.write_classes(classes, self.colours)

    def set_class_colour(self, name: str, colour: Colour) -> None:
        with self._store.edit_manifest() as manifest:
            manifest.colours = list(self.colours)
            manifest.colours[self._store.get_class_index(name)] = _validate_colour(colour)

    def _include_requested_classes(self, classes: Sequence[str], is_complete: bool) -> None:
        """A name is added only once, so that repeating the command does not undo a renaming."""
        with self._store.lock():
            requested = self._store.manifest.requested_classes
            if new := [name for name in classes if name not in requested]:
                is_alone = is_complete and not self.classes and len(new) == 1
                needs_background = is_alone and normalise_class_name(new[0]) != "background"
                self._store.include_classes(["background", *new] if needs_background else new)
                with self._store.edit_manifest() as manifest:
                    manifest.requested_classes = [*requested, *new]

    # Images

    @property
    def image_ids(self) -> tuple[str, ...]:
        return tuple(self._store.manifest.images)

    def list_images(self) -> list[ImageInfo]:
        summaries = self._store.read_summaries(is_test=False) | self._store.read_summaries(is_test=True)
        entries = self._store.manifest.images.items()
        return [self._build_image_info(key, entry, summaries.get(key)) for key, entry in entries]

    def get_image_info(self, image_id: str) -> ImageInfo:
        entry = self._store.get_entry(image_id)
        return self._build_image_info(image_id, entry, self._store.read_summary(image_id))

    def _build_image_info(
        self, image_id: str, entry: ImageEntry, summary: LabelSummary | DgsegError | None
    ) -> ImageInfo:
        name = escape_non_utf8(entry.name) + ("" if entry.frame_index is None else f"#{entry.frame_index:06}")
        error = str(summary) if isinstance(summary, DgsegError) else self._images.errors.get(image_id)
        if error or not isinstance(summary, LabelSummary):
            state: ImageState = "corrupt" if error else "unlabelled"
            return ImageInfo(image_id, name, state, entry.is_test, 0, 0.0, None, error)
        state = "partial" if summary.undecided_count else "complete"
        fraction = sum(summary.pixel_counts) / (sum(summary.pixel_counts) + summary.undecided_count)
        return ImageInfo(
            image_id, name, state, entry.is_test, summary.revision, fraction, summary.accuracy, None
        )

    def get_image_path(self, image_id: str) -> Path:
        """The input file. For a frame, that is the video."""
        return Path(self._store.get_entry(image_id).path)

    def read_image(self, image_id: str) -> Pixels:
        """The read-only H×W×3 RGB image, in 8 bits and with its EXIF orientation applied."""
        return self._images.read(image_id)

    def read_thumbnail(self, image_id: str, max_side: int = 160) -> Pixels:
        return self._images.read_thumbnail(image_id, max_side)

    def set_test_image(self, image_id: str, is_test: bool = True) -> None:
        """Move an image to the test set, on which nothing trains, or back."""
        self._store.set_test_image(image_id, bool(is_test))

    # Labels

    def read_labels(self, image_id: str) -> ImageLabels:
        return self._editor.read_labels(image_id)

    def erase_labels(self, image_id: str, region: BoolMask, *, revision: int | None = None) -> int:
        """Make the H×W boolean `region` undecided."""
        return self._editor.paint(image_id, region, IGNORE_INDEX, revision, None)

    def undo(self, image_id: str, *, revision: int | None = None) -> int:
        return self._editor.restore(image_id, revision, is_undo=True)

    def redo(self, image_id: str, *, revision: int | None = None) -> int:
        return self._editor.restore(image_id, revision, is_undo=False)

    def get_history_depth(self, image_id: str) -> tuple[int, int]:
        """The numbers of edits that `undo` and `redo` can apply."""
        return self._editor.get_history_depth(image_id)

    def get_accuracy_history(self) -> list[tuple[str, float]]:
        """The id and `ImageInfo.accuracy` of the complete images, in the order of their last edits."""
        infos = sorted(self.list_images(), key=lambda info: info.revision)
        return [(info.id, info.accuracy) for info in infos if info.accuracy is not None]

    # Drawing tools

    def trace_stroke(self, image_id: str, start: Point, end: Point, width: float | None = None) -> BoolMask:
        """The H×W mask of the dark or bright line from `start` to `end`. By default `width` is measured."""
        return strokes.trace_stroke(self._images.read(image_id), start, end, width)

    def draw_stroke(self, image_id: str, points: Sequence[Point], width: float) -> BoolMask:
        """The H×W mask of a round brush of diameter `width` along `points`."""
        return strokes.draw_stroke(self._images.get_size(image_id), points, width)

    def draw_polygon(self, image_id: str, vertices: Sequence[Point]) -> BoolMask:
        return strokes.draw_polygon(self._images.get_size(image_id), vertices)


def _validate_colour(colour: Colour) -> Colour:
    with suppress(TypeError, ValueError):
        red, green, blue = bytes(list(colour))
        return red, green, blue
    raise DgsegError(f"'colour' must be three integers from 0 to 255, got {colour!r}.")
