"""Choosing output names that do not collide with each other, or with the results of other inputs."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dgseg.errors import DgsegError, format_list
from dgseg.media.images import read_image
from dgseg.media.inputs import InputFile
from dgseg.media.signature import has_predict_signature
from dgseg.media.value_range import FULL_RANGE
from dgseg.outputs.formats import MASKS, OUTPUT_FORMATS, OVERLAYS, OutputFormat, is_overlay_of
from dgseg.outputs.summary import SUMMARY_FILENAME, SummaryRow, read_summary, remove_frame_index
from dgseg.progress import Progress
from dgseg.spreadsheets import escape_formula
from dgseg.threads import get_io_thread_count, map_with_prefetch

_OUTPUT_PATH_PATTERN = re.compile(
    r"(?:masks|overlays)/(.+?)\.(?:(png|tif|mp4)|(pages|frames)/\d{6,}\.png)", re.DOTALL
)
_FRAME_SUFFIX_PATTERN = re.compile(r"\.(?=(pages|frames)/\d{6,}$)")


class OutputName(NamedTuple):
    """The stem of all output files of one input. Images and videos have separate namespaces."""

    name: str
    is_video: bool
    is_geotiff: bool = False
    """Whether formats use their `geotiff_suffix`. It is known only once the input has been opened."""

    @property
    def key(self) -> tuple[str, bool]:
        """Equal for names that collide on a case-insensitive or Unicode-normalising file system."""
        return unicodedata.normalize("NFC", self.name).casefold(), self.is_video

    @property
    def primary_path(self) -> str:
        """The relative path of an image's mask, or of a video's overlay."""
        return self.get_path(OVERLAYS if self.is_video else MASKS)

    def get_path(self, format: OutputFormat, index: int | None = None) -> str:
        """The path relative to the output directory. `index` selects a frame or page."""
        if format.is_table:
            return format.subdirectory + format.suffix
        stem = f"{format.subdirectory}/{self.name}"
        if self.is_geotiff and index is None:
            return stem + (format.geotiff_suffix or format.suffix)
        if index is not None:
            return f"{stem}.{'frames' if self.is_video else 'pages'}/{index:06}{format.suffix}"
        return stem + (format.video_suffix if self.is_video and format.video_suffix else format.suffix)

    def find_existing_paths(self, root: Path, format: OutputFormat) -> list[str]:
        if format.is_table:
            return []
        indices: list[int | None] = [None] if format.video_suffix or not self.is_video else []
        with suppress(OSError):
            frame_paths = (root / self.get_path(format, 0)).parent.iterdir()
            indices += {int(path.stem) for path in frame_paths if path.stem.isdecimal()}
        paths = [self._replace(is_geotiff=False).get_path(format, index) for index in indices]
        if format.geotiff_suffix and not self.is_video:
            paths.append(self._replace(is_geotiff=True).get_path(format))
        return [path for path in paths if (root / path).exists()]


class PredictJob(NamedTuple):
    input_file: InputFile
    output_name: OutputName
    display_name: str
    """The summary's `file`: the relative path, prefixed with parent directories if it is ambiguous."""


