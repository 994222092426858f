"""The heads' parameter counts and initialisation."""

import pytest
import torch
from support import count_parameters, make_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "width", "encoder", "head"),
    [
        ("b0", 256, 3_319_392, 399_635),
        ("b1", 256, 13_151_424, 530_707),
        ("b2", 768, 24_196_288, 3_164_947),
        ("b3", 768, 44_072_128, 3_164_947),
        ("b4", 768, 60_842_688, 3_164_947),
        ("b5", 768, 81_443_008, 3_164_947),
    ],
)
def test_segformer_parameter_counts(size, width, encoder, head):
    network = make_model(f"mit_{size}", {"width": width}, classes=19).network
    assert (count_parameters(network.encoder), count_parameters(network.head)) == (encoder, head)
    assert count_parameters(network) == encoder + head


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "encoder", "total"),
    [("resnet50c", 23_527_264, 43_589_878), ("resnet101c", 42_519_392, 62_582_006)],
)
def test_revt_deeplab_parameter_counts(name, encoder, total):
    head = {"kind": "deeplab-separable", "width": 512, "auxiliary": True}
    network = make_model({"name": name, "output_stride": 8}, head, classes=19).network
    counts = [count_parameters(part) for part in (network.encoder, network.head, network.auxiliary, network)]
    assert counts == [encoder, 17_697_923, 2_364_691, total]
    assert [branch[0][0].dilation[0] for branch in network.head.branches[1:]] == [12, 24, 36]


@pytest.mark.slow
def test_spcnet_deeplab_parameter_counts():
    head = {"kind": "deeplab", "auxiliary": True}
    network = make_model({"name": "resnet50", "output_stride": 16}, head, classes=19).network
    assert (count_parameters(network), count_parameters(network.auxiliary)) == (45_081_542, 4_729_875)
    assert [branch[0].dilation[0] for branch in network.head.branches[1:]] == [6, 12, 18]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deeplab-separable", "deeplab"])
def test_aspp_taps_outside_small_crop_stay_zero(kind):
    network = make_model({"name": "resnet18", "output_stride": 16}, {"kind": kind, "width": 8}).network
    optimizer = torch.optim.AdamW(network.parameters())
    network(torch.rand(2, 3, 96, 96)).square().mean().backward()  # a 6×6 map, for dilations from 6
    optimizer.step()
    features = torch.rand(1, 512, 40, 40)
    for branch in network.head.branches.eval()[1:]:
        torch.testing.assert_close(branch(features)[..., 20:21, 20:21], branch(features[..., 20:21, 20:21]))
