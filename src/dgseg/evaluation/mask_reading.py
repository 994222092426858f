"""Reading the predicted masks of any tool."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dgseg.data.classes import IGNORE_INDEX, assign_class_colours
from dgseg.data.formats.masks import MaskReader
from dgseg.data.formats.street_labels import CITYSCAPES_ID_BY_CLASS, CITYSCAPES_LABEL_MAP
from dgseg.data.label_map import LabelMap, LabelValue
from dgseg.errors import DgsegError
from dgseg.files import parse_json
from dgseg.inference.settings import MaskEncoding
from dgseg.media.images import open_image
from dgseg.messages import Message, format_option
from dgseg.outputs.formats import CLASSES_KEY

_ENCODING_HINT = Message(
    "Specify the masks' values with ", format_option("encoding"), " or ", format_option("classes"), "."
)


@dataclass(frozen=True)
class _PredictedIdReader(MaskReader):
    """Reads Cityscapes ids, and rejects masks that contain train ids."""

    def map_to_classes(self, values: list[LabelValue], path: Path) -> list[int]:
        # As train ids, 2 and 10 are building and sky; as ids, they are the image border and rail track.
        if (
            0 in values
            and {2, 10} & set(values)
            and set(values) <= {*range(len(CITYSCAPES_ID_BY_CLASS)), IGNORE_INDEX}
        ):
            raise DgsegError(
                f"{path} holds train ids, not Cityscapes ids. Omit ", format_option("encoding"), "."
            )
        return super().map_to_classes(values, path)


def build_mask_reader(encoding: MaskEncoding, classes: Sequence[str]) -> MaskReader:
    """The reader for masks without class metadata."""
    if encoding == "colours":
        colours = {
            name: [colour] for name, colour in zip(classes, assign_class_colours(classes), strict=True)
        }
        hint = Message("which no class has. ", _ENCODING_HINT)
        return MaskReader(LabelMap.from_values(encoding, colours, [(0, 0, 0)], hint), "colours")
    if encoding == "cityscapes":
        hint = Message("which Cityscapes has no id for. ", _ENCODING_HINT)
        return _PredictedIdReader(
            replace(CITYSCAPES_LABEL_MAP, unlisted_hint=hint), colour_mask_hint=_ENCODING_HINT
        )
    hint = Message(f"but the classes end at {len(classes) - 1}. ", _ENCODING_HINT)
    colour_hint = Message(
        "Pass ", format_option("encoding", "colours"), ", or ", format_option("encoding", "labels"), "."
    )
    return MaskReader(LabelMap.from_class_order(encoding, classes, hint), colour_mask_hint=colour_hint)


def build_reader_from_metadata(path: Path) -> MaskReader | None:
    """The reader for a mask whose metadata names its classes, as `dgseg predict` writes it."""
    with open_image(path) as image:
        metadata = image.info.get(CLASSES_KEY)
    with suppress(AttributeError, TypeError, ValueError):
        values_by_class = {str(name): [int(value)] for value, name in parse_json(metadata or "").items()}
        if len(values_by_class) <= IGNORE_INDEX:
            hint = "which its metadata maps to no class. Predict it again."
            return MaskReader(LabelMap.from_values("", values_by_class, [IGNORE_INDEX], hint))
    return None
