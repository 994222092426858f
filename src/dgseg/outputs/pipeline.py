"""Predicting images, stacks and videos, while threads decode the inputs and write the outputs."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, count, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgseg.errors import DgsegError, format_list
from dgseg.inference.overlay import draw_overlay
from dgseg.inference.predictor import Prediction, Predictor
from dgseg.inference.video_predictor import VideoPredictor
from dgseg.inference.windowed import WindowedPrediction, predict_in_windows
from dgseg.media.errors import MediaError
from dgseg.media.georeference import Georeference, read_georeference
from dgseg.media.images import Pixels, count_pages, open_image, read_page
from dgseg.media.raster import DecodedImage, ImageReader
from dgseg.media.tiff_windows import is_read_in_windows, open_windowed_tiff
from dgseg.media.video import VideoFrame, VideoReader, open_video
from dgseg.messages import Message
from dgseg.outputs.directory import OutputDirectory
from dgseg.outputs.formats import CONFIDENCE, MASKS, FrameResult, get_written_formats, select_writers
from dgseg.outputs.legend import Legend
from dgseg.outputs.naming import PredictJob
from dgseg.outputs.provenance import select_job_options
from dgseg.outputs.summary import SummaryRow
from dgseg.outputs.video_writer import open_video_writer
from dgseg.progress import Progress
from dgseg.threads import get_io_thread_count, map_with_prefetch


class _PendingFrame(NamedTuple):
    """A decoded image, page or video frame that awaits its prediction."""

    image: Pixels
    job: PredictJob
    row: SummaryRow
    frame_index: int | None
    nodata: NDArray[np.bool_] | None = None
    georeference: Georeference | None = None
    map_size: str | None = None


class JobResult(NamedTuple):
    output_paths: list[str]
    """Relative to the output directory."""
    error: Message | None


def collect_output_paths(root: Path, jobs: Sequence[PredictJob], results: Sequence[JobResult]) -> list[Path]:
    """Return the paths of the images' masks, followed by those of the videos' overlays.

    Raises:
        DgsegError: one that lists all failed inputs.
    """
    if errors := [Message("\n", result.error) for result in results if result.error]:
        raise DgsegError(
            f"{len(errors)} of {len(jobs)} files could not be read; the others are done.", *errors
        )
    ordered = sorted(zip(jobs, results, strict=True), key=lambda pair: pair[0].input_file.is_video)
    return [root / path for _, result in ordered for path in result.output_paths]


def _get_model_input(frame: _PendingFrame) -> DecodedImage:
    return DecodedImage(frame.image, frame.nodata, frame.map_size)


def _get_thread_count(predictor: Predictor) -> int:
    """The number of decoding threads, and of writing threads. A network on the CPU needs the cores itself."""
    return 1 if predictor.runner.device_type == "cpu" else get_io_thread_count()


class PredictPipeline:
    """Each stage is closed before the files that it uses, since closing a stage joins its threads."""

    def __init__(
        self,
        predictor: Predictor,
        directory: OutputDirectory,
        origin: SummaryRow,
        legend: Legend | None,
        smoothing: bool,
        progress: Progress,
    ) -> None:
        """`origin` holds the columns that are the same in all rows."""
        self._predictor, self._directory = predictor, directory
        self._origin_row, self._legend, self._progress = origin, legend, progress
        self._thread_count, self._smoothing = _get_thread_count(predictor), smoothing
        self._needs_confidence = any(writer.format == CONFIDENCE for writer in directory.writers)
        self._output_paths: dict[PredictJob, list[str]] = {}
        self._errors: dict[PredictJob, Message] = {}
        self._paths_by_note: defaultdict[str, set[Path]] = defaultdict(set)

    def write_jobs(self, jobs: Sequence[PredictJob]) -> list[JobResult]:
        """Write the outputs of all readable inputs, and return the result of each job."""
        image_jobs = [job for job in jobs if not job.input_file.is_video]
        video_jobs = [job for job in jobs if job.input_file.is_video]
        deferred_jobs = self._write_images(image_jobs) if image_jobs else []
        for job in deferred_jobs + video_jobs:
            try:
                if job.input_file.is_video:
                    self._write_video(job)
                elif is_read_in_windows(job.input_file.path):
                    self._write_in_windows(job)
                else:
                    self._write_stack(job)
            except DgsegError as error:
                self._record_error(job, error)
        for note, paths in self._paths_by_note.items():
            self._progress.warn(f"{note}: {format_list(sorted(paths), 3)}.")
        return [JobResult(self._output_paths.get(job, []), self._errors.get(job)) for job in jobs]

    def _write_images(self, jobs: Sequence[PredictJob]) -> list[PredictJob]:
        """Write the outputs of single images, and return the jobs of stacks and of very large images."""
        deferred_jobs = set()

        def read_input(job: PredictJob) -> _PendingFrame | None:
            try:
                if not is_read_in_windows(path := job.input_file.path):
                    with open_image(path) as reader:
                        if reader.page_count == 1:
                            return self._read_page(reader, job, self._build_row(job), None)
                deferred_jobs.add(job)
            except DgsegError as error:
                self._record_error(job, error)
            advance("")
            return None

        def commit_outputs(result: tuple[_PendingFrame, Prediction]) -> None:
            frame, prediction = result
            try:
                with self._directory.stage_outputs(frame.job) as (staging_directory, rows):
                    rows.append(self._write_files(staging_directory, frame, prediction))
                self._output_paths[frame.job] = [rows[0].output]
            except DgsegError as error:
                self._record_error(frame.job, error)

        with (
            self._progress.task(f"Predicting on {self._predictor.runner}", len(jobs)) as advance,
            closing(
                self._iter_predictions(map_with_prefetch(read_input, jobs, self._thread_count))
            ) as results,
            closing(map_with_prefetch(commit_outputs, results, self._thread_count)) as commits,
        ):
            for _ in commits:
                advance("")
        return [job for job in jobs if job in deferred_jobs]

    def _write_in_windows(self, job: PredictJob) -> None:
        file, predictor, row = job.input_file, self._predictor, self._build_row(job)
        with (
            open_windowed_tiff(file.path) as tiff,
            self._progress.task(f"Predicting {file.path} on {predictor.runner}", tiff.shape[0]) as advance,
            self._directory.stage_outputs(job) as (staging_directory, rows),
        ):
            predictor = predictor.with_size(self._choose_map_size(tiff.shape, file.path))
            if tiff.may_be_16_bit():
                row = row._replace(bit_depth=file.bit_depth)
            staging_directory.mkdir()
            georeference = read_georeference(file.path)
            with predict_in_windows(
                predictor,
                tiff,
                file.value_range,
                self._needs_confidence,
                staging_directory,
                lambda: advance(""),
            ) as prediction:
                frame = _PendingFrame(prediction.preview_image, job, row, None, georeference=georeference)
                rows.append(self._write_files(staging_directory, frame, prediction))
        self._output_paths[job] = [rows[0].output]

    def _write_stack(self, job: PredictJob) -> None:
        path, row = job.input_file.path, self._build_row(job)
        page_count = count_pages(path)

        def iter_pages() -> Iterator[_PendingFrame]:
            """The file is reopened only after an error, since seeking to a page takes linear time."""
            indices = iter(range(page_count))
            for first_index in indices:
                try:
                    with open_image(path) as reader:
                        for index in chain([first_index], indices):
                            yield self._read_page(reader, job, row, index)
                except DgsegError as error:
                    self._record_error(job, error)

        def write_page(result: tuple[_PendingFrame, Prediction]) -> SummaryRow:
            return self._write_files(staging_directory, *result)

        with (
            self._progress.task(f"Predicting {path} on {self._predictor.runner}", page_count) as advance,
            self._directory.stage_outputs(job) as (staging_directory, rows),
            closing(self._iter_predictions(self._prefetch_frames(iter_pages()))) as results,
            closing(map_with_prefetch(write_page, results, self._thread_count)) as page_rows,
        ):
            for page_row in page_rows:
                rows.append(page_row)
                advance("")
        self._output_paths[job] = [page_row.output for page_row in rows]

    def _write_video(self, job: PredictJob) -> None:
        path, row, overlay_path = job.input_file.path, self._build_row(job), job.output_name.primary_path
        writes_masks = MASKS in get_written_formats(self._directory.writers, is_video=True)
        trusts: list[float] = []

        def write_frame_files(result: tuple[VideoFrame, Prediction]) -> VideoFrame:
            """Return the frame's overlay. The order of `rows` and `trusts` does not affect the summary."""
            frame, prediction = result
            pending_frame = _PendingFrame(frame.image, job, row, frame.frame_index)
            frame_row = self._write_files(staging_directory, pending_frame, prediction)
            if writes_masks:
                rows.append(frame_row)
            trusts.append(prediction.trust)
            overlay = draw_overlay(frame.image, prediction.mask, self._predictor.colours)
            if self._legend:
                self._legend.draw_on_frame(overlay, prediction.mask)
            return frame._replace(image=overlay)

        with (
            open_video(path) as video,
            self._progress.task(
                f"Predicting {path} on {self._predictor.runner}", video.frame_count
            ) as advance,
            self._directory.stage_outputs(job) as (staging_directory, rows),
            open_video_writer(
                staging_directory / overlay_path, video.frame_rate, video.time_base
            ) as write_frame,
            closing(self._iter_video_predictions(video)) as results,
            closing(map_with_prefetch(write_frame_files, results, self._thread_count)) as overlays,
            closing(map_with_prefetch(write_frame, overlays, 1)) as encoded,  # one thread keeps the order
        ):
            for _ in encoded:
                advance("")
            rows.append(row._replace(trust=f"{fmean(trusts):.5f}", output=overlay_path))
        self._output_paths[job] = [overlay_path]
        if video.decode_error:
            hint = f"{self._directory.root / overlay_path} has the decodable frames."
            self._errors[job] = Message(f"{path} {video.decode_error}. {hint}")

    def _prefetch_frames[FrameT](self, frames: Iterator[FrameT]) -> Generator[FrameT | None, None, None]:
        """Decode `frames` in a background thread, unless the network runs on the CPU."""
        if self._thread_count == 1:
            yield from frames
        else:
            with closing(map_with_prefetch(lambda _: next(frames, None), count(), 1)) as prefetched:
                yield from takewhile(bool, prefetched)

    def _iter_predictions(
        self, frames: Generator[_PendingFrame | None, None, None]
    ) -> Generator[tuple[_PendingFrame, Prediction], None, None]:
        with closing(frames):
            yield from self._predictor.stream(
                filter(None, frames), _get_model_input, self._needs_confidence, in_pairs=True
            )

    def _iter_video_predictions(
        self, video: VideoReader
    ) -> Generator[tuple[VideoFrame, Prediction], None, None]:
        with closing(self._prefetch_frames(video.iter_frames())) as frames:
            yield from VideoPredictor(self._predictor, self._needs_confidence, self._smoothing).stream(
                filter(None, frames),
                lambda frame: frame.image,
                lambda frame: float(frame.start_ticks * video.time_base),
                concurrent=True,
            )

    def _build_row(self, job: PredictJob) -> SummaryRow:
        return self._origin_row._replace(
            file=job.display_name,
            options=select_job_options(self._origin_row, job),
            input_id=f"{job.input_file.path_digest}-{job.input_file.compute_content_digest()}",
        )

    def _read_page(
        self, reader: ImageReader, job: PredictJob, row: SummaryRow, page_index: int | None
    ) -> _PendingFrame:
        path, value_range = job.input_file.path, job.input_file.value_range
        raster = read_page(reader, path, page_index)
        if raster.note:
            self._paths_by_note[raster.note].add(path)
        if raster.is_16_bit:
            row = row._replace(bit_depth=job.input_file.bit_depth)
        georeference = read_georeference(path) if page_index is None else None
        map_size = self._choose_map_size(raster.samples.shape, path) if georeference else None
        return _PendingFrame(
            raster.to_rgb(value_range, path), job, row, page_index, raster.nodata, georeference, map_size
        )

    def _choose_map_size(self, shape: Sequence[int], path: Path) -> str | None:
        if size := self._predictor.choose_map_size(shape, path):
            self._paths_by_note[f"Maps are resized to {size}, as the training images were"].add(path)
        return size

    def _write_files(
        self, staging_directory: Path, frame: _PendingFrame, prediction: Prediction | WindowedPrediction
    ) -> SummaryRow:
        """Write the files of one image, page or video frame, and return its summary row."""
        index, is_windowed = frame.frame_index, isinstance(prediction, WindowedPrediction)
        name = frame.job.output_name._replace(is_geotiff=is_windowed or frame.georeference is not None)
        result = FrameResult(
            frame.row.file if index is None else f"{frame.row.file}#{index:06}",
            frame.image,
            prediction.preview_mask if isinstance(prediction, WindowedPrediction) else prediction.mask,
            prediction.mask,
            prediction.confidence,
            frame.georeference,
        )
        for writer in select_writers(self._directory.writers, name.is_video):
            path = staging_directory / name.get_path(writer.format, index)
            path.parent.mkdir(parents=True, exist_ok=True)
            writer.write(path, result)
        return frame.row._replace(
            file=result.name, trust=f"{prediction.trust:.5f}", output=name.get_path(MASKS, index)
        )

    def _record_error(self, job: PredictJob, error: DgsegError) -> None:
        path = job.input_file.path
        names_path = isinstance(error, MediaError) and error.path == path
        self._errors.setdefault(job, Message(error) if names_path else Message(path, ": ", error))
