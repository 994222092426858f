import json
import shlex
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from support import run_cli, train_tiny, write_file

import dgseg
from dgseg import DgsegError
from dgseg.evaluation.benchmarking import build_deployment_commands
from dgseg.evaluation.speed_table import select_best_result


def test_select_best_result_prefers_accuracy_within_frame_rate():
    results = [{"ms": ms, "miou": miou} for ms, miou in ((90, 60), (39, 55.05), (30, 55), (10, 40))]
    choices = [select_best_result(results, fps) for fps in (10, 25, 50, 200)]
    assert [(result["ms"], reaches_fps) for result, reaches_fps in choices] == [
        (90, True),
        (30, True),
        (10, True),
        (10, False),
    ]


def test_select_best_result_ranks_two_classes_by_foreground_iou():
    results = [{"ms": 10, "miou": 70, "object_iou": 41}, {"ms": 20, "miou": 69.9, "object_iou": 43}]
    assert select_best_result(results, 25)[0]["ms"] == 20


@pytest.mark.slow
def test_bench_scores_match_printed_commands(source, target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = "my run"
    train_tiny(source, run, {"encoder.name": "test_resnet", "head.kind": "fcn"}, steps=20)
    monkeypatch.setattr(
        "dgseg.evaluation.benchmarking.measure_latency",
        lambda predictor, _: 0.03 if "int8" in str(predictor) else 1,
    )
    assert run_cli("bench", run, target, "--size", "native", "--size", "0.002MP", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    scores = {
        (result["runtime"], result["precision"], result["resize"]): result["miou"]
        for result in report["results"]
    }
    exported = [
        (runtime, precision) for runtime in ("onnxruntime", "openvino") for precision in ("fp32", "int8")
    ]
    assert scores.keys() >= {
        (*backend, size) for backend in [("pytorch", "fp32"), *exported] for size in ("native", "0.002MP")
    }
    for size in ("native", "0.002MP"):
        assert (
            scores["openvino", "fp32", size] == dgseg.evaluate(run, target, size=size)["results"][0]["miou"]
        )
    assert "openvino int8" in "".join(ElementTree.parse("bench.svg").getroot().itertext())

    result = report["choice"]["way"]
    assert (result["precision"], report["choice"]["in_time"]) == ("int8", True)
    for command in report["choice"]["commands"]:
        assert (
            run_cli(*(target / "images" if word == "INPUT" else word for word in shlex.split(command)[1:]))
            == 0
        )
    assert dgseg.score("predictions", target)["results"][0]["miou"] == pytest.approx(result["miou"], abs=1)

    capsys.readouterr()
    assert run_cli("bench", "model.onnx") == 0  # an export without a dataset is only timed
    table = capsys.readouterr().out
    assert "openvino" in table and "pytorch" not in table and "mIoU" not in table


def test_bench_validates_options_before_loading(tmp_path):
    foreign = write_file(tmp_path / "mine.svg", "<svg/>")
    for options, message in (
        ({"fps": 0}, "above 0"),
        ({"out": foreign}, "did not write"),
        ({"out": "a.png"}, "svg"),
    ):
        with pytest.raises(DgsegError, match=message):
            dgseg.bench("no-model", "no-data", **options)


@pytest.mark.parametrize(("fixed_size", "size_option"), [(None, " --size 50%"), ((32, 64), "")])
def test_build_deployment_commands_omits_size_for_fixed_export(fixed_size, size_option):
    predictor = SimpleNamespace(runner=SimpleNamespace(fixed_size=fixed_size, tracker=None))
    result = {"runtime": "openvino", "precision": "int8", "resize": "50%"}
    assert build_deployment_commands(result, predictor, "a.onnx", "data") == [
        f"dgseg predict a.onnx INPUT --out predictions --precision fp32{size_option} --runtime openvino"
    ]
