"""The types of `Provenance.details`: the training run that produced a model, or the members of an average."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Tag, model_serializer, model_validator

from dgseg.augment.settings import Preset


class StoredRecord(BaseModel):
    """A JSON object that serialises with the keys it was built from, in order, including unknown ones."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)
    _keys: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _remember_keys(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        record = validate(values)
        if isinstance(values, dict):
            record._keys = tuple(values)
        return record

    @model_serializer(mode="wrap")
    def _restore_keys(self, serialise: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        values = serialise(self)
        keys = self.model_fields_set & values.keys()
        return {key: values[key] for key in (*self._keys, *values) if key in keys}


class SourceRecord(StoredRecord):
    """A labelled dataset that a model was trained on. `name` and `skipped` are base names, never paths."""

    name: str
    kind: str = "folder"
    split: str = "all"
    images: int
    skipped: list[str] = []
    fingerprint: str
    bit_depth: int | None = None
    value_range: list[int] | None = None
    gap_classes: list[str] = []
    image_size: list[int] | None = None
    """The height and width of the image with the median pixel count."""


class EncoderRecord(StoredRecord):
    name: str
    weights: str


class EffectsRecord(StoredRecord):
    probability: float = 0
    kinds: list[str] = []


class AugmentRecord(StoredRecord):
    effects: EffectsRecord = EffectsRecord()


class RecipeRecord(StoredRecord):
    """The keys of a stored recipe that readers use. `model_dump()` returns all keys.

    It is not a `Recipe`, so that a model opens even if the methods that trained it are not installed.
    """

    steps: int
    seed: int
    init: str = ""
    teacher: str = ""
    adapt: bool = False
    encoder: EncoderRecord
    augment: AugmentRecord = AugmentRecord()
    methods: dict[str, Any] = {}


class ModelRecord(StoredRecord):
    """The details that any model can have. An imported model has no others."""

    saved_from_python: bool = False
    """Whether `Predictor.save` wrote the file, and may therefore overwrite it."""

    @property
    def trainings(self) -> list["TrainingRecord"]:
        return []


class TrainingRecord(ModelRecord):
    """The training of one member. The fields from `member` on are None until they are known."""

    recipe: RecipeRecord
    sources: list[SourceRecord]
    own_methods: list[str] = []
    """The class names of the `Method` instances that the caller passed in addition to the recipe's."""
    added_classes: list[str] = []
    """The classes that this and earlier adaptations appended to the initial model's."""
    member: int | None = None
    preset: Preset | None = None
    seed: int | None = None
    trained_on: str | None = None
    processes: int | None = None
    training_seconds: float | None = None
    stopped_in_step: int | None = None

    @property
    def trainings(self) -> list["TrainingRecord"]:
        return [self]


class AverageRecord(ModelRecord):
    average: dict[str, Any] = {}
    """The `AverageSettings`, with normalised weights."""
    members: list["AnyModelRecord"]

    @property
    def trainings(self) -> list[TrainingRecord]:
        return [training for member in self.members for training in member.trainings]


def _get_record_tag(record: object) -> str:
    keys = vars(record) if isinstance(record, ModelRecord) else record if isinstance(record, dict) else {}
    return "training" if "recipe" in keys else "average" if "members" in keys else "import"


type AnyModelRecord = Annotated[
    Annotated[TrainingRecord, Tag("training")]
    | Annotated[AverageRecord, Tag("average")]
    | Annotated[ModelRecord, Tag("import")],
    Discriminator(_get_record_tag),
]
