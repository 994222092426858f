"""`dgseg predict`, and `dgseg.stream`, which yields the results instead of writing them."""

from collections.abc import Generator
from pathlib import Path
from typing import Literal, Unpack

from dgseg.api.load import load
from dgseg.api.model_reference import ModelLike, ModelReference
from dgseg.errors import DgsegError
from dgseg.files import PathLike, PathOrPaths, ensure_list, expand_path
from dgseg.inference.input_ranges import assign_value_ranges
from dgseg.inference.settings import InferenceKeywords
from dgseg.launch import is_distributed_launch
from dgseg.media.inputs import InputFile, find_inputs
from dgseg.media.live_sources import LiveSource
from dgseg.messages import Message, format_option
from dgseg.optional import import_optional
from dgseg.outputs.directory import OutputDirectory
from dgseg.outputs.formats import build_writers
from dgseg.outputs.legend import Legend
from dgseg.outputs.live import predict_live
from dgseg.outputs.pipeline import PredictPipeline, collect_output_paths
from dgseg.outputs.pixel_geometry import PixelGeometry, PixelSize
from dgseg.outputs.polygons import validate_tolerance
from dgseg.outputs.provenance import build_origin_row
from dgseg.outputs.segmented import Segmented, segment_files, segment_live
from dgseg.progress import DEFAULT_PROGRESS, Progress
from dgseg.web.preview import serve_preview


def predict(
    model: ModelLike,
    inputs: PathOrPaths | int,
    out: PathLike | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
    encoding: Literal["indices", "cityscapes"] = "indices",
    frame_masks: bool = False,
    confidence: bool = False,
    polygons: bool = False,
    simplify: float = 0,
    measure: bool = False,
    pixel_size: PixelSize | None = None,
    legend: bool = True,
    smoothing: bool = True,
    show: bool = False,
    seconds: float | None = None,
    overwrite: bool = False,
    progress: Progress = DEFAULT_PROGRESS,
    **options: Unpack[InferenceKeywords],
) -> list[Path]:
    """Write a mask and an overlay per image, an overlay per video, and `summary.csv`.

    A georeferenced image's mask is a GeoTIFF. Under torchrun, the processes share the inputs.

    Args:
        model: the path of a model, several paths for an ensemble, or a `Predictor`.
        inputs: images, videos and directories of them; or one camera index or stream URL.
        out: the output directory. Existing results for other inputs are kept.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps". "auto" keeps a `Predictor`'s device.
        precision: "fp32", "bf16", "fp16" or "auto". "auto" keeps a `Predictor`'s precision.
        encoding: whether the masks hold class "indices" or "cityscapes" label ids.
        frame_masks: also write a mask per video frame.
        confidence: also write per-pixel confidence maps.
        polygons: also write each image's or frame's objects as GeoJSON.
        simplify: the polygons' maximum deviation in pixels. With 0, they are exact.
        measure: also write each class's area, object count and length to `measurements.csv`.
        pixel_size: for areas and lengths of inputs without a CRS: a pixel's side, its width and height, or
            text with a unit, such as "0.5mm".
        legend: draw the class names into overlays.
        smoothing: smooth the masks of a video, stream or camera over time, which reduces flicker.
        show: preview a camera or stream in a browser. Without `out`, nothing is recorded.
        seconds: stop a camera or stream after this duration.
        overwrite: also replace results of another model or other options, and files that `predict` did
            not write.
        progress: receives progress and messages. The default uses `logging` and `warnings`.
        options: `InferenceKeywords`, such as `size`, `flip` and `bit_depth`.

    Returns:
        The mask paths of images and pages, followed by the paths of video overlays or the recording.

    Raises:
        DgsegError: lists all unreadable files, after the other files have been processed.
    """
    if encoding not in ("indices", "cityscapes"):
        raise DgsegError(format_option("encoding"), f" must be indices or cityscapes, got {encoding!r}.")
    pixel_geometry = _validate_geometry_options(polygons, simplify, measure, pixel_size)
    source = _resolve_inputs(inputs, progress)
    if not isinstance(source, LiveSource) and (show or seconds is not None):
        raise DgsegError(
            format_option("show"),
            " and ",
            format_option("seconds"),
            " are for a camera or a stream. Omit them for files.",
        )
    if out is None and (frame_masks or confidence or polygons or measure or not show):
        raise DgsegError(
            "Pass ",
            format_option("out"),
            ", the output directory. To only preview a camera, pass ",
            format_option("show", True),
            " alone.",
        )
    if seconds is not None and not seconds > 0:
        raise DgsegError(format_option("seconds"), f" must be more than 0, got {seconds}.")
    paths = ModelReference(model).paths
    predictor = load(model, device, precision, **options)
    cityscapes_ids = encoding == "cityscapes"
    class_legend = Legend(predictor.classes, predictor.colours) if legend else None
    writers = build_writers(
        predictor,
        class_legend,
        cityscapes_ids=cityscapes_ids,
        frame_masks=frame_masks,
        confidence=confidence,
        polygons=polygons,
        simplify=simplify,
        measure=measure,
        pixel_geometry=pixel_geometry,
    )
    if isinstance(source, LiveSource):
        return predict_live(
            predictor,
            source,
            None if out is None else expand_path(out),
            preview=serve_preview() if show else None,
            seconds=seconds,
            writers=writers,
            legend=class_legend,
            smoothing=smoothing,
            progress=progress,
        )
    assert out is not None
    assign_value_ranges(source, predictor, progress)
    directory = OutputDirectory(expand_path(out), writers)
    origin = build_origin_row(predictor, paths, cityscapes_ids, smoothing)
    pipeline = PredictPipeline(predictor, directory, origin, class_legend, smoothing, progress)
    if is_distributed_launch():
        from dgseg import processes
        from dgseg.outputs.sharding import is_shared_call, predict_shard

        processes.init_distributed(predictor.hardware.device)
        if is_shared_call(source, directory.root, origin):
            return predict_shard(pipeline, directory, source, origin, overwrite, progress)
    with directory.reserve_outputs(source, origin, overwrite, progress) as jobs:
        return collect_output_paths(directory.root, jobs, pipeline.write_jobs(jobs))


