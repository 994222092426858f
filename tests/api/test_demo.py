from unittest.mock import Mock

import numpy as np
import pytest
from support import TINY_CNN_OVERRIDES, run_cli

from dgseg import DgsegError
from dgseg.api.demo import BASELINE_OVERRIDES, run_demo
from dgseg.recipes.resolve import resolve_recipe


@pytest.mark.slow
def test_demo_writes_scores_and_overlays_and_keeps_foreign_files(tmp_path, monkeypatch, capsys):
    recipe = resolve_recipe("demo", TINY_CNN_OVERRIDES | {"steps": 1, "average.decoder": 1})
    monkeypatch.setitem(BASELINE_OVERRIDES, "encoder", {"name": "test_resnet"})
    (tmp_path / "data").mkdir()
    with pytest.raises(DgsegError, match="overwrite=True"):
        run_demo(tmp_path, recipe, scenes=(2, 1))
    out = tmp_path / "demo"
    results = run_demo(out, recipe, scenes=(2, 1))["results"]
    assert len(results) == 5 * 4
    assert len(list(out.glob("predictions/overlays/*.jpg"))) == 4
    assert "held-out source data" in (out / "run/report.html").read_text()
    assert "synthetic" in (out / "README.txt").read_text()

    monkeypatch.setattr(
        "dgseg.api.demo.run_demo", lambda *_, **options: run_demo(out, recipe, scenes=(2, 1), **options)
    )
    assert run_cli("demo", "--out", out) == 0
    output = capsys.readouterr()
    baseline, *members, average = np.reshape([result["miou"] for result in results], (5, 4))[:, 1:].mean(1)
    assert (
        f"ResNet-18 {baseline:.1f}, DINOv2 members {np.mean(members):.1f}, averaged {average:.1f}"
        in output.out
    )
    assert [line[:3] for line in output.err.splitlines()] == ["1/5", "2/5", "3/5", "4/5", "5/5"]

    before = (out / "data/day/images/day-000.png").read_bytes()
    for other_recipe, seed in ((recipe, 1), (recipe.changed({"members.presets": [1, 2]}), 0)):
        with pytest.raises(DgsegError, match="overwrite=True"):
            run_demo(out, other_recipe, seed=seed, scenes=(2, 1))
    assert (out / "data/day/images/day-000.png").read_bytes() == before


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_run_demo_reads_seed_from_readme_of_earlier_release(tmp_path, monkeypatch, newline):
    text = "Written by dgseg demo. The scenes are drawn.\n\nThe scenes' seed is 12.\n"
    (tmp_path / "README.txt").write_text(text, newline=newline)
    recipe = resolve_recipe("demo", {})
    with pytest.raises(DgsegError, match="seed is not 1\\."):
        run_demo(tmp_path, recipe, seed=1)
    monkeypatch.setattr("dgseg.api.demo._render_dataset", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        run_demo(tmp_path, recipe, seed=12)
