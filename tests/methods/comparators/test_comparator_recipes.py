"""The comparators' recipes, and settings that they do not support."""

import pytest
from comparator_support import build_trainer
from support import CLASSES, count_parameters, make_model, train_tiny

from dgseg import DgsegError
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.recipes.resolve import resolve_recipe


def build_recipe_network(name, classes=CLASSES_19):
    recipe = resolve_recipe(name)
    encoder = recipe.encoder.model_dump(exclude={"weights"})
    return make_model(encoder, recipe.head, classes, methods=recipe.methods).network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("mldg-r50", 45_081_542),
        ("robustnet-r50", 45_081_542 - 128),
        ("ibn-r50", 45_081_542 + 2 * (256 + 512)),
        ("wildnet-r50", 45_212_998),
        ("pinthemem-r50", 45_284_057),
    ],
)
def test_recipe_parameter_count_matches_publication(name, count):
    assert count_parameters(build_recipe_network(name)) == count


@pytest.mark.slow
def test_recipe_parameter_count_matches_rounded_publication():
    unused_second_head = 4 * (1024 * 9 * 19 + 19)
    assert round(count_parameters(build_recipe_network("sansaw-r50")) + unused_second_head, -4) == 25_630_000
    # ReVT's figures for DRPC are those of this FCN with ADE20K's 150 classes.
    assert [round(count_parameters(build_recipe_network(f"drpc-r{n}", 150)), -5) for n in (50, 101)] == [
        49.6e6,
        68.6e6,
    ]


def test_methods_with_conflicting_loss_names_are_rejected():
    methods = {"sansaw": {"classes": CLASSES}, "robustnet": {"selective": False}}
    trainer, batch = build_trainer(methods)
    assert trainer.train_step(0, batch).keys() > {"whitening", "class whitening"}
    trainer, batch = build_trainer(methods | {"drpc": {"copies": 1}})
    with pytest.raises(DgsegError, match="Two methods define the loss 'cross_entropy'"):
        trainer.train_step(0, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods.ibn": True}, "need a ResNet"),
        ({"encoder.name": "resnet10t", "methods": {"ibn": True, "wildnet": True}}, "Only one of"),
        ({"methods.pinthemem": True}, "head.kind"),
        ({"methods.sansaw": True}, "'road', .* Set 'methods.sansaw.classes' to the largest among ground"),
        ({"methods.fsdr": True, "augment.references": "absent"}, "absent, which is not a directory"),
        ({"augment.references": "."}, "No method of this recipe uses"),
    ],
)
def test_train_rejects_unsupported_method_settings(tmp_path, source, overrides, message):
    with pytest.raises(DgsegError, match=message):
        train_tiny(source, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()
