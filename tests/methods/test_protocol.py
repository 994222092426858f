"""A third-party method that uses every hook."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import SMALLEST_OVERRIDES, have_same_weights, install_example_method, train_tiny
from torch import nn

import dgseg
from dgseg import DgsegError
from dgseg.methods.protocol import Method
from dgseg.methods.settings import MethodSettings


def invert_image(image, rng):
    return 255 - image


class Probe(Method):
    part = "encoder"

    def __init__(self, channels, weight):
        super().__init__()
        self.weight = weight
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))
        self.register_buffer("calls", torch.zeros(4))

    def forward(self, features):
        return features * self.gain

    def views(self):
        return {"inverted": invert_image}

    def before_step(self, trainer):
        if trainer.step == 0:
            self.calls[0] += sum(len(batch.images) for batch in trainer.calibration_batches(2))

    def losses(self, trainer, batch, outputs):
        self.calls[1] += 1
        labelled = (batch.labels != 255)[:, None].expand_as(batch.images)
        torch.testing.assert_close(batch.views["inverted"][labelled], 1 - batch.images[labelled])
        other = trainer.forward(batch.views["inverted"])
        return {"agreement": self.weight * (other.logits - outputs.logits).square().mean()}

    def gradients(self, trainer, batch, backward):
        backward(batch.select(batch.domains == 0))
        return backward(batch.select(batch.domains == 1))

    def after_step(self, trainer, batch):
        self.calls[2] += 1


class ProbeSettings(MethodSettings):
    weight: float = 0.1

    def attach(self, network, domains):
        method = Probe(network.encoder.site("s1").channels, self.weight)
        method.calls[3] = domains
        network.encoder.intercept("s1", method)
        return method


@pytest.mark.slow
def test_third_party_method_trains_averages_and_loads(tmp_path, source, target, monkeypatch):
    package = tmp_path / "site" / "probe-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: probe\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[dgseg.methods]\nprobe = {__name__}:ProbeSettings\n")
    run = tmp_path / "run"
    with monkeypatch.context() as installed:
        installed.syspath_prepend(package.parent)
        with pytest.raises(DgsegError, match=r"Did you mean 'methods\.probe\.weight'"):
            train_tiny([source, target], run, {"methods.probe.wieght": 1})
        train_tiny([source, target], run, {"methods.probe.weight": 1, "members.presets": [1, 2]})

        model = dgseg.load(run)
        probe = model.network.methods["probe"]
        assert (probe.weight, probe.calls.tolist()) == (1, [4, 6, 3, 2])
        gains = [load_file(file)["methods.probe.gain"] for file in run.glob("members/*/model.safetensors")]
        assert not torch.equal(*gains)
        torch.testing.assert_close(probe.gain.data, (gains[0] + gains[1]) / 2)
        assert model.predict(np.zeros((40, 40, 3), np.uint8)).shape == (40, 40)
    with pytest.raises(DgsegError, match="method 'probe' is not installed"):
        dgseg.load(run)


@pytest.mark.slow
def test_manual_example_method_is_discovered_and_changes_weights(tmp_path, source, target, monkeypatch):
    recipes, out = ["baseline-small", install_example_method(tmp_path, monkeypatch)], tmp_path / "out"
    dgseg.compare(recipes, source, out, eval=target, seeds=1, steps=2, set=SMALLEST_OVERRIDES)
    assert dgseg.load(out / "blend/seed-0").network.methods["blend"].strength == 0.5
    assert not have_same_weights(*out.glob("*/seed-0/model.safetensors"))