def plan_jobs(
    inputs: Sequence[InputFile], root: Path, earlier_rows: Sequence[SummaryRow], progress: Progress
) -> list[PredictJob]:
    """Assign each input the name of its earlier results, or else a name that no other results have."""
    allocator, proposed_names = _OutputNameAllocator(root, earlier_rows), _propose_output_names(inputs)
    kept_names = allocator.match_existing(((file, file.path_digest) for file in inputs), "path_digest")
    unmatched_inputs = [file for file in inputs if file not in allocator.output_names]
    unavailable_inputs = set()
    has_results = earlier_rows or any((root / format.subdirectory).exists() for format in OUTPUT_FORMATS)
    if unmatched_inputs and has_results:

        def inspect_input(file: InputFile) -> tuple[InputFile, str, bool]:
            return file, file.compute_content_digest(), allocator.is_available(proposed_names[file], file)

        content_digests = []
        with progress.task(f"Comparing with the results in {root}", len(unmatched_inputs)) as advance:
            inspections = map_with_prefetch(inspect_input, unmatched_inputs, get_io_thread_count())
            for file, digest, is_available in inspections:
                content_digests.append((file, digest))
                if not is_available:
                    unavailable_inputs.add(file)
                advance("")
        allocator.match_existing(content_digests, "content_digest")
    for file in unmatched_inputs:
        if file not in unavailable_inputs and file not in allocator.output_names:
            allocator.assign(file, proposed_names[file])
    renames = []
    for file in unmatched_inputs:
        if file not in allocator.output_names:
            allocator.assign_numbered(file, proposed_names[file])
            renames.append(f"{file.relative_path} -> {allocator.output_names[file].primary_path}")
    if renames:
        progress.warn(
            f"{root} holds other results of the same names, which are kept: {format_list(renames, 3)}."
        )
    other_names = {remove_frame_index(row.file) for _, row in allocator.unmatched_results.values()}
    display_names = _disambiguate_display_names(inputs, kept_names, other_names)
    return [PredictJob(file, allocator.output_names[file], display_names[file]) for file in inputs]


class _OutputNameAllocator:
    def __init__(self, root: Path, earlier_rows: Sequence[SummaryRow]) -> None:
        self.output_names: dict[InputFile, OutputName] = {}
        self._root = root.resolve()
        self.unmatched_results = {
            name.key: (name, row) for row in earlier_rows if (name := parse_output_name(row))
        }
        """The earlier results that are not assigned to any input of this call."""
        self._used_keys = {key for key, (_, row) in self.unmatched_results.items() if row.input_id}
        self._suffix_counts: Counter[tuple[str, bool]] = Counter()

    def match_existing(self, digests: Iterable[tuple[InputFile, str]], field: str) -> dict[InputFile, str]:
        """Assign inputs to earlier results with the same digest in `field`; return their display names."""
        results_by_digest = defaultdict(list)
        for name, row in reversed(self.unmatched_results.values()):
            results_by_digest[name.name.rpartition("/")[0], getattr(row, field)].append((name, row))
        display_names = {}
        for file, digest in digests:
            matches = results_by_digest.get((_get_output_stem(file).rpartition("/")[0], digest))
            if digest and matches:
                name, row = matches.pop()
                display_names[file] = remove_frame_index(row.file)
                self.assign(file, name)
        return display_names

    def is_available(self, name: OutputName, file: InputFile) -> bool:
        """Whether `file` may use `name`.

        Results without an `input_id` belong to `file` only if their overlay shows its image.
        """
        mask_path, overlay_path = (self._root / name.get_path(format) for format in (MASKS, OVERLAYS))
        if file.real_path in (mask_path, mask_path.with_suffix(".tif"), overlay_path):
            return True  # `OutputDirectory` then rejects it, because it would overwrite its input
        if name.key in self._used_keys:
            return False
        paths = (
            self._root / path for path in (name.primary_path, *name.find_existing_paths(self._root, MASKS))
        )
        if not any(path.exists() and has_predict_signature(path) for path in paths):
            return True
        if not name.is_video:
            with suppress(DgsegError):  # earlier releases read only the first page, and all 16 bits
                for value_range in {file.value_range, file.value_range and FULL_RANGE}:
                    if is_overlay_of(read_image(file.path, value_range, page=0), mask_path, overlay_path):
                        return True
        return False

    def assign(self, file: InputFile, name: OutputName) -> None:
        self.output_names[file] = name._replace(is_geotiff=False)
        self._used_keys.add(name.key)
        self.unmatched_results.pop(name.key, None)

    def assign_numbered(self, file: InputFile, proposed_name: OutputName) -> None:
        while file not in self.output_names:
            self._suffix_counts[proposed_name.key] += 1
            number = self._suffix_counts[proposed_name.key] + 1
            name = proposed_name._replace(name=f"{proposed_name.name}_{number}")
            if self.is_available(name, file):
                self.assign(file, name)


