"""benchmarks/gpu_check.py continues after a failed part, and its comparisons detect injected errors."""

import json
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import pytest

from dgseg import Recipe
from dgseg.methods.settings import _BUILTIN_ENTRY_POINTS
from dgseg.training import losses

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the script needs process groups")


@pytest.fixture
def import_script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module


@pytest.mark.slow
def test_runner_records_each_outcome_and_continues(import_script, tmp_path):
    runner, out = import_script("gpu_runner"), tmp_path / "check.json"
    start = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r}); from gpu_runner import *\n"
    codes = {
        "crashed": "record_measurement('before', 1); os.kill(os.getpid(), 9)",
        "failed": "with record_errors('first'): 1 / 0\n"
        "check_at_most('second', float('nan'), 1); check_at_most('third', 1, 1)",
        "missed": "check_at_least('speed', 2.4, 2.5, True)",
        "partly skipped": "check_at_most('error', 0, 1)\n"
        "with record_errors('a'), skip_if_not_installed(): import not_there",
        "passed": f"assert json.load(open({str(out)!r}))['parts']['crashed']['checks']\n"
        "check_at_most('a', 0, 1)",
        "skipped": "with record_errors('a'): raise SkipTest('no GPU')",
    }
    parts = [runner.Part(name, [sys.executable, "-c", start + code], 60) for name, code in codes.items()]
    parts.insert(0, runner.Part("timed out", ["sleep", "60"], 0.1))
    results = runner.Results(out, tmp_path, [*(part.name for part in parts), "not run"])
    results.run(parts, jobs=1, until=120)
    results.run([runner.Part("not run", ["true"], 60)], jobs=1, until=0)

    records = json.loads(out.read_text())["parts"]
    assert [part["status"] for part in records.values()] == ["timed out", *codes, "not run"]
    assert records["skipped"]["checks"] == [{"name": "a", "status": "skipped", "message": "no GPU"}]
    assert list(results.problems()) == [
        "timed out: timed out",
        "crashed: crashed",
        "failed, first: ZeroDivisionError: division by zero",
        "failed, second: nan, and should be at most 1",
        "missed, speed: 2.4, and should be at least 2.5",
        "not run: not run",
    ]


def test_parts_exist_and_cover_every_method(import_script):
    check = import_script("gpu_check")
    for _, function, _ in check.PARTS.values():
        module, _, name = function.partition(".")
        assert callable(getattr(import_script(module), name))
    used = {method for name in check.RECIPES.values() for method in Recipe.named(name).methods}
    assert used == {point.name for point in _BUILTIN_ENTRY_POINTS} - {"teaching"}


@pytest.mark.slow
def test_step_check_detects_wrong_loss_and_lossy_checkpoint(import_script, tmp_path, source, monkeypatch):
    steps = import_script("gpu_steps")
    monkeypatch.setattr(steps, "list_small_sources", lambda _: [source])
    subject = steps.Subject("fast", Namespace(on_gpu=False, temporary_directory=tmp_path))
    reference, _ = subject.trace(steps.CPU, resume=False)
    assert subject.trace(steps.CPU, resume=True)[0].errors(reference) == {
        "loss": 0,
        "gradient": 0,
        "update": 0,
    }

    dice, load = losses.compute_dice_loss, steps.load_checkpoint
    monkeypatch.setattr(losses, "compute_dice_loss", lambda logits, labels: dice(logits, labels.flip(0)) * 2)
    errors = subject.trace(steps.CPU, resume=False)[0].errors(reference)
    assert errors["loss"] > steps.TOLERANCES["transformer"]["bf16"][0]
    assert errors["gradient"] > steps.TOLERANCES["transformer"]["bf16"][1]

    monkeypatch.setattr(
        steps,
        "load_checkpoint",
        lambda path, trainer: (load(path, trainer), trainer.optimizer.state.popitem()),
    )
    with pytest.raises(AssertionError, match="keys of the mappings do not match"):
        subject.trace(steps.CPU, resume=True)
