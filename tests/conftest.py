import os
import sys
import time

# uv installs no bytecode, so without a cache every subprocess would compile PyTorch's sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
if sys.dont_write_bytecode:
    sys.dont_write_bytecode = False
os.environ["HF_HUB_OFFLINE"] = "1"  # the tests download nothing
os.environ["OMP_NUM_THREADS"] = "1"  # their networks are tiny, so test files run in parallel instead

import gc
import logging
import signal

import pytest
import torch
from hypothesis import settings
from support import TINY_OVERRIDES, make_dataset

import dgseg

# pytest adds its handlers to every registered logger that does not propagate. On this one, a handler makes
# PyTorch record a structured trace of each export and compilation.
logging.root.manager.loggerDict.pop("torch.__trace", None)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="how often test_crash_recovery.py kills each run")


def pytest_configure(config):
    # Hypothesis looks for an object's referrers, which `gc.freeze` hides.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")
    if config.option.markexpr != "gpu":  # the other tests are written for the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is slow if it needs a trained run, which is what most fixtures of module scope make."""
    for item in items:
        fixtures = (definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values())
        if any(fixture.scope == "module" or fixture.argname == "revt_run" for fixture in fixtures):
            item.add_marker("slow")


def pytest_collection_finish():
    """The garbage collector would otherwise scan the imported modules' objects again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and -m gpu")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["DGSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "source", count=12, seed=0)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "target", count=3, seed=1)


@pytest.fixture(scope="session")
def revt_run(tmp_path_factory, source, target):
    """A finished run of three members. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "revt"
    dgseg.train(
        "revt-b2",
        source,
        out,
        eval=target,
        set=TINY_OVERRIDES,
        steps=30,
        every_decoder=True,
        precision="fp32",
    )
    return out


@pytest.fixture
def wait_until():
    def wait(condition, timeout_seconds=30, interval_seconds=0.02):
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"The condition is still false after {timeout_seconds} s."
            time.sleep(interval_seconds)
        return result

    return wait
