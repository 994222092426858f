"""The 19 Cityscapes classes, and the label maps of the public street datasets."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from dgseg.data.classes import IGNORE_INDEX
from dgseg.data.formats.masks import MaskReader
from dgseg.data.label_map import LabelMap, LabelValue
from dgseg.errors import DgsegError

# fmt: off
_IDS_BY_CLASS: dict[str, tuple[Iterable[int], ...]] = {
    #                 Cityscapes  SYNTHIA  Mapillary A   Mapillary B                 Mapillary v2.0
    "road":          ([7],        [3],     [13, 24, 41], [7, 8, 10, 13, 14, 23, 24], [21, *range(35, 45), *range(46, 55), 74]),  # noqa: E501
    "sidewalk":      ([8],        [4],     [2, 15],      [2, 9, 11, 15],             [4, 24]),
    "building":      ([11],       [2],     [17],         [17],                       [27]),
    "wall":          ([12],       [21],    [6],          [6],                        [12]),
    "fence":         ([13],       [5],     [3],          [3],                        [5]),
    "pole":          ([17],       [7],     [45, 47],     [44, 45, 47],               [85, 88]),
    "traffic light": ([19],       [15],    [48],         [48],                       range(90, 96)),
    "traffic sign":  ([20],       [9],     [50],         [46, 49, 50],               [99, 100, 101, 103]),
    "vegetation":    ([21],       [6],     [30],         [30],                       [64]),
    "terrain":       ([22],       [16],    [29],         [29],                       [63]),
    "sky":           ([23],       [1],     [27],         [27],                       [61]),
    "person":        ([24],       [10],    [19],         [19],                       [30]),
    "rider":         ([25],       [17],    [20, 21, 22], [20, 21, 22],               [32, 33, 34]),
    "car":           ([26],       [8],     [55],         [55],                       [108]),
    "truck":         ([27],       [18],    [61],         [61],                       [114]),
    "bus":           ([28],       [19],    [54],         [54],                       [107]),
    "train":         ([31],       [20],    [58],         [58],                       [111]),
    "motorcycle":    ([32],       [12],    [57],         [57],                       [110]),
    "bicycle":       ([33],       [11],    [52],         [52],                       [105]),
}
# fmt: on

CLASSES_19 = tuple(_IDS_BY_CLASS)
CLASSES_16 = tuple(name for name in CLASSES_19 if name not in ("terrain", "truck", "train"))
CLASSES_13 = tuple(name for name in CLASSES_16 if name not in ("wall", "fence", "pole"))
CITYSCAPES_ID_BY_CLASS = {name: min(row[0]) for name, row in _IDS_BY_CLASS.items()}

_ORIGINAL_LABELS_HINT = "Use the labels as they were downloaded, or describe these in a dataset.toml."


def _build_id_label_map(title: str, column: int, max_id: int) -> LabelMap:
    values = {name: row[column] for name, row in _IDS_BY_CLASS.items()}
    hint = f"but {title} end at {max_id}. {_ORIGINAL_LABELS_HINT}"
    return LabelMap.from_values(title, values, [*range(max_id + 1), IGNORE_INDEX], hint)


def build_train_id_reader(title: str) -> MaskReader:
    hint = f"but train ids are 0 to 18 and 255. {_ORIGINAL_LABELS_HINT}"
    return MaskReader(
        LabelMap.from_class_order(title, CLASSES_19, hint), colour_mask_hint=_ORIGINAL_LABELS_HINT
    )


@dataclass(frozen=True)
class _CityscapesIdReader(MaskReader):
    def map_to_classes(self, values: list[LabelValue], path: Path) -> list[int]:
        # The train ids of road, building and ignored pixels. Mapping them again would convert signs to road.
        if {0, 2, IGNORE_INDEX} <= set(values) <= {*range(len(CLASSES_19)), IGNORE_INDEX}:
            raise DgsegError(f"{path} contains train ids instead of Cityscapes ids. {_ORIGINAL_LABELS_HINT}")
        return super().map_to_classes(values, path)


CITYSCAPES_LABEL_MAP = _build_id_label_map("Cityscapes ids", 0, 34)  # GTA5 adds the 34
CITYSCAPES_READER = _CityscapesIdReader(CITYSCAPES_LABEL_MAP, colour_mask_hint=_ORIGINAL_LABELS_HINT)
SYNTHIA_READER = MaskReader(_build_id_label_map("SYNTHIA ids", 1, 22), "red")
MAPILLARY_A_READER = MaskReader(
    _build_id_label_map("Mapillary v1.2 ids (mapping A)", 2, 65), colour_mask_hint=_ORIGINAL_LABELS_HINT
)
MAPILLARY_B_READER = MaskReader(
    _build_id_label_map("Mapillary v1.2 ids (mapping B)", 3, 65), colour_mask_hint=_ORIGINAL_LABELS_HINT
)
MAPILLARY_V2_READER = MaskReader(
    _build_id_label_map("Mapillary v2.0 ids (dgseg's mapping)", 4, 123),
    colour_mask_hint=_ORIGINAL_LABELS_HINT,
)

# CARLA renumbered its tags in 0.9.14. An entry has the tags per class, and the maximum tag.
CARLA_TABLES: dict[str, tuple[dict[str, list[int]], int]] = {
    "carla-0.9.13": (
        {"road": [6, 7], "sidewalk": [8], "building": [1], "wall": [11], "fence": [2], "pole": [5]}
        | {"traffic light": [18], "traffic sign": [12], "vegetation": [9], "terrain": [22], "sky": [13]}
        | {"person": [4], "vehicle": [10]},
        22,
    ),
    "carla-0.9.14": ({name: [tag] for tag, name in enumerate(CLASSES_19, 1)} | {"road": [1, 24]}, 28),
}

IDD_LABEL_MAP = LabelMap.from_values(
    "IDD polygons (csTrainId)",
    {name: ["non-drivable fallback" if name == "terrain" else name] for name in CLASSES_19},
    [
        *("parking", "drivable fallback", "rail track", "animal", "autorickshaw", "caravan", "trailer"),
        *("vehicle fallback", "curb", "guard rail", "billboard", "polegroup", "obs-str-bar-fallback"),
        *("bridge", "tunnel", "fallback background", "unlabeled", "ego vehicle", "rectification border"),
        *("out of roi", "license plate"),
    ],
    _ORIGINAL_LABELS_HINT,
)