def find_predicted_masks(directory: Path, image_paths: Iterable[Path]) -> dict[Path, Path]:
    """Map images to their masks below an output `directory`, where its summary identifies exactly one."""
    directory = directory.absolute()
    root = next(
        (path.parent for path in (directory, *directory.parents) if path.name == MASKS.subdirectory),
        directory,
    )
    masks_by_digest: defaultdict[str, list[Path]] = defaultdict(list)
    for row in read_summary(root / SUMMARY_FILENAME):
        name, mask = parse_output_name(row), root / row.output
        if (
            row.input_id
            and name
            and name.primary_path == row.output
            and mask.is_relative_to(directory)
            and mask.exists()
        ):
            masks_by_digest[row.path_digest].append(mask)
            masks_by_digest[row.content_digest].append(mask)
    mask_by_image = {}
    for image_path in image_paths if masks_by_digest else ():
        file = InputFile(image_path.absolute(), Path(image_path.name), image_path.parent)
        masks = masks_by_digest[file.path_digest] or masks_by_digest[file.compute_content_digest()]
        if len(masks) == 1:
            mask_by_image[image_path] = masks[0]
    return mask_by_image


def parse_output_name(row: SummaryRow) -> OutputName | None:
    match = _OUTPUT_PATH_PATTERN.fullmatch(row.output)
    return (
        OutputName(match[1], (match[2] or match[3]) in ("mp4", "frames"), match[2] == "tif")
        if match
        else None
    )


def _get_output_stem(file: InputFile) -> str:
    """The relative path without its suffix, escaped so that it cannot name a frame's or page's mask."""
    return _FRAME_SUFFIX_PATTERN.sub("_", file.relative_path.with_suffix("").as_posix())


def _propose_output_names(inputs: Sequence[InputFile]) -> dict[InputFile, OutputName]:
    """Names that collide among `inputs` are extended by the file suffix, and then by a number."""
    names = {file: OutputName(_get_output_stem(file), file.is_video) for file in inputs}
    use_counts = Counter(name.key for name in names.values())
    used_keys = set(use_counts)
    suffix_counts: Counter[str] = Counter()
    for file, name in names.items():
        if use_counts[name.key] > 1:
            stem = f"{name.name}_{file.relative_path.suffix[1:]}"
            names[file] = name._replace(name=stem)
            while names[file].key in used_keys:
                suffix_counts[stem] += 1
                names[file] = name._replace(name=f"{stem}_{suffix_counts[stem] + 1}")
            used_keys.add(names[file].key)
    return names


def build_display_names(inputs: Sequence[InputFile]) -> dict[InputFile, str]:
    """The display names that `inputs` would have in a new summary."""
    return _disambiguate_display_names(inputs, {}, set())


def _disambiguate_display_names(
    inputs: Sequence[InputFile], kept_names: dict[InputFile, str], other_names: set[str]
) -> dict[InputFile, str]:
    """Extend `kept_names` by the shortest unique path suffix of every other input."""
    display_names, used_names = dict(kept_names), other_names | set(kept_names.values())
    candidates = {file: file.relative_path.as_posix() for file in inputs if file not in kept_names}
    depth = 0
    while candidates:
        display_names |= candidates
        use_counts, depth = Counter(candidates.values()), depth + 1
        ambiguous_inputs = [
            file
            for file, display_name in candidates.items()
            if use_counts[display_name] > 1 or {display_name, escape_formula(display_name)} & used_names
        ]
        used_names |= use_counts.keys()
        parent_parts = {file: file.directory.resolve().parts[1:] for file in ambiguous_inputs}
        candidates = {
            file: Path(*parts[-depth:], file.relative_path).as_posix()
            for file, parts in parent_parts.items()
            if len(parts) >= depth
        }
    return display_names
