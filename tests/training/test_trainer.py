"""`Trainer`: training in memory, callbacks, and custom methods."""

import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    SMALLEST_OVERRIDES,
    make_model,
    run_before_step,
    train_tiny,
    write_file,
)
from torch import nn

import dgseg
from dgseg import DgsegError, Recipe, SegDataset, Trainer
from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Method
from dgseg.methods.settings import MethodSettings
from dgseg.models.heads import LinearHead
from dgseg.training.member import MemberTrainer

RECIPE = Recipe.named("baseline-b2", SMALLEST_OVERRIDES)
CPU = {"device": "cpu", "precision": "fp32"}


def get_weights(model):
    return model.network.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("presets", [[1], [1, 4]])
def test_fit_matches_train_and_writes_nothing(tmp_path, source, monkeypatch, presets):
    overrides = SMALLEST_OVERRIDES | {"members.presets": presets}
    train_tiny(source, tmp_path / "run", overrides, steps=2)
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    model = Trainer(Recipe.named("baseline-b2", overrides), [SegDataset(source)], **CPU).fit(steps=2)
    torch.testing.assert_close(
        get_weights(model), load_file(tmp_path / "run/model.safetensors"), rtol=0, atol=0
    )
    assert not list(empty.iterdir())


@pytest.mark.slow
def test_callbacks_receive_losses_learning_rates_and_dev_scores(source, target):
    logs, recipe = [], RECIPE.changed({"dev_every": 99, "optimizer.warmup": 0})
    model = Trainer(recipe, source, dev=target, **CPU).fit(12, [logs.append])
    assert [(log.member, log.step, log.steps) for log in logs] == [(0, 10, 12), (0, 12, 12), (0, 12, 12)]
    assert logs[0].metrics["lr/head"] == pytest.approx(2e-2 * (1 - 9 / 12))
    assert logs[0].metrics["loss/total"] == pytest.approx(logs[0].metrics["loss/cross_entropy"])
    miou = dgseg.evaluate(model, target)["results"][0]["miou"]
    assert logs[-1].metrics == {f"dev mIoU/{target}": pytest.approx(miou)}


@pytest.mark.slow
def test_callback_error_loses_no_step(tmp_path, source, monkeypatch):
    trained_steps = run_before_step(monkeypatch, -1, None)
    with pytest.raises(SystemExit):
        train_tiny(source, tmp_path, SMALLEST_OVERRIDES, steps=12, callbacks=[lambda _: sys.exit()])
    train_tiny(source, tmp_path, SMALLEST_OVERRIDES, steps=12)
    assert trained_steps == list(range(12))


