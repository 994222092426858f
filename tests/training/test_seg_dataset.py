"""`SegDataset`, the dataset for custom training loops."""

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    COLOURS,
    SMALLEST_OVERRIDES,
    make_dataset,
    write_file,
)

import dgseg
from dgseg import DgsegError, Recipe, SegDataset, Trainer

RECIPE = Recipe.named("baseline-b2", SMALLEST_OVERRIDES)


def test_seg_dataset_returns_tensors_in_requested_class_order(tmp_path):
    data = make_dataset(tmp_path / "data", classes=CLASSES[::-1])
    images, labels = next(iter(torch.utils.data.DataLoader(SegDataset(data, classes=CLASSES), 2)))
    assert (images.shape, images.dtype, labels.dtype) == ((2, 3, 48, 64), torch.float32, torch.int64)
    assert (images.permute(0, 2, 3, 1) * 255 - torch.tensor(COLOURS)[labels]).abs().max() < 12.5
    assert torch.equal(SegDataset(data, transform=lambda x, y: (x, 2 - y))[1][1], labels[1])
    unlabelled = SegDataset(data / "images", labelled=False)
    assert (
        len(unlabelled) == 2 and torch.equal(unlabelled[0][0], images[0]) and (unlabelled[0][1] == 255).all()
    )
    with pytest.raises(DgsegError, match="with labelled=False"):
        Trainer(RECIPE, unlabelled)
    with pytest.raises(DgsegError, match="lacks: 'bar'"):
        SegDataset(data, classes=CLASSES[:2])


def test_seg_dataset_applies_bit_depth_and_training_rejects_its_transform(tmp_path):
    data = make_dataset(tmp_path / "dark")
    for file in data.glob("images/*"):
        write_file(file, np.full((48, 64, 3), 1008, np.uint16))
    with pytest.warns(dgseg.DgsegWarning, match="bit"):
        measured, stated = SegDataset(data), SegDataset(data, bit_depth=12)
        assert [round(255 * dataset[0][0].mean().item()) for dataset in (measured, stated)] == [252, 63]
        assert measured.dataset.value_range is None  # so that a model's bit depth applies
        with pytest.raises(DgsegError, match="would skip its 'transform'"):
            Trainer(RECIPE, SegDataset(data, transform=lambda *pair: pair))
