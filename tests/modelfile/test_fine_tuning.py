"""Fine-tuning from a trained model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import (
    CLASSES,
    SMALLEST_OVERRIDES,
    SPCNET_OVERRIDES,
    make_dataset,
    snapshot_files,
    train_tiny,
    write_file,
)
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import dgseg
from dgseg import DgsegError
from dgseg.modelfile.storage import read_config

MODEL = "model.safetensors"
FROZEN_OVERRIDES = {"optimizer.lr": 0, "optimizer.head_lr": 0, "freeze_batch_norm": True}


@pytest.fixture
def other_classes(tmp_path):
    data = make_dataset(tmp_path / "data", count=6, seed=4, classes=CLASSES[::-1])
    return write_file(data / "classes.txt", "Bar\ncrate\nground").parent


def test_finetuning_matches_classifier_rows_by_name(tmp_path, revt_run, other_classes):
    train_tiny(
        other_classes,
        tmp_path / "run",
        FROZEN_OVERRIDES | {"encoder.weights": "pretrained"},
        init=revt_run,
        steps=1,
    )
    old, new = load_file(revt_run / MODEL), load_file(tmp_path / "run" / MODEL)
    for name, tensor in new.items():
        if name.startswith("head.classifier"):
            assert torch.equal(tensor[[0, 2]], old[name][[2, 0]]) and not torch.equal(tensor[1], old[name][1])
        else:
            assert torch.equal(tensor, old[name])
    assert str(revt_run.parent) not in read_config(tmp_path / "run" / MODEL).model_dump_json()


def test_finetuning_learns_faster_than_training_from_scratch(tmp_path, revt_run, source, target):
    member = revt_run / "members/0"
    tuned, fresh = (
        train_tiny(source, tmp_path / name, {"optimizer.head_lr": 1e-3}, init=init, eval=target)["results"][0]
        for name, init in (("tuned", member), ("fresh", None))
    )
    assert tuned["miou"] > fresh["miou"] + 10
    with pytest.raises(DgsegError, match="other weights"):
        train_tiny(source, tmp_path / "tuned", {"optimizer.head_lr": 1e-3}, init=revt_run)


@pytest.mark.slow
def test_finetuning_transfers_prototypes_across_classes_and_domains(tmp_path, source, target, other_classes):
    spcnet = SMALLEST_OVERRIDES | SPCNET_OVERRIDES
    train_tiny([source, target], tmp_path / "two", spcnet)
    train_tiny(
        other_classes,
        tmp_path / "one",
        spcnet | {"methods.semantic_clustering.momentum": 1},
        init=tmp_path / "two",
    )
    old, new = (load_file(tmp_path / name / MODEL)["head.classifier.bases.values"] for name in ("two", "one"))
    torch.testing.assert_close(new[[0, 2]], old[[2, 0], :1])


@pytest.mark.slow
def test_finetuning_accepts_transformers_segformer(tmp_path, source):
    config = SegformerConfig(
        hidden_sizes=[8, 16, 20, 32], decoder_hidden_size=16, id2label=dict(enumerate(CLASSES))
    )
    SegformerForSemanticSegmentation(config).save_pretrained(tmp_path / "imported")
    train_tiny(
        source,
        tmp_path / "run",
        FROZEN_OVERRIDES | {"encoder.name": "mit_b0"},
        init=tmp_path / "imported",
        steps=1,
    )
    images = torch.rand(1, 3, 48, 48)
    torch.testing.assert_close(*(dgseg.load(tmp_path / name).network(images) for name in ("imported", "run")))


def test_finetuning_rejects_other_architecture_and_overwriting_initial_model(tmp_path, revt_run, source):
    with pytest.raises(DgsegError, match=r"set=\{'encoder\.name': 'test_mit', 'head\.width': 16\}"):
        train_tiny(source, tmp_path / "run", {"encoder.name": "mit_b1", "head.width": 8}, init=revt_run)
    run = shutil.copytree(revt_run, tmp_path / "copy")
    before = snapshot_files(run)
    with pytest.raises(DgsegError, match=r"would replace the model .*copy"):
        train_tiny(source, run, init=run, overwrite=True)
    assert snapshot_files(run) == before
