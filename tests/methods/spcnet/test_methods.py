"""SPC-Net's methods in complete networks and training runs."""

from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file
from support import count_parameters, have_same_weights, make_dataset, make_model, train_tiny

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.methods.protocol import Batch
from dgseg.modelfile.pretrained import load_pretrained
from dgseg.modelfile.storage import load_model, save_model
from dgseg.models.light_encoders import SHUFFLENET, TORCHVISION_WEIGHTS
from dgseg.models.settings import EncoderSettings
from dgseg.recipes.resolve import resolve_recipe
from dgseg.recipes.training_settings import TrainingSettings
from dgseg.training.step import NetworkTrainer

SPCNET_METHODS = {"style_projection": True, "semantic_clustering": True}
SPCNET_OVERRIDES = {"methods": SPCNET_METHODS, "optimizer.head_lr": 3e-3}
MODEL = "model.safetensors"


def build_paper_network(name, sources=2):
    recipe = resolve_recipe(name)
    encoder = recipe.encoder.model_dump(exclude={"weights"})
    domains = recipe.count_domains(sources)
    return make_model(encoder, recipe.head, classes=19, methods=recipe.methods, domains=domains).network


def copy_bases(network):
    return {
        name: tensor.clone() for name, tensor in network.state_dict().items() if name.endswith("bases.values")
    }


