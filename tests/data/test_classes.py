"""Class lists, their colours, and matching them by name."""

import pytest
from support import CLASSES, write_file

from dgseg import DgsegError
from dgseg.data.classes import assign_class_colours, build_class_lut, read_class_names, resolve_source_classes


def test_build_class_lut_matches_by_normalised_name():
    assert build_class_lut(("Bar", "ground"), CLASSES)[[0, 1, 255]].tolist() == [2, 0, 255]
    assert build_class_lut(["tile", "_background_"], ["Background", "tile"])[:2].tolist() == [1, 0]


def test_resolve_source_classes_accepts_only_subsets():
    assert resolve_source_classes({"a": ("bar", "box"), "b": CLASSES}) == CLASSES
    with pytest.raises(DgsegError, match="a has classes that b lacks: 'car'"):
        resolve_source_classes({"a": ("car", "box"), "b": CLASSES})


def test_assign_class_colours_returns_distinct_colours():
    assert len(set(assign_class_colours(["car", "vehicle", *map(str, range(253))]))) == 255


@pytest.mark.parametrize(
    "text",
    [
        "# my classes\n\nroad\n#more\ncar  # also vans\n\n",
        "__ignore__\nroad\ncar",
        "\ufeff\r\nroad \r\n\tcar\r\n__ignore__",
    ],
)
def test_read_class_names_skips_comments_and_ignore(tmp_path, text):
    assert read_class_names(write_file(tmp_path / "classes.txt", text)) == ("road", "car")


@pytest.mark.parametrize("line", ["", "  ", "__ignore__"])
def test_read_class_names_rejects_ambiguous_gap(tmp_path, line):
    path = write_file(tmp_path / "classes.txt", f"#1 grade\n{line}\nsky\nperson")
    with pytest.raises(DgsegError, match=r"Line 2 of .*classes\.txt"):
        read_class_names(path)
