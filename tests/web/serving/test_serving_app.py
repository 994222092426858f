"""The routes of `dgseg serve`."""

import csv
import gc
import io
import json
import re
import signal
import socket
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import tifffile
from fastapi import FastAPI
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from pycocotools import mask as coco_mask
from rasterio.features import rasterize
from starlette.testclient import TestClient
from support import CLASSES, run_cli, write_file

import dgseg
from dgseg.inference.runners import TorchRunner
from dgseg.media.images import decode_image, encode_image
from dgseg.web.serving import bodies, formats

TOKEN = "0123456789abcdef"


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def send_raw_request(client, body, declared_length=None):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    length = declared_length or len(body)
    connection.sendall(
        b"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length + body
    )
    return connection


@pytest.mark.slow
def test_png_response_equals_file_of_predict(client, model_path, image, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(image).save(tmp_path / "rotated.jpg", exif=exif)
    write_file(tmp_path / "12-bit.png", image.astype(np.uint16) * 16 + 3)
    write_file(tmp_path / "alpha.png", np.dstack([image, np.tri(48, 64, dtype=np.uint8) * 255]))
    tifffile.imwrite(
        tmp_path / "nodata.tif",
        image * np.tri(48, 64, dtype=np.uint8)[..., None],
        extratags=[(42113, "s", 0, "0")],
    )
    for name, shape, has_nodata, value_range in [
        ("rotated.jpg", (64, 48), False, None),
        ("12-bit.png", (48, 64), False, "0 4095"),
        ("alpha.png", (48, 64), True, None),
        ("nodata.tif", (48, 64), True, None),
    ]:
        (mask_path,) = dgseg.predict(
            model_path, tmp_path / name, out := tmp_path / f"{name}-out", precision="fp32"
        )
        response = client.post("/v1/predict", content=(tmp_path / name).read_bytes())
        assert (response.headers["content-type"], response.content) == ("image/png", mask_path.read_bytes())
        (row,) = csv.DictReader((out / "summary.csv").read_text("utf-8-sig").splitlines())
        assert (response.headers["x-trust"], response.headers.get("x-value-range")) == (
            row["trust"],
            value_range,
        )
        mask = decode_image(response.content)
        assert (mask.shape, 255 in mask) == (shape, has_nodata)


def test_rle_and_geojson_responses_decode_to_the_mask(client, png, expected):
    rle = client.post("/v1/predict?format=rle", files={"any name": ("../a.png", png)}, data={"a": "b"}).json()
    assert (rle["width"], rle["height"], rle["trust"]) == (64, 48, round(expected.trust, 5))
    assert [(entry["class_index"], entry["class"]) for entry in rle["masks"]] == list(enumerate(CLASSES))
    for entry in rle["masks"]:
        assert np.array_equal(coco_mask.decode(entry["segmentation"]), expected.mask == entry["class_index"])
        assert entry["area"] == coco_mask.area(entry["segmentation"])
    curl_default = {"Content-Type": "application/x-www-form-urlencoded"}
    response = client.post("/v1/predict?format=geojson", content=png, headers=curl_default)
    assert (response.headers["content-type"], response.json()["trust"]) == (
        "application/geo+json",
        rle["trust"],
    )
    shapes = [(f["geometry"], CLASSES.index(f["properties"]["class"])) for f in response.json()["features"]]
    assert np.array_equal(rasterize(shapes, (48, 64), fill=255), expected.mask)


def encode_geotiff(image):
    tiepoint = (33922, "d", 6, (0, 0, 0, 400_000, 5_600_000, 0))
    tifffile.imwrite(file := io.BytesIO(), image, extratags=[tiepoint, (33550, "d", 3, (1, 1, 0))])
    return file.getvalue()


def test_geojson_of_geotiff_needs_pixel_coordinates_in_query(client, image, png):
    content, url = encode_geotiff(image), "/v1/predict?format=geojson"
    response = client.post(url, content=content)
    assert (response.status_code, "coordinates=pixels" in response.text) == (400, True)
    collection = client.post(f"{url}&coordinates=pixels", content=content).json()
    assert collection == client.post(url, content=png).json() and collection["unit"] == "px"
    assert client.post("/v1/predict", content=content).status_code == 200


def test_downsampled_geotiff_is_rejected(run_app, model_path, image, tmp_path):
    path = dgseg.load(model_path, size="40x32").save(tmp_path / "small.safetensors")
    client, mosaic = run_app(dgseg.create_app(path)), np.tile(image, (4, 4, 1))
    response = client.post("/v1/predict", content=encode_geotiff(mosaic))
    assert (response.status_code, "--size native" in response.text) == (400, True)
    assert client.post("/v1/predict", content=encode_image(mosaic, "TIFF")).status_code == 200


def test_geojson_without_extra_is_not_implemented(start_server, png, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    client = start_server()
    assert client.get("/info").json()["formats"] == ["png", "rle"]
    response = client.post("/v1/predict?format=geojson", content=png)
    assert (response.status_code, "dgseg[geo]" in response.text) == (501, True)


def test_info_describes_model_and_version_follows_options(start_server, tmp_path):
    first, same, flipped = (start_server(flip=flip).get("/info") for flip in (False, False, True))
    assert first.json()["classes"] == list(CLASSES) and tmp_path.name not in first.text
    assert first.json()["model_version"] == same.json()["model_version"] != flipped.json()["model_version"]


def test_bad_requests_get_json_errors(start_server, png, tmp_path):
    client = start_server(max_megabytes=0.05, max_megapixels=0.01, size="native")
    path = write_file(tmp_path / "secret.png", np.zeros((8, 8), np.uint8))
    tifffile.imwrite(stack := io.BytesIO(), np.zeros((2, 8, 8), np.uint8))
    for status, message, options in [
        (400, "The image cannot be read", {"content": b""}),
        (400, "The image cannot be read", {"content": png[:200]}),
        (400, "it is not a JPEG", {"content": str(path)}),
        (400, "it is not a JPEG", {"content": f"#EXTM3U\n#EXTINF:1,\n{path}\n"}),
        (400, "stack of 2 pages", {"content": stack.getvalue()}),
        (400, "query.format", {"content": png, "params": {"format": "gif"}}),
        (400, "The form has no file", {"files": {"file": (None, str(path))}}),
        (400, "Too many files", {"files": {"a": png, "b": png}}),
        (400, "Missing boundary", {"content": png, "headers": {"Content-Type": "multipart/form-data"}}),
        (413, "0.05 MB", {"content": bytes(50_001)}),
        (413, "0.05 MB", {"content": iter([bytes(10_000)] * 6)}),
        (413, "0.05 MB", {"files": {"file": bytes(50_000)}}),
        (413, "101×100 pixels", {"content": encode_image(np.zeros((100, 101), np.uint8), "PNG")}),
        (413, "resize to 5000×", {"content": encode_image(np.zeros((1, 5000), np.uint8), "PNG")}),
    ]:
        response = client.post("/v1/predict", **options)
        assert (response.status_code, message in response.json()["error"]) == (status, True), response.text
        assert tmp_path.name not in response.text
    assert client.get("/static/%2e%2e/server.py").json() == {"error": "Not Found"}
    assert client.post("/v1/predict", content=png).is_success
    assert read_metric(client, "dgseg_requests_total", route="/v1/predict", status="413") == 5
    assert read_metric(client, "dgseg_trust_count") == 1


def test_rejected_uploads_are_freed_without_garbage_collection(client, request):
    request.addfinalizer(gc.enable)
    request.addfinalizer(tracemalloc.stop)
    gc.disable()
    tracemalloc.start()
    content = b"\x89PNG" + bytes(10**6)
    for _ in range(12):
        assert client.post("/v1/predict", content=content).status_code == 400
    assert tracemalloc.get_traced_memory()[0] < 6 * 10**6


def test_full_queue_gets_503_and_disconnected_client_is_dropped(start_server, gate, png, wait_until):
    client = start_server(queue_size=2)
    gate.close()
    with send_raw_request(client, png) as running:
        assert gate.is_reached.wait(60)
        with send_raw_request(client, png):
            wait_until(lambda: read_metric(client, "dgseg_queued_requests") == 2)
            response = client.post("/v1/predict", content=png)
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert client.get("/health").json() == {"status": "ok"}
        wait_until(lambda: read_metric(client, "dgseg_requests_total", route="/v1/predict", status="499"))
        assert read_metric(client, "dgseg_queued_requests") == 1
        gate.is_open.set()
        assert running.makefile("rb").readline() == b"HTTP/1.1 200 OK\r\n"
    assert client.post("/v1/predict", content=png).is_success
    assert read_metric(client, "dgseg_batch_size_sum") == 3  # with the run at start-up


def test_stalled_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(bodies, "_INITIAL_TIMEOUT_SECONDS", 0.01)
    with send_raw_request(client, b"a", declared_length=100) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")
    assert read_metric(client, "dgseg_queued_requests") == 0


def test_health_fails_while_network_cannot_run(client, png, monkeypatch, tmp_path, caplog):
    def fail(runner, images):
        raise RuntimeError(f"CUDA error in {tmp_path}")

    with monkeypatch.context() as patch:
        patch.setattr(TorchRunner, "__call__", fail)
        response = client.post("/v1/predict", content=png)
        assert (response.status_code, response.json()) == (
            500,
            {"error": "The model failed on this image: RuntimeError."},
        )
        assert client.get("/health").status_code == 503 and "CUDA error" in caplog.text
    assert client.get("/health").status_code == 200


def test_server_without_token_answers_only_local_requests(model_path):
    app = dgseg.create_app(model_path)
    local, remote = TestClient(app, "http://127.0.0.1"), TestClient(app, "http://192.0.2.1")  # in-process
    assert local.get("/info").status_code == remote.get("/health").status_code == 200
    assert remote.get("/info", headers={"Host": "localhost"}).status_code == 403
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
        assert local.get("/info", headers=headers).status_code == 403


def test_server_with_token_requires_it(start_server, monkeypatch):
    monkeypatch.setenv("DGSEG_SERVE_TOKEN", TOKEN + "\n")
    client, bearer = start_server(), {"Authorization": f"Bearer {TOKEN}", "Host": "seg.example"}
    for path in ("/", "/docs", "/openapi.json", "/info", "/metrics", "/static/serve/main.js"):
        assert client.get(path).status_code == 401
        assert (
            client.get(path, headers=bearer).status_code
            == client.get(path, auth=("", TOKEN)).status_code
            == 200
        )
    for path in ("/v1/predict", "/predict", "/setup"):
        assert client.post(path).status_code == 401
    for credential in (f"Bearer {TOKEN[:-1]}", "Bearer", "Basic /w==", "Basic a", TOKEN):
        assert client.get("/info", headers={"Authorization": credential}).status_code == 401
    for origin, status in (("https://seg.example", 200), ("https://other.example", 403), ("null", 403)):
        assert client.get("/info", headers=bearer | {"Origin": origin}).status_code == status
    assert client.get("/health").status_code == 200


def test_mounted_app_serves_complete_schema(model_path, run_app, png):
    parent = FastAPI()
    parent.mount("/seg", dgseg.create_app(model_path))
    client = run_app(parent)
    assert client.post("/seg/v1/predict", content=png).is_success
    schema = client.get("/seg/openapi.json").json()
    assert schema["servers"] == [{"url": "/seg"}]
    assert set(schema["paths"]) == {"/v1/predict", "/info", "/health", "/metrics", "/setup", "/predict"}
    references = set(re.findall(r'"\$ref": "(.*?)"', json.dumps(schema)))
    assert references == {f"#/components/schemas/{name}" for name in schema["components"]["schemas"]}


@pytest.mark.parametrize(
    ("token", "options", "message"),
    [
        ("", ["--host", "0.0.0.0"], "--host 0.0.0.0 needs a token"),
        ("short", [], "has 5 characters"),
        ("", ["--queue-size", 0], "--queue-size must be from 1"),
        ("", ["--label-studio-url", "localhost:8080"], "must be a base URL"),
        ("", ["--label-studio-url", "http://localhost:8080"], "LABEL_STUDIO_API_KEY"),
    ],
)
def test_serve_command_rejects_settings_before_loading(monkeypatch, token, options, message):
    monkeypatch.setenv("DGSEG_SERVE_TOKEN", token)
    assert message in run_cli("serve", "missing.safetensors", *options)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_serve_command_finishes_requests_on_sigterm(model_path, png, gate, capsys, wait_until):
    def is_refused(port):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) != 0

    def request_and_terminate():
        url = wait_until(lambda: capsys.readouterr().out.strip())
        gate.close()
        with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
            try:
                responses = [pool.submit(client.post, "/v1/predict", content=png) for _ in range(3)]
                wait_until(lambda: read_metric(client, "dgseg_queued_requests") == 3)
            finally:
                signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(client.base_url.port))
            gate.is_open.set()
            return url, [response.result().status_code for response in responses]

    with ThreadPoolExecutor(4) as pool:
        outcome = pool.submit(request_and_terminate)
        assert run_cli("serve", model_path, "--port", 0) == 0
        url, statuses = outcome.result()
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", url) and statuses == [200] * 3
