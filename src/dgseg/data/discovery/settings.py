"""The keys of a `dataset.toml`."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from dgseg.settings import Settings

PATH_KEYS = ("images", "labels", "image_prefix", "label_prefix", "image_suffix", "label_suffix")
LABEL_KEYS = ("format", "channel", "classes", "ignore", "unlisted", "uncovered")


class HoldoutSettings(Settings):
    share: float = Field(0.1, gt=0, lt=1)
    seed: int = 0
    by: Literal["sequence", "folder", "image"] = "sequence"
    """The unit that is never divided between splits. "image" is valid only for independent images."""
    among: Literal["train", "all"] = "train"
    """The samples to divide, if the dataset has predefined splits."""


class DatasetSettings(Settings):
    """The defaults describe a plain dataset directory: images/, labels/ and classes.txt."""

    root: str = "."
    """The dataset root, relative to the TOML file. All other paths are relative to it."""
    kind: str = ""
    """A public dataset whose layout and labels replace the keys from `images` to `uncovered`."""
    images: str = "images"
    labels: str = "labels"
    image_prefix: str = ""
    label_prefix: str = ""
    image_suffix: str = ""
    label_suffix: str = ""
    format: Literal["values", "colours", "coco", "labelme", "yolo"] = "values"
    channel: Literal["", "red", "green", "blue"] = ""
    classes: Any = None
    """A list of names, a table from names to label values, or the name of one of CARLA's tables."""
    ignore: Any = ()
    unlisted: Literal["refuse", "ignore"] = "refuse"
    uncovered: str = Field("background", min_length=1)
    """The class of pixels outside every shape, or "ignore"."""
    oriented_boxes: Literal["refuse", "fill"] = "refuse"
    """Whether YOLO labels that consist of oriented boxes are accepted as polygons."""
    bit_depth: int | None = Field(None, ge=8, le=16)
    """The number of significant bits in 16-bit images. By default it is measured."""
    value_range: tuple[int, int] | None = None
    """Instead of `bit_depth`: the sample values that become black and white."""
    drawn_on: Literal["upright", "stored"] = "upright"
    unlabelled: Literal["refuse", "skip"] = "refuse"
    skip: tuple[str, ...] = ()
    rename: dict[str, str] = Field(default_factory=dict)
    predicted_as: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    splits: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The list files and image directories of every split."""
    holdout: HoldoutSettings = HoldoutSettings()
    """Applies only if the file has a [holdout] table."""

    @property
    def has_shapes(self) -> bool:
        return self.format in ("coco", "labelme", "yolo")

    @field_validator("predicted_as", "splits", mode="before")
    @classmethod
    def _wrap_strings_in_lists(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: [names] if isinstance(names, str) else names for key, names in table.items()}

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        explicit_keys = self.model_fields_set
        if self.kind and (conflicts := [key for key in PATH_KEYS + LABEL_KEYS if key in explicit_keys]):
            raise ValueError(
                f"kind = '{self.kind}' defines the layout and labels. Remove '{conflicts[0]}' or 'kind'"
            )
        if self.channel and self.format != "values":
            raise ValueError(f"'channel' does not apply to format = '{self.format}'. Remove one of them")
        if "uncovered" in explicit_keys and not self.has_shapes:
            raise ValueError(
                f"'uncovered' needs the format coco, labelme or yolo, not '{self.format}'. Remove it"
            )
        if self.format == "coco" and not self.labels.lower().endswith(".json"):
            raise ValueError(
                f"'labels' is '{self.labels}'. Set it to the COCO file, such as \"annotations.json\""
            )
        return self
