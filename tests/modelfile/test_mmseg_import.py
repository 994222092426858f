"""Importing checkpoints of NVIDIA's mmsegmentation fork."""

import re

import numpy as np
import pytest
import torch
from support import CLASSES, make_model, perturb_weights, write_file

import dgseg
from dgseg import DgsegError
from dgseg.data.formats.street_labels import CLASSES_19


def convert_to_mmseg_names(network):
    tensors = {"decode_head.conv_seg.weight": torch.zeros(19, 128, 1, 1)}
    for name, tensor in network.state_dict().items():
        for dgseg_name, mmseg_name in (("patch_embed", "patch_embed"), ("blocks", "block"), ("norm", "norm")):
            for stage in range(4):
                name = name.replace(
                    f"encoder.stages.{stage}.{dgseg_name}.", f"backbone.{mmseg_name}{stage + 1}."
                )
        name = re.sub(
            r"^head\.projections\.(\d)", lambda match: f"head.linear_c{int(match[1]) + 1}.proj", name
        )
        for dgseg_name, mmseg_name in (
            ("fuse", "linear_fuse.conv"),
            ("norm", "linear_fuse.bn"),
            ("classifier", "linear_pred"),
        ):
            name = name.replace(f"head.{dgseg_name}.", f"head.{mmseg_name}.")
        tensors[name.replace("head.", "decode_head.").replace("dwconv", "dwconv.dwconv")] = tensor
    return tensors


class Logger:
    """Unrestricted unpickling of this object would create a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "names"), [(19, None), (3, CLASSES), (150, CLASSES_19)])
@torch.no_grad()
def test_mmseg_checkpoint_loads_without_executing_objects(tmp_path, outputs, names):
    shape = {"widths": (8, 16, 20, 32), "depths": (1, 3, 2, 1)}
    network = perturb_weights(make_model("mit", classes=outputs, mit=shape).network).eval()
    meta = {
        "CLASSES": names,
        "PALETTE": np.zeros((3, 3)),
        "iter": np.int64(7),
        "log": Logger(tmp_path / "ran"),
    }
    content = {"meta": meta, "state_dict": convert_to_mmseg_names(network), "optimizer": {"state": {}}}
    torch.save(content if names else content["state_dict"], tmp_path / "iter_40000.pth")
    model, images = dgseg.load(tmp_path / "iter_40000.pth"), torch.rand(1, 3, 50, 70)
    assert (model.classes, model.options.size) == (names or CLASSES_19, "native")
    torch.testing.assert_close(model.network(images), network(images)[:, : len(model.classes)])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"patch_embed1.proj.weight": torch.zeros(1)}, "not a trained SegFormer"),
        (
            {"state_dict": {"decode_head.fusion_conv.conv.weight": torch.zeros(1)}},
            "OpenMMLab's SegFormer head",
        ),
        ("junk", "damaged"),
    ],
)
def test_mmseg_import_rejects_other_checkpoints(tmp_path, content, message):
    if isinstance(content, str):
        write_file(tmp_path / "a.pth", content)
    else:
        torch.save(content, tmp_path / "a.pth")
    with pytest.raises(DgsegError, match=message):
        dgseg.load(tmp_path / "a.pth")


def test_mmseg_checkpoint_without_classifier_bias_is_rejected(tmp_path):
    shape = {"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)}
    tensors = convert_to_mmseg_names(make_model("mit", mit=shape).network)
    del tensors["decode_head.linear_pred.bias"]
    torch.save(tensors, tmp_path / "model.pth")
    with pytest.raises(DgsegError, match=r"missing: head\.classifier\.bias"):
        dgseg.load(tmp_path / "model.pth")
