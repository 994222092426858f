"""Loader workers: their start method, their chunks of batches, and the memory cache."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from support import SMALLEST_OVERRIDES, make_dataset

import dgseg
from dgseg.training import batches
from dgseg.training.member import MemberTrainer
from dgseg.training.memory_cache import MemoryCache

UNGUARDED_SCRIPT = """
import multiprocessing, dgseg
{preamble}
dgseg.train("baseline-b2", {source!r}, "run", set={overrides!r}, steps=2, device="cpu", precision="fp32")
"""


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    source = make_dataset(tmp_path_factory.mktemp("data") / "source", count=6)
    for path in list((source / "images").iterdir()):  # Pillow decodes JPEG, and so applies its pixel limit
        Image.open(path).save(path.with_suffix(".jpg"))
        path.unlink()
    trainer = dgseg.Trainer(dgseg.Recipe.named("baseline-b2", SMALLEST_OVERRIDES), source, device="cpu")
    return MemberTrainer(trainer.plan).network_trainer.samples


def load_batches(samples, workers):
    with closing(batches.iter_batches(samples, range(3, 24), 2, torch.device("cpu"), workers)) as loader:
        return [batch.list_tensors() for batch in loader]


def test_chunked_workers_yield_the_in_process_batches(samples):
    expected = load_batches(samples, workers=0)
    assert len(expected) == 21
    torch.testing.assert_close(load_batches(samples, workers=2), expected, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_forked_worker_does_not_finalise_parent_garbage(samples, monkeypatch, tmp_path):
    read_sample = type(samples).__getitem__
    monkeypatch.setattr(type(samples), "__getitem__", lambda *args: (gc.collect(), read_sample(*args))[1])
    gc.disable()
    try:
        garbage = torch.nn.Identity()
        garbage.cycle = [garbage]
        weakref.finalize(garbage, lambda: (tmp_path / str(os.getpid())).touch())
        del garbage
        with closing(batches.iter_batches(samples, range(1), 1, torch.device("cpu"), 1)) as loader:
            next(loader)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_spawned_worker_receives_the_pixel_limit(samples, monkeypatch):
    monkeypatch.setattr(batches, "get_start_method", lambda: "spawn")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(dgseg.DgsegError, match="too large for Pillow"):
        load_batches(samples, workers=1)


def run_unguarded_script(directory, source, preamble):
    script = UNGUARDED_SCRIPT.format(
        preamble=preamble, source=str(source), overrides=SMALLEST_OVERRIDES | {"workers": 1}
    )
    (directory / "script.py").write_text(script)
    return subprocess.run([sys.executable, "script.py"], cwd=directory, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_unguarded_script_trains_with_forked_workers(tmp_path, source):
    assert run_unguarded_script(tmp_path, source, "").returncode == 0
    assert (tmp_path / "run/model.safetensors").is_file()


@pytest.mark.slow
def test_unguarded_script_with_spawned_workers_gets_one_error(tmp_path, source):
    result = run_unguarded_script(tmp_path, source, "multiprocessing.set_start_method('spawn', force=True)")
    assert result.stderr.count("Traceback") == 1
    assert """if __name__ == "__main__":""" in result.stderr.splitlines()[-1]


def test_memory_cache_loads_once_within_its_budget():
    cache, loaded_keys = MemoryCache(budget_bytes=20), []

    def read(key):
        return cache.get(key, lambda: (loaded_keys.append(key) or np.full(10, key, np.uint8),))[0][0]

    assert [read(key) for key in (1, 2, 3, 1, 2, 3)] == [1, 2, 3, 1, 2, 3]
    assert loaded_keys == [1, 2, 3, 3]
    assert pickle.loads(pickle.dumps(cache)).free_bytes == 0
