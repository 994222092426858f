"""The labelling server's routes."""

import errno
import io
import os
import shlex

import numpy as np
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from dgseg.web.label_requests import decode_region, encode_region

HEIGHT, WIDTH = 48, 64


def paint(server, image_id, region, class_index, edit_id):
    edit = {"id": edit_id, "kind": "paint", "region": region, "class_index": class_index}
    return server.client.post(f"images/{image_id}/edits", json=edit)


def to_mask(response):
    return np.frombuffer(response.content, np.uint8).reshape(HEIGHT, WIDTH)


def open_image(server, wait_until, ready_field):
    image_id = server.project.image_ids[0]
    server.client.post(f"images/{image_id}/prefetch")
    wait_until(lambda: server.client.get("status", params={"image_id": image_id}).json()[ready_field])
    return image_id


def test_encode_region_offsets_crop():
    assert encode_region(np.array([[0, 1, 1], [1, 0, 0]], bool), 10, left=7, top=2) == [28, 30, 37, 38]


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)))
def test_decode_region_inverts_encode_region(mask):
    assert np.array_equal(decode_region(encode_region(mask, mask.shape[1]), *mask.shape), mask)


def test_edits_are_on_disk_and_applied_once(server):
    image_id = server.project.image_ids[0]
    cursor = server.client.get("project").json()["cursor"]
    assert paint(server, image_id, [1, 4, WIDTH, WIDTH + 2], 2, "a").status_code == 200
    revision = paint(server, image_id, [2, 3], None, "b").json()["revision"]
    paint(server, image_id, [1, 4, WIDTH, WIDTH + 2], 2, "a")  # a retry after a lost response

    expected = np.full((HEIGHT, WIDTH), 255)
    expected[0, [1, 3]] = expected[1, :2] = 2
    (label_path,) = (server.project.directory / "labels").glob("*.png")
    assert np.array_equal(Image.open(label_path), expected)
    response = server.client.get(f"images/{image_id}/labels")
    assert np.array_equal(to_mask(response), expected) and response.headers["X-Revision"] == str(revision)
    status = server.client.get("status", params={"cursor": cursor}).json()
    assert [(info["id"], info["state"]) for info in status["images"]] == [(image_id, "partial")]
    assert server.client.get("status", params={"cursor": status["cursor"]}).json()["images"] == []


def test_undo_rejects_stale_revision(server):
    image_id = server.project.image_ids[0]
    first, second = (paint(server, image_id, [0, 9], index, str(index)).json() for index in (0, 1))
    assert server.client.post(f"images/{image_id}/history/undo", json=first).status_code == 409
    undone = server.client.post(f"images/{image_id}/history/undo", json=second).json()
    assert server.read_labels(image_id)[0, 0] == 0
    server.client.post(f"images/{image_id}/history/redo", json=undone)
    assert server.read_labels(image_id)[0, 0] == 1


def test_invalid_requests_change_nothing(server):
    image_id = server.project.image_ids[0]
    for region, class_index in [
        ([5, 2], 0),
        ([1], 0),
        ([0, HEIGHT * WIDTH + 1], 0),
        ([-1, 2], 0),
        ([0, 1], 3),
    ]:
        assert paint(server, image_id, region, class_index, "a").status_code == 400
    assert paint(server, "unknown", [0, 1], 0, "a").status_code == 404
    assert (
        server.client.post(f"images/{image_id}/proposals", json={"points": [[WIDTH, 0]]}).status_code == 400
    )
    assert server.client.patch("classes/-1", json={"name": "a"}).status_code == 400
    assert server.client.post("classes", json={"name": "box"}).status_code == 400
    assert (server.read_labels(image_id) == 255).all() and server.project.classes == ("ground", "box", "bar")


def test_edit_on_full_disk_fails_and_can_be_retried(server, monkeypatch):
    def fail_to_sync(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    image_id = server.project.image_ids[0]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_to_sync)
        response = paint(server, image_id, [0, 9], 1, "a")
    assert response.status_code == 507 and "No space left" in response.text
    assert str(server.root) not in response.text and server.read_labels(image_id)[0, 0] == 255
    assert paint(server, image_id, [0, 9], 1, "a").status_code == 200
    assert server.read_labels(image_id)[0, 0] == 1


def test_accept_stores_displayed_prediction(server, wait_until):
    image_id = open_image(server, wait_until, "is_prediction_ready")
    displayed = server.client.get(f"images/{image_id}/prediction")
    expected = to_mask(displayed).copy()
    expected[:40] = class_index = (int(np.median(expected[40:])) + 1) % 3
    paint(server, image_id, [0, 40 * WIDTH], class_index, "a")

    def has_prediction_changed():  # as another tab sees it
        return (to_mask(server.client.get(f"images/{image_id}/prediction"))[40:] != expected[40:]).any()

    wait_until(lambda: not server.service.is_refitting)
    assert has_prediction_changed()
    edit = {"id": "b", "kind": "accept", "prediction_id": "expired"}
    assert server.client.post(f"images/{image_id}/edits", json=edit).status_code == 409
    edit["prediction_id"] = displayed.headers["X-Prediction-Id"]
    server.client.post(f"images/{image_id}/edits", json=edit)
    assert np.array_equal(server.read_labels(image_id), expected)


def test_proposals_follow_clicks(server, wait_until):
    image_id = open_image(server, wait_until, "is_embedding_ready")
    body = {"points": [[30, 20]], "negative_points": [[33, 20]]}
    proposal = server.client.post(f"images/{image_id}/proposals", json=body).json()["proposals"][0]
    expected_region = [row * WIDTH + column for row in range(16, 25) for column in (26, 33)]
    assert proposal == {"source": "sam", "region": expected_region}


def test_corrupt_image_is_marked_and_responses_hold_no_path(unstarted_server):
    (unstarted_server.images_directory / "0.png").write_text("not an image")
    server = unstarted_server.start()
    corrupt_id, valid_id = server.project.image_ids[:2]
    failure = server.client.get(f"images/{corrupt_id}/thumbnail")
    assert failure.status_code == 422 and "0.png" in failure.json()["error"]
    status = server.client.get("status", params={"cursor": 0})
    assert [info["state"] for info in status.json()["images"]] == ["corrupt"]
    suggestion = server.client.get("suggestion", params={"exclude": list(server.project.image_ids[2:])})
    assert suggestion.json() == {"image_id": valid_id}
    for response in (failure, status, server.client.get("project"), server.client.get("model")):
        assert server.root.name not in response.text
    pixels = Image.open(io.BytesIO(server.client.get(f"images/{valid_id}/pixels").content))
    assert np.array_equal(pixels, Image.open(server.images_directory / "1.png"))


def test_training_switches_model_and_quotes_commands(server, wait_until):
    assert server.client.get("model").json()["commands"] == []
    server.client.post("training", json={})
    wait_until(lambda: server.client.get("status").json()["training"]["state"] == "finished")
    run = str(server.project.directory / "runs" / "1")
    assert server.project.model_path == run
    assert [shlex.split(command["text"]) for command in server.client.get("model").json()["commands"]] == [
        ["dgseg", "predict", run, str(server.images_directory), "--out", "predictions"],
        ["dgseg", "export", run, "--out", "model.onnx"],
    ]
