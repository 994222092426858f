"""The proposals, live model, prefetching and training of `LabelProject`."""

import threading
import time

import numpy as np
import pytest
import torch
from support import (
    CLASSES,
    TINY_CNN_OVERRIDES,
    make_dataset,
    make_synthetic_pair,
    read_labels,
    write_file,
)

import dgseg
from dgseg import DgsegError, DgsegWarning, LabelProject, Recipe
from dgseg.labelling import features

SIZE = (48, 64)
TINY_RECIPE = Recipe.named("realtime").changed(TINY_CNN_OVERRIDES)


class FakeSam:
    """Proposes the left half, and with a higher score the top half."""

    cache_key = "fake"

    def __init__(self):
        self.embed_count, self.may_embed = 0, threading.Event()
        self.may_embed.set()

    def embed(self, image):
        self.may_embed.wait()
        self.embed_count += 1
        return {"mean": image.mean((0, 1))}

    def decode(self, embedding, points, is_positive):
        logits = np.full((2, 16, 16), -5, np.float32)
        logits[0, :, :8] = logits[1, :8] = 5
        return logits, np.array([0.5, 0.9], np.float32)


@pytest.fixture(autouse=True)
def _use_tiny_recipe(monkeypatch, tmp_path):
    monkeypatch.setenv("DGSEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Recipe, "named", lambda _name: TINY_RECIPE)


@pytest.fixture(scope="module")
def model(source, tmp_path_factory):
    run = tmp_path_factory.mktemp("model") / "run"
    dgseg.train(TINY_RECIPE, source, run, steps=40, precision="fp32")
    return run


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path / "data", count=4, seed=5)


@pytest.fixture
def truths(dataset):
    return {name: np.array(rows, np.uint8) for name, rows in read_labels(dataset).items()}


@pytest.fixture
def open_project(tmp_path, dataset):
    return lambda sam=None, **options: LabelProject(
        tmp_path / "labels", dataset / "images", sam=sam, **options
    )


def assign_truth(project, image_id, truth, where=True):
    for index, name in enumerate(CLASSES):
        project.assign_class(image_id, (truth == index) & where, name)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_quick_model_learns_from_strokes_and_stores_no_prediction(open_project, truths):
    project = open_project(classes=CLASSES)
    assert (project.predict_mask("3") == 255).all()
    is_stroke = np.indices(SIZE)[0] % 8 == 0
    for image_id in "012":
        assign_truth(project, image_id, truths[image_id], is_stroke)
    project.update_model()
    assert (project.predict_mask("3") == truths["3"]).mean() > 0.9
    assert np.array_equal(open_project().predict_mask("3"), project.predict_mask("3"))
    assert (project.read_labels("3").mask == 255).all()
    assert project.suggest_image() == "3"
    assert project.suggest_image(exclude=["3", "0"]) == "1"


def test_undecided_pixels_stand_in_for_unlabelled_background(open_project, truths):
    project = open_project(classes=["box"])
    project.assign_class("0", truths["0"] == 1, "box")
    project.update_model()
    assert (project.predict_mask("1") == (truths["1"] == 1)).mean() > 0.85


def test_quick_model_ignores_test_images(open_project, truths):
    project = open_project(classes=CLASSES)
    project.set_test_image("0")
    assign_truth(project, "0", truths["0"])
    project.update_model()
    assert (project.predict_mask("1") == 255).all()
    assert project.suggest_image(exclude=["1", "2", "3"]) is None


def test_accept_stores_prediction_that_was_shown(open_project, truths, model):
    project = open_project(model=model)
    shown = project.predict_mask("0")
    project.assign_class("1", np.ones(SIZE, bool), "bar")
    project.update_model()
    project.accept_prediction("0")
    assert np.array_equal(project.read_labels("0").mask, shown)
    assert (project.predict_mask("0", with_labels=False) == 2).mean() > (shown == 2).mean() + 0.1


def test_correction_from_one_image_is_weaker_on_other_images(open_project, truths, model):
    project = open_project(model=model)
    project.assign_class("0", truths["0"] == 1, "bar")
    project.update_model()
    image_features, quick_model = project._live._get_features("1"), project._live._quick_model
    prior = image_features.compute_log_probabilities().unflatten(0, SIZE)
    weak, full = (quick_model.predict_grid(image_features, is_known) - prior for is_known in (False, True))
    assert full.abs().max() > 1
    torch.testing.assert_close(weak, 0.35 * full)


@pytest.mark.parametrize("max_pixels", [10**6, 1000])
def test_live_model_starts_as_model_and_withstands_clicks_on_errors(
    open_project, truths, model, monkeypatch, max_pixels
):
    monkeypatch.setattr(features, "_MAX_SINGLE_PASS_PIXELS", max_pixels)
    project = open_project(model=model)
    start = dgseg.load(model).predict(project.get_image_path("3"))
    assert (project.predict_mask("3") == start).mean() > 0.995
    for image_id in "012":
        is_wrong = project.predict_mask(image_id) != truths[image_id]
        assign_truth(
            project, image_id, truths[image_id], is_wrong & (is_wrong.cumsum().reshape(SIZE) % 20 == 1)
        )
    project.update_model()
    assert (project.predict_mask("3") == truths["3"]).mean() > (start == truths["3"]).mean() - 0.01


