"""The layers over an example image."""

import numpy as np

from dgseg.evaluation.findings import ExampleImage
from dgseg.media.images import decode_image, encode_image
from dgseg.report.layers import build_example_view


def test_error_layer_marks_incorrect_and_unlabelled_pixels():
    masks = {"truth": [[0, 1, 1, 255, 1]], "prediction": [[0, 0, 0, 1, 255]]}
    files = {name: encode_image(np.uint8(mask), "PNG") for name, mask in masks.items()}
    view = build_example_view(
        ExampleImage(rank="", name="", accuracy=0, trust=0, picture=b"", **files), ["a", "b", "c"]
    )
    assert decode_image(view.layers[2].png).tolist() == [[0, 1, 1, 2, 1]]
    assert view.top_confusion == ("b", "a", 50)
    assert [entry.name for entry in view.legend] == ["a", "b"]
