"""What `LabelProject` stores, and what survives failures."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, make_dataset, make_model, make_video, read_labels, snapshot_files, write_file

import dgseg
from dgseg import DgsegError, LabelProject
from dgseg.data.discovery.loading import open_dataset
from dgseg.data.stats import compute_dataset_stats
from dgseg.labelling.records import CorruptImageError, RevisionConflictError, SaveError, UnknownImageError
from dgseg.media.value_range import ValueRange
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.storage import save_model

SIZE = (48, 64)
ALL = np.ones(SIZE, bool)


def make_rows(start, stop):
    region = np.zeros(SIZE, bool)
    region[start:stop] = True
    return region


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path / "data", count=3)


@pytest.fixture
def project(tmp_path, dataset):
    return LabelProject(tmp_path / "project", [dataset / "images"], classes=CLASSES, sam=None)


def test_edit_is_stored_as_sparse_dataset_and_inputs_are_unchanged(project, dataset):
    before = snapshot_files(dataset)
    project.assign_class("1", make_rows(0, 2), "box")
    project.assign_class("1", make_rows(1, 3), "ground")
    assert read_labels(project.directory) == {"1": [[1] * 64] + [[0] * 64] * 2 + [[255] * 64] * 45}
    assert (project.directory / "images/1.png").read_bytes() == before[dataset / "images/1.png"]
    assert snapshot_files(dataset) == before
    infos = LabelProject(project.directory).list_images()
    assert [info.state for info in infos] == ["unlabelled", "partial", "unlabelled"]
    assert infos[1].labelled_fraction == 3 / 48


def test_accept_marks_filled_pixels_and_scores_first_prediction(project):
    prediction = make_rows(0, 24).astype(np.uint8)
    project.accept_prediction("0", prediction=prediction)
    project.assign_class("0", make_rows(24, 36), "box")
    labels = LabelProject(project.directory).read_labels("0")
    assert np.array_equal(labels.mask, make_rows(0, 36))
    assert np.array_equal(labels.is_accepted, ~make_rows(24, 36))
    assert project.get_accuracy_history() == [("0", pytest.approx((24 / 36 + 12 / 24) / 2))]


def test_label_edited_by_other_program_counts_as_assigned(project):
    project.accept_prediction("0", prediction=np.zeros(SIZE, np.uint8))
    write_file(project.directory / "labels/0.png", np.full(SIZE, 2, np.uint8))
    labels = project.read_labels("0")
    assert (labels.mask == 2).all() and not labels.is_accepted.any()
    assert project.get_status().class_pixel_counts == (0, 0, ALL.size)


def test_undo_and_redo_restore_labels_and_origin(project):
    project.assign_class("0", make_rows(0, 4), "bar")
    project.accept_prediction("0", prediction=np.zeros(SIZE, np.uint8))
    project.erase_labels("0", make_rows(2, 8))
    project.undo("0")
    assert np.array_equal(project.read_labels("0").is_accepted, make_rows(4, 48))
    assert [project.undo("0") > 0, project.undo("0"), project.undo("0")] == [True, 0, 0]
    assert not any((project.directory / "images").iterdir())
    project.redo("0")
    assert project.get_history_depth("0") == (1, 2)
    assert np.array_equal(project.read_labels("0").mask, np.where(make_rows(0, 4), 2, 255))


def test_second_writer_keeps_both_edits_and_detects_stale_revision(project):
    other = LabelProject(project.directory, sam=None)
    revision = project.assign_class("0", make_rows(0, 1), "box")
    other.add_class("pole")
    newest = other.assign_class("0", make_rows(1, 2), "pole")
    with pytest.raises(RevisionConflictError) as error:
        project.assign_class("0", ALL, "bar", revision=revision)
    assert error.value.revision == newest == project.undo("0")
    project.assign_class("0", make_rows(2, 3), "pole")
    assert other.read_labels("0").mask[:4, 0].tolist() == [1, 3, 3, 255]


@pytest.mark.parametrize("action", ["first edit", "later edit", "test set"])
def test_directory_is_valid_before_every_file_operation(project, tmp_path, monkeypatch, action):
    """A copy taken before a rename or deletion is what a process leaves that is killed there."""
    project.assign_class("0", ALL, "ground")
    project.assign_class("1", ALL, "box")
    copies = []

    def copy_before(operation):
        def run(*arguments, **keywords):
            copies.append(shutil.copytree(project.directory, tmp_path / f"copy{len(copies)}"))
            return operation(*arguments, **keywords)

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_before(Path.replace))
        patch.setattr(Path, "unlink", copy_before(Path.unlink))
        if action == "test set":
            project.set_test_image("1")
        else:
            project.assign_class("2" if action == "first edit" else "1", ALL, "bar")
    assert copies
    for copy in copies:
        assert read_labels(copy).keys() - {"1"} == {"0"}
        reopened = LabelProject(copy)
        assert (reopened.read_labels("1").mask == 1).all()
        assert ("1" in read_labels(copy)) != reopened.get_image_info("1").is_test
        assert not list(copy.rglob("*.partial"))


def test_full_disk_keeps_labels_and_history(project, monkeypatch):
    revision = project.assign_class("0", ALL, "box")

    def fail(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    for image_id in "01":
        with pytest.raises(SaveError, match="No space left"):
            project.assign_class(image_id, ALL, "bar")
    assert read_labels(project.directory) == {"0": ALL.astype(int).tolist()}
    assert (project.read_labels("0").revision, project.get_history_depth("0")) == (revision, (1, 0))


def test_test_image_leaves_dataset_and_returns(project):
    for image_id in "01":
        project.assign_class(image_id, ALL, "box")
    project.set_test_image("1")
    assert list(read_labels(f"{project.directory}@all")) == ["0"]
    assert list(read_labels(project.directory / "test")) == ["1"]
    assert project.get_status().class_pixel_counts == (0, ALL.size, 0)
    project.set_test_image("1", False)
    assert list(read_labels(project.directory)) == ["0", "1"]


def test_classes_keep_indices_when_renamed_and_reopened(project, dataset):
    assert project.add_class("<b>#1 ü", (1, 2, 3)) == 3
    project.rename_class("box", "crate")
    project.set_class_colour("crate", (9, 9, 9))
    reopened = LabelProject(project.directory, [dataset / "images"], classes=CLASSES)
    assert reopened.classes == ("ground", "crate", "bar", "<b>#1 ü")
    assert reopened.colours[1::2] == ((9, 9, 9), (1, 2, 3))
    assert reopened.image_ids == ("0", "1", "2")


@pytest.mark.parametrize("name", ["", " a", "a\nb", "a # b", "#a", "BOX", "__ignore__"])
def test_add_class_rejects_name_that_would_not_round_trip(project, name):
    with pytest.raises(DgsegError, match=r"invalid|more than once"):
        project.add_class(name)
    assert project.classes == CLASSES


def test_edits_reject_invalid_arguments(project):
    with pytest.raises(UnknownImageError):
        project.assign_class("../0", ALL, "box")
    with pytest.raises(DgsegError, match="Did you mean 'box'"):
        project.assign_class("0", ALL, "boxx")
    with pytest.raises(DgsegError, match=r"shape \(64, 48\)"):
        project.assign_class("0", ALL.T, "box")
    with pytest.raises(DgsegError, match="boolean"):
        project.assign_class("0", ALL.astype(int), "box")
    with pytest.raises(DgsegError, match="below 3"):
        project.accept_prediction("0", prediction=np.full(SIZE, 3))


def test_project_rejects_foreign_directory_and_newer_format(project, dataset):
    with pytest.raises(DgsegError, match="neither empty nor a labelling project"):
        LabelProject(dataset, [dataset / "images"])
    write_file(project.directory / "project.json", {"version": 2, "future": 1})
    with pytest.raises(DgsegError, match="format version 2"):
        LabelProject(project.directory)


def test_inputs_with_equal_names_frames_rotation_and_corruption(tmp_path):
    image = np.zeros((*SIZE, 3), np.uint8)
    for name in ("a/x y.png", "b/X Y.jpg", "a/\udcff.png"):
        write_file(tmp_path / "in" / name, image)
    write_file(tmp_path / "in/broken.png", "text")
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(image).save(tmp_path / "in/turned.jpg", exif=exif)
    frames = make_video(tmp_path / "in/video.mp4", [0, 40, 80])
    project = LabelProject(tmp_path / "in/project", [tmp_path / "in"], classes=["crack"], sam=None)
    assert project.classes == ("background", "crack")
    assert project.image_ids[:5] == ("x_y", "_", "X_Y_2", "broken", "turned")
    for index in (2, 0, 1):
        assert np.abs(project.read_image(f"video-00000{index}") - frames[index].astype(int)).mean() < 5
    project.assign_class("video-000001", np.ones((49, 65), bool), "crack")
    project.assign_class("turned", ALL.T, "background")
    with pytest.raises(CorruptImageError):
        project.read_image("broken")
    assert project.get_image_info("broken").state == "corrupt"
    assert len(compute_dataset_stats(open_dataset(project.directory)).pair_stats) == 2
    assert LabelProject(project.directory, [tmp_path / "in"]).image_ids == project.image_ids


def test_moved_inputs_keep_ids_and_labelled_images_need_no_input(project, dataset, tmp_path):
    project.assign_class("0", ALL, "box")
    moved = dataset.rename(tmp_path / "moved")
    assert LabelProject(project.directory).read_image("0").shape == (*SIZE, 3)
    reopened = LabelProject(project.directory, [moved / "images"])
    assert [reopened.get_image_path(key) for key in reopened.image_ids] == sorted(moved.glob("images/*"))


def test_other_image_with_name_and_size_of_missing_input_is_added(tmp_path):
    for day in (1, 2):
        write_file(tmp_path / f"day{day}/a.bmp", np.full((*SIZE, 3), day, np.uint8))
    project = LabelProject(tmp_path / "project", tmp_path / "day1", classes=CLASSES, sam=None)
    project.assign_class("a", ALL, "box")
    shutil.rmtree(tmp_path / "day1")
    project = LabelProject(project.directory, tmp_path / "day2")
    assert {key: project.read_image(key).max() for key in project.image_ids} == {"a": 1, "a_2": 2}


def test_overwritten_input_is_added_and_labelled_image_is_kept(tmp_path):
    def reopen_with(value, mtime):
        for name in "ab":
            path = write_file(tmp_path / f"in/{name}.bmp", np.full((*SIZE, 3), value, np.uint8))
            os.utime(path, (mtime, mtime))
        project = LabelProject(tmp_path / "project", tmp_path / "in", classes=CLASSES, sam=None)
        return project, {key: project.read_image(key).max() for key in project.image_ids}

    reopen_with(1, mtime=10)[0].assign_class("a", ALL, "box")
    assert reopen_with(1, mtime=20)[1] == {"a": 1, "b": 1}
    assert reopen_with(2, mtime=5)[1] == {"a": 1, "b": 2, "a_2": 2}
    project, values = reopen_with(2, mtime=30)
    assert values == {"a": 1, "b": 2, "a_2": 2} and list(read_labels(project.directory)) == ["a"]
    project.erase_labels("a", ALL)
    assert LabelProject(project.directory).read_image("a").max() == 1


def test_overwritten_video_is_added_and_labelled_frame_is_kept(tmp_path):
    make_video(path := tmp_path / "v.mp4", [0, 40, 80])
    project = LabelProject(tmp_path / "project", path, classes=CLASSES, sam=None)
    project.assign_class("v-000000", np.ones((49, 65), bool), "box")
    os.utime(path, (10, 10))
    assert LabelProject(project.directory, path).image_ids == ("v-000000", "v-000001", "v-000002")
    make_video(path, [0, 40], size=(33, 65))
    project = LabelProject(project.directory, path)
    heights = {key: len(project.read_image(key)) for key in project.image_ids}
    assert heights == {"v-000000": 49, "v-000000_2": 33, "v-000001": 33}


def test_value_range_of_imported_dataset_is_kept(dataset, tmp_path):
    for name in "012":
        write_file(dataset / f"images/{name}.png", np.full(SIZE, 1128, np.uint16))
    write_file(dataset / "dataset.toml", "value_range = [1000, 1511]")
    LabelProject(root := tmp_path / "project", dataset, sam=None).set_test_image("1")
    assert (LabelProject(root).read_image("0") == 64).all()
    assert open_dataset(root).value_range == open_dataset(root / "test").value_range == (1000, 1511)
    write_file(shutil.copytree(dataset, other := tmp_path / "other") / "dataset.toml", "bit_depth = 12")
    with pytest.raises(DgsegError, match=r"use 12 bits, but .* sets values 1000 to 1511"):
        LabelProject(root, other)
    assert len(LabelProject(root).image_ids) == 3


def test_16_bit_image_is_read_in_value_range_of_model(tmp_path):
    model, path = make_model("test_resnet"), tmp_path / "model.safetensors"
    config = model.config.model_copy(update={"value_range": ValueRange.from_bit_depth(14)})
    save_model(ConfiguredModel(model.network, config), path)
    write_file(tmp_path / "dark.png", np.linspace(0, 4095, 48 * 64).reshape(SIZE).astype(np.uint16))
    project = LabelProject(tmp_path / "project", tmp_path / "dark.png", model=path, sam=None)
    assert project.read_image("dark").max() == 4095 >> 6


def test_dataset_is_imported_once_by_class_name(dataset, tmp_path):
    (dataset / "labels/2.png").unlink()
    project = LabelProject(tmp_path / "project", [dataset], classes=["bar"])
    assert project.classes == ("bar", "ground", "box")
    assert [info.state for info in project.list_images()] == ["complete", "complete", "unlabelled"]
    assert np.array_equal(
        project.read_labels("0").mask, (np.array(Image.open(dataset / "labels/0.png")) + 1) % 3
    )
    project.erase_labels("0", ALL)
    assert LabelProject(project.directory, [dataset]).get_image_info("0").state == "unlabelled"


def test_unchanged_prelabel_of_pick_stays_prediction(dataset, tmp_path):
    save_model(make_model(), model := tmp_path / "model.safetensors")
    dgseg.pick(model, dataset / "images", tmp_path / "picked", count=2)
    corrected_path, _ = sorted((tmp_path / "picked").rglob("*.json"))
    document = json.loads(corrected_path.read_text())
    document["shapes"] = [{"label": "bar", "shape_type": "rectangle", "points": [[0, 0], [9, 9]]}]
    write_file(corrected_path, document)
    project = LabelProject(tmp_path / "project", [tmp_path / "picked"], sam=None)
    corrected_id, unchanged_id = project.image_ids
    assert list(read_labels(project.directory)) == [corrected_id]
    assert project.predict_mask(unchanged_id).tolist() == list(read_labels(tmp_path / "picked").values())[1]


def test_stats_of_strokes_take_no_width_from_brush_and_anchor_crops_on_labels(project):
    for image_id in project.image_ids:
        project.assign_class(image_id, make_rows(0, 2) | make_rows(40, 42), "ground")
        project.assign_class(image_id, make_rows(10, 12) | make_rows(15, 17) | make_rows(20, 22), "box")
        project.assign_class(image_id, make_rows(12, 15) | make_rows(17, 20), "bar")
    stats = compute_dataset_stats(open_dataset(project.directory))
    assert np.isnan(stats.class_widths[0])
    assert stats.class_widths[2] == pytest.approx(3 * 4 / np.pi)
    mask = project.read_labels("0").mask
    assert [mask[int(row), int(column)] for _, row, column in stats.pair_stats[0].centroids] == [0, 1, 2]


def test_project_rejects_masks_without_class_list(dataset, tmp_path):
    (dataset / "classes.txt").unlink()
    with pytest.raises(DgsegError, match=r"lacks classes\.txt"):
        LabelProject(tmp_path / "project", dataset, classes=CLASSES, sam=None)
    assert not (tmp_path / "project").exists()


def test_project_in_labels_directory_of_input_is_reopened(dataset, tmp_path):
    root = tmp_path / "work"
    shutil.copytree(dataset / "images", root / "images")
    LabelProject(root / "labels", root, classes=CLASSES, sam=None).assign_class("0", ALL, "box")
    assert LabelProject(root / "labels", root).image_ids == ("0", "1", "2")


def test_project_warns_of_unreadable_export_but_not_of_stray_file(dataset, tmp_path):
    images = dataset / "images"
    write_file(images / "notes.txt", "taken on Monday")
    assert len(LabelProject(tmp_path / "first", images, sam=None).image_ids) == 3
    for name in ("a.yaml", "b.yaml"):
        write_file(images / name, "names: [crack]")
    with pytest.warns(dgseg.DgsegWarning, match=r"opened without its labels.*a\.yaml"):
        assert len(LabelProject(tmp_path / "second", images, sam=None).image_ids) == 3


def test_video_without_stored_digest_is_not_added_again(tmp_path):
    make_video(path := tmp_path / "v.mp4", [0, 40])
    project = LabelProject(tmp_path / "project", path, classes=CLASSES, sam=None)
    project.assign_class("v-000000", np.ones((49, 65), bool), "box")
    manifest = json.loads((manifest_path := project.directory / "project.json").read_text())
    for entry in manifest["images"].values():
        del entry["mtime_ns"], entry["content_digest"]
    write_file(manifest_path, manifest)
    assert LabelProject(project.directory, path).image_ids == ("v-000000", "v-000001")
