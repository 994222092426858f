"""Fitting the head on cached features."""

import pytest
import torch
from support import TINY_OVERRIDES, have_same_weights, make_dataset, run_before_step, train_tiny

import dgseg
from dgseg.training.head_warmup import _sample_windows, _slice_window

VIT_OVERRIDES = TINY_OVERRIDES | {
    "encoder.name": "test_vit",
    "head.kind": "detail",
    "members.presets": [3],
    "optimizer.head_lr": 5e-3,
    "steps": 1,  # its learning rate is that of the warm-up's start, which is almost zero
    "optimizer.warmup": 1.0,
}


def test_head_steps_learn_without_changing_encoder(tmp_path):
    source, target = make_dataset(tmp_path / "source", 6), make_dataset(tmp_path / "target", 3, seed=1)
    cold, warm = (
        dgseg.Trainer(
            dgseg.Recipe.named("baseline-b2", VIT_OVERRIDES | {"tuning.head_steps": count}), source
        ).fit()
        for count in (0, 80)
    )
    cold_score, warm_score = (dgseg.evaluate(model, target)["results"][0]["miou"] for model in (cold, warm))
    assert warm_score > 85 > 65 > cold_score
    torch.testing.assert_close(warm.network.encoder.state_dict(), cold.network.encoder.state_dict())


def test_head_steps_are_not_repeated_on_resume(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    source = make_dataset(tmp_path / "source")
    overrides = {"tuning.head_steps": 3, "checkpoint_every": 1, "encoder.name": "test_vit"}
    train_tiny(source, tmp_path / "uninterrupted", overrides)
    run_before_step(monkeypatch, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(source, tmp_path / "resumed", overrides)
    monkeypatch.undo()
    train_tiny(source, tmp_path / "resumed", overrides)
    assert have_same_weights(
        *(tmp_path / name / "model.safetensors" for name in ("uninterrupted", "resumed"))
    )


def test_windows_contain_labelled_cell_and_align_across_resolutions():
    torch.manual_seed(0)
    labels = torch.full((3, 80, 80), 255, dtype=torch.uint8)
    labels[1, 70, 9] = 4
    cells = torch.zeros(20, 20)
    cells[17, 2] = 1
    for index, row, column in _sample_windows(labels, 20, 25).flatten(0, 1).tolist():
        (pixel,) = (_slice_window(labels[index], row, column, 20) == 4).nonzero()
        assert (pixel // 4).tolist() == _slice_window(cells, row, column, 20).nonzero()[0].tolist()
