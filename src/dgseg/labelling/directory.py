"""The output directory of `pick`. A round only adds frames, and never changes an existing label."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w
from filelock import FileLock, Timeout

from dgseg.data.classes import normalise_name, validate_known_classes
from dgseg.data.digests import hash_pixels
from dgseg.data.discovery.loading import list_dataset
from dgseg.data.prelabels import PICKED_FILENAME, compute_prelabel_id, is_pick_directory, read_prelabel_ids
from dgseg.data.rle import count_values
from dgseg.errors import DgsegError, suggest_choice
from dgseg.files import read_toml, write_bytes, write_text
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.labelling.formats import PRELABEL_WRITERS, README_TEMPLATE, PrelabelWriter
from dgseg.labelling.settings import LabelFormat
from dgseg.media.images import (
    encode_image,
    find_images,
    is_hidden,
    open_image,
    open_pillow_image,
    walk_files,
)
from dgseg.media.inputs import InputFile
from dgseg.media.raster import DecodedImage
from dgseg.messages import format_command, format_option
from dgseg.spreadsheets import format_csv

_OUT_OPTION = format_option("out")


class PickedFrame(NamedTuple):
    """A row of picked.csv."""

    file: str
    """The input's name, as in the summary of `predict`."""
    trust: float
    picture: str
    """The relative path of the frame's copy."""
    model_name: str
    prelabel: str = ""
    """The id by which dgseg detects whether the label has been changed."""


class PickDirectory:
    def __init__(
        self, root: Path, requested_format: LabelFormat | None, predictor: Predictor, model_name: str
    ) -> None:
        """Validate `root` against the format and the model's classes, without writing anything."""
        if requested_format and requested_format not in PRELABEL_WRITERS:
            raise DgsegError(
                f"Unknown format '{requested_format}'. {suggest_choice(requested_format, PRELABEL_WRITERS)}"
            )
        self.root, self._model_name = root, model_name
        is_new = not self._is_initialised()
        if (
            not is_pick_directory(root)
            and root.exists()
            and not (root.is_dir() and all(is_hidden(path.name) for path in root.iterdir()))
        ):
            raise DgsegError(
                f"{root} is neither empty nor from ",
                format_command("pick"),
                ". Choose another ",
                _OUT_OPTION,
                ".",
            )
        stored_format = None if is_new else self._read_stored_format()
        if stored_format and requested_format and requested_format != stored_format:
            raise DgsegError(
                f"{root} holds labels for {stored_format}. Omit ",
                format_option("format"),
                ", or choose another ",
                _OUT_OPTION,
                ".",
            )
        self._format_name: LabelFormat = stored_format or requested_format or "labelme"
        self._classes, self._colours = predictor.classes, predictor.colours
        self._image_directory = root / PRELABEL_WRITERS[self._format_name].image_directory
        writer = PRELABEL_WRITERS[self._format_name](root, self._classes, self._colours, model_name)
        if not is_new and self.list_images():
            try:
                stored_classes = list_dataset(f"{root}@all", "train")[0].classes
            except DgsegError:
                if writer.staging_directory.is_dir() or not read_prelabel_ids(root):
                    return  # a killed first round may have left images without any label
                raise
            validate_known_classes(self._classes, stored_classes, "The model", str(root))

    def _is_initialised(self) -> bool:
        """Initialisation writes picked.csv first and dataset.toml last, so a killed one can be repeated."""
        has_settings = (self.root / "dataset.toml").is_file()
        return is_pick_directory(self.root) and (has_settings or bool(read_prelabel_ids(self.root)))

    def _read_stored_format(self) -> LabelFormat:
        path = self.root / "dataset.toml"
        if not path.is_file():
            raise DgsegError(f"{path} is missing. Restore it, or choose another ", _OUT_OPTION, ".")
        format_by_kind: dict[object, LabelFormat] = {"voc": "cvat", "coco": "coco"}
        return format_by_kind.get(read_toml(path).get("kind"), "labelme")

    def list_images(self) -> list[Path]:
        """The paths of the frames that earlier rounds copied."""
        return find_images(self._image_directory) if self._image_directory.is_dir() else []

    @contextmanager
    def open_round(self) -> Iterator["PickRound"]:
        """Commit the frames that the block adds, even if it fails. A killed process commits none."""
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".lock").acquire(blocking=False)
        except Timeout:
            raise DgsegError(
                f"Another command is writing to {self.root}. Wait, or choose another ", _OUT_OPTION, "."
            ) from None
        with lock:
            writer = PRELABEL_WRITERS[self._format_name](
                self.root, self._classes, self._colours, self._model_name
            )
            shutil.rmtree(writer.staging_directory, ignore_errors=True)
            if not self._is_initialised():
                write_text(self.root / PICKED_FILENAME, format_csv([PickedFrame._fields]))
                write_text(self.root / "README.txt", README_TEMPLATE.format(writer.instructions))
                writer.initialise_directory()
                write_text(
                    self.root / "dataset.toml",
                    tomli_w.dumps({"skip": []} | writer.build_dataset_settings()),
                )
            writer.migrate()
            used_names = (*walk_files(self.root), *writer.list_image_names())
            pick_round = PickRound(writer, {normalise_name(Path(name).stem) for name in used_names})
            try:
                yield pick_round
            finally:
                if pick_round.rows:
                    self._commit(writer, pick_round.rows)
                shutil.rmtree(writer.staging_directory, ignore_errors=True)

    def _commit(self, writer: PrelabelWriter, rows: Sequence[PickedFrame]) -> None:
        """Append the rows before any file is visible, so that every pre-label has its id at all times."""
        content = (self.root / PICKED_FILENAME).read_bytes()
        new_lines = format_csv(row._replace(trust=round(row.trust, 5)) for row in rows)
        separator = b"" if content.endswith(b"\n") else b"\n"
        write_bytes(
            self.root / PICKED_FILENAME, content + separator + new_lines.encode(errors="backslashreplace")
        )
        # An image without its label is skipped, whereas a label without its image is an error.
        images, stems = [row.picture for row in rows], {Path(row.picture).stem for row in rows}
        labels = sorted(set(walk_files(writer.staging_directory)).difference(images))
        for relative_path in (*images, *(path for path in labels if Path(path).stem in stems)):
            (self.root / relative_path).parent.mkdir(exist_ok=True)
            (writer.staging_directory / relative_path).replace(self.root / relative_path)
        writer.write_shared_files()


