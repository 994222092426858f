"""`dgseg report` and a run's findings. test_page.py opens the report in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import (
    CLASSES,
    SMALLEST_OVERRIDES,
    SPCNET_OVERRIDES,
    make_dataset,
    make_synthetic_pair,
    run_cli,
    snapshot_files,
    train_tiny,
    write_file,
)

import dgseg
from dgseg import DgsegError
from dgseg.data.discovery.loading import open_dataset
from dgseg.media.images import decode_image, read_image
from dgseg.report import page
from dgseg.runs.directory import RunDirectory


def test_report_examples_are_worst_median_and_best(revt_run, target):
    model, dataset = dgseg.load(revt_run), open_dataset(target)
    accuracy = {
        pair.name: 100 * np.mean(model.predict(pair.image_path) == dataset.read(pair)[1])
        for pair in dataset.pairs
    }
    (details,) = RunDirectory(revt_run).load_findings().details
    assert [example.rank for example in details.examples] == ["worst", "median", "best"]
    assert [example.name for example in details.examples] == sorted(accuracy, key=accuracy.get)
    for example in details.examples:
        assert example.accuracy == pytest.approx(accuracy[example.name])
        assert example.accuracy == pytest.approx(
            100 * np.mean(decode_image(example.truth) == decode_image(example.prediction))
        )


@pytest.mark.slow
def test_report_needs_no_dataset_and_does_not_modify_run(tmp_path, source):
    real = make_dataset(tmp_path / "real", seed=5)
    train_tiny(source, run := tmp_path / "run", SMALLEST_OVERRIDES, eval=real)
    shutil.rmtree(real)
    before = snapshot_files(run)
    assert run_cli("report", run, "--out", tmp_path / "new/again.html") == 0
    assert (tmp_path / "new/again.html").read_text() == (run / "report.html").read_text()
    dgseg.write_report(run, tmp_path / "more.html", eval=make_dataset(tmp_path / "further", seed=6))
    assert "further" in (tmp_path / "more.html").read_text()
    assert snapshot_files(run) == before


@pytest.mark.slow
def test_report_recognises_source_holdout_and_shows_gap(tmp_path, target):
    sim = make_dataset(tmp_path / "sim", count=6, seed=7)
    write_file(sim / "dataset.toml", "[holdout]\nshare = 0.34\n")
    scores = train_tiny(sim, tmp_path / "run", SMALLEST_OVERRIDES, eval=[sim, target])["results"]
    assert [details.held_out for details in RunDirectory(tmp_path / "run").load_findings().details] == [
        True,
        False,
    ]
    gap = f"{scores[1]['miou'] - scores[0]['miou']:+.1f}".replace("-", "−")
    assert f"<td>{gap}</td>" in (tmp_path / "run/report.html").read_text()


def test_train_rejects_held_out_set_with_training_overlap(tmp_path, source):
    with pytest.raises(DgsegError, match="source"):
        train_tiny(source, tmp_path / "run", SMALLEST_OVERRIDES, held_out=source)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_report_includes_sets_scored_later(tmp_path, source, target):
    train_tiny(source, run := tmp_path / "run", SMALLEST_OVERRIDES)
    assert not (run / "report.html").exists()
    assert "No dataset has been evaluated" in dgseg.write_report(run, tmp_path / "empty.html").read_text()
    train_tiny(source, run, SMALLEST_OVERRIDES, eval=target)
    train_tiny(source, run, SMALLEST_OVERRIDES, held_out=make_dataset(tmp_path / "later", seed=8))
    assert [details.held_out for details in RunDirectory(run).load_findings().details] == [False, True]
    train_tiny(source, run, SMALLEST_OVERRIDES, overwrite=True)
    assert not {"report.html", "findings.json"} & {path.name for path in run.iterdir()}


def test_report_keeps_foreign_html_file(tmp_path, source, target, revt_run):
    foreign = write_file(tmp_path / "report.html", "<p>user data")
    assert "--overwrite" in run_cli("report", revt_run, "--out", foreign)
    assert train_tiny(source, tmp_path, SMALLEST_OVERRIDES, eval=target)["results"]
    assert foreign.read_text() == "<p>user data"
    for options in (["--overwrite"], []):
        assert run_cli("report", revt_run, "--out", foreign, *options) == 0


def test_report_rejects_invalid_arguments(tmp_path, revt_run):
    out = tmp_path / "a.html"
    assert ".html" in run_cli("report", revt_run, "--out", tmp_path)
    assert "--eval" in run_cli("report", revt_run / "model.safetensors", "--out", out)
    assert "missing is not a run directory" in run_cli("report", tmp_path / "missing", "--out", out)
    for name, content in (("findings.json", '{"format_version": 2}'), ("results.json", "{}")):
        write_file(shutil.copytree(revt_run, run := tmp_path / name[:4]) / name, content)
        assert f"{name} is damaged" in run_cli("report", run, "--out", out)
    assert not out.exists()


def test_report_drops_images_to_meet_size_limit(tmp_path, revt_run, monkeypatch):
    counts, size = [], 10**9
    for _ in range(3):
        monkeypatch.setattr(page, "MAX_REPORT_BYTES", size)
        file = dgseg.write_report(revt_run, tmp_path / "page.html")
        counts.append(file.read_text().count('class="example"'))
        size = file.stat().st_size
        assert size < page.MAX_REPORT_BYTES
    assert counts == [3, 1, 0]
    monkeypatch.setattr(page, "MAX_REPORT_BYTES", size)
    with pytest.raises(DgsegError, match="fewer runs"):
        dgseg.write_report(revt_run, file)


@pytest.mark.slow
def test_findings_hold_spcnet_styles_and_bases(tmp_path, source, target):
    train_tiny(source, tmp_path, SMALLEST_OVERRIDES | SPCNET_OVERRIDES, eval=target)
    findings, model = RunDirectory(tmp_path).load_findings(), dgseg.load(tmp_path)
    assert [samples.is_source for samples in findings.features] == [True, False]
    assert findings.bases.labels == list(range(len(CLASSES)))
    # One source has one base, so that every image's style is projected onto it.
    (base,), features = findings.bases.styles, findings.features[1]
    np.testing.assert_allclose(features.styles_after, [base] * 3, rtol=0.05, atol=0.02)
    outputs = []
    model.network.encoder.intercept("s0", lambda output: outputs.append(output) or output)
    model.network(model.preprocess(read_image(target / "images/0.png"))[0])
    means = outputs[0][0].detach().mean((1, 2))
    np.testing.assert_allclose(features.styles_after[0][: len(means)], means, rtol=2e-3, atol=1e-4)
    assert not np.allclose(features.styles_before, features.styles_after, rtol=0.05, atol=0.02)
    assert len(re.findall('alt="Chart: (Styles|Embeddings)', (tmp_path / "report.html").read_text())) == 4


@pytest.mark.slow
def test_report_escapes_non_utf8_names(tmp_path, source):
    real = make_dataset(tmp_path / "caf\udce9", seed=5)
    for part in ("images", "labels"):
        (real / part / "0.png").rename(real / part / "\udcfc.png")
    train_tiny(source, tmp_path / "run", SMALLEST_OVERRIDES, eval=real)
    assert "caf\\udce9" in dgseg.write_report(tmp_path / "run", tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "run/results.json").read_text())["results"][0]["dataset"] == str(real)


@pytest.mark.slow
def test_report_keeps_one_row_for_rescored_set(tmp_path, source, target):
    train_tiny(source, run := tmp_path / "run", SMALLEST_OVERRIDES, held_out=target)
    page = dgseg.write_report(run, tmp_path / "a.html", eval=f"{target}/").read_text()
    assert page.count("<small>3 images") == page.count("3 images, held-out source data") == 1
    with pytest.raises(DgsegError, match="was trained on"):
        dgseg.write_report(run, tmp_path / "a.html", held_out=source)


@pytest.mark.slow
def test_report_drops_stale_findings(tmp_path, source):
    run, real, overrides = (
        tmp_path / "run",
        make_dataset(tmp_path / "real", 3, 5),
        {"members.presets": [1, 2]},
    )
    train_tiny(source, run, SMALLEST_OVERRIDES | overrides, eval=real)
    dgseg.sweep(run, real, images=1)
    member = (run / "members/0/model.safetensors").read_bytes()
    shutil.rmtree(run / "members")
    assert len(train_tiny(source, run, SMALLEST_OVERRIDES | overrides, eval=real)["results"]) == 3
    assert RunDirectory(run).load_findings().sweeps
    for part in ("images", "labels"):
        (real / part / "0.png").unlink()
    assert len(train_tiny(source, run, SMALLEST_OVERRIDES | overrides, eval=real)["results"]) == 1
    assert not RunDirectory(run).load_findings().sweeps
    (run / "model.safetensors").write_bytes(member)
    assert "has been replaced" in run_cli("report", run, "--out", tmp_path / "a.html")


@pytest.mark.slow
def test_report_does_not_mark_other_directory_of_same_kind_held_out(tmp_path):
    for seed, directory in enumerate(("sim/{}/train", "sim/{}/val", "real/{}/val")):
        image, label = make_synthetic_pair(np.random.default_rng(seed))
        write_file(tmp_path / directory.format("leftImg8bit") / "a/a_000001_000019_leftImg8bit.png", image)
        write_file(
            tmp_path / directory.format("gtFine") / "a/a_000001_000019_gtFine_labelIds.png",
            np.uint8([7, 8, 11])[label],
        )
    sets = [tmp_path / "sim", tmp_path / "real"]
    train_tiny(sets[0], run := tmp_path / "run", SMALLEST_OVERRIDES | SPCNET_OVERRIDES, eval=sets)
    assert [details.held_out for details in RunDirectory(run).load_findings().details] == [True, False]
    assert [samples.is_source for samples in RunDirectory(run).load_findings().features] == [
        True,
        False,
        False,
    ]


def test_report_ignores_matplotlib_backend_variable(tmp_path, revt_run):
    command = [sys.executable, "-m", "dgseg", "report", revt_run, "--out", tmp_path / "a.html"]
    subprocess.run(command, env=os.environ | {"MPLBACKEND": "missing"}, check=True)
    assert "Chart: Loss" in (tmp_path / "a.html").read_text()
