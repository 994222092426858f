"""Weight averaging of dgseg's networks and model files."""

import weakref

import pytest
import torch
from safetensors.torch import load_file
from support import have_same_weights, make_model

import dgseg
from dgseg import DgsegError
from dgseg.inference.ensembles import Ensemble
from dgseg.methods.averaging.weights import average_into, list_tensors_in_scope
from dgseg.modelfile.storage import save_model


def save_random_model(path, *arguments, **options):
    model = make_model(*arguments, **options)
    for tensor in model.network.state_dict().values():
        tensor.add_(torch.rand(tensor.shape) if tensor.is_floating_point() else torch.randint(1, 10**6, ()))
    save_model(model, path)
    return path


@pytest.mark.slow
def test_scopes_match_published_parameter_counts():
    network = make_model("mit_b5", {"width": 768}, classes=19).network
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    expected = {
        "encoder": 81_443_008,
        "decoder": 3_164_947,
        "full": 84_607_955,
        "patch-embedding": 1_929_408,
        "attention": 38_817_856,
        "mix-ffn": 40_632_512,
        "convolutional": 2_541_248,
        "fully-connected": 40_020_672,
    }
    actual = {
        scope: sum(sizes.get(name, 0) for name in list_tensors_in_scope(network, scope)) for scope in expected
    }
    assert actual == expected


@pytest.mark.slow
@pytest.mark.parametrize(("scope", "prefix"), [("encoder", "encoder."), ("decoder", "head."), ("full", "")])
def test_average_averages_scope_and_copies_rest_from_decoder(tmp_path, scope, prefix):
    head = {"kind": "deeplab", "width": 8, "auxiliary": True}
    files = [save_random_model(tmp_path / f"{index}.safetensors", "resnet10t", head) for index in range(3)]
    out = dgseg.average(files, tmp_path / "mean.safetensors", scope=scope, decoder=1, weights=[1, 2, 5])
    first, second, third = map(load_file, files)
    for name, tensor in load_file(out).items():
        if name.startswith(prefix) and tensor.is_floating_point():
            torch.testing.assert_close(tensor, (first[name] + 2 * second[name] + 5 * third[name]) / 8)
        else:
            assert torch.equal(tensor, second[name]), name


def test_average_into_holds_one_member_in_memory():
    network = make_model().network
    references = []

    def read_state_dict():
        assert all(reference() is None for reference in references)
        tensors = {name: torch.ones_like(tensor) for name, tensor in network.state_dict().items()}
        references.extend(weakref.ref(tensor) for tensor in tensors.values())
        return tensors

    average_into(network, [read_state_dict] * 4, [0.25] * 4, list_tensors_in_scope(network, "full"))
    assert all((parameter == 1).all() for parameter in network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"head": {"width": 8}}, r"architecture: head\.width is 16 against 8"),
        ({"classes": ("box", "ground", "bar")}, "differ in their classes"),
        ({"start": "another"}, "same initial weights"),
    ],
)
def test_average_rejects_incompatible_models(tmp_path, other, message):
    files = [
        save_random_model(tmp_path / "a.safetensors"),
        save_random_model(tmp_path / "b.safetensors", **other),
    ]
    with pytest.raises(DgsegError, match=message):
        dgseg.average(files, tmp_path / "mean.safetensors")
    assert not (tmp_path / "mean.safetensors").exists()


def test_list_tensors_in_scope_rejects_empty_scope():
    with pytest.raises(DgsegError, match="holds no tensor"):
        list_tensors_in_scope(make_model("resnet10t").network, "attention")


def test_average_overwrites_only_earlier_averages(tmp_path, revt_run):
    out = tmp_path / "mean.safetensors"
    save_random_model(out)
    with pytest.raises(DgsegError, match="overwrite=True"):
        dgseg.average(revt_run, out)
    with pytest.raises(DgsegError, match="one of the models"):
        dgseg.average([out, revt_run], out, overwrite=True)
    dgseg.average(revt_run, out, decoder=2, overwrite=True)
    dgseg.average(revt_run, out)
    assert have_same_weights(out, revt_run / "model.safetensors")


@torch.no_grad()
def test_ensembles_match_definitions():
    first, second = members = [make_model().network.eval() for _ in range(2)]
    images = torch.rand(1, 3, 40, 52)
    probabilities = [member(images).softmax(1) for member in members]
    torch.testing.assert_close(
        Ensemble(members, "mean")(images).exp(), (probabilities[0] + probabilities[1]) / 2
    )
    torch.testing.assert_close(
        (2 * Ensemble(members, "product")(images)).exp(), probabilities[0] * probabilities[1]
    )
    features = [(a + b) / 2 for a, b in zip(first.encode(images), second.encode(images), strict=True)]
    logits = torch.nn.functional.interpolate(
        second.head.classifier(second.head(features)), (40, 52), mode="bilinear"
    )
    torch.testing.assert_close(Ensemble(members, "encoder", decoder=1)(images), logits)