def test_prediction_has_full_resolution_above_grid_size(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_MAX_GRID_PIXELS", 1000)
    image, truth = make_synthetic_pair(np.random.default_rng(0))
    project = LabelProject(tmp_path / "labels", write_file(tmp_path / "a.png", image), classes=CLASSES)
    assign_truth(project, "a", truth, np.indices(SIZE)[0] % 3 == 0)
    assert (project.predict_mask("a") == truth).mean() > 0.95


def test_proposals_are_ranked_by_clicks_then_score_and_embedded_once(open_project):
    sam = FakeSam()
    project = open_project(classes=CLASSES, sam=sam)
    rows, columns = np.indices(SIZE)
    top, left = rows < 24, columns < 32
    assert np.array_equal(project.propose_regions("0", [(5, 5)]), [top, left])
    assert np.array_equal(project.propose_regions("0", [(5, 5)], negative_points=[(60, 5)]), [left, top])
    stripe = (columns >= 4) & (columns < 8)
    project.assign_class("0", stripe | (columns == 60), "box")
    regions = open_project(sam=sam).propose_regions("0", [(5, 5)])
    assert any(np.array_equal(region, stripe) for region in regions)
    assert any(np.array_equal(region, top & (stripe | (columns == 60))) for region in regions)
    assert sam.embed_count == 1
    with pytest.raises(DgsegError, match=r"\(64, 5\) is outside"):
        project.propose_regions("0", [(64, 5)])


def test_missing_sam_leaves_model_regions(open_project, tmp_path):
    project = open_project(classes=CLASSES, sam=tmp_path / "absent")
    project.assign_class("0", np.ones(SIZE, bool), "box")
    with pytest.warns(DgsegWarning, match="absent does not exist"):
        assert [proposal.source for proposal in project.propose("0", [(1, 1)])] == ["model"]
    assert project.get_status().sam == "failed"


def test_prefetch_embeds_in_background_without_blocking_edits(open_project, truths):
    sam = FakeSam()
    sam.may_embed.clear()
    with open_project(classes=CLASSES, sam=sam) as project:
        assert project.propose("0", [(5, 5)], wait=False) == []
        assign_truth(project, "1", truths["1"])
        assert not project.get_status("0").is_embedding_ready
        sam.may_embed.set()
        wait_until(lambda: all(project.get_status(key).is_embedding_ready for key in "023"))
        assert project.propose("0", [(5, 5)], wait=False)[0].source == "sam"
        assert project.predict_mask("2", wait=False).max() == 2


def test_sam_model_matches_transformers(open_project, tmp_path):
    from transformers import Sam2Config, Sam2ImageProcessor, Sam2Model

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 2, 2, 2],
    }
    backbone |= {
        "image_size": [128, 128],
        "global_attention_blocks": [],
        "num_attention_heads_per_stage": [1] * 4,
    }
    vision = {"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32}
    config = Sam2Config(
        vision_config=vision | {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    network = Sam2Model(config).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    network.save_pretrained(tmp_path / "sam")
    project = open_project(classes=CLASSES, sam=tmp_path / "sam")
    pixels = Sam2ImageProcessor(size={"height": 128, "width": 128})(
        project.read_image("0").copy(), return_tensors="pt"
    )
    point = torch.tensor([[[[20.5 * 128 / 64 - 0.5, 10.5 * 128 / 48 - 0.5]]]])
    expected = network(pixel_values=pixels["pixel_values"], input_points=point).iou_scores.flatten().tolist()
    scores = [proposal.score for proposal in project.propose("0", [(20, 10)])]
    assert scores and all(min(abs(score - other) for other in expected) < 0.02 for score in scores)


def test_train_model_skips_test_images_copies_and_unused_classes(open_project, dataset, truths, tmp_path):
    (dataset / "images/copy.png").write_bytes((dataset / "images/0.png").read_bytes())
    project = open_project(classes=["unused", *CLASSES])
    with pytest.raises(DgsegError, match="no labels"):
        project.train_model(tmp_path / "run")
    for image_id, truth in (truths | {"copy": truths["0"]}).items():
        assign_truth(project, image_id, truth, np.indices(SIZE)[0] % 4 == 0)
    project.set_test_image("0")

    def edit(_log):
        project.erase_labels("1", np.ones(SIZE, bool))

    predictor = project.train_model(project.get_next_run_directory(), steps=2, callbacks=[edit])
    assert predictor.classes == CLASSES
    assert predictor.provenance.model_dump()["details"]["sources"][0]["images"] == 3
    assert project.get_test_scores().image_count == 1
    moved = LabelProject(project.directory.rename(tmp_path / "moved"))
    assert moved.model_path == str(tmp_path / "moved/runs/1")
    assert (moved.predict_mask("1") > 0).all()


def test_train_model_adapts_initial_model_under_renamed_classes(
    open_project, truths, model, source, tmp_path
):
    project = open_project(model=model)
    for image_id, truth in truths.items():
        assign_truth(project, image_id, truth)
    project.set_test_image("0")
    project.rename_class("box", "crate")
    predictor = project.train_model(tmp_path / "run", source=source, steps=30)
    assert predictor.classes == project.classes == ("ground", "crate", "bar")
    assert project.get_test_scores().gain is not None
    assert open_project(model=model).model_path == str(tmp_path / "run")
