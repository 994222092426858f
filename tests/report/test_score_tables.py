"""The numbers of the report's tables."""

import numpy as np

from dgseg.evaluation.findings import DatasetDetails
from dgseg.report.scores import (
    MAX_CONFUSION_CLASS_COUNT,
    build_confusion_table,
    compute_domain_gap,
    find_lowest_iou_classes,
)
from dgseg.report.subjects import DomainEntry, ReportDomain


def make_details(confusion, classes):
    empty = {"bins": [], "accuracy": [], "trust": [], "examples": []}
    return DatasetDetails(
        dataset="", fingerprint="", held_out=False, classes=classes, confusion=confusion, **empty
    )


def test_confusion_table_matches_hand_calculation():
    matrix = build_confusion_table(make_details([[6, 2, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]], ["a", "b", "c"]))
    assert matrix.percentages == [[75, 25, 0, 0], None, [50, 0, 0, 50]]
    assert matrix.top_confusions == [("a", "b", 25, 20), ("c", "a", 50, 10), ("c", "another class", 50, 10)]


def test_confusion_table_shows_most_confused_classes():
    counts = np.eye(200, 201, dtype=int) * 10
    counts[150, 199] = 30
    matrix = build_confusion_table(make_details(counts.tolist(), list(map(str, range(200)))))
    assert len(matrix.classes) == MAX_CONFUSION_CLASS_COUNT and matrix.classes[-2:] == [150, 199]
    assert matrix.percentages[-2][-3:] == [25, 75, 0]


def test_domain_gap_and_lowest_iou_skip_absent_classes():
    def make_entry(iou, confusion, held_out):
        details = make_details(confusion, list(iou)).model_copy(update={"held_out": held_out})
        return DomainEntry("run", {"iou": iou}, details)

    target_entry = make_entry({"a": 70, "b": 60, "c": 0}, [[7, 2, 1, 0], [0, 6, 0, 0], [0] * 4], False)
    source_entry = make_entry({"a": 80, "b": 90, "c": 90}, np.eye(3, 4, dtype=int).tolist(), True)
    assert (
        compute_domain_gap(target_entry, [ReportDomain("", [target_entry]), ReportDomain("", [source_entry])])
        == -20
    )
    assert find_lowest_iou_classes(target_entry) == [("b", 60)]