class PickRound:
    def __init__(self, writer: PrelabelWriter, used_stems: set[str]) -> None:
        self.rows: list[PickedFrame] = []
        self._writer, self._used_stems = writer, used_stems

    def add(
        self,
        input_file: InputFile,
        frame_index: int | None,
        display_name: str,
        image: DecodedImage,
        prediction: Prediction,
    ) -> None:
        """Stage a frame and its pre-label. A file that all tools decode identically is copied unchanged."""
        path, writer = input_file.path, self._writer
        if frame_index is None and _is_portable_image(path):
            suffix, content = path.suffix.lower(), path.read_bytes()
        else:
            suffix, content = ".png", _encode_png(image)
        stem = path.stem
        if frame_index is not None:
            stem, display_name = f"{stem}-{frame_index:06}", f"{display_name}#{frame_index:06}"
        copy_path = Path(writer.image_directory, self._reserve_stem(stem) + suffix)
        write_bytes(writer.staging_directory / copy_path, content)
        pixel_counts = count_values(writer.add(copy_path.name, prediction.mask))[: len(writer.classes)]
        prelabel_id = compute_prelabel_id(hash_pixels(image.rgb), pixel_counts, writer.classes)
        self.rows.append(
            PickedFrame(display_name, prediction.trust, copy_path.as_posix(), writer.model_name, prelabel_id)
        )

    def _reserve_stem(self, requested_stem: str) -> str:
        """Spaces and dots are replaced, since tools use them to separate names and suffixes."""
        stem = re.sub(r"[^\w-]+", "_", requested_stem)[:60]
        candidates = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        unused_stem = next(name for name in candidates if normalise_name(name) not in self._used_stems)
        self._used_stems.add(normalise_name(unused_stem))
        return unused_stem


def _encode_png(image: DecodedImage) -> bytes:
    """Nodata pixels become transparent, so they stay ignored whichever label a tool exports for them."""
    if image.nodata is None:
        return encode_image(image.rgb, "PNG")
    return encode_image(np.dstack([image.rgb, ~image.nodata * np.uint8(255)]), "PNG")


def _is_portable_image(path: Path) -> bool:
    """Whether `path` is an 8-bit grey or RGB JPEG or PNG, with a matching suffix and no EXIF rotation."""
    with suppress(DgsegError), open_image(path) as reader, open_pillow_image(path) as image:
        suffixes = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}.get(image.format or "", ())
        is_standard = (
            image.mode in ("RGB", "L") and not reader.may_be_16_bit() and reader.read_orientation() <= 1
        )
        return is_standard and path.suffix.lower() in suffixes
    return False
