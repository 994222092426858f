"""The papers' means over datasets, and the primary score of a result."""

from statistics import fmean, pstdev

import pytest

from dgseg.evaluation.records import build_eval_results, get_primary_score


def test_dataset_averages_need_all_their_datasets():
    """ReVT's Table 7, B2 baseline, beside a model that scores two points higher everywhere."""
    published = {
        ("cityscapes", "val"): 41.73,
        ("bdd100k", "val"): 38.77,
        ("mapillary", "val"): 44.15,
        ("synthia", "synthia_split_val.txt"): 31.20,
        ("gta5", "val"): 65.95,
        ("cityscapes", "train"): 0,
        ("kitti", "all"): 44.34,
    }
    results = [
        {
            "model": model,
            "dataset": f"{kind}@{split}",
            "miou": miou + gain,
            "protocol": {"kind": kind, "split": split},
        }
        for model, gain in (("a", 0), ("b", 2))
        for (kind, split), miou in published.items()
    ]
    report = build_eval_results(results, {"members": ["a", "b"]})
    means = {record["name"]: record["miou"] for record in report["averages"] if record["model"] == "a"}
    assert means == pytest.approx({"Test* mean (Avg-T)": 41.55, "BM mean (Avg-A)": 44.36, "Avg-S": 48.575})
    (pooled,) = (record for record in report["summary"] if record["dataset"] == "Avg-S")
    values = [31.2, 65.95, 33.2, 67.95]
    assert (pooled["mean"], pooled["deviation"]) == pytest.approx((fmean(values), pstdev(values)))
    assert "averages" not in build_eval_results(results[:2], {})


@pytest.mark.parametrize(
    ("extra_keys", "label_mapping"),
    [
        ({"training_overlap": {}}, "ids"),
        ({"target_data": ["frames"]}, "ids"),
        ({}, "ids by dataset.toml 0a1b2c3d"),
    ],
)
def test_dataset_averages_exclude_incomparable_scores(extra_keys, label_mapping):
    gta5, synthia = (
        {"model": "a", "dataset": kind, "miou": 50, "protocol": {"kind": kind, "split": "val"}}
        for kind in ("gta5", "synthia")
    )
    assert [average["name"] for average in build_eval_results([gta5, synthia], {})["averages"]] == ["Avg-S"]
    gta5["protocol"]["label_mapping"] = label_mapping
    assert "averages" not in build_eval_results([gta5 | extra_keys, synthia], {})


def test_primary_score_is_foreground_iou_in_binary_task():
    result = {"miou": 70, "miou_interval": [60, 80]}
    binary_result = result | {"object": {"name": "crack", "iou": 50, "dice": 66.7, "iou_interval": [45, 55]}}
    scores = [get_primary_score(result), get_primary_score(binary_result)]
    assert [(score.metric_name, score.value, score.interval) for score in scores] == [
        ("mIoU", 70, [60, 80]),
        ("crack IoU", 50, [45, 55]),
    ]
