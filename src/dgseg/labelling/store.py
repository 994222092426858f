"""A labelling project's directory, which is a valid dataset between any two file operations.

An image is copied before its label is written and removed after it, and the dataset skips an image without a
label. Every change takes the directory's lock, reads the stored state, and ends with one rename.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from dgseg.data.classes import (
    IGNORE_INDEX,
    LABELME_IGNORE,
    Colour,
    extend_colours,
    normalise_class_name,
    read_class_names,
    validate_unique_classes,
)
from dgseg.errors import DgsegError, suggest_choice
from dgseg.files import read_text, read_toml, write_atomically, write_bytes, write_text
from dgseg.labelling.label_file import LabelFile, LabelSummary, read_label_file, read_label_summary
from dgseg.labelling.manifest import FORMAT_VERSION, MANIFEST_FILENAME, ImageEntry, Manifest, read_manifest
from dgseg.labelling.records import CorruptImageError, SaveError, UnknownImageError
from dgseg.media.images import Pixels, encode_image, is_hidden
from dgseg.media.value_range import ValueRange, parse_value_range
from dgseg.messages import format_alternatives

_DATASET_TOML = 'ignore = 255\nunlabelled = "skip"\n'
_TEST_DATASET_TOML = f'root = ".."\nimages = "test/images"\nlabels = "test/labels"\n{_DATASET_TOML}'
_MAX_CLASS_NAME_LENGTH = 100

_Signature = tuple[int, int, int]


class LabelStore:
    """Thread-safe, and safe beside other processes that open the same `root`, which may be new."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._thread_lock = threading.RLock()
        self._file_lock = FileLock(root / ".lock", thread_local=False)
        self._manifest: tuple[_Signature, Manifest] | None = None
        self._summaries: dict[str, tuple[_Signature, LabelSummary | DgsegError]] = {}
        self._last_read: tuple[_Signature, LabelFile] | None = None
        if is_label_project(root):
            self.manifest  # noqa: B018  (a newer format is rejected before anything is written)
        with self.lock():
            self._initialise()
            self._recover()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers, and translate a failed write. It is re-entrant."""
        try:
            with self._thread_lock, self._file_lock:
                yield
        except OSError as error:
            raise SaveError(
                f"The change was not saved in {self.root}: {error.strerror or error}. Free some disk space "
                "or check the permissions, and repeat it."
            ) from None

    def _initialise(self) -> None:
        """The manifest comes first, so that an interrupted creation is completed by the next call."""
        if not is_label_project(self.root):
            write_bytes(self.root / MANIFEST_FILENAME, Manifest(version=FORMAT_VERSION).encode())
        for is_test, settings in ((False, _DATASET_TOML), (True, _TEST_DATASET_TOML)):
            directory = self.get_split_directory(is_test)
            for name in ("images", "labels"):
                (directory / name).mkdir(parents=True, exist_ok=True)
            if not (directory / "dataset.toml").exists():
                write_text(directory / "dataset.toml", settings)
        (self.root / "classes.txt").open("a").close()

    def _recover(self) -> None:
        """Delete a killed process's temporary files, and complete its move to or from the test set."""
        for pattern in ("", "images/", "labels/", "prelabels/", "test/", "test/images/", "test/labels/"):
            for path in self.root.glob(f"{pattern}.*.partial"):
                shutil.rmtree(path, ignore_errors=True)
        images = self.manifest.images
        for is_test in (False, True):
            for path in list((self.get_split_directory(is_test) / "images").iterdir()):
                if path.stem in images and images[path.stem].is_test != is_test:
                    self._move_pair(path.stem, not is_test)

    @property
    def manifest(self) -> Manifest:
        """The stored manifest. Change it only through `edit_manifest`."""
        path = self.root / MANIFEST_FILENAME
        signature, cached = _get_signature(path.stat()), self._manifest
        if cached is None or cached[0] != signature:
            self._manifest = cached = signature, read_manifest(path)
        return cached[1]

    @contextmanager
    def edit_manifest(self) -> Iterator[Manifest]:
        """Yield a copy whose fields the block may replace. `images` may also be changed in place."""
        with self.lock():
            manifest = self.manifest.model_copy(update={"images": dict(self.manifest.images)})
            yield manifest
            if manifest != self.manifest:
                write_bytes(path := self.root / MANIFEST_FILENAME, manifest.encode())
                self._manifest = _get_signature(path.stat()), manifest

    @property
    def classes(self) -> tuple[str, ...]:
        return read_class_names(self.root / "classes.txt", min_count=0)

    @property
    def colours(self) -> tuple[Colour, ...]:
        return extend_colours(self.manifest.colours, self.classes)

    def get_class_index(self, name: str) -> int:
        classes = self.classes
        keys = [normalise_class_name(existing) for existing in classes]
        if not isinstance(name, str) or normalise_class_name(name) not in keys:
            hint = suggest_choice(str(name), classes) if classes else "Add it first."
            raise DgsegError(f"The project has no class {name!r}. {hint}")
        return keys.index(normalise_class_name(name))

    def write_classes(self, classes: Sequence[str], colours: Sequence[Colour]) -> None:
        validate_class_names(classes)
        with self.lock():
            with self.edit_manifest() as manifest:
                manifest.colours = list(extend_colours(colours, classes))
            write_text(self.root / "classes.txt", "".join(f"{name}\n" for name in classes))

    def include_classes(self, names: Sequence[str], colours: Sequence[Colour] = ()) -> list[int]:
        """Append those of `names` that are missing, and return the index of each."""
        with self.lock():
            classes, all_colours = list(self.classes), list(self.colours)
            keys = set(map(normalise_class_name, classes))
            if missing := [i for i, name in enumerate(names) if normalise_class_name(name) not in keys]:
                all_colours += [colours[index] for index in missing] if colours else []
                self.write_classes(classes + [names[index] for index in missing], all_colours)
            return [self.get_class_index(name) for name in names]

    def read_value_range(self, is_test: bool = False) -> ValueRange | None:
        """The range of 16-bit images, if the split's dataset.toml sets one."""
        settings = read_toml(self.get_split_directory(is_test) / "dataset.toml")
        return parse_value_range(settings.get("bit_depth"), settings.get("value_range"))

    def include_value_range(self, value_range: ValueRange, origin: str) -> None:
        """Set the range of the dataset named `origin` in both splits, unless they have another one."""
        with self.lock():
            for is_test in (False, True):
                path = self.get_split_directory(is_test) / "dataset.toml"
                if not (stored_range := self.read_value_range(is_test)):
                    write_text(path, f"value_range = {list(value_range)}\n{read_text(path)}")
                elif stored_range != value_range:
                    raise DgsegError(
                        f"The 16-bit images of {origin} use {value_range}, but {path} sets {stored_range}. "
                        "A project has one range, so label this dataset in another directory."
                    )

    def get_entry(self, image_id: str) -> ImageEntry:
        if not isinstance(image_id, str) or (entry := self.manifest.images.get(image_id)) is None:
            raise UnknownImageError(f"The project has no image with the id {image_id!r}.")
        return entry

    def get_split_directory(self, is_test: bool) -> Path:
        return self.root / "test" if is_test else self.root

    def get_label_path(self, image_id: str, is_test: bool | None = None) -> Path:
        is_test = self.get_entry(image_id).is_test if is_test is None else is_test
        return self.get_split_directory(is_test) / "labels" / f"{image_id}.png"

    def get_copy_path(self, image_id: str, is_test: bool | None = None) -> Path:
        """The project's copy of the image, which exists while the image has labels."""
        entry = self.get_entry(image_id)
        suffix = Path(entry.path).suffix.lower() if entry.frame_index is None else ".png"
        directory = self.get_split_directory(entry.is_test if is_test is None else is_test)
        return directory / "images" / f"{image_id}{suffix}"

    def get_prelabel_path(self, image_id: str) -> Path:
        """An imported prediction that nobody has reviewed."""
        return self.root / "prelabels" / f"{image_id}.png"

    def read_labels(self, image_id: str) -> LabelFile | None:
        """The arrays are read-only."""
        with self.lock():
            path = self.get_label_path(image_id)
            if not path.exists():
                return None
            if self._last_read and self._last_read[0] == _get_signature(path.stat()):
                return self._last_read[1]
            try:
                labels = read_label_file(path)
            except DgsegError as error:
                raise CorruptImageError(error) from None
            index = int(labels.mask.max(initial=0, where=labels.mask != IGNORE_INDEX))
            if index >= len(self.classes):
                raise CorruptImageError(
                    f"{path} has the class index {index}, but classes.txt lists {len(self.classes)} classes. "
                    "Add the missing classes, or correct the file."
                )
            return self._remember_labels(path, labels)

    def _remember_labels(self, path: Path, labels: LabelFile) -> LabelFile:
        labels.mask.flags.writeable = labels.is_accepted.flags.writeable = False
        self._last_read = _get_signature(path.stat()), labels
        return labels

    def write_labels(self, image_id: str, labels: LabelFile, read_image: Callable[[], Pixels]) -> int:
        """Store `labels`, and return a revision above `labels.revision`, or 0 if no pixel is labelled."""
        with self.lock():
            entry = self.get_entry(image_id)
            label_path, copy_path = self.get_label_path(image_id), self.get_copy_path(image_id)
            if labels.mask.min() == IGNORE_INDEX:
                label_path.unlink(missing_ok=True)
                if entry.is_input_unmodified():  # otherwise the copy may be the only one
                    copy_path.unlink(missing_ok=True)
                return 0
            if not copy_path.exists():
                with write_atomically(copy_path) as temporary_path:
                    if entry.frame_index is None:
                        shutil.copyfile(entry.path, temporary_path)
                    else:
                        temporary_path.write_bytes(encode_image(read_image(), "PNG", compress_level=1))
            # A time in milliseconds also orders the edits of different images, and is not reused.
            labels = replace(labels, revision=max(labels.revision + 1, time.time_ns() // 10**6))
            write_bytes(label_path, labels.encode())
            return self._remember_labels(label_path, labels).revision

    def set_test_image(self, image_id: str, is_test: bool) -> None:
        with self.lock():
            entry = self.get_entry(image_id)
            if entry.is_test == is_test:
                return
            self._link_copy(image_id, is_test)  # the only step that may need much space comes first
            with self.edit_manifest() as manifest:
                manifest.images[image_id] = entry.model_copy(update={"is_test": is_test})
            self._move_pair(image_id, is_test)

    def _link_copy(self, image_id: str, to_test: bool) -> None:
        source, destination = self.get_copy_path(image_id, not to_test), self.get_copy_path(image_id, to_test)
        if source.exists() and not destination.exists():
            with write_atomically(destination) as temporary_path:
                link_or_copy(source, temporary_path)

    def _move_pair(self, image_id: str, to_test: bool) -> None:
        self._link_copy(image_id, to_test)
        with suppress(FileNotFoundError):
            self.get_label_path(image_id, not to_test).replace(self.get_label_path(image_id, to_test))
        self.get_copy_path(image_id, not to_test).unlink(missing_ok=True)

    def read_summaries(self, is_test: bool) -> dict[str, LabelSummary | DgsegError]:
        """For each labelled image of the training or test set, its summary or why it is unreadable."""
        images, summaries = self.manifest.images, {}
        with os.scandir(self.get_split_directory(is_test) / "labels") as files:
            for file in files:
                image_id = file.name.removesuffix(".png")
                is_member = image_id in images and images[image_id].is_test == is_test
                if is_member and (summary := self.read_summary(image_id, file.path)):
                    summaries[image_id] = summary
        return summaries

    def read_summary(self, image_id: str, path: str = "") -> LabelSummary | DgsegError | None:
        path = path or str(self.get_label_path(image_id))
        try:
            signature = _get_signature(os.stat(path))  # noqa: PTH116  (a Path costs more than the call)
        except FileNotFoundError:
            return None
        if image_id not in self._summaries or self._summaries[image_id][0] != signature:
            try:
                self._summaries[image_id] = signature, read_label_summary(Path(path))
            except DgsegError as error:
                self._summaries[image_id] = signature, error.with_traceback(None)
        return self._summaries[image_id][1]

    def read_valid_summaries(self, is_test: bool = False) -> dict[str, LabelSummary]:
        """The readable summaries, from the least to the most recently edited."""
        valid = {key: s for key, s in self.read_summaries(is_test).items() if isinstance(s, LabelSummary)}
        return dict(sorted(valid.items(), key=lambda item: (item[1].revision, item[0])))

    def count_class_pixels(self) -> list[int]:
        """For each class, its pixels in the training labels."""
        totals = [0] * IGNORE_INDEX
        for summary in self.read_valid_summaries().values():
            for index, count in enumerate(summary.pixel_counts):
                totals[index] += count
        return totals[: len(self.classes)]


def is_label_project(root: Path) -> bool:
    return (root / MANIFEST_FILENAME).is_file()


def validate_project_directory(root: Path) -> None:
    if not is_label_project(root) and root.exists() and not _is_empty_directory(root):
        raise DgsegError(
            f"{root} is neither empty nor a labelling project. Choose another ",
            format_alternatives("'directory'", "--out"),
            ". To correct a dataset, pass it as the input.",
        )


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # FAT and some network file systems have no hard links
        shutil.copyfile(source, destination)


def validate_class_names(classes: Sequence[str]) -> None:
    """Require names that classes.txt gives back unchanged."""
    for name in classes:
        is_text = isinstance(name, str) and name.isprintable() and name == name.strip()
        is_valid = is_text and 0 < len(name) <= _MAX_CLASS_NAME_LENGTH and name != LABELME_IGNORE
        if not is_valid or "#" in name.split() or (name[0] == "#" and not name[1].isdigit()):
            raise DgsegError(
                f"The class name {name!r} is invalid. Use 1 to {_MAX_CLASS_NAME_LENGTH} printable "
                "characters, without spaces at the ends, and without a '#' that starts a comment."
            )
    validate_unique_classes(classes, "The project")
    if len(classes) > IGNORE_INDEX:
        raise DgsegError(f"The project would have {len(classes)} classes, and the limit is {IGNORE_INDEX}.")


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and all(is_hidden(child.name) for child in path.iterdir())


def _get_signature(status: os.stat_result) -> _Signature:
    return status.st_ino, status.st_mtime_ns, status.st_size
