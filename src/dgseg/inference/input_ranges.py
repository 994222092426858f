"""Assigning each 16-bit input file the value range in which a predictor reads it."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dgseg.inference.image_inputs import RANGE_OPTIONS
from dgseg.inference.predictor import Predictor
from dgseg.media.images import resolve_file_value_range
from dgseg.media.inputs import InputFile
from dgseg.media.tiff_windows import compute_file_stats
from dgseg.messages import Message
from dgseg.progress import Progress


def assign_value_ranges(inputs: Sequence[InputFile], predictor: Predictor, progress: Progress) -> None:
    """Give the 16-bit images of each input directory one range, so that a dark image stays dark."""
    images_by_directory: defaultdict[Path, list[InputFile]] = defaultdict(list)
    for input_file in inputs:
        if not input_file.is_video:
            images_by_directory[input_file.directory].append(input_file)
    for directory, images in images_by_directory.items():
        paths = [image.path for image in images]
        value_range = resolve_file_value_range(
            paths, predictor.requested_range, predictor.config.value_range, compute_file_stats
        )
        if value_range:
            message = Message(f"The 16-bit images in {directory} are read as using {value_range}.")
            if not predictor.requested_range:
                message = Message(message, " To change that, pass ", RANGE_OPTIONS, ".")
            progress.note(message)
        for image in images:
            image.value_range = value_range
