"""SegFormer and the loading of pretrained weights, against `transformers` and timm."""

import re
import subprocess
import sys

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from support import make_model, perturb_weights
from torch import nn
from torch.nn import functional as F

import dgseg
from dgseg import DgsegError
from dgseg.modelfile import hub
from dgseg.modelfile.build import build_encoder
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.modelfile.segformer_names import convert_segmenter_tensors
from dgseg.models.settings import EncoderSettings


def set_original_eps(reference):
    for name, module in reference.named_modules():
        if isinstance(module, nn.LayerNorm) and not re.search("patch_embeddings|attention", name):
            module.eps = 1e-6
    return reference


def load_encoder(weights, name="mit_b0"):
    pretrained = load_pretrained(EncoderSettings(name=name, weights=str(weights)), seed=0)
    encoder = build_encoder(pretrained.layout)
    encoder.load_state_dict(pretrained.tensors)
    return encoder.eval()


@pytest.mark.slow
@pytest.mark.parametrize("size", [(64, 96), (75, 109), (33, 47)])
@pytest.mark.parametrize("training", [False, True])
def test_segformer_logits_and_gradients_match_transformers(size, training):
    config = transformers.SegformerConfig(num_labels=5, drop_path_rate=0.0, classifier_dropout_prob=0.0)
    reference = set_original_eps(
        perturb_weights(transformers.SegformerForSemanticSegmentation(config))
    ).double()
    network = make_model("mit_b0", {"width": 256}, classes=5).network.double()
    network.load_state_dict(convert_segmenter_tensors(reference.state_dict()))
    network.head.dropout.p = 0.0
    images, labels = torch.rand(2, 3, *size).double(), torch.randint(5, (2, *size))

    expected = reference.train(training)((images - network.mean) / network.std, labels=labels)
    logits = network.train(training)(images)
    torch.testing.assert_close(logits, F.interpolate(expected.logits, size, mode="bilinear"))

    expected.loss.backward()
    F.cross_entropy(logits, labels).backward()
    gradients = convert_segmenter_tensors(
        {name: parameter.grad for name, parameter in reference.named_parameters()}
    )
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in network.named_parameters()}, gradients
    )
    torch.testing.assert_close(network.head.norm.running_var, reference.decode_head.batch_norm.running_var)


@pytest.fixture
def classifier():
    return set_original_eps(
        perturb_weights(transformers.SegformerForImageClassification(transformers.SegformerConfig()))
    )


def assert_same_features(encoder, classifier):
    images = torch.rand(1, 3, 50, 70)
    expected = classifier.eval().segformer(images, output_hidden_states=True).hidden_states
    torch.testing.assert_close(encoder(images), list(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_load_pretrained_reads_transformers_directory_without_importing_it(tmp_path, classifier):
    classifier.save_pretrained(tmp_path)
    assert_same_features(load_encoder(tmp_path), classifier)
    program = (
        "import sys; from dgseg.modelfile.pretrained import *;"
        "load_pretrained(EncoderSettings(name='mit_b0', weights=sys.argv[1]), 0);"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def test_load_pretrained_reads_original_pth(tmp_path):
    """PVTv2 with MiT's FFN ratios is the same function, and its blocks have the original tensor names."""
    reference = perturb_weights(timm.create_model("pvt_v2_b0", mlp_ratios=(4, 4, 4, 4))).eval()
    original = {}
    for name, tensor in reference.state_dict().items():
        name = name.replace("patch_embed.", "patch_embed1.").replace("dwconv", "dwconv.dwconv")
        for stage in range(4):
            for part, renamed in (("downsample", "patch_embed"), ("blocks", "block"), ("norm", "norm")):
                name = name.replace(f"stages.{stage}.{part}", f"{renamed}{stage + 1}")
        original[name] = tensor
    assert {"block1.0.attn.kv.weight", "norm4.bias", "head.weight"} < original.keys()
    torch.save(original, tmp_path / "mit_b0.PTH")
    images = torch.rand(1, 3, 50, 70)
    expected = reference.forward_intermediates(images, intermediates_only=True)
    torch.testing.assert_close(load_encoder(tmp_path / "mit_b0.PTH")(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "efficientnet_lite0", "vit_tiny_patch16_224"])
def test_load_pretrained_drops_timm_classifier(tmp_path, name):
    tensors = perturb_weights(timm.create_model(name)).state_dict()
    save_file(tensors, tmp_path / "model.safetensors")
    loaded = load_encoder(tmp_path, name).network.state_dict()
    assert all(torch.equal(tensor, tensors[key]) for key, tensor in loaded.items())


@pytest.mark.slow
def test_load_pretrained_names_mismatched_tensors(tmp_path, classifier):
    classifier.save_pretrained(tmp_path / "b0")
    with pytest.raises(
        DgsegError, match=r"missing: stages\.0\.blocks\.2.*wrong shape: stages\.0\.patch_embed"
    ):
        load_encoder(tmp_path / "b0", "mit_b2")
    save_file(timm.create_model("resnet34").state_dict(), tmp_path / "deeper.safetensors")
    with pytest.raises(DgsegError, match=r"unexpected: layer1\.2"):
        load_encoder(tmp_path / "deeper.safetensors", "resnet18")


def test_load_pretrained_reports_failed_download(monkeypatch):
    def download(repository, name):
        raise ConnectionError

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(
        DgsegError, match=r"nvidia/mit-b0.*could not be downloaded.*encoder\.weights': 'random'"
    ):
        load_encoder("pretrained")
    with pytest.raises(DgsegError, match=r"weights/mit_b0\.pth does not exist"):
        load_encoder("weights/mit_b0.pth")


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_load_pretrained_never_runs_pickled_objects(tmp_path):
    torch.save({"weight": TouchOnUnpickle(tmp_path / "ran")}, tmp_path / "weights.pth")
    with pytest.raises(DgsegError, match="not unpickled"):
        load_encoder(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_load_imports_transformers_segformer(tmp_path):
    shape = {"hidden_sizes": [8, 16, 20, 32], "depths": [1, 2, 1, 1], "decoder_hidden_size": 24}
    config = transformers.SegformerConfig(id2label={0: "sky", 1: "road", 2: "car"}, **shape)
    reference = perturb_weights(transformers.SegformerForSemanticSegmentation(config)).eval()
    reference.save_pretrained(tmp_path)
    model = dgseg.load(tmp_path)
    assert (model.classes, model.options.size) == (("sky", "road", "car"), "native")
    images = torch.rand(1, 3, 50, 70)
    expected = reference((images - model.network.mean) / model.network.std).logits
    torch.testing.assert_close(model.network(images), F.interpolate(expected, (50, 70), mode="bilinear"))

    preprocessor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 200, "width": 100}}
    transformers.SegformerImageProcessor(**preprocessor).save_pretrained(tmp_path)
    model = dgseg.load(tmp_path)
    assert model.options.compute_size(400, 800) == (100, 200)
    expected = reference((images - 0.5) / 0.25).logits
    torch.testing.assert_close(model.network(images), F.interpolate(expected, (50, 70), mode="bilinear"))
    with pytest.raises(DgsegError, match="initial weights are unknown"):
        dgseg.average([tmp_path, tmp_path], tmp_path / "mean.safetensors")
