"""The data that a report shows beyond the scores. A run stores them, so a report needs no dataset."""

from typing import Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict


class FindingsRecord(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", defer_build=True)


class ExampleImage(FindingsRecord):
    rank: str
    """Such as "worst"."""
    name: str
    accuracy: float
    trust: float
    picture: bytes
    """A small JPEG."""
    truth: bytes
    prediction: bytes
    """Greyscale PNGs of the JPEG's size, with the dataset's class indices."""
    before: bytes | None = None
    """The prediction of the model before adaptation, in the same format."""


class LowTrustImage(FindingsRecord):
    """One of the unlabelled images with the lowest trust."""

    name: str
    trust: float
    picture: bytes
    prediction: bytes
    """As in `ExampleImage`, with the model's class indices."""


class DatasetDetails(FindingsRecord):
    """The details of one model on one evaluation set."""

    dataset: str
    fingerprint: str
    held_out: bool
    """Whether the set is a held-out part of a source."""
    classes: list[str]
    confusion: list[list[int]]
    """As `ConfusionMatrix.counts`."""
    bins: list[tuple[float, float, float]]
    """As `CalibrationAccumulator.compute_bins`."""
    accuracy: list[float]
    trust: list[float]
    """`accuracy` and `trust` have one value for each image."""
    examples: list[ExampleImage]


class FeatureSamples(FindingsRecord):
    """The outputs of the methods' probes on a subsample of a dataset."""

    dataset: str
    is_source: bool
    styles_before: list[list[float]] = []
    styles_after: list[list[float]] = []
    """For each image, the channel means and standard deviations at the first site."""
    embeddings: list[list[float]] = []
    labels: list[int] = []
    """The true class of each embedded pixel, among the model's."""


class BasesRecord(FindingsRecord):
    """The learned style bases and prototypes that are in use."""

    styles: list[list[float]] = []
    prototypes: list[list[float]] = []
    labels: list[int] = []
    """The class of each prototype."""


class CorruptionScores(TypedDict):
    miou: list[float]
    trust: list[float]
    """`miou` and `trust` have one value for each severity level. Level 0 is the clean images."""
    seen_in_training: list[str] | None
    """The training augmentations that resemble the corruption. None if some training is unknown."""


class SweepRecord(FindingsRecord):
    model: str
    dataset: str
    fingerprint: str
    images: int
    protocol: dict[str, Any]
    corruptions: dict[str, CorruptionScores]


class Findings(FindingsRecord):
    format_version: Literal[1]
    model_digest: str = ""
    """The digest of the run's model file when these findings were collected."""
    details: list[DatasetDetails] = []
    features: list[FeatureSamples] = []
    bases: BasesRecord | None = None
    sweeps: list[SweepRecord] = []
    doubtful: list[LowTrustImage] = []

    def drop_images(self) -> Self:
        details = [record.model_copy(update={"examples": []}) for record in self.details]
        return self.model_copy(update={"details": details, "doubtful": []})

    def _outdates(self, record: DatasetDetails | SweepRecord) -> bool:
        """Whether these findings have the dataset of `record` with another fingerprint."""
        return any(
            new.dataset == record.dataset and new.fingerprint != record.fingerprint for new in self.details
        )

    def find_changed_datasets(self, newer: Self) -> set[str]:
        """The names of the datasets whose fingerprint differs in `newer`."""
        return {record.dataset for record in self.details if newer._outdates(record)}

    def merge(self, newer: Self) -> Self:
        """Add `newer`. A set keeps `held_out` and its sweep while its fingerprint is unchanged."""
        held_out = {record.fingerprint for record in self.details + newer.details if record.held_out}
        details = {
            record.dataset: record.model_copy(update={"held_out": record.fingerprint in held_out})
            for record in self.details + newer.details
        }
        sweeps = {
            record.dataset: record for record in self.sweeps + newer.sweeps if not newer._outdates(record)
        }
        features = {(record.dataset, record.is_source): record for record in self.features + newer.features}
        return self.model_copy(
            update={
                "details": list(details.values()),
                "features": list(features.values()),
                "bases": newer.bases or self.bases,
                "sweeps": list(sweeps.values()),
                "doubtful": newer.doubtful or self.doubtful,
            }
        )
