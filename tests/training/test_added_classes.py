"""An adaptation adds the classes that its sources have and its initial model lacks."""

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    TINY_CNN_OVERRIDES,
    have_same_weights,
    make_dataset,
    make_synthetic_pair,
    run_before_step,
    write_file,
)

import dgseg
from dgseg import DgsegError
from dgseg.data.classes import assign_class_colours, extend_colours
from dgseg.models.heads import Outputs
from dgseg.training.losses import exclude_classes

CPU = {"device": "cpu", "precision": "fp32"}
pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    """Its images show bars, which its labels call ground."""
    root, rng = tmp_path_factory.mktemp("added") / "simulation", np.random.default_rng(7)
    for index in range(12):
        image, label = make_synthetic_pair(rng)
        write_file(root / f"images/{index}.png", image)
        write_file(root / f"labels/{index}.png", label % 2)
    return write_file(root / "classes.txt", "ground\nbox").parent


@pytest.fixture(scope="module")
def initial_model(simulation):
    recipe = dgseg.Recipe.named(
        "realtime", TINY_CNN_OVERRIDES | {"optimizer.lr": 3e-3, "members.presets": [1]}
    )
    predictor = dgseg.Trainer(recipe, simulation, **CPU).fit(40)
    predictor.config = predictor.config.model_copy(
        update={"colours": ((1, 2, 3), assign_class_colours(CLASSES)[2])}
    )
    return predictor.save(simulation.parent / "initial.safetensors")


@pytest.fixture
def real(tmp_path):
    return make_dataset(tmp_path / "real", 6, seed=3, classes=("bar", "box", "ground"))


def test_adapt_learns_new_class_despite_other_labels(
    initial_model, simulation, real, source, target, tmp_path, caplog
):
    """The simulation and the moving average call bars ground. Trained on as negatives, they give IoU 0."""
    caplog.set_level("INFO", "dgseg")
    data = {"source": [simulation, real], "unlabelled": source / "images", "eval": target}
    (result,) = dgseg.adapt(initial_model, tmp_path / "first", **data, steps=100, **CPU)["results"]
    assert min(result["iou"].values()) > 60
    assert f"Adding the class 'bar' of {real}" in caplog.text
    assert f"The class 'bar' is not listed in {simulation}," in caplog.text

    (result,) = dgseg.adapt(
        tmp_path / "first", tmp_path / "second", **data, steps=40, set={"watch": False}, **CPU
    )["results"]
    assert min(result["iou"].values()) > 60


def test_adapt_keeps_indices_colours_and_weights_of_existing_classes(initial_model, real, tmp_path):
    frozen = {"optimizer": {"lr": 1e-12, "head_lr": 1e-12}}
    dgseg.adapt(initial_model, tmp_path / "run", source=real, steps=1, set=frozen, **CPU)
    initial, adapted = dgseg.load(initial_model, "cpu"), dgseg.load(tmp_path / "run", "cpu")
    assert adapted.classes == ("ground", "box", "bar")
    assert adapted.config.colours[:2] == initial.config.colours and len(set(adapted.config.colours)) == 3
    adapted_parameters = dict(adapted.network.named_parameters())
    for name, parameter in initial.network.named_parameters():
        torch.testing.assert_close(adapted_parameters[name][: len(parameter)], parameter)


def test_adapt_with_new_class_resumes_exactly(initial_model, simulation, real, target, tmp_path, monkeypatch):
    def adapt(name):
        data = {"source": [simulation, real], "unlabelled": target / "images"}
        dgseg.adapt(initial_model, tmp_path / name, **data, steps=4, set={"checkpoint_every": 2}, **CPU)
        return tmp_path / name / "model.safetensors"

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        run_before_step(patch, 3, lambda: 1 / 0)
        adapt("resumed")
    assert have_same_weights(adapt("resumed"), adapt("uninterrupted"))


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("bar\nbox\nground\ncone", "'cone', which the model lacks, but no pixel"),
        ("bar\nbox\nbackground", "classes that the model lacks: 'background'"),
    ],
)
def test_adapt_rejects_class_that_cannot_be_added(initial_model, real, tmp_path, classes, message):
    write_file(real / "classes.txt", classes)
    with pytest.raises(DgsegError, match=message):
        dgseg.adapt(initial_model, tmp_path / "run", source=real, **CPU)
    assert not (tmp_path / "run").exists()


def test_exclude_classes_gives_softmax_over_remaining_classes():
    logits = torch.tensor([1.0, 3.0, 4.0]).log().repeat(2, 1)[:, :, None, None]
    excluded = torch.tensor([[False, False, True], [False, False, False]])
    outputs = exclude_classes(Outputs([], logits, logits, logits, logits), excluded)
    expected = torch.tensor([[1 / 4, 3 / 4, 0], [1 / 8, 3 / 8, 4 / 8]])
    for masked_logits in (outputs.logits, outputs.auxiliary_logits):
        torch.testing.assert_close(masked_logits.softmax(1).flatten(1), expected)


def test_extend_colours_prefers_customary_colour():
    assert extend_colours([(1, 2, 3)], ["ground", "sky"]) == ((1, 2, 3), (70, 130, 180))
