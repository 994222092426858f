"""A small model whose output depends on its input and its BatchNorm statistics."""

import pytest
import torch
from support import make_model, perturb_weights
from torch.optim.swa_utils import update_bn
from tracking_support import (
    IMAGE_BATCH,
)

import dgseg
from dgseg.modelfile.storage import save_model


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    torch.manual_seed(0)
    model = make_model({"name": "resnet10t", "output_stride": 16}, {"kind": "fcn", "width": 16})
    # Without matching BatchNorm statistics, the output would barely depend on the image.
    update_bn([torch.cat([IMAGE_BATCH, 1 - IMAGE_BATCH])], perturb_weights(model.network))
    save_model(model, path := tmp_path_factory.mktemp("model") / "model.safetensors")
    return path


@pytest.fixture
def predictor(model_path):
    return dgseg.load(model_path, "cpu")
