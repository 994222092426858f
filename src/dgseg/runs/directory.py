"""The run directory: its layout, its locks, and reading and writing its files."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from dgseg.errors import DgsegError
from dgseg.evaluation.findings import Findings
from dgseg.evaluation.records import EvalResult, EvalResults, build_eval_results
from dgseg.files import parse_json, read_text, remove_partial_files, write_text
from dgseg.messages import format_option
from dgseg.modelfile.loading import REJECTED_MODEL_FILE
from dgseg.modelfile.records import SourceRecord
from dgseg.recipes.recipe import Recipe
from dgseg.report.signature import is_report_file
from dgseg.runs.migrations import migrate_record, migrate_result
from dgseg.settings import validate_settings

RUN_FORMAT_VERSION = 1

_MAX_FINDINGS_BYTES = 2**30

# All files that a run writes, except its report, which is recognised by its content.
# Any other file in the directory belongs to the user, and is never changed.
_RUN_FILE_PATTERNS = (
    "model.safetensors",
    REJECTED_MODEL_FILE,
    "results.json",
    "findings.json",
    "members/*/model.safetensors",
    "checkpoints/member-*.safetensors",
    "logs/member-*/events.out.tfevents.*",
    "logs/*.run-id",
    "logs/member-*/*.run-id",
    "recipe.toml",
    "run.json",  # written first and deleted last, so that a killed command never leaves files without it
)


class RunRecord(BaseModel):
    """The content of `run.json`, which identifies a run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format_version: int = RUN_FORMAT_VERSION
    start: str | None
    """The fingerprint of the initial weights."""
    sources: list[SourceRecord]
    mixing: str | None = None
    """The fingerprint of the PixMix, reference and unlabelled images. None if the run did not record it."""
    teacher: str | None = None
    """The fingerprint of the teacher."""
    own_methods: list[str] = []
    """The class names of the caller's custom methods."""
    recipe: dict[str, Any]


