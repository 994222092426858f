"""Closing the gaps in rendered labels."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support import write_file

from dgseg.augment.gaps import GapCloser, find_gap_classes, speckle
from dgseg.augment.pipeline import Augmentation
from dgseg.augment.settings import AugmentSettings
from dgseg.data import synthetic_scenes
from dgseg.data.dataset import LabelledDataset
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats

FULL_WINDOW = np.s_[0:99, 0:99]


def parse_row(text):
    return np.array([[255 if character == "." else int(character) for character in text]], np.uint8)


def test_close_gaps_fills_narrow_gaps_and_protects_rare_classes():
    classes, pixel_counts = ["Sky", "Fence", "pole", "Vegetation"], np.array([700, 10, 20, 270])
    gaps = GapCloser.from_source(AugmentSettings().gap_classes, classes, pixel_counts)
    for before, after in [
        ("0100100010.1", "0111100011.1"),
        ("1201", "1211"),
        ("20202", "20202"),
        ("31313", "31113"),
    ]:
        assert gaps.close_gaps(parse_row(before), FULL_WINDOW, 2).tolist() == parse_row(after).tolist()
    assert gaps.close_gaps(parse_row("101"), FULL_WINDOW, 0).tolist() == parse_row("101").tolist()


def test_close_gaps_keeps_labels_without_gap_classes():
    gaps = GapCloser.from_source(AugmentSettings().gap_classes, ["background", "cell"], np.array([9, 1]))
    assert gaps.close_gaps(parse_row("01010"), FULL_WINDOW, 4).tolist() == parse_row("01010").tolist()


@given(st.integers(0, 999), st.sampled_from([2, 4, 8]), st.integers(0, 20), st.integers(0, 25))
def test_close_gaps_matches_scipy_closing_in_window(seed, gap, top, left):
    label = np.random.default_rng(seed).choice(np.uint8([0, 1, 2, 255]), (30, 40), p=[0.9, 0.05, 0.02, 0.03])
    before, expected = label.copy(), label.copy()
    for index in (0, 1, 2):
        closed = ndimage.binary_closing(np.pad(label == index, gap), np.ones((gap + 1, gap + 1)))
        expected[closed[gap:-gap, gap:-gap] & (label != 255)] = index
    window = np.s_[top : top + 16, left : left + 16]
    assert (GapCloser((0, 1, 2)).close_gaps(label, window, gap) == expected[window]).all() and (
        label == before
    ).all()


def test_gap_width_scales_with_image():
    label = np.zeros((100, 100), np.uint8)
    label[:, [10, 14, 50, 58]] = 1
    for scale in (1, 3):
        settings = AugmentSettings(scale=(scale, scale), crop=100 * scale, close_gaps=0.04)
        image, rng = np.zeros((100, 100, 3), np.uint8), np.random.default_rng(0)
        crop = Augmentation(settings, 3)(image, label, rng, gaps=GapCloser((1,)))
        assert np.flatnonzero(crop.label[0, ::scale]).tolist() == [10, 11, 12, 13, 14, 50, 58]


def compute_stats(root, labels, classes=("sky", "Tree", "fence", "bicycle")):
    for index, label in enumerate(labels):
        write_file(root / f"images/{index}.png", np.zeros_like(label))
        write_file(root / f"labels/{index}.png", label)
    write_file(root / "classes.txt", "\n".join(classes))
    return compute_dataset_stats(open_dataset(root))


def render_tree(seed):
    """A tree of twigs that thin out towards its rim, beside a solid fence."""
    distance = np.hypot(*np.mgrid[-40:40, -40:60])
    label = (np.random.default_rng(seed).random(distance.shape) < 1.6 - distance / 25).astype(np.uint8)
    label[60:, 85:] = 2
    return label


def render_crowns(seed, space):
    """A forest from above: 400 rough crowns, each with a rim of ground that is `space` pixels wide."""
    rng, label = np.random.default_rng(seed), np.zeros((400, 400), np.uint8)
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 16, endpoint=False))
    for _ in range(400):
        contour = complex(*rng.uniform(0, 400, 2)) + rng.uniform(8, 22) * rng.uniform(0.8, 1.2, 16) * circle
        vertices = [np.int32([contour.real, contour.imag]).T]
        if space:
            cv2.polylines(label, vertices, True, 0, 2 * space)
        cv2.fillPoly(label, vertices, 1)
    return label


def test_speckle_counts_small_holes_and_islands_per_boundary_length(tmp_path):
    label = np.zeros((310, 310), np.uint8)
    label[5:305, 5:305] = 1
    label[2, 2] = 1  # an island with 4 sides
    # Holes with 4, 6 and 12 sides. The last is too large to be a speck.
    label[10, 10] = label[20, 20:22] = label[30:33, 30:33] = 0
    assert speckle(compute_stats(tmp_path, [label]), [1]) == pytest.approx([3000 / (1200 + 4 + 4 + 6 + 12)])


def test_find_gap_classes_returns_listed_classes_of_rendered_labels(tmp_path, monkeypatch):
    stats, names = compute_stats(tmp_path, map(render_tree, range(40))), AugmentSettings().gap_classes
    read_label, read_pairs = LabelledDataset.read_label, []
    monkeypatch.setattr(
        LabelledDataset, "read_label", lambda data, pair: read_pairs.append(pair) or read_label(data, pair)
    )
    assert find_gap_classes(stats, names, 0.02) == ("Tree", "fence")
    assert len(set(read_pairs)) == len(read_pairs) == 32
    assert find_gap_classes(stats, names, 0) == find_gap_classes(stats, ["fence", "hedge"], 0.02) == ()


@pytest.mark.parametrize("space", [0, 1, 3])
def test_find_gap_classes_ignores_space_between_tree_crowns(tmp_path, space):
    stats = compute_stats(tmp_path, [render_crowns(seed, space) for seed in range(2)])
    assert find_gap_classes(stats, ["tree"], 0.02) == ()


def test_find_gap_classes_ignores_synthetic_scenes(tmp_path):
    stats = compute_stats(
        tmp_path,
        [synthetic_scenes.render_scene("day", seed)[1] for seed in range(4)],
        synthetic_scenes.SCENE_CLASS_NAMES,
    )
    assert find_gap_classes(stats, AugmentSettings().gap_classes, 0.02) == ()
