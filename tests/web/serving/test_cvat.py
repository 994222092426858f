"""The CVAT function, loaded by cvat-cli and run by cvat-sdk's driver on a mock of a task."""

from types import SimpleNamespace
from unittest import mock

import cvat_sdk.auto_annotation as cvat_annotation
import numpy as np
import pytest
from cvat_cli._internal.common import FunctionLoader
from cvat_sdk import masks, models
from PIL import Image
from pycocotools import mask as coco_mask
from support import CLASSES

import dgseg


@pytest.fixture
def annotate(model_path, image):
    """Return the shapes that the driver uploads. The task's label ids are 10 more than the class indices."""

    def run(**options):
        parameters = {"model": str(model_path), "precision": "fp32"}
        function = FunctionLoader("dgseg.api.cvat", None, parameters).load()
        labels = [
            models.Label(id=10 + index, name=name, type="any", attributes=[], sublabels=[])
            for index, name in enumerate(CLASSES)
        ]
        media = SimpleNamespace(load_image=lambda: Image.fromarray(image))
        dataset = SimpleNamespace(
            labels=labels, samples=[SimpleNamespace(frame_index=0, frame_name="a", media=media)]
        )
        with mock.patch("cvat_sdk.auto_annotation.driver.TaskDataset", return_value=dataset):
            cvat_annotation.annotate_task(client := mock.Mock(), 1, function, **options)
        return client.tasks.api.partial_update_annotations.call_args.kwargs[
            "patched_labeled_data_request"
        ].shapes

    return run


def decode_shapes(shapes):
    mask = np.full((48, 64), 255)
    for shape in shapes:
        if str(shape.type) == "mask":
            pixels = masks.decode_mask(shape.points, image_width=64, image_height=48)
        else:  # as CVAT's exporters rasterise
            pixels = coco_mask.decode(coco_mask.frPyObjects([shape.points], 48, 64))[..., 0] > 0
        mask[pixels] = shape.label_id - 10
    return mask


def test_function_returns_masks_above_confidence_threshold(annotate, expected, model_path, image):
    assert np.array_equal(decode_shapes(annotate()), expected.mask)
    confidence = dgseg.load(model_path).assess(image, confidence=True).confidence
    threshold = (int(confidence.min()) + 0.5) / 255
    actual = decode_shapes(annotate(conf_threshold=threshold))
    assert np.array_equal(actual, np.where(confidence == confidence.min(), 255, expected.mask))


def test_function_keeps_holes_in_polygons_and_omits_background(annotate, monkeypatch):
    mask = np.zeros((48, 64), np.uint8)
    mask[5:40, 5:50], mask[10:20, 10:20], mask[25:35, 30:40], mask[44, 2:60] = 1, 0, 2, 2
    predictor = mock.Mock(classes=("_background_", *CLASSES[1:]))
    predictor.assess.return_value = mask, 1.0, None
    monkeypatch.setattr("dgseg.api.cvat.load", lambda *arguments: predictor)
    shapes = annotate(conv_mask_to_poly=True)
    assert len(shapes) == 3 and np.array_equal(decode_shapes(shapes), np.where(mask, mask, 255))