class RunDirectory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.model_path = root / "model.safetensors"
        self.rejected_model_path = root / REJECTED_MODEL_FILE
        """Where an adaptation keeps a model that scored worse than its initial model."""
        self.results_path = root / "results.json"
        self.findings_path = root / "findings.json"
        self.report_path = root / "report.html"
        self._record_path = root / "run.json"

    @property
    def trained_model_path(self) -> Path:
        """The result of training, whether published or rejected."""
        is_rejected = self.rejected_model_path.exists() and not self.model_path.exists()
        return self.rejected_model_path if is_rejected else self.model_path

    def get_member_model_paths(self, member_count: int) -> list[Path]:
        """The model file of a single member is `model_path`."""
        if member_count == 1:
            return [self.model_path]
        return [self.root / "members" / str(index) / "model.safetensors" for index in range(member_count)]

    def get_checkpoint_path(self, member_index: int) -> Path:
        return self.root / "checkpoints" / f"member-{member_index}.safetensors"

    def get_log_directory(self, member_index: int) -> Path:
        return self.root / "logs" / f"member-{member_index}"

    def get_tracker_id_path(self, tracker: str, member_index: int | None) -> Path:
        """The file with the identifier of the tracker's run, for the whole run or for one member's job."""
        directory = self.root / "logs" if member_index is None else self.get_log_directory(member_index)
        return directory / f"{tracker}.run-id"

    def exists(self) -> bool:
        return self._record_path.is_file()

    def refresh_listing(self) -> Self:
        """List the directories, since until then a network file system may hide another machine's writes."""
        with suppress(OSError):
            for directory in (
                self.root.parent,
                self.root,
                self.root / "members",
                *self.root.glob("members/*"),
            ):
                next(directory.iterdir(), None)
        return self

    def list_files(self) -> list[Path]:
        """List the existing files that training would replace, except the report."""
        return [path for pattern in _RUN_FILE_PATTERNS for path in self.root.glob(pattern)]

    def is_run_file(self, path: Path) -> bool:
        """Whether training would replace the model file `path`, or the model in the directory `path`."""
        model_path = path / "model.safetensors" if path.is_dir() else path
        return model_path.resolve() in map(Path.resolve, self.list_files())

    def delete_files(self) -> None:
        if is_report_file(self.report_path):
            self.report_path.unlink()
        for path in self.list_files():
            path.unlink()

    def lock_setup(self) -> FileLock:
        """Create the directory, and return the lock for creating, validating and deleting the run."""
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / ".lock-setup")

    @contextmanager
    def lock_members(self, indices: Sequence[int], include_existing: bool) -> Iterator[None]:
        """Lock the members `indices` without waiting. Deleting a run needs `include_existing` locks too."""
        lock_paths = {self.root / f".lock-member-{index}" for index in indices}
        if include_existing:
            lock_paths.update(self.root.glob(".lock-member-*"))
        with ExitStack() as locks:
            try:
                for path in lock_paths:
                    locks.enter_context(FileLock(path).acquire(blocking=False))
            except Timeout:
                raise DgsegError(
                    f"Another command is training in {self.root}. Wait, or choose another ",
                    format_option("out"),
                    ".",
                ) from None
            yield

    def read_record(self) -> RunRecord:
        record = _read_json(self._record_path)
        if record.get("format_version") != RUN_FORMAT_VERSION:
            raise DgsegError(
                f"{self._record_path} is not of run format {RUN_FORMAT_VERSION}. Upgrade dgseg if a newer "
                "version wrote it, or choose another directory."
            )
        with _translate_format_errors(self._record_path):
            return RunRecord.model_validate(migrate_record(record))

    def write_record(self, record: RunRecord, recipe: Recipe) -> None:
        for path, text in (
            (self._record_path, json.dumps(record.model_dump(), indent=2) + "\n"),
            (self.root / "recipe.toml", recipe.to_toml()),
        ):
            remove_partial_files(path)
            write_text(path, text)

    def read_recipe(self) -> Recipe:
        """Read the trained recipe from `run.json`. `recipe.toml` is only a copy, which the user may edit."""
        return validate_settings(Recipe, self.read_record().recipe)

    def get_score_groups(self) -> dict[str, list[str]]:
        """Return the model names in results: of the members, and of the average with every decoder."""
        recipe = self.read_recipe()
        members = recipe.member_names
        decoders = [
            "average" if index == recipe.average.decoder else f"average with decoder {index}"
            for index in range(len(members))
        ]
        return {"members": members, "decoders": decoders if len(members) > 1 else []}

    def get_final_model_name(self) -> str:
        """Return the name under which `model_path` is scored."""
        return "average" if self.get_score_groups()["decoders"] else "model"

    def merge_scores(self, new_results: Sequence[EvalResult], findings: Findings) -> EvalResults:
        """Add `new_results` to the stored ones, dropping those that they replace or whose dataset changed."""
        groups, changed_datasets = self.get_score_groups(), set()
        model_order = groups["members"] + groups["decoders"]
        with suppress(DgsegError):  # only the report requires valid findings
            changed_datasets = self._read_findings_file().find_changed_datasets(findings)
        with _translate_format_errors(self.results_path):
            stored = _read_json(self.results_path)["results"] if self.results_path.exists() else []
            kept = [migrate_result(result) for result in stored if result["dataset"] not in changed_datasets]
            latest = {(result["model"], result["dataset"]): result for result in (*kept, *new_results)}
            for result in kept:
                if result.get("used_for_selection"):
                    latest[result["model"], result["dataset"]].setdefault("used_for_selection", True)
            results = sorted(latest.values(), key=lambda result: model_order.index(result["model"]))
            return build_eval_results(results, groups)

    def write_scores(self, scores: EvalResults) -> None:
        write_text(self.results_path, json.dumps(scores, indent=2) + "\n")

    def load_findings(self) -> Findings:
        stored = self._read_findings_file()
        with self.trained_model_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if stored.model_digest not in ("", digest):
            raise DgsegError(
                f"{self.model_path} has been replaced since it was scored. Restore the original model, or "
                "delete the run's results.json and findings.json and score it again."
            )
        return stored.model_copy(update={"model_digest": digest})

    def add_findings(self, findings: Findings) -> None:
        with FileLock(self.root / ".lock-findings"):
            merged = self.load_findings().merge(findings)
            if not self.read_recipe().keep_pictures:
                merged = merged.drop_images()
            remove_partial_files(self.findings_path)
            write_text(self.findings_path, json.dumps(merged.model_dump(mode="json")))

    def _read_findings_file(self) -> Findings:
        if not self.findings_path.exists():
            return Findings(format_version=1)
        try:
            return Findings.model_validate(parse_json(read_text(self.findings_path, _MAX_FINDINGS_BYTES)))
        except ValueError:
            raise DgsegError(
                f"{self.findings_path} is damaged, or from a newer dgseg. Upgrade dgseg, or remove the file "
                "and score the run again."
            ) from None


def _read_json(path: Path) -> dict[str, Any]:
    with _translate_format_errors(path):
        return dict(parse_json(read_text(path)))


@contextmanager
def _translate_format_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DgsegError(f"{path} is damaged. Restore it, or choose another directory.") from None
