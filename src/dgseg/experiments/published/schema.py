"""The types of a published table, and the dataset splits that the papers use."""

from dataclasses import dataclass
from typing import Literal

from dgseg.augment.settings import Preset
from dgseg.experiments.reproduction import TableValue
from dgseg.inference.settings import EnsembleKind
from dgseg.methods.averaging.settings import AverageScope

MAX_MEMBER_COUNT = 7
"""Maximum members of one preset in any table. All preset runs have this many, so tables can reuse them."""
COST_IMAGE_SIZE = (1024, 2048)
"""The height and width of the image on which both papers measure costs."""


@dataclass(frozen=True)
class PaperSplit:
    """A training or evaluation split of a public dataset."""

    title: str
    kind: str
    split: str
    image_count: int | None
    """The number of images stated in the papers, if any."""
    list_file: str = ""
    """The file in RobustNet's `split_data` that defines the split."""

    @property
    def name(self) -> str:
        return f"{self.kind}@{self.split}"


@dataclass(frozen=True)
class MeanColumn:
    title: str
    splits: tuple[PaperSplit, ...]


@dataclass(frozen=True)
class CostColumn:
    title: str
    metric: Literal["parameters", "multiply-adds", "milliseconds", "frame rate"]


@dataclass(frozen=True)
class PaperRow:
    title: str
    published: str
    """One token per column: "44.3", "44.3±1.9", "-" for no value, or "=" for a computed `MeanColumn`."""
    recipe: str = ""
    """Empty if the row has only published values."""
    sources: tuple[PaperSplit, ...] = ()
    protocol: str = "model"
    presets: tuple[Preset, ...] = ()
    """One per member. Without a `scope` or an `ensemble`, the members are scored separately."""
    scope: AverageScope | None = None
    ensemble: EnsembleKind | None = None
    remark: str = ""
    """A deviation from the paper that applies to this row."""
    curve: str = ""
    """In a plot, the name of the row's line. The x coordinate is its member count."""


@dataclass(frozen=True)
class PaperTable:
    title: str
    columns: tuple[PaperSplit | MeanColumn | CostColumn, ...]
    rows: tuple[PaperRow, ...]
    digits: int
    notes: tuple[str, ...] = ()

    @property
    def eval_splits(self) -> list[PaperSplit]:
        return [column for column in self.columns if isinstance(column, PaperSplit)]

    def parse_published_values(self, row: PaperRow) -> dict[str, TableValue]:
        """Return the non-empty cells of `row` by column title."""
        tokens = dict(zip(self.columns, row.published.split() or "-" * len(self.columns), strict=True))
        values = {}
        for column, token in tokens.items():
            if token == "=" and isinstance(column, MeanColumn):
                mean = sum(float(tokens[split]) for split in column.splits) / len(column.splits)
                values[column.title] = TableValue(value=round(mean, self.digits), deviation=None)
            elif token != "-":
                value, _, deviation = token.partition("±")
                values[column.title] = TableValue(
                    value=float(value), deviation=float(deviation) if deviation else None
                )
        return values


GTA5_TRAIN = PaperSplit("GTA5 train", "gta5", "train", 12_403)
GTA5_ROBUSTNET_TRAIN = PaperSplit("GTA5 train", "gta5", "train", 12_388, "gtav_split_train.txt")
SYNTHIA_TRAIN = PaperSplit("SYNTHIA train", "synthia", "train", 6580, "synthia_split_train.txt")
IDD_TRAIN = PaperSplit("IDD train", "idd", "train", None)
GTA5 = PaperSplit("GTA5", "gta5", "val", 6382, "gtav_split_val.txt")
SYNTHIA = PaperSplit("SYNTHIA", "synthia", "val", 2820, "synthia_split_val.txt")
IDD = PaperSplit("IDD", "idd", "val", 981)
CITYSCAPES_DEV = PaperSplit("CS dev", "cityscapes", "dev", 500)
CITYSCAPES = PaperSplit("CS", "cityscapes", "val", 500)
BDD = PaperSplit("BDD", "bdd100k", "val", 1000)
MAPILLARY = PaperSplit("MV", "mapillary", "val", 2000)
ACDC = PaperSplit("ACDC", "acdc", "val", 406)
KITTI = PaperSplit("KITTI", "kitti", "all", 200)
TARGET_SPLITS = (CITYSCAPES, BDD, MAPILLARY)