def test_current_returns_weights_after_interrupt(source, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    trainer = Trainer(RECIPE, source, **CPU)
    run_before_step(monkeypatch, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(5)
    assert get_weights(trainer.current())["head.norm.num_batches_tracked"] == 2


def test_fit_does_not_modify_init_predictor(revt_run, source):
    model = dgseg.load(revt_run, "cpu")
    before = deepcopy(get_weights(model))
    recipe = RECIPE.changed({"encoder.name": "test_mit", "optimizer.lr": 0, "optimizer.warmup": 0})
    tuned = get_weights(Trainer(recipe, source, init=model, **CPU).fit(1))
    torch.testing.assert_close(get_weights(model), before, rtol=0, atol=0)
    assert all(torch.equal(tuned[name], before[name]) for name in before if name.startswith("encoder."))
    assert not torch.equal(tuned["head.classifier.bias"], before["head.classifier.bias"])


class MovingAverage(Method):
    """A teacher that is saved instead of its student, and has a trainable parameter."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones(()))

    def training_state(self, trainer):
        self.teacher = deepcopy(trainer.network).requires_grad_(False).eval()
        return {}

    def losses(self, trainer, batch, outputs):
        return {"custom": (outputs.logits.mean() - self.offset).square()}

    @torch.no_grad()
    def after_step(self, trainer, batch):
        for average, current in zip(self.teacher.parameters(), trainer.network.parameters(), strict=True):
            average.lerp_(current, 0.5)
        BIASES.append((trainer.network.head.classifier.bias.clone(), self.offset.item()))

    def network_to_save(self):
        return self.teacher


BIASES = []


@pytest.mark.slow
def test_custom_method_trains_resumes_and_is_not_saved(tmp_path, source, monkeypatch):
    recipe = RECIPE.changed({"steps": 4, "checkpoint_every": 2, "optimizer.warmup": 0.25})
    trainer = Trainer(recipe, source, methods=[MovingAverage()], **CPU)
    BIASES.clear()
    uninterrupted = MemberTrainer(trainer.plan).fit()
    (first, _), *later = BIASES  # the first step's learning rate is almost 0
    expected = first / 8 + later[0][0] / 8 + later[1][0] / 4 + later[2][0] / 2
    torch.testing.assert_close(uninterrupted.network.head.classifier.bias.data, expected)
    assert later[-1][1] < 0.99

    files = {
        "checkpoint_path": tmp_path / "checkpoint.safetensors",
        "model_path": tmp_path / "model.safetensors",
    }
    trained_steps = run_before_step(monkeypatch, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        MemberTrainer(trainer.plan).fit(**files)
    trained_steps.append("failed")
    MemberTrainer(trainer.plan).fit(**files)
    assert trained_steps == [0, 1, 2, "failed", 2, 3]
    torch.testing.assert_close(load_file(files["model_path"]), get_weights(uninterrupted), rtol=0, atol=0)
    assert get_weights(uninterrupted).keys() == get_weights(Trainer(RECIPE, source, **CPU).fit(1)).keys()


def test_model_omits_training_only_methods(source):
    recipe = RECIPE.changed({"methods.fsdr": True, "methods.style_projection": True})
    assert list(Trainer(recipe, source, **CPU).fit(1).network.methods) == ["style_projection"]


class CustomLossHead(LinearHead):
    def losses(self, outputs, labels):
        return {"seven": outputs.logits.sum() * 0 + 7}


class CustomLossSettings(MethodSettings):
    def attach(self, network, domains):
        network.head = CustomLossHead(network.encoder.channels, network.classes)
        return Method()


def test_head_can_replace_losses(source, monkeypatch):
    monkeypatch.setattr("dgseg.methods.settings.find_method", lambda _: CustomLossSettings)
    logs = []
    Trainer(RECIPE.changed({"methods.custom": True}), source, **CPU).fit(1, [logs.append])
    losses = {name: value for name, value in logs[0].metrics.items() if name.startswith("loss/")}
    assert losses == {"loss/seven": 7, "loss/total": 7}


class UnlabelledRecorder(Method):
    uses_unlabelled = True

    def after_step(self, trainer, batch):
        RECORDED_BATCHES.append(batch.unlabelled)


RECORDED_BATCHES = []


@pytest.mark.slow
def test_unlabelled_crops_have_training_scale_and_two_views(tmp_path, source, target):
    stripes = np.repeat(np.uint8([60, 180] * 8), 16)[None, :, None].repeat(48, 0).repeat(3, 2)
    write_file(tmp_path / "frames/a.png", stripes)
    recipe = RECIPE.changed({"augment.scale": [0.5, 0.5], "augment.crop": 40})
    options = {"methods": [UnlabelledRecorder()], "unlabelled": tmp_path / "frames", **CPU}
    RECORDED_BATCHES.clear()
    model = Trainer(recipe, source, **options).fit(3)
    weak, strong, valid = (torch.cat(views) for views in zip(*RECORDED_BATCHES, strict=True))
    assert weak.shape == strong.shape == (6, 3, 40, 40)
    assert valid[:, :32].all() and not valid[:, 32:].any()  # no side is made shorter than 32
    rows, restyled = weak[:, 0, 0], strong[:, :, 0].mean(1)
    assert set((rows * 255).round().unique().tolist()) == {60, 180}
    assert torch.equal(rows[:, :-16], rows[:, 16:]) and (rows[:, :-8] != rows[:, 8:]).all()
    assert all(np.corrcoef(*pair)[0, 1] > 0.8 for pair in zip(rows, restyled, strict=True))
    assert (weak - strong).abs().mean() > 0.02
    torch.testing.assert_close(
        get_weights(model), get_weights(Trainer(recipe, source, **CPU).fit(3)), rtol=0, atol=0
    )
    assert dgseg.evaluate(model, target)["results"][0]["target_data"] == ["1 unlabelled image(s) from frames"]

    for overrides, message in (
        ({"unlabelled": ()}, "needs unlabelled images"),
        ({"methods": ()}, "No method of this recipe uses"),
        ({"unlabelled": target / "images", "eval": target}, "shares 3 image"),
    ):
        with pytest.raises(DgsegError, match=message):
            Trainer(recipe, source, **options | overrides)


@pytest.mark.slow
def test_fit_keeps_finished_members_and_recipe_steps(source):
    def fail_in_second_member(log):
        if log.member == 1:
            raise ConnectionError

    trainer, logs = Trainer(RECIPE.changed({"steps": 2, "members.presets": [1, 2]}), source, **CPU), []
    with pytest.raises(ConnectionError), torch.no_grad():
        trainer.fit(1, fail_in_second_member)
    assert [get_weights(member)["head.norm.num_batches_tracked"] for member in trainer.members] == [1]
    assert trainer.recipe.steps == 2
    trainer.fit(callbacks=logs.append)
    assert [(log.member, log.steps) for log in logs] == [(0, 2), (1, 2)]


@pytest.mark.slow
def test_custom_method_with_teacher_marks_results(source, target):
    teaching = Method()
    teaching.teacher = make_model("test_resnet").network.requires_grad_(False)
    (result,) = dgseg.evaluate(Trainer(RECIPE, source, methods=[teaching], **CPU).fit(1), target)["results"]
    assert result["unknown_training"] == "distillation by Method"


def test_api_rejects_object_instead_of_path(tmp_path, target):
    model = dgseg.Predictor.from_model(
        make_model("test_resnet"), resolve_hardware(torch.device("cpu"), "fp32")
    )
    assert dgseg.load(model, torch.device("cpu"), scales=np.array([1, 0.5])).options.scales == (1, 0.5)
    for call in (
        lambda: dgseg.evaluate(model.network, target),
        lambda: dgseg.predict(model, [np.zeros((9, 9, 3), np.uint8)], tmp_path),
        lambda: dgseg.export("model.onnx", model),
    ):
        with pytest.raises(DgsegError, match="Expected a path, got a value of type"):
            call()
