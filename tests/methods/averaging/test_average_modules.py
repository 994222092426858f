"""`average_modules` on arbitrary modules."""

import pytest
import torch
from support import make_model, perturb_weights
from torch import nn

from dgseg import DgsegError
from dgseg.methods.averaging.weights import average_modules


def build_filled_module(value, width=2, classes=3):
    parts = {"body": nn.BatchNorm1d(width), "body2": nn.Linear(2, 2), "head": nn.Linear(2, classes)}
    module = nn.ModuleDict(parts)
    for tensor in module.state_dict().values():
        tensor.fill_(value)
    return module


def get_fill_values(module):
    return {name: tensor.unique().item() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("scope", ["body", "body.", "the submodule"])
def test_average_modules_averages_scope_and_copies_rest_from_decoder(scope):
    members = [build_filled_module(1), build_filled_module(5, classes=4)]
    scope = members[0].body if scope == "the submodule" else scope
    mean = average_modules(members, scope, weights=[3, 1], decoder=1)
    averaged = {f"body.{name}": 2 for name in ("weight", "bias", "running_mean", "running_var")}
    assert get_fill_values(mean) == get_fill_values(build_filled_module(5)) | averaged
    assert mean.head.out_features == 4
    assert [get_fill_values(module) for module in members] == [
        get_fill_values(build_filled_module(1)),
        get_fill_values(build_filled_module(5)),
    ]


def test_average_modules_with_empty_scope_rounds_half_precision_once():
    mean = average_modules((build_filled_module(value).half() for value in (60000, 60000, 30016)), "")
    assert mean.head.weight.dtype == torch.float16
    assert mean.head.weight.unique().item() == 50016  # the nearest to 50005.3


def test_average_modules_includes_style_bases_in_encoder_scope():
    first, second = (
        perturb_weights(make_model("test_resnet", methods={"style_projection": True}).network)
        for _ in range(2)
    )
    mean, one, other = (
        module.state_dict() for module in (average_modules([first, second], "encoder"), first, second)
    )
    for name in ("encoder.network.bn1.weight", "methods.style_projection.sites.s0.bases.values"):
        torch.testing.assert_close(mean[name], (one[name] + other[name]) / 2)
    assert torch.equal(mean["head.classifier.weight"], one["head.classifier.weight"])


@pytest.mark.parametrize(
    ("widths", "scope", "options", "message"),
    [
        ([], "", {}, "no modules"),
        ([2, 2], "haed", {}, "Did you mean 'head'"),
        ([2, 2], nn.ReLU(), {}, "in none of the modules"),
        ([2, 2, 1], "body", {}, r"0 and 2 differ in 'body\.bias'"),
        ([2, 2], "body", {"weights": [1]}, "do not fit 2"),
        ([2, 2], "body", {"weights": [2, -1]}, "'weights' cannot be -1"),
        ([2, 2], "body", {"decoder": 2}, "from 0 to 1"),
    ],
)
def test_average_modules_rejects_invalid_arguments(widths, scope, options, message):
    with pytest.raises(DgsegError, match=message):
        average_modules([build_filled_module(1, width) for width in widths], scope, **options)