def stream(
    model: ModelLike,
    inputs: PathOrPaths | int,
    *,
    device: str = "auto",
    precision: str = "auto",
    confidence: bool = False,
    smoothing: bool = True,
    progress: Progress = DEFAULT_PROGRESS,
    **options: Unpack[InferenceKeywords],
) -> Generator[Segmented, None, None]:
    """Yield every image, page and frame with its mask, in bounded memory. Nothing is written.

    For a camera or live stream, it yields the newest frame and drops frames that arrive in between.
    An unreadable file raises `DgsegError` after all earlier files have been yielded.

    Args:
        model, inputs, device, precision, smoothing, progress, options: see `predict`.
        confidence: also compute per-pixel confidence.
    """
    source = _resolve_inputs(inputs, progress)
    predictor = load(model, device, precision, **options)
    if isinstance(source, LiveSource):
        frames = source.iter_newest_frames(progress=progress)
        return segment_live(predictor, source.name, frames, confidence, smoothing)
    assign_value_ranges(source, predictor, progress)
    return segment_files(predictor, source, confidence, smoothing)


def _validate_geometry_options(
    polygons: bool, simplify: float, measure: bool, pixel_size: PixelSize | None
) -> PixelGeometry:
    """Return the geometry of inputs without a CRS. A missing extra is reported before any prediction."""
    validate_tolerance(simplify)
    if simplify and not polygons:
        raise DgsegError(format_option("simplify"), " needs ", format_option("polygons", True), ".")
    if pixel_size is not None and not (polygons or measure):
        needed = Message(format_option("measure", True), " or ", format_option("polygons", True))
        raise DgsegError(format_option("pixel_size"), " needs ", needed, ".")
    for package in ("rasterio", "shapely") if polygons else ():
        import_optional(package, "geo")
    return PixelGeometry.from_pixel_size(pixel_size)


def _resolve_inputs(inputs: PathOrPaths | int, progress: Progress) -> LiveSource | list[InputFile]:
    names = [name if isinstance(name, int | str) else expand_path(name) for name in ensure_list(inputs)]
    if live := next(filter(None, map(LiveSource.parse, names)), None):
        if len(names) > 1:
            raise DgsegError(f"{live.name} is live, so it must be the only input. Run the others separately.")
        return live
    return find_inputs((expand_path(str(name)) for name in names), progress)
