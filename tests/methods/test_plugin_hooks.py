"""The hooks through which fine-tuning and the report support third-party methods."""

from types import SimpleNamespace

import pytest
import torch
from support import make_model

from dgseg.data.discovery.loading import open_dataset
from dgseg.hardware import resolve_hardware
from dgseg.inference.predictor import Predictor
from dgseg.methods.protocol import Method, Probe
from dgseg.modelfile.fine_tuning import load_for_finetuning
from dgseg.report.feature_maps import get_tsne_title
from dgseg.report.features import extract_bases, merge_probes, sample_features


class Doubling(Method):
    def __init__(self, domains):
        super().__init__()
        self.gains = torch.nn.Parameter(torch.rand(1, domains))
        self.register_buffer("other", torch.rand(domains))

    def forward(self, features):
        return 2 * features

    def domain_axes(self, network):
        return {self.gains: 1}

    def probe(self, network):
        return Probe(style_layer=self, styles=torch.tensor([[0.5, 1.5]]))


def build_doubling_model(domains):
    model = make_model("test_resnet", {"kind": "linear"}, domains=domains)
    model.network.methods["doubling"] = method = Doubling(domains)
    model.network.encoder.intercept("s1", method)
    return model, method


def test_finetuning_assigns_domain_axes_round_robin():
    (trained, old), (model, new) = build_doubling_model(2), build_doubling_model(3)
    initial = new.other.clone()
    assert load_for_finetuning(model, trained) == "All weights are loaded but those of methods.doubling."
    assert torch.equal(new.gains, old.gains[:, [0, 1, 0]])
    assert torch.equal(new.other, initial)


def test_sample_features_records_styles_around_probe_layer(target):
    model, _ = build_doubling_model(1)
    probe, predictor = (
        merge_probes(model.network.eval()),
        Predictor.from_model(model, resolve_hardware("cpu", "fp32")),
    )
    samples = sample_features(probe, model.network, predictor, open_dataset(target, "val"), is_source=False)
    assert (len(samples.styles_before), samples.embeddings) == (3, [])
    assert samples.styles_after[0] == pytest.approx(
        [2 * value for value in samples.styles_before[0]], rel=2e-3
    )
    assert extract_bases(probe).model_dump() == {"styles": [[0.5, 1.5]], "prototypes": [], "labels": []}


def test_tsne_title_comes_from_probing_methods():
    unprobed, projected = (
        make_model("test_resnet", methods={name: True}) for name in ("ibn", "style_projection")
    )
    assert merge_probes(unprobed.network) is None
    for model, title in ((unprobed, "Features"), (projected, "SPC-Net")):
        subject = SimpleNamespace(config=model.config, findings=SimpleNamespace(bases=[]))
        assert get_tsne_title([subject]) == title
