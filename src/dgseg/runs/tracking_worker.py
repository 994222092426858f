"""The process that calls MLflow or W&B: `python -m dgseg.runs.tracking_worker NAME`.

Each line of its input is a JSON array of a backend's method name and its arguments. The first is "start", and
the last "finish". Its output has one line for each failure.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

from dgseg.files import read_text, write_text
from dgseg.optional import import_optional
from dgseg.signals import STOP_SIGNALS

RunStatus = Literal["FINISHED", "FAILED", "KILLED"]

_DEFAULT_PROJECT = "dgseg"
_MAX_MLFLOW_KEY_LENGTH = 250


class MlflowBackend:
    def __init__(self, name: str, id_path: Path, settings: Mapping[str, Any]) -> None:
        self._mlflow = mlflow = import_optional("mlflow", "mlflow")
        self._client = mlflow.MlflowClient()
        run = self._find_run(read_text(id_path)) if id_path.exists() else None
        if run is None:
            run = self._client.create_run(self._find_or_create_experiment(), run_name=name)
            write_text(id_path, run.info.run_id)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        values = {_to_mlflow_key(key): str(value) for key, value in settings.items()}
        # A parameter cannot be changed, but a resumed run may change a setting such as `workers`.
        new_keys = sorted(values.keys() - run.data.params.keys())
        self._client.log_batch(
            self._run_id, params=[mlflow.entities.Param(key, values[key]) for key in new_keys]
        )

    def _find_run(self, run_id: str) -> Any:
        """Return None if the store does not have the run, or the user has deleted it."""
        try:
            run = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _find_or_create_experiment(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
        return self._mlflow.set_experiment(name).experiment_id

    def log_curves(self, metrics: Mapping[str, float], step: int) -> None:
        timestamp = time.time_ns() // 10**6
        entries = [
            self._mlflow.entities.Metric(_to_mlflow_key(name), value, timestamp, step)
            for name, value in metrics.items()
        ]
        self._client.log_batch(self._run_id, metrics=entries)

    log_scores = log_curves

    def finish(self, status: RunStatus) -> None:
        self._client.set_terminated(self._run_id, status)


def _to_mlflow_key(name: str) -> str:
    """MLflow accepts only normalised relative paths of certain characters: `a@val` becomes `a_val`."""
    parts = (re.sub(r"[^\w. -]|^\.+$", "_", part) for part in name.split("/") if part)
    return "/".join(parts)[:_MAX_MLFLOW_KEY_LENGTH].rstrip("/")


class WandbBackend:
    def __init__(self, name: str, id_path: Path, settings: Mapping[str, Any]) -> None:
        wandb = import_optional("wandb", "wandb")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            id=read_text(id_path) if id_path.exists() else None,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", id_path.parent),
            config=settings,
            allow_val_change=True,
            # System metrics and metadata would describe this process, and query cloud metadata services.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_machine_info=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        write_text(id_path, self._run.id)
        # W&B's own step must increase, but each member starts from 0, and a resumed run may repeat steps.
        self._run.define_metric("*", step_metric="step")

    def log_curves(self, metrics: Mapping[str, float], step: int) -> None:
        self._run.log({**metrics, "step": step})

    def log_scores(self, metrics: Mapping[str, float], _step: int) -> None:
        self._run.summary.update(metrics)

    def finish(self, status: RunStatus) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


BACKENDS: dict[str, type[MlflowBackend | WandbBackend]] = {"mlflow": MlflowBackend, "wandb": WandbBackend}


def serve_requests(backend_name: str) -> None:
    for number in STOP_SIGNALS:  # the training process sends "finish" once it has saved a checkpoint
        signal.signal(number, signal.SIG_IGN)
    backend = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            with redirect_stdout(sys.stderr):
                if method == "start":
                    name, id_path, settings = arguments
                    Path(id_path).parent.mkdir(parents=True, exist_ok=True)
                    backend = BACKENDS[backend_name](name, Path(id_path), settings)
                else:
                    getattr(backend, method)(*arguments)
        except Exception as error:  # a later request may succeed
            print(" ".join(f"{type(error).__name__}: {error}".split()), flush=True)
        if backend is None or method == "finish":
            return
    if backend:  # the training process was killed
        backend.finish("KILLED")


if __name__ == "__main__":
    serve_requests(sys.argv[1])
