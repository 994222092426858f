"""The JSON documents that describe a labelling project to its page."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dgseg.errors import escape_non_utf8
from dgseg.labelling.records import ImageInfo
from dgseg.labelling.session import LabelSession
from dgseg.web.label_service import LabelService
from dgseg.web.redaction import redact_paths

_MAX_COMMAND_INPUT_COUNT = 5


def _redact_optional(message: str | None) -> str | None:
    return message and redact_paths(message)


def describe_image(info: ImageInfo) -> dict[str, Any]:
    return {
        "id": info.id,
        "name": escape_non_utf8(info.name),
        "state": info.state,
        "is_test": info.is_test,
        "revision": info.revision,
        "labelled_fraction": info.labelled_fraction,
        "accuracy": info.accuracy,
        "error": _redact_optional(info.error),
    }


def describe_project(service: LabelService) -> dict[str, Any]:
    """What the page loads once. `id` is the same after a restart, and keys the page's unsaved edits."""
    directory = service.project.directory.resolve()
    cursor, _ = service.get_changes(None)
    return {
        "id": hashlib.sha256(os.fsencode(directory)).hexdigest()[:16],
        "server_id": service.id,
        "name": escape_non_utf8(directory.name),
        "cursor": cursor,
        "images": list(map(describe_image, service.project.list_images())),
    }


def describe_status(service: LabelService, image_id: str | None, cursor: int | None) -> dict[str, Any]:
    """What the page polls. It lists only `image_id` and the images that have changed since `cursor`."""
    project = service.project
    is_refitting = service.is_refitting  # read first: if it is false, `model_revision` below is final
    status = project.get_status(image_id)
    cursor, changed_ids = service.get_changes(cursor)
    if image_id:  # another process may have edited it
        changed_ids.add(image_id)
    undo_count, redo_count = project.get_history_depth(image_id) if image_id else (0, 0)
    return {
        "cursor": cursor,
        "images": [describe_image(project.get_image_info(changed_id)) for changed_id in changed_ids],
        "classes": [
            {"name": name, "colour": colour, "pixel_count": pixel_count}
            for name, colour, pixel_count in zip(
                project.classes, project.colours, status.class_pixel_counts, strict=False
            )
        ],
        "sam": status.sam,
        "sam_error": _redact_optional(status.sam_error),
        "model": status.model,
        "model_error": _redact_optional(status.model_error) or service.refit_error,
        "model_revision": status.model_revision,
        "is_refitting": is_refitting,
        "is_embedding_ready": status.is_embedding_ready,
        "is_prediction_ready": status.is_prediction_ready,
        "undo_count": undo_count,
        "redo_count": redo_count,
        "training": asdict(service.training_status),
    }


def describe_model(project: LabelSession, inputs: Sequence[str]) -> dict[str, Any]:
    """The accuracy history, and the scores and commands of the model that the project has trained, if any."""
    model_path = Path(project.model_path or "").resolve()
    is_trained = project.model_path is not None and model_path.is_relative_to(project.directory.resolve())
    scores = project.get_test_scores()
    return {
        "accuracy_history": project.get_accuracy_history(),
        "run_name": escape_non_utf8(model_path.name) if is_trained else None,
        "commands": _build_commands(model_path, inputs) if is_trained else [],
        "test_scores": scores and {name: value for name, value in asdict(scores).items() if name != "run"},
    }


def _build_commands(model_path: Path, inputs: Sequence[str]) -> list[dict[str, str]]:
    """Paths are absolute, because the user runs these commands in another terminal."""
    input_paths = ["IMAGES"]
    if 0 < len(inputs) <= _MAX_COMMAND_INPUT_COUNT:
        input_paths = [str(Path(path).expanduser().absolute()) for path in inputs]
    arguments_by_title = {
        "Predict": ["predict", str(model_path), *input_paths, "--out", "predictions"],
        "Export to ONNX": ["export", str(model_path), "--out", "model.onnx"],
    }
    return [
        {"title": title, "text": escape_non_utf8(shlex.join(["dgseg", *arguments]))}
        for title, arguments in arguments_by_title.items()
    ]
