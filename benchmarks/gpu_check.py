"""Check dgseg on a CUDA device in under eight minutes, without a network, and write one JSON file.

    python benchmarks/gpu_check.py [--out gpu-check.json] [--only PART...]
        [--weights FILE --source DATA... --eval DATA [--cpu-miou SCORE]]

`--device cpu` runs it at tiny sizes. docs/gpu-check.md says what each part shows.
"""

import argparse
import faulthandler
import os
import runpy
import signal
import sys
import tempfile
import warnings
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path
from typing import Any

from gpu_runner import Part, Results, record_check, record_errors, skip_if_not_installed

import dgseg
from dgseg.signals import raise_on_signals
from dgseg.threads import count_usable_cores

TESTS = Path(__file__).resolve().parents[1] / "tests"
RECIPES = {
    **{name: name for name in ("best", "strong", "fast")},
    "revt": "revt-b2",
    **{
        name: f"{name}-small"
        for name in ("spcnet", "wildnet", "pinthemem", "sansaw", "robustnet", "mldg", "drpc", "fsdr", "ibn")
    },
}
"""The slowest to compile come first."""

Plan = dict[str, tuple[float, str, tuple[object, ...]]]
"""Maps a part's name to its timeout in seconds, its function as module.name, and the arguments."""

SETUP_PARTS: Plan = {
    "machine": (60, "gpu_check.record_machine", ()),
    "datasets": (60, "gpu_files.write_datasets", ()),
}
CONCURRENT_PARTS: Plan = {
    "user-data": (255, "gpu_files.train_on_user_data", ()),
    **{
        file.stem.replace("test_", "tests-").replace("_", "-"): (255, "gpu_check.run_gpu_tests", (file,))
        for file in sorted(TESTS.rglob("test_*.py"))
        if "mark.gpu" in file.read_text("utf-8")
    },
    **{f"steps-{name}": (255, "gpu_steps.check_recipe", (recipe,)) for name, recipe in RECIPES.items()},
}
TIMING_PARTS: Plan = {
    "speed-graphs": (70, "gpu_graphs.compare_graphs", ()),
    "speed-training": (70, "gpu_speed.time_training", ()),
    "speed-inference": (60, "gpu_speed.time_inference", ()),
    "speed-label": (40, "gpu_label.time_clicks", ()),
    "files-train": (50, "gpu_files.time_fast_training", ()),
    "files-eval": (50, "gpu_files.time_evaluation", ()),
    "files-strong": (70, "gpu_files.time_strong_training", ()),
    "files-predict": (40, "gpu_files.time_prediction", ()),
    "serve": (70, "gpu_files.time_serving", ()),
}
PARTS = SETUP_PARTS | CONCURRENT_PARTS | TIMING_PARTS
SECONDS = 465
CONCURRENT_TIME_FRACTION = 0.58


def record_machine(options: argparse.Namespace) -> None:
    record_check("dgseg info", "measured", value=dgseg.info(), package=str(Path(dgseg.__file__).parent))


def run_gpu_tests(options: argparse.Namespace, file: Path) -> None:
    """`pytest -m gpu` on one file."""
    sys.path[:0] = str(file.parent), str(TESTS)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with skip_if_not_installed():
        import pytest

        for path in (TESTS / "conftest.py", file):
            runpy.run_path(str(path))

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.nodeid.partition("::")[2]
            if report.skipped:
                record_check(name, "skipped", message=report.longrepr[2])
            elif report.failed:
                record_check(name, "failed", message=report.longreprtext[-4000:])
            elif report.when == "call":
                record_check(name, "passed")

    quiet = ["-v", "--tb=native", "-o", "addopts=", "-p", "no:cacheprovider"]
    basetemp = f"--basetemp={options.temporary_directory / file.stem}"
    code = pytest.main([str(file), "-m", "gpu", basetemp, *quiet], [Recorder()])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {code!r}")


def run_part(options: argparse.Namespace) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    warnings.filterwarnings("error", "The network cannot be folded")
    _, function, arguments = PARTS[options.part]
    module, _, name = function.partition(".")
    with record_errors(options.part):
        getattr(import_module(module), name)(options, *arguments)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="PART", help="names, or such as 'steps-*'"
    )
    parser.add_argument("--jobs", type=int, help="how many parts run concurrently")
    parser.add_argument("--slowdown", type=float, default=1, help="a factor on all timeouts")
    parser.add_argument("--weights", help="DINOv2-S, as 'encoder.weights' takes it")
    parser.add_argument("--source", nargs="+", metavar="DATA", help="to train 'fast' on")
    parser.add_argument("--eval", metavar="DATA", help="to score that run on")
    parser.add_argument("--cpu-miou", type=float, help="the score of the same run on a CPU")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--temporary-directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    for pattern in options.only:
        if not any(fnmatch(name, pattern) for name in PARTS):
            parser.error(f"No part is called '{pattern}'. Choose from: {', '.join(PARTS)}.")
    user_inputs = options.weights, options.source, options.eval
    if (any(user_inputs) or options.cpu_miou is not None) and not all(user_inputs):
        parser.error("Pass --weights, --source and --eval together.")
    if options.slowdown <= 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("Expected --slowdown > 0 and --jobs > 0.")
    options.on_gpu = options.device == "cuda"
    return options


def main() -> None:
    options = parse_arguments()
    if options.part:
        run_part(options)
        return
    jobs = options.jobs or (
        min(len(CONCURRENT_PARTS), count_usable_cores() * 5 // 4) if options.on_gpu else 1
    )
    selected = [
        name
        for name in PARTS
        if name in SETUP_PARTS or any(fnmatch(name, pattern) for pattern in options.only)
    ]
    with raise_on_signals(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        environment = {
            "HF_HUB_OFFLINE": "1",
            "DGSEG_CACHE": f"{temporary_directory}/cache",
            "PYTHONUNBUFFERED": "1",
        }
        environment |= {} if options.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        thread_limits = {"OMP_NUM_THREADS": "2" if jobs > 1 else "1", "OMP_WAIT_POLICY": "PASSIVE"}
        thread_limits["TORCHINDUCTOR_COMPILE_THREADS"] = "3" if jobs > 1 else "1"
        command = [
            sys.executable,
            __file__,
            *sys.argv[1:],
            "--temporary-directory",
            temporary_directory,
            "--part",
        ]

        def build_parts(plan: Plan, **variables: str) -> list[Part]:
            return [
                Part(name, [*command, name], seconds * options.slowdown, environment | variables)
                for name, (seconds, *_) in plan.items()
                if name in selected
            ]

        results = Results(options.out, Path(temporary_directory), selected, arguments=sys.argv[1:])
        seconds, timings = SECONDS * options.slowdown, build_parts(TIMING_PARTS)
        results.run(build_parts(SETUP_PARTS), jobs, seconds)
        results.run(
            build_parts(CONCURRENT_PARTS, **thread_limits),
            jobs,
            seconds * (CONCURRENT_TIME_FRACTION if timings else 1),
        )
        results.run(timings, 1, seconds)
    problems = list(results.problems())
    print(*problems, f"{len(problems)} problem(s). All figures are in {options.out}.", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
