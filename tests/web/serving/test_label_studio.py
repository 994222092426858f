"""The Label Studio backend, against a mock of Label Studio's file endpoints."""

from base64 import b64encode, urlsafe_b64encode

import numpy as np
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from support import CLASSES

from dgseg.web.serving.label_studio import encode_brush_rle

CONFIG = f"""<View><Image name="photo" value="$url"/><BrushLabels name="brush" toName="photo">
<Label value="{CLASSES[1].upper()}"/><Label value="Rest" predicted_values="{CLASSES[0]}, {CLASSES[2]}"/>
<Label value="Unknown"/></BrushLabels></View>"""


def predict_tasks(client, *references):
    tasks = [{"id": index, "data": {"url": reference}} for index, reference in enumerate(references, 1)]
    return client.post("/predict", json={"tasks": tasks, "label_config": CONFIG, "project": "1.2"}).json()


def to_data_uri(content):
    return f"data:image/png;base64,{b64encode(content).decode()}"


def test_encode_brush_rle_matches_hand_calculation():
    header = f"{12:032b}" + "00111" + "0010" + "0011" + "0111" + "1111"
    runs = f"111{3:016b}00000000" + f"111{7:016b}11111111"
    bits = "".join(f"{byte:08b}" for byte in encode_brush_rle(np.array([[False, True, True]])))
    assert bits == header + runs + "00000"


def test_setup_needs_brush_labels_of_the_model(client):
    response = client.post("/setup", json={"schema": CONFIG, "project": "1.2", "hostname": "ignored"})
    assert response.json() == {"model_version": client.get("/info").json()["model_version"]}
    for config, message in (("<View>", "not XML"), (CONFIG.replace("Brush", "Polygon"), CLASSES[1])):
        response = client.post("/setup", json={"schema": config})
        assert (response.status_code, message in response.json()["error"]) == (400, True)
    assert client.post("/setup", json={}).json() == {"error": "body.schema: Field required"}


def test_predict_skips_only_failed_tasks(client, png, expected):
    response = predict_tasks(client, to_data_uri(png[:99]), to_data_uri(png), None, "/data/upload/1/a.png")
    assert list(map(len, response["results"])) == [0, 1, 0, 0]
    assert [error[:6] for error in sorted(response["errors"])] == ["Task 1", "Task 3", "Task 4"]
    assert "--label-studio-url" in max(response["errors"])
    (prediction,) = response["results"][1]
    assert prediction["score"] == round(expected.trust, 5)
    assert {region["value"]["brushlabels"][0]: region["value"]["rle"] for region in prediction["result"]} == {
        CLASSES[1].upper(): encode_brush_rle(expected.mask == 1),
        "Rest": encode_brush_rle(expected.mask != 1),
    }


def test_sdk_validates_and_decodes_prediction(client, png, expected):
    brush = pytest.importorskip("label_studio_sdk.converter.brush")
    interface = pytest.importorskip("label_studio_sdk.label_interface").LabelInterface(CONFIG)
    ((prediction,),) = predict_tasks(client, to_data_uri(png))["results"]
    assert interface.validate_prediction(prediction, return_errors=True) == []
    pixels = brush.decode_rle(prediction["result"][0]["value"]["rle"]).reshape(48, 64, 4)
    assert np.array_equal(pixels[..., 3], 255 * (expected.mask == 1))
    mask = np.arange(300 * 200).reshape(300, 200) > 40_000  # its runs exceed the maximum length
    assert np.array_equal(brush.decode_rle(encode_brush_rle(mask)), 255 * mask.repeat(4))


@pytest.mark.parametrize(("key", "authorization"), [("legacy", "Token legacy"), ("a.b.c", "Bearer short")])
def test_predict_fetches_only_from_label_studio(start_server, run_app, png, monkeypatch, key, authorization):
    studio, bucket, studio_requests, bucket_credentials = FastAPI(), FastAPI(), [], []

    @bucket.get("/a.png")
    def get_object(request: Request):
        bucket_credentials.append(request.headers.get("authorization"))
        return Response(png)

    @studio.post("/api/token/refresh/")
    def refresh_token(body: dict):
        return {"access": "short"} if body == {"refresh": key} else {}

    @studio.get("/{path:path}")
    def get_file(request: Request, path: str):
        studio_requests.append((path, dict(request.query_params)))
        if request.headers["authorization"] != authorization:
            return Response(status_code=401)
        return RedirectResponse(bucket_url) if path.endswith(("presign/", "moved.png")) else Response(png)

    bucket_url, studio_url = (
        str(run_app(bucket).base_url.join("a.png")),
        str(run_app(studio).base_url.join("/")),
    )
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", key)
    client = start_server(label_studio_url=studio_url)
    accepted = [
        "s3://b/a.png",
        "/data/upload/1/a%20b.png",
        f"{studio_url}data/upload/1/c.png",
        "upload/1/d.png",
    ]
    accepted.append("/data/local-files/?d=my%20images/e.png&other=1")
    response = predict_tasks(client, *accepted)
    assert (list(map(len, response["results"])), response["errors"]) == ([1] * 5, [])
    assert sorted(studio_requests, key=str) == [
        ("data/local-files/", {"d": "my images/e.png"}),
        ("data/upload/1/a b.png", {}),
        ("data/upload/1/c.png", {}),
        ("storage-data/uploaded/", {"filepath": "upload/1/d.png"}),
        ("tasks/1/presign/", {"fileuri": urlsafe_b64encode(b"s3://b/a.png").decode()}),
    ]
    studio_requests.clear()
    rejected = [bucket_url, bucket_url.removeprefix("http:"), f"{studio_url}api/users", __file__, "data:,a"]
    rejected += ["/data/upload/1/..", "/data/upload/1/a%2F..%2F..%2Fapi", "/data/upload/1/moved.png"]
    response = predict_tasks(client, *rejected)
    assert not any(response["results"]) and len(response["errors"]) == len(rejected)
    assert (studio_requests, bucket_credentials) == ([("data/upload/1/moved.png", {})], [None])
