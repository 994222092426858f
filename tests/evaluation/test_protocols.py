import json

import numpy as np
import pytest
import torch
from support import make_black_image, make_model, make_synthetic_pair, run_cli, write_file
from torch.nn import functional as F

import dgseg
from dgseg import DgsegError
from dgseg.augment.geometry import resize_image
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.evaluation.accumulator import MetricAccumulator
from dgseg.evaluation.protocols import EVAL_PROTOCOLS
from dgseg.experiments.plans import build_shared_evaluator
from dgseg.modelfile.storage import save_model
from dgseg.progress import DEFAULT_PROGRESS


@torch.no_grad()
def test_flip_and_scales_average_probabilities(revt_run):
    image, _ = make_synthetic_pair(np.random.default_rng(3))
    model = dgseg.load(revt_run, size="native", flip=True, scales=[0.75, 1])
    total = 0
    for size in ((36, 48), (48, 64)):
        images = torch.tensor(resize_image(image, size, antialias=False)).permute(2, 0, 1)[None] / 255
        for logits in (model.network(images), model.network(images.flip(3)).flip(3)):
            total = total + F.interpolate(logits, (48, 64), mode="bilinear").softmax(1)
    assert (model.predict(image) != total[0].argmax(0).numpy()).sum() <= 1  # a tie may resolve either way
    assert not np.array_equal(model.predict(image), dgseg.load(revt_run).predict(image))


@pytest.fixture(scope="module")
def street_model(tmp_path_factory):
    file = tmp_path_factory.mktemp("street") / "model.safetensors"
    save_model(make_model(classes=CLASSES_19), file)
    return file


DATASETS = {
    "bdd100k": ("images/10k/val/a.jpg", "labels/sem_seg/masks/val/a.png", (720, 1280)),
    "mapillary": ("validation/images/a.jpg", "validation/v1.2/labels/a.png", (600, 800)),
}


@pytest.mark.parametrize(
    ("protocol", "kind", "inputs", "scored"),
    [
        ("revt", "bdd100k", [(512, 910)], (720, 1280)),
        ("revt", "mapillary", [(512, 683)], (600, 800)),
        ("spcnet", "bdd100k", [(720, 1280)], (720, 1280)),
        ("spcnet", "mapillary", [(1536, 1536)], (1536, 1536)),
        ("robustnet", "mapillary", [(1536, 1536)], (1536, 1536)),
        ("sliding", "bdd100k", [(512, 512)] * 8, (720, 1280)),
        ("sliding", "mapillary", [(512, 512)] * 2, (600, 800)),
    ],
)
def test_protocol_sets_input_and_scored_sizes(
    tmp_path, monkeypatch, street_model, protocol, kind, inputs, scored
):
    image, label, size = DATASETS[kind]
    mask = np.resize(np.uint8([13, 17]), size)
    write_file(tmp_path / image, make_black_image(mask))
    write_file(tmp_path / label, mask)
    input_sizes, add, label_sizes = [], MetricAccumulator.add, []
    monkeypatch.setattr(
        "dgseg.inference.runners.TorchRunner.__call__",
        lambda _, x: input_sizes.append(x.shape[2:]) or x[:, [0] * 19, :2, :2],
    )
    monkeypatch.setattr(
        MetricAccumulator, "add", lambda *args: label_sizes.append(args[2].shape) or add(*args)
    )
    (result,) = dgseg.evaluate(street_model, tmp_path, protocol=protocol)["results"]
    assert (input_sizes, label_sizes, result["protocol"]["name"]) == (inputs, [scored], protocol)


def test_mapillary_regions_crop_and_pad():
    wide, tall = np.uint8([[1, 2, 3, 4]] * 2).repeat(96, 0).repeat(96, 1), np.full((200, 100), 5, np.uint8)
    for name in ("spcnet", "robustnet"):
        _, label = EVAL_PROTOCOLS[name].mapillary_region.apply(make_black_image(wide), wide)
        assert label[0].tolist() == [2] * 768 + [3] * 768
    assert (EVAL_PROTOCOLS["spcnet"].mapillary_region.apply(make_black_image(tall), tall)[1] == 5).all()
    image, label = EVAL_PROTOCOLS["robustnet"].mapillary_region.apply(make_black_image(tall) + 5, tall)
    assert image[0, :, 0].tolist() == label[0].tolist() == [0] * 384 + [5] * 768 + [0] * 384


def test_result_records_full_protocol(tmp_path, street_model, capsys):
    for frame in ("00001", "15188"):
        write_file(tmp_path / f"images/{frame}.png", np.zeros((40, 64, 3), np.uint8))
        write_file(tmp_path / f"labels/{frame}.png", np.resize(np.uint8([7, 26]), (40, 64)))
    arguments = ("eval", street_model, f"{tmp_path}@all", "--protocol", "revt", "--size", "64x64", "--flip")
    assert run_cli(*arguments, "--window", 48, "--scale", 1, "--scale", 1.5, "--json") == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    averaged = [name for name, iou in result["iou"].items() if iou is not None]
    assert (result["images"], result["skipped"]) == (1, ["images/15188.png"])
    assert result["protocol"] | {"device": "any"} == {
        **{"name": "revt, changed", "resize": "64x64", "antialias": False, "window": 48, "stride": 32},
        "blend": True,
        **{"flip": True, "scales": [1, 1.5], "precision": "fp32", "runtime": "pytorch", "device": "any"},
        **{
            "scored_at": "label resolution",
            "kind": "gta5",
            "split": "all",
            "label_mapping": "Cityscapes ids",
        },
        **{"classes": averaged, "classes_averaged": len(averaged)},
    }
    assert run_cli(*arguments) == 0
    assert "excluding images/15188.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "rvet"}, "Did you mean 'revt'"),
        ({"window": 8}, "'window' of 32"),
        ({"stride": 8}, "Expected a 'window'"),
        ({"window": 64, "stride": 65}, "'stride'"),
        ({"scales": [50]}, "'scales' cannot be 50"),
    ],
)
def test_evaluate_rejects_invalid_options(revt_run, target, options, message):
    with pytest.raises(DgsegError, match=message):
        dgseg.evaluate(revt_run, target, **options)


def test_shared_evaluator_keeps_protocol_size_per_dataset():
    sizes = [
        build_shared_evaluator("sliding", None, DEFAULT_PROGRESS).get_overrides(kind)["size"]
        for kind in ("bdd100k", "acdc")
    ]
    assert sizes == ["1280x720", "1024x512"]
