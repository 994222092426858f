import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dgseg.evaluation.confusion import ConfusionMatrix


def test_confusion_matrix_matches_cityscapes_definition():
    """Road, car, truck and bus. A truck is predicted but absent; a bus only on ignored pixels."""
    confusion = ConfusionMatrix(4)
    confusion.add(np.uint8([0, 0, 0, 0, 1, 1, 255, 255]), np.uint8([0, 0, 0, 2, 1, 255, 3, 3]))
    assert confusion.compute_iou() == [75, 50, 0, None]


@given(st.integers(0, 10**6), st.sampled_from([2, 19, 255]))
def test_confusion_matrix_iou_matches_set_counts(seed, class_count):
    rng = np.random.default_rng(seed)
    truth, prediction = rng.choice([*range(class_count), 255], (2, 3, 9, 11)).astype(np.uint8)
    confusion = ConfusionMatrix(class_count)
    for pair in zip(truth, prediction, strict=True):
        confusion.add(*pair)
    for index, iou in enumerate(confusion.compute_iou()):
        true, predicted = truth == index, (prediction == index) & (truth != 255)
        union = (true | predicted).sum()
        assert iou == (pytest.approx(100 * (true & predicted).sum() / union) if union else None)
