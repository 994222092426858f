"""The configuration in a model file's metadata: architecture, classes, preprocessing and provenance."""

from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, computed_field, field_serializer, model_validator

from dgseg.data.classes import IGNORE_INDEX, assign_class_colours
from dgseg.media.sizing import TilingRule
from dgseg.media.value_range import ValueRangeSetting, parse_value_range
from dgseg.methods.settings import MethodSettingsByName
from dgseg.modelfile.records import AnyModelRecord, ModelRecord, SourceRecord, TrainingRecord
from dgseg.models.settings import MIT_SHAPES, EncoderLayout, HeadSettings, MitShape, Normalisation
from dgseg.settings import Settings, validate_settings

FORMAT_VERSION = 1

ColourLevel = Annotated[int, Field(ge=0, le=255)]
PackedDigests = Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{8})*$")]


class Architecture(Settings):
    encoder: EncoderLayout
    head: HeadSettings
    mit: MitShape | None = None
    """The shape of an imported MiT, which need not be one of the six named ones."""
    methods: MethodSettingsByName = Field(default_factory=dict)
    domains: PositiveInt = Field(1, le=1024)

    @property
    def recipe_encoder(self) -> str:
        """The `encoder.name` of a recipe that fine-tunes this encoder. An imported MiT has only a shape."""
        if self.mit is None:
            return self.encoder.name
        canonical_shape = self.mit.model_copy(update={"norm_eps": MIT_SHAPES["mit_b0"].norm_eps})
        name = next((key for key, shape in MIT_SHAPES.items() if shape == canonical_shape), self.encoder.name)
        return name if name in MIT_SHAPES else "mit_b0"


class TargetData(Settings):
    """A set of target-domain images that the model was trained on. `pictures` is their number."""

    name: str
    pictures: int
    labelled: bool

    def __str__(self) -> str:
        return f"{self.pictures:,} {'labelled' if self.labelled else 'unlabelled'} image(s) from {self.name}"


class Provenance(Settings):
    """The origin of the weights. It holds base names of files and directories, but never their paths."""

    made_by: Literal["train", "average", "import"]
    dgseg_version: str = Field(default_factory=lambda: version("dgseg"))
    start: str | None = None
    """The SHA-256 of the encoder's tensors before training."""
    reference_pictures: str | None = None
    """The number and directory name of the reference images, which are not part of the sources."""
    labelled_digests: PackedDigests = ""
    unlabelled_digests: PackedDigests = ""
    """Both are the digests of training images, in the encoding of `modelfile.leakage`."""
    earlier_sources: tuple[str, ...] = ()
    """The fingerprints of the sources of the model that was fine-tuned."""
    unknown_training: str | None = None
    """Describes any training on images that dgseg has no record of."""
    target: tuple[TargetData, ...] = ()
    details: AnyModelRecord = Field(default_factory=ModelRecord)

    @property
    def target_seen(self) -> Literal["nothing", "unlabelled pictures", "labels"]:
        """The target data used in training. A score measures domain generalization only with "nothing"."""
        if not self.target:
            return "nothing"
        return "labels" if any(data.labelled for data in self.target) else "unlabelled pictures"

    @property
    def outside_pictures(self) -> str | None:
        """Describes all training images besides the sources."""
        unknown = self.unknown_training and f"images used in {self.unknown_training}"
        return ", ".join(filter(None, (*map(str, self.target), self.reference_pictures, unknown))) or None

    @property
    def trainings(self) -> list[TrainingRecord]:
        """One record per trained member that went into the model. An import has none."""
        return self.details.trainings

    @property
    def sources(self) -> list[SourceRecord]:
        """The sources of all `trainings`, without duplicates."""
        sources = (source for training in self.trainings for source in training.sources)
        return list({source.fingerprint: source for source in sources}.values())

    @property
    def source_fingerprints(self) -> set[str]:
        """The fingerprints of all labelled training sets, including those of the initial model."""
        return {*self.earlier_sources, *(source.fingerprint for source in self.sources)}


class ModelConfig(Settings):
    format_version: int = FORMAT_VERSION
    architecture: Architecture
    classes: tuple[str, ...] = Field(min_length=2, max_length=IGNORE_INDEX)
    colours: tuple[tuple[ColourLevel, ColourLevel, ColourLevel], ...]
    normalisation: Normalisation = Normalisation()
    resize: TilingRule = TilingRule()
    value_range: ValueRangeSetting | None = None
    """The range of the sources' 16-bit images, if they had any."""
    provenance: Provenance

    @classmethod
    def from_import(cls, architecture: dict[str, Any], classes: list[str]) -> Self:
        """Build the configuration of a model that another library trained."""
        values = {"architecture": architecture, "classes": classes, "colours": assign_class_colours(classes)}
        return validate_settings(cls, values | {"provenance": {"made_by": "import"}})

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bit_depth(self) -> int | None:
        """`value_range` as a bit depth, if it is one."""
        return self.value_range.bit_depth if self.value_range else None

    @model_validator(mode="before")
    @classmethod
    def _convert_bit_depth(cls, stored: Any) -> Any:
        """A stored `bit_depth` is the range of a file without `value_range`."""
        if isinstance(stored, dict) and "bit_depth" in stored:
            bit_depth = (stored := dict(stored)).pop("bit_depth")
            stored.setdefault("value_range", parse_value_range(bit_depth, None))
        return stored

    @model_validator(mode="after")
    def _check_colour_count(self) -> Self:
        if len(self.colours) != len(self.classes):
            raise ValueError(
                f"expected one colour for each of {len(self.classes)} classes, got {len(self.colours)}"
            )
        return self

    @field_serializer("resize")
    def _serialise_resize(self, resize: TilingRule) -> dict[str, Any]:
        return resize.model_dump(exclude=None if resize.window else {"window", "stride"})

    def with_provenance(self, **changes: Any) -> Self:
        return self.model_copy(update={"provenance": self.provenance.model_copy(update=changes)})

    def with_details(self, **changes: Any) -> Self:
        """Return a copy in which the fields `changes` of `provenance.details` are replaced."""
        return self.with_provenance(details=self.provenance.details.model_copy(update=changes))
