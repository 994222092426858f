"""Exporting a SegFormer to `transformers`."""

import numpy as np
import pytest
import torch
import transformers
from support import CLASSES, make_model, make_synthetic_pair
from torch.nn import functional as F

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.storage import save_model


@torch.no_grad()
def test_transformers_loads_export_with_equal_logits(tmp_path, revt_run):
    dgseg.export(revt_run, tmp_path, format="transformers")
    transformers_model, loading_info = transformers.AutoModelForSemanticSegmentation.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading_info.values()) and tuple(transformers_model.config.id2label.values()) == CLASSES
    image, _ = make_synthetic_pair(np.random.default_rng(0))
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
    predictor, reloaded = dgseg.load(revt_run), dgseg.load(tmp_path)
    expected = predictor.network(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    logits = F.interpolate(transformers_model(**inputs).logits, image.shape[:2], mode="bilinear")
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3 * expected.abs().max())
    assert reloaded.options == predictor.options

    dgseg.export(revt_run, tmp_path, format="transformers")
    transformers_model.save_pretrained(tmp_path)  # as after further training
    with pytest.raises(DgsegError, match="overwrite=True"):
        dgseg.export(revt_run, tmp_path, format="transformers")


def test_transformers_export_rejects_methods_and_model_directory(tmp_path, revt_run):
    save_model(make_model(methods={"style_projection": True}), tmp_path / "spc.safetensors")
    with pytest.raises(DgsegError, match="as ONNX instead"):
        dgseg.export(tmp_path / "spc.safetensors", tmp_path / "out", format="transformers")
    with pytest.raises(DgsegError, match="holds the model itself"):
        dgseg.export(revt_run, revt_run, format="transformers", overwrite=True)