@pytest.mark.slow
def test_spcnet_parameter_count_matches_paper():
    network = build_paper_network("spcnet-r50")
    bases = sorted(tensor.numel() for tensor in copy_bases(network).values())
    assert (count_parameters(network), bases) == (40_478_918, [256, 1024, 9728])
    unused_auxiliary_head = count_parameters(build_paper_network("deeplab-r50").auxiliary)
    assert count_parameters(network) + sum(bases) + unused_auxiliary_head == 45_219_801


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "millions", "sites", "channels", "skip_stride"),
    [
        ("r50", 45.08, [64, 256], (256, 512, 1024, 2048), 4),
        ("r101", 64.20, [128, 256], (256, 512, 1024, 2048), 4),
        ("mobilenet", 14.84, [16, 32], (32, 64, 320, 1280), 8),
        ("shufflenet", 12.64, [24, 116], (116, 232, 464, 1024), 8),
    ],
)
def test_spcnet_backbones_match_paper(name, millions, sites, channels, skip_stride):
    assert round(count_parameters(build_paper_network(f"deeplab-{name}")) / 1e6, 2) == millions
    network = build_paper_network(f"spcnet-{name}")
    outputs = network.outputs(torch.rand(2, 3, 64, 64))
    assert tuple(feature.shape[1] for feature in outputs.features) == channels
    assert (outputs.features[-1].shape[-1], outputs.embeddings.shape[-1]) == (4, 64 // skip_stride)
    assert [site.styles.shape[1] // 2 for site in network.methods["style_projection"].sites.values()] == sites


def test_single_source_recipe_has_ten_domains():
    assert build_paper_network("spcnet-r50-1src", sources=1).head.classifier.bases.values.shape == (
        19,
        10,
        256,
    )


def test_light_encoders_match_their_libraries(tmp_path, monkeypatch):
    shufflenet, mobilenet = (
        torchvision.models.shufflenet_v2_x1_0().eval(),
        timm.create_model("mobilenetv2_100").eval(),
    )
    monkeypatch.setattr(
        type(TORCHVISION_WEIGHTS[SHUFFLENET]), "get_state_dict", lambda *_, **__: shufflenet.state_dict()
    )
    torch.save(mobilenet.state_dict(), tmp_path / "mobilenet.pth")
    images = torch.rand(1, 3, 64, 64)
    for reference, classifier, settings in [
        (shufflenet, shufflenet.fc, {"name": "shufflenet_v2_x1_0"}),
        (
            mobilenet,
            mobilenet.classifier,
            {"name": "mobilenetv2_100", "weights": str(tmp_path / "mobilenet.pth")},
        ),
    ]:
        encoder = make_model(settings["name"]).network.encoder.eval()
        encoder.load_state_dict(load_pretrained(EncoderSettings(**settings), 0).tensors)
        torch.testing.assert_close(classifier(encoder(images)[-1].mean((2, 3))), reference(images))


def build_trainer(network):
    return NetworkTrainer(
        network, SimpleNamespace(seed=0), TrainingSettings(), resolve_hardware("cpu", "fp32")
    )


def make_random_batch():
    return Batch(torch.rand(4, 3, 48, 48), torch.randint(3, (4, 48, 48)), torch.tensor([0, 1, 0, 1]), {})


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ignored", "one class", "missing domain", "constant image"])
@pytest.mark.parametrize(
    "options",
    [{}, {"warm_start": False, "mask_unused": False}],
    ids=["defaults", "as published"],
)
@pytest.mark.parametrize("classes", [3, 9])
def test_degenerate_batches_give_finite_losses_and_gradients(case, options, classes):
    methods = {"style_projection": options, "semantic_clustering": options | {"logits": "auto"}}
    network = make_model(
        "resnet10t", {"kind": "deeplab", "width": 8}, classes, methods=methods, domains=2
    ).network
    batch = make_random_batch()
    tensor, value = {
        "ignored": (batch.labels, 255),
        "one class": (batch.labels, 1),
        "missing domain": (batch.domains, 1),
        "constant image": (batch.images, 0.5),
    }[case]
    tensor.fill_(value)
    trainer = build_trainer(network)
    for step_batch in (
        batch,
        batch,
        make_random_batch(),
        batch,
    ):  # before and after the bases have been filled
        losses = trainer.train_step(0, step_batch)
        assert all(loss.isfinite() for loss in losses.values())
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert all(tensor.isfinite().all() for tensor in network.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder", "sites", "expected"),
    [
        ("resnet10t", [], ["s0", "s1"]),
        ("mit_b0", [], ["s1", "s2"]),
        ("vit_tiny_patch16_224", ["block2", "block7"], ["block2", "block7"]),
    ],
)
def test_bases_update_only_in_training_and_survive_saving(tmp_path, encoder, sites, expected):
    model = make_model(encoder, methods=SPCNET_METHODS | {"style_projection": {"sites": sites}}, domains=2)
    network, batch = model.network, make_random_batch()
    assert list(network.methods["style_projection"].sites) == expected
    start = copy_bases(network)
    build_trainer(network).train_step(0, batch)
    trained = copy_bases(network)
    assert not any(torch.equal(start[name], trained[name]) for name in start)

    logits = network.eval()(batch.images)
    save_model(model, tmp_path / MODEL)
    loaded = load_model(tmp_path / MODEL).network
    torch.testing.assert_close(loaded(batch.images), logits, atol=1e-3, rtol=1e-3)
    for module in (network, loaded):
        torch.testing.assert_close(copy_bases(module), trained, atol=0, rtol=0)


def test_style_projection_rejects_unknown_site():
    with pytest.raises(DgsegError, match="no site 'block1'"):
        make_model(methods={"style_projection": {"sites": ["block1"]}})


@pytest.mark.slow
def test_spcnet_learns_two_classes_from_pseudo_domains(tmp_path):
    source, target = (make_dataset(tmp_path / str(seed), 8, seed, classes=("box", "bar")) for seed in (0, 1))
    overrides = {"domains": "effects", "augment.effects.probability": 0.3, "augment.class_uniform": 0.5}
    report = train_tiny(source, tmp_path / "run", SPCNET_OVERRIDES | overrides, eval=target, steps=60)
    assert report["results"][0]["miou"] > 75


@pytest.mark.slow
def test_average_merges_styles_and_keeps_decoder_prototypes(tmp_path, source):
    lacking = make_dataset(tmp_path / "lacking", seed=4, classes=("bar", "ground"))
    overrides = SPCNET_OVERRIDES | {"members.presets": [1, "robustnet"], "average.decoder": 1}
    train_tiny([source, lacking], tmp_path, overrides)
    average, members = (
        load_file(tmp_path / MODEL),
        [load_file(tmp_path / f"members/{n}/{MODEL}") for n in (0, 1)],
    )
    styles, prototypes = "methods.style_projection.sites.s1.bases.values", "head.classifier.bases.values"
    torch.testing.assert_close(average[styles], (members[0][styles] + members[1][styles]) / 2)
    assert torch.equal(average[prototypes], members[1][prototypes])
    assert dgseg.load(tmp_path).network.head.classifier.bases.usable.tolist() == [[1, 1], [1, 0], [1, 1]]


@pytest.mark.slow
def test_resumed_run_reproduces_bases(tmp_path, source, target, monkeypatch):
    overrides = SPCNET_OVERRIDES | {"checkpoint_every": 2, "augment.class_uniform": 0.5}
    train_tiny([source, target], tmp_path / "uninterrupted", overrides)
    with monkeypatch.context() as patched:
        patched.setattr("dgseg.training.member.save_model", None)
        with pytest.raises(TypeError):
            train_tiny([source, target], tmp_path / "resumed", overrides)
    assert list(tmp_path.glob("resumed/checkpoints/*"))
    train_tiny([source, target], tmp_path / "resumed", overrides)
    assert have_same_weights(tmp_path / "uninterrupted" / MODEL, tmp_path / "resumed" / MODEL)
