"""Files that users have stored open in every later release.

The files in stored/ were written by the release that introduced their format, and must never be regenerated.
`format-1` holds a two-member SPC-Net run that was interrupted in the second member, the same run finished,
its data and initial weights, and a small SegFormer. `release-0.4.0` holds a `fast` run with findings, the
same run interrupted after step 2 of 4, its export and predictions, and an MLDG run. Most channels are
zero, so that the archives compress well.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dgseg
from dgseg.runs.directory import RunDirectory
from dgseg.training.step import NetworkTrainer

STORED = Path(__file__).parents[1] / "stored"
FINDINGS = STORED / "findings-1.json.xz"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(
        STORED / "format-1.tar.xz", directory := tmp_path_factory.mktemp("stored"), filter="data"
    )
    return directory


@pytest.fixture
def release(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "release-0.4.0.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("model", ["segformer.safetensors", "finished"])
@torch.no_grad()
def test_stored_model_computes_same_logits(stored, model):
    expected, opened = load_file(stored / "expected.safetensors"), dgseg.load(stored / model)
    assert opened.classes == ("ground", "box", "bar")
    torch.testing.assert_close(opened.network(expected["images"]), expected[model], rtol=1e-3, atol=1e-3)


def test_stored_run_keeps_scores_and_can_be_averaged(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(stored)
    kept = dgseg.train("finished/recipe.toml", "source", "finished", device="cpu")["results"]
    again = dgseg.evaluate("finished", "target", every_decoder=True, device="cpu")["results"]
    assert [result["miou"] for result in kept] == pytest.approx(
        [result["miou"] for result in again[:3]], abs=0.1
    )
    averaged = load_file(dgseg.average("finished", tmp_path / "again.safetensors"))
    torch.testing.assert_close(averaged, load_file("finished/model.safetensors"))


def test_stored_run_restores_full_checkpoint(stored, monkeypatch):
    monkeypatch.chdir(stored)
    saved, train_step, steps = (
        load_file("cut/checkpoints/member-1.safetensors"),
        NetworkTrainer.train_step,
        [],
    )

    def check_restored_state(self, step, batch):
        if not steps:
            restored = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
            for name, parameter in self.network.named_parameters():
                restored |= {
                    f"{slot}/{name}": tensor for slot, tensor in self.optimizer.state[parameter].items()
                }
            torch.testing.assert_close(restored, saved, rtol=0, atol=0)
        steps.append(step)
        return train_step(self, step, batch)

    monkeypatch.setattr(NetworkTrainer, "train_step", check_restored_state)
    dgseg.train("cut/recipe.toml", "source", "cut", device="cpu", precision="fp32")
    assert steps == [2, 3]
    assert dgseg.load("cut").classes == ("ground", "box", "bar")


def test_stored_run_gets_report_and_sweep(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    miou = json.loads(Path("finished/results.json").read_text())["results"][-1]["miou"]
    assert f">{miou:.1f}</td>" in dgseg.write_report("finished", "old.html").read_text()
    Path("target/val.txt").write_text("\n".join(path.stem for path in Path("target/images").iterdir()))
    dgseg.train("finished/recipe.toml", "source", "finished", eval="target@val.txt", device="cpu")
    dgseg.sweep("finished", "target", device="cpu")
    page = Path("finished/report.html").read_text()
    assert all(text in page for text in ('class="example"', "Chart: Fog", "Chart: Styles", "Source: source"))


def test_stored_findings_load_without_loss(stored, tmp_path):
    """The findings were written by `train --eval target` and `sweep` on `finished`."""
    run, text = shutil.copytree(stored / "finished", tmp_path / "run"), lzma.decompress(FINDINGS.read_bytes())
    (run / "findings.json").write_bytes(text)
    assert RunDirectory(run).load_findings().model_dump(mode="json", exclude_unset=True) == json.loads(text)
    page = dgseg.write_report(run, tmp_path / "page.html").read_text()
    assert all(text in page for text in ('class="example"', "Chart: Fog", "Chart: Embeddings"))


@pytest.mark.parametrize("run", ["fast", "mldg"])
@torch.no_grad()
def test_model_of_0_4_computes_same_logits(release, run):
    expected, network = load_file("expected.safetensors"), dgseg.load(run, "cpu").network
    torch.testing.assert_close(network(expected["images"]), expected[run], rtol=1e-3, atol=1e-3)
    assert not network.methods


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "runtime"), [("fast", "auto"), ("fast.onnx", "onnxruntime"), ("fast.onnx", "openvino")]
)
def test_run_and_export_of_0_4_keep_scores_and_training_overlap(release, model, runtime):
    (stored,) = json.loads(Path("fast/results.json").read_text())["results"]
    with pytest.warns(dgseg.DgsegWarning, match="trained on images of source"):
        target_result, source_result = dgseg.evaluate(
            model, ["target", "source"], device="cpu", runtime=runtime
        )["results"]
    assert target_result["iou"] == pytest.approx(stored["iou"], abs=0.1)
    assert source_result["training_overlap"]["labelled"] == 4 and "training_overlap" not in target_result


def test_run_of_0_4_resumes_with_its_gap_classes(release, caplog):
    caplog.set_level("INFO", "dgseg")
    dgseg.train("fast-cut/recipe.toml", "source", "fast-cut", device="cpu", precision="fp32")
    assert "resuming after step 2" in caplog.text and "gaps in tree of source" in caplog.text
    actual, expected = (load_file(f"{run}/model.safetensors") for run in ("fast-cut", "fast"))
    torch.testing.assert_close(
        actual["head.classifier.weight"], expected["head.classifier.weight"], atol=1e-4, rtol=0
    )


def test_findings_and_predictions_of_0_4_are_kept(release):
    stored = json.loads(Path("fast/findings.json").read_text())
    assert RunDirectory(Path("fast")).load_findings().model_dump(mode="json", exclude_unset=True) == stored
    assert 'class="example"' in dgseg.write_report("fast", "page.html").read_text("utf-8")
    rows = Path("predictions/summary.csv").read_text().splitlines()[1:]
    dgseg.predict("fast", "source/images/3.png", "predictions")
    now = Path("predictions/summary.csv").read_text().splitlines()[1:]
    assert [line[: len(row)] for line, row in zip(now, rows, strict=False)] == rows and len(now) == 3


def test_model_without_digests_is_marked_on_split_of_its_source(release):
    Path("source/dataset.toml").write_text("[holdout]\nshare = 0.5\n")
    part, target_result = dgseg.evaluate("fast", ["source", "target"], device="cpu")["results"]
    assert part["unknown_training"] == "training on a directory source, split all"
    assert "unknown_training" not in target_result
    with pytest.raises(dgseg.DgsegError, match="To resume it, pass source@all"):
        dgseg.train("fast-cut/recipe.toml", "source", "fast-cut")
    dgseg.train("fast-cut/recipe.toml", "source@all", "fast-cut")
    assert Path("fast-cut/model.safetensors").exists()
