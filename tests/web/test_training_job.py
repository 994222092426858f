import subprocess
import sys

import pytest

from dgseg.errors import DgsegError
from dgseg.web.training_job import TrainingJob, TrainingStatus

REPORTING_SCRIPT = """
import time
from dgseg.web.training_job import JsonProgress, terminate_with_parent
terminate_with_parent()
progress = JsonProgress()
progress.warn("Few labels.")
with progress.task("Training", 5, done=2) as advance:
    advance("loss 1")
    time.sleep(60)
"""


def start_job(script, run_directory, on_success=None):
    run_directory.mkdir()
    return TrainingJob([sys.executable, "-c", script, run_directory], run_directory, on_success)


def test_job_reports_progress_and_cancel_deletes_run(tmp_path, wait_until):
    job = start_job(REPORTING_SCRIPT, tmp_path / "run")
    wait_until(lambda: job.status.completed == 3)
    assert (job.status.task, job.status.total, job.status.warnings) == ("Training", 5, ("Few labels.",))
    job.cancel()
    assert job.status == TrainingStatus("cancelled") and not (tmp_path / "run").exists()


def test_training_process_exits_when_server_is_gone():
    result = subprocess.run(
        [sys.executable, "-c", REPORTING_SCRIPT], input="", timeout=30, capture_output=True
    )
    assert result.returncode == -15


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        (
            "import sys; print('log'); sys.exit(f'Error: {sys.argv[1]}/a.png is corrupt.')",
            "a.png is corrupt.",
        ),
        ("1 / 0", "exited with status 1. ZeroDivisionError: division by zero"),
        ("import os; os.kill(os.getpid(), 9)", "killed by signal 9. Check the free memory."),
    ],
)
def test_job_reports_failure(tmp_path, wait_until, script, expected_error):
    job = start_job(script, tmp_path / "run")
    wait_until(lambda: job.status.state == "failed")
    assert job.status.error.endswith(expected_error) and str(tmp_path) not in job.status.error


def test_job_keeps_rejected_model(tmp_path, wait_until):
    job = start_job(
        "import sys; open(sys.argv[1] + '/rejected.safetensors', 'w'); sys.exit(1)", tmp_path / "run"
    )
    wait_until(lambda: job.status.state == "failed")
    assert (tmp_path / "run" / "rejected.safetensors").exists()


def test_job_fails_if_model_cannot_be_loaded(tmp_path, wait_until):
    def load_model():
        raise DgsegError("The model is corrupt.")

    job = start_job("", tmp_path / "run", load_model)
    wait_until(lambda: job.status.state == "failed")
    assert job.status.error == "The model is corrupt."
