"""Distillation: the teacher's cached labels, its provenance, and the unlabelled images that it labels."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    COLOURS,
    TINY_CNN_OVERRIDES,
    have_same_weights,
    make_model,
    make_synthetic_pair,
    make_video,
    run_before_step,
    write_file,
)

import dgseg
from dgseg import DgsegError, Recipe, Trainer
from dgseg.augment.pipeline import Augmentation
from dgseg.augment.settings import AugmentSettings
from dgseg.data import unlabelled
from dgseg.data.unlabelled import open_unlabelled_sets
from dgseg.hardware import resolve_hardware
from dgseg.inference.base_runner import Runner
from dgseg.media.frames import iter_frames, subsample_frame_indices
from dgseg.modelfile.migrations import migrate_config
from dgseg.progress import DEFAULT_PROGRESS

CPU = {"device": "cpu", "precision": "fp32"}
STUDENT = Recipe.named("realtime", TINY_CNN_OVERRIDES | {"augment.scale": [1, 1], "steps": 4})
ORDER = [2, 0, 1]
"""The teacher has the classes in another order than the source."""


class ColourRunner(Runner):
    """A teacher that is exact on images with inverted colours."""

    runtime = "colours"
    image_count = 0

    def __call__(self, images):
        self.image_count += len(images)
        colours = 1 - torch.tensor(COLOURS[ORDER], dtype=torch.float32)[:, :, None, None] / 255
        return -20 * (images[:, None] - colours).abs().sum(2)


def make_teacher(name="one", **provenance):
    config = make_model("test_resnet", classes=[CLASSES[index] for index in ORDER], start=name).config
    return dgseg.Predictor(
        ColourRunner(resolve_hardware("cpu", "fp32")), config.with_provenance(**provenance)
    )


def make_inverted_dataset(root, count, seed):
    rng = np.random.default_rng(seed)
    for index in range(count):
        image, label = make_synthetic_pair(rng)
        write_file(root / f"images/{index}.png", 255 - image)
        write_file(root / f"labels/{index}.png", label)
    write_file(root / "classes.txt", "\n".join(CLASSES))
    return root


@pytest.fixture
def frames(tmp_path):
    return make_inverted_dataset(tmp_path / "real", 6, 5) / "images"


@pytest.mark.slow
def test_student_learns_target_domain_from_teacher(tmp_path, source, frames):
    test, recipe = (
        make_inverted_dataset(tmp_path / "test", 3, 6),
        STUDENT.changed({"steps": 60, "optimizer.lr": 3e-3}),
    )
    weak_recipe = recipe.changed({"methods.teaching.strong": 0})
    student = Trainer(weak_recipe, source, teacher=make_teacher(), unlabelled=frames, **CPU).fit()
    baseline_model = Trainer(recipe, source, **CPU).fit()
    (distilled, baseline) = dgseg.evaluate(student, test, against=baseline_model)["results"]
    assert distilled["miou"] > 65 and baseline["miou"] < 40
    assert (distilled["target_seen"], baseline["target_seen"]) == ("unlabelled pictures", "nothing")
    assert student.network.state_dict().keys() == baseline_model.network.state_dict().keys()
    assert not student.config.architecture.methods


@pytest.mark.slow
def test_distillation_ignores_logit_adjustment(source, frames):
    def train_weights(strength):
        recipe = STUDENT.changed({"loss.logit_adjustment": strength})
        return (
            Trainer(recipe, source, teacher=make_teacher(), unlabelled=frames, **CPU)
            .fit(2)
            .network.state_dict()
        )

    torch.testing.assert_close(train_weights(1), train_weights(0), rtol=0, atol=0)


@pytest.mark.slow
def test_teacher_labels_are_cached_by_content(source, frames, monkeypatch, tmp_path):
    monkeypatch.setenv("DGSEG_CACHE", str(tmp_path / "cache"))

    def count_labelled_images(teacher, **options):
        Trainer(STUDENT, source, teacher=teacher, **{"unlabelled": frames} | options, **CPU).fit(1)
        return teacher.runner.image_count

    assert (count_labelled_images(make_teacher()), count_labelled_images(make_teacher())) == (6, 0)
    assert len(list(frames.iterdir())) == 6
    shutil.copy(frames / "0.png", frames / "renamed.png")
    write_file(frames / "1.png", make_synthetic_pair(np.random.default_rng(9))[0])
    assert count_labelled_images(make_teacher()) == 1
    assert count_labelled_images(make_teacher("two")) == 6
    assert count_labelled_images(dgseg.load(make_teacher(), flip=True)) == 12
    assert count_labelled_images(make_teacher(), unlabelled=()) == 12  # the source's images


@pytest.mark.slow
def test_distillation_resumes_exactly_and_only_with_same_teacher(tmp_path, source, frames, monkeypatch):
    def run(out, teacher):
        recipe = STUDENT.changed({"checkpoint_every": 2, "methods.teaching": {"mix": 1, "threshold": 0.9}})
        dgseg.train(recipe, source, tmp_path / out, teacher=teacher, unlabelled=frames, **CPU)

    run("uninterrupted", make_teacher())
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        run_before_step(patch, 3, lambda: 1 / 0)
        run("resumed", make_teacher())
    with pytest.raises(DgsegError, match="another 'teacher'"):
        run("resumed", make_teacher("two"))
    run("resumed", make_teacher())
    assert have_same_weights(
        *(tmp_path / name / "model.safetensors" for name in ("uninterrupted", "resumed"))
    )


@pytest.mark.slow
def test_student_inherits_teacher_provenance(tmp_path, source, target):
    Trainer(STUDENT, target, **CPU).fit(1).save(file := tmp_path / "teacher.safetensors")
    with pytest.raises(DgsegError, match=r"teacher.safetensors was trained on 3 image"):
        Trainer(STUDENT, source, teacher=file, eval=target, **CPU)
    student = Trainer(STUDENT, source, teacher=file, **CPU).fit(1)
    assert str(tmp_path) not in student.config.model_dump_json()
    with pytest.warns(dgseg.DgsegWarning, match="is inflated"):
        assert dgseg.evaluate(student, target)["results"][0]["training_overlap"]["labelled"] == 3
    foreign = Trainer(STUDENT, source, teacher=make_teacher(made_by="import"), **CPU)
    assert "segmenter" in foreign.plan.config.provenance.unknown_training
    lacking = dgseg.Predictor.from_model(
        make_model("test_resnet", classes=CLASSES[:2]), resolve_hardware("cpu", "fp32")
    )
    with pytest.raises(DgsegError, match="lacks: 'bar'"):
        Trainer(STUDENT, source, teacher=lacking, **CPU)


def test_video_is_subsampled_and_all_its_frames_count_as_overlap(tmp_path, source, monkeypatch):
    monkeypatch.setattr(unlabelled, "_MAX_FRAME_COUNT", 3)
    images = make_video(clip := tmp_path / "clip.mp4", range(0, 240, 40), size=(48, 64))
    (unlabelled_set,) = open_unlabelled_sets(
        [clip, write_file(tmp_path / "a.png", images[0])], None, DEFAULT_PROGRESS
    )
    assert unlabelled_set.names == ["a.png", "clip.mp4#000000", "clip.mp4#000002", "clip.mp4#000004"]
    assert np.abs(unlabelled_set.read(2).astype(int) - images[2]).mean() < 5
    (second,) = iter_frames(
        unlabelled.find_unlabelled_inputs([clip], DEFAULT_PROGRESS), lambda index: index == 1
    )
    test = shutil.copytree(source, tmp_path / "test")
    for file in test.glob("*/*.png"):
        if file.name != "0.png":
            file.unlink()
    write_file(test / "images/0.png", second.image)
    with pytest.raises(DgsegError, match=r"shares 1 image.* the unlabelled frames of"):
        Trainer(STUDENT, source, teacher=make_teacher(), unlabelled=clip, eval=test, **CPU)
    os.utime(tmp_path / "a.png", (1, 1))
    assert np.array_equal(unlabelled_set.read(0), images[0])
    write_file(tmp_path / "a.png", images[1])
    with pytest.raises(DgsegError, match="has changed since training began"):
        unlabelled_set.read(0)
    assert unlabelled_set.files[1].is_relative_to(Path(os.environ["DGSEG_CACHE"]))


def test_subsample_frame_indices_is_even_across_files():
    assert [sorted(indices) for indices in subsample_frame_indices([1, 1, 7, 0, 3], 4)] == [
        [0],
        [],
        [1, 4],
        [],
        [0],
    ]
    assert [sorted(indices) for indices in subsample_frame_indices([2, 1], 3)] == [[0, 1], [0]]
    assert [
        len(indices) for phase in (0, 0.99) for indices in subsample_frame_indices([2001], 2000, phase)
    ] == [
        2000,
        2000,
    ]
    assert subsample_frame_indices([8], 2, 0.5) == [{2, 6}]


@pytest.mark.parametrize("size", [(48, 64), (2100, 2100)])
def test_teacher_maps_are_cropped_with_image(size):
    rows, columns = np.indices(size)
    label = ((rows // 16 + 2 * (columns // 24)) % 3).astype(np.uint8)
    label[20:24, 30:34] = 3
    image = np.vstack([COLOURS, [0, 255, 0]]).astype(np.uint8)[label]
    settings = AugmentSettings(crop=56, scale=(1, 1.5), vertical_flip=0.5, quarter_turn=0.5)
    for seed in range(6):
        weak, _, valid, mask = Augmentation(settings, 1).make_weak_and_strong_views(
            image, np.random.default_rng(seed), [label], (21.5, 31.5)
        )
        assert np.array_equal(valid, mask != 255) and (mask == 3).any()
        for index, colour in enumerate(COLOURS):
            assert np.median(np.abs(weak[mask == index] - colour)) == 0


@pytest.mark.parametrize(("references", "names"), [("", ["a, b", "c"]), ("imagenet", ["c"])])
def test_migrate_config_lists_unlabelled_images_as_targets(references, names):
    stored = json.loads(make_model("test_resnet").config.model_dump_json())
    del stored["provenance"]["target"]
    stored["provenance"] |= {
        "reference_pictures": "5 from a, b, 7 from c",
        "details": {"recipe": {"augment": {"references": references}}},
    }
    migrate_config(stored)
    assert [target["name"] for target in stored["provenance"]["target"]] == names
