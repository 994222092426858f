"""Importing and calling dgseg leaves the host program unchanged."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import SMALLEST_OVERRIDES

import dgseg

HOST_SCRIPT = """
import json, logging, os, random, signal, sys, warnings
import cv2, matplotlib.figure, numpy, sklearn.manifold, timm, torch, torch._dynamo
from PIL import Image, ImageFile

def get_state():
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "other generators": (numpy.random.get_state()[1].tolist(), random.getstate()),
        "queued for CUDA": torch.cuda._lazy_seed_tracker.get_calls(),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark),
        "opencv": cv2.getNumThreads(),
        "matplotlib": repr(matplotlib.rcParams),
    }

before = get_state()
import dgseg
source, target, changes = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
model = dgseg.Trainer(dgseg.Recipe.named("baseline-b2", changes), source).fit(1)
dgseg.evaluate(model, dgseg.SegDataset(target))
dgseg.train("baseline-b2", source, "run", eval=target, set=changes, steps=1, init=model.save("a.safetensors"))
dgseg.predict("run", target + "/images", "out")
dgseg.info(dgseg.average(["run", dgseg.load("run")]))
print(json.dumps([key for key, value in get_state().items() if value != before[key]]))
"""


@pytest.mark.slow
def test_library_keeps_global_state_and_prints_nothing(tmp_path, source, target):
    command = [sys.executable, "-c", HOST_SCRIPT, source, target, json.dumps(SMALLEST_OVERRIDES)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def list_public_functions():
    return [member for name in dgseg.__all__ if inspect.isfunction(member := getattr(dgseg, name))]


def test_public_names_are_listed_and_arguments_documented():
    assert {"Trainer", "SegDataset", "Predictor", "Recipe", "load", "__version__"} <= set(dir(dgseg))
    assert f'version = "{dgseg.__version__}"' in (Path(__file__).parents[1] / "pyproject.toml").read_text()
    for call in (
        *list_public_functions(),
        dgseg.Trainer,
        dgseg.Trainer.fit,
        dgseg.SegDataset,
        dgseg.Recipe.named,
    ):
        names = set(inspect.signature(call).parameters) - {"self", "options"}
        assert {name for name in names if name not in call.__doc__} == set(), call
