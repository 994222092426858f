"""The typed `Provenance.details`."""

import json
import tarfile
from pathlib import Path

import pytest

from dgseg.modelfile.config import Provenance
from dgseg.modelfile.records import AverageRecord, ModelRecord, TrainingRecord

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
RECIPE = {"seed": 0, "unknown": [1], "encoder": {"weights": "random", "name": "mit_b0"}, "steps": 2}
TRAINING = {"recipe": RECIPE, "sources": [{"name": "sim", "images": 3, "fingerprint": "abc"}], "member": 0}


def iter_stored_provenances(archive_path):
    with tarfile.open(archive_path) as archive:
        for member in archive:
            if member.isfile() and member.name.endswith(".safetensors"):
                file = archive.extractfile(member)
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                if config := header.get("__metadata__", {}).get("dgseg"):
                    yield json.loads(config)["provenance"]


@pytest.mark.parametrize("name", ["format-1", "release-0.4.0", "release-0.8.0"])
def test_details_of_stored_models_round_trip(name):
    provenances = list(iter_stored_provenances(STORED_DIRECTORY / f"{name}.tar.xz"))
    assert provenances
    for stored in provenances:
        written = json.loads(Provenance(**stored).model_dump_json())
        assert json.dumps(written["details"]) == json.dumps(stored["details"])


@pytest.mark.parametrize(
    ("details", "record_type", "training_count"),
    [
        ({}, ModelRecord, 0),
        (TRAINING, TrainingRecord, 1),
        ({"members": [TRAINING, {"members": [TRAINING, {}]}], "unknown": None}, AverageRecord, 2),
    ],
)
def test_details_keep_key_order_and_unknown_keys(details, record_type, training_count):
    provenance = Provenance(made_by="train", details=details)
    assert type(provenance.details) is record_type and len(provenance.trainings) == training_count
    updated = provenance.details.model_copy(update={"saved_from_python": True})
    assert json.dumps(updated.model_dump()) == json.dumps(details | {"saved_from_python": True})


def test_source_record_defaults_to_a_full_directory():
    (source,) = Provenance(made_by="train", details=TRAINING).sources
    assert (source.kind, source.split, source.skipped) == ("folder", "all", [])
