"""An adaptation does not publish a model that it has scored as worse than its initial model."""

import json
from pathlib import Path

import pytest
from support import TINY_CNN_OVERRIDES, have_same_weights, make_dataset, run_before_step, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.runs.selection import is_regression

CPU = {"device": "cpu", "precision": "fp32"}
SELECTION_NOTE = "used for model selection"
pytestmark = pytest.mark.filterwarnings("ignore::dgseg.DgsegWarning")


@pytest.mark.parametrize(
    ("difference", "interval", "expected"),
    [
        (-0.3, [-0.5, -0.1], True),
        (-0.3, [-1.5, 0.9], False),
        (-3.0, [-7.0, 1.0], True),
        (-3.0, None, True),
        (-0.3, None, False),
        (2.0, [-1.0, 5.0], False),
    ],
)
def test_is_regression_requires_significant_or_large_drop(difference, interval, expected):
    assert is_regression({"difference": difference, "interval": interval}) is expected


@pytest.fixture(scope="module")
def initial_model(tmp_path_factory, source):
    recipe = dgseg.Recipe.named(
        "realtime", TINY_CNN_OVERRIDES | {"optimizer.lr": 3e-3, "members.presets": [1]}
    )
    path = tmp_path_factory.mktemp("selection") / "initial.safetensors"
    return dgseg.Trainer(recipe, source, **CPU).fit(40).save(path)


@pytest.fixture
def adapt(initial_model, tmp_path, monkeypatch):
    """Adapts into `run` on a source that has two class names swapped."""
    monkeypatch.chdir(tmp_path)
    write_file(make_dataset(tmp_path / "mislabelled", 6, seed=3) / "classes.txt", "ground\nbar\nbox")
    make_dataset(tmp_path / "test", 6, seed=4)
    return lambda **options: dgseg.adapt(
        initial_model, "run", source="mislabelled", steps=20, **options, **CPU
    )


def read_result():
    (result,) = json.loads(Path("run/results.json").read_text())["results"]
    return result


def test_adapt_rejects_worse_model_until_it_is_accepted(adapt, monkeypatch):
    with pytest.raises(DgsegError, match=r"worse than the initial model.*On test: -\d+"):
        adapt(eval="test")
    result = read_result()
    assert result["used_for_selection"] and result["rejected"] and result["against"]["interval"][1] < 0
    assert "rejected the model as worse" in Path("run/report.html").read_text("utf-8")
    for path in ("run", "run/model.safetensors"):
        with pytest.raises(DgsegError, match="scored worse than its initial model"):
            dgseg.load(path)
    (rescored,) = dgseg.evaluate("run/rejected.safetensors", "test", device="cpu")["results"]
    assert rescored["miou"] == pytest.approx(result["miou"])
    copy = dgseg.load("run/rejected.safetensors", "cpu").save("copy.safetensors")

    trained_steps = run_before_step(monkeypatch, 0, lambda: None)
    for options in ({"eval": "test"}, {}):
        with pytest.raises(DgsegError, match="worse than the initial model"):
            adapt(**options)
        assert not Path("run/model.safetensors").exists()
    adapt(set={"watch": False})
    assert trained_steps == [] and "rejected" not in read_result()
    assert have_same_weights("run/model.safetensors", copy) and not Path("run/rejected.safetensors").exists()
    assert "rejected the model as worse" not in Path("run/report.html").read_text("utf-8")


def test_adapt_selects_on_dev_sets_but_not_on_held_out_sets(adapt):
    (result,) = adapt(held_out="test")["results"]
    assert result["against"]["interval"][1] < 0 and not result["used_for_selection"]
    assert Path("run/model.safetensors").exists()
    with pytest.raises(DgsegError, match="worse than the initial model"):
        adapt(dev="test")
    adapt(overwrite=True)
    assert [path.name for path in Path("run").glob("*.safetensors")] == ["model.safetensors"]


def test_adapt_marks_selection_scores_in_every_output(adapt, initial_model, capsys):
    write_file(make_dataset(Path("target"), 6, seed=5) / "classes.txt", "ground\nbar\nbox")
    arguments = ["--source", "mislabelled", "--eval", "target", "--steps", 20, "--out", "run"]
    assert run_cli("adapt", initial_model, *arguments) == 0
    assert read_result()["used_for_selection"] and read_result()["against"]["difference"] > 0
    assert SELECTION_NOTE in capsys.readouterr().out
    dgseg.export("run", "hub", format="hub")
    dgseg.write_report("run", "rescored.html", eval="target", device="cpu")
    for path in ("run/report.html", "rescored.html", "hub/README.md"):
        assert SELECTION_NOTE in Path(path).read_text("utf-8")


def test_adapt_publishes_nothing_if_scoring_is_interrupted(adapt, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dgseg.runs.training.collect_findings", interrupt)
        adapt(eval="test")
    with pytest.raises(DgsegError, match="scoring was interrupted"):
        dgseg.load("run")
    trained_steps = run_before_step(monkeypatch, 0, lambda: None)
    with pytest.raises(DgsegError, match="worse than the initial model"):
        adapt(eval="test")
    assert not trained_steps
