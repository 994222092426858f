"""Predicting on cameras and on streams served on loopback, and `dgseg.stream`."""

import csv
import os
import re
import signal
import time
import urllib.request
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from threading import Event, Thread
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from support import make_model, make_synthetic_pair, make_video, perturb_weights, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.hardware import resolve_hardware
from dgseg.media import live_sources
from dgseg.media.images import decode_image, encode_image
from dgseg.media.network_streams import NetworkStream
from dgseg.progress import Progress

FRAMES = [make_synthetic_pair(np.random.default_rng(seed))[0] for seed in range(4)]
TIMEOUT_SECONDS = 60


@pytest.fixture
def model():
    model = make_model("mit", mit={"widths": (8, 16, 20, 32), "depths": (1, 1, 1, 1)})
    perturb_weights(model.network)
    return dgseg.Predictor.from_model(model, resolve_hardware("cpu", "fp32"))


@contextmanager
def serve_content(content, content_type, has_length):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            if has_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}/feed?key=secret"
        server.shutdown()


def serve_motion_jpeg(count):
    """Serve the format of many network cameras. A frame's grey level is twice its index."""
    jpegs = (encode_image(np.full((48, 64, 3), 2 * index, np.uint8), "JPEG") for index in range(count))
    headers = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    content = b"".join(headers % len(jpeg) + jpeg + b"\r\n" for jpeg in jpegs)
    return serve_content(content, "multipart/x-mixed-replace; boundary=frame", has_length=False)


class MockCamera:
    """Replaces `cv2.VideoCapture`, and returns BGR frames. All but the first wait for `resumed`, if given."""

    released, frames, read_count, resumed = False, 10**9, 0, None

    def __init__(self, index):
        MockCamera.read_count, MockCamera.released = 0, False

    def read(self):
        assert not (self.read_count and self.resumed) or self.resumed.wait(TIMEOUT_SECONDS)
        time.sleep(0.005)
        MockCamera.read_count += 1
        return self.read_count <= self.frames, FRAMES[(self.read_count - 1) % 4][..., ::-1].copy()

    def release(self):
        MockCamera.released = True


@pytest.fixture
def camera(monkeypatch):
    """The source's clock advances by 40 ms with each frame."""

    def get_time():
        return 0.04 * MockCamera.read_count

    monkeypatch.setattr("cv2.VideoCapture", MockCamera)
    monkeypatch.setattr(live_sources, "time", SimpleNamespace(perf_counter=get_time, monotonic=get_time))
    monkeypatch.setattr(live_sources, "_JOIN_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def test_stream_yields_images_pages_and_frames_in_order(model, tmp_path):
    write_file(tmp_path / "a.png", FRAMES[0])
    Image.fromarray(FRAMES[1]).save(
        tmp_path / "b.tif", save_all=True, append_images=[Image.fromarray(FRAMES[2])]
    )
    make_video(tmp_path / "c.mp4", [0, 40, 120])
    write_file(tmp_path / "d.png", "not an image")
    results = dgseg.stream(model, tmp_path, confidence=True, smoothing=False)
    received = list(islice(results, 6))
    assert [(result.source[-5], result.frame, result.seconds) for result in received] == [
        *[("a", None, None), ("b", 0, None), ("b", 1, None)],
        *[("c", 0, 0), ("c", 1, 0.04), ("c", 2, 0.12)],
    ]
    assert np.array_equal([result.image for result in received[:3]], FRAMES[:3])
    assert all((result.mask == model.predict(result.image)).mean() > 0.999 for result in received)
    with pytest.raises(DgsegError, match=r"d\.png"):
        next(results)


def test_stream_drops_live_frames_for_slow_consumer(model, monkeypatch):
    """All further frames arrive while the consumer holds the first one."""
    iter_frames, is_first_consumed, is_last_read = NetworkStream.iter_frames, Event(), Event()

    def iter_gated_frames(stream):
        for index, frame in enumerate(iter_frames(stream)):
            yield frame
            assert is_first_consumed.wait(TIMEOUT_SECONDS)
            if index == 99:
                is_last_read.set()

    monkeypatch.setattr(NetworkStream, "iter_frames", iter_gated_frames)
    start_time = time.monotonic()
    with serve_motion_jpeg(100) as url:
        results = dgseg.stream(model, url)
        received = [next(results)]
        is_first_consumed.set()
        assert is_last_read.wait(TIMEOUT_SECONDS)
        elapsed_seconds = time.monotonic() - start_time
        received += results
    assert [result.frame for result in received] == [0, 99] and received[0].source == "stream-127.0.0.1"
    assert received[-1].seconds <= elapsed_seconds  # arrival times, not 25 frames per second
    assert all(abs(result.image.mean() - 2 * result.frame) < 2 for result in received)


def test_predict_records_every_frame_of_file_at_url(model, tmp_path):
    make_video(tmp_path / "a.mp4", range(0, 800, 40), options={"movflags": "+faststart"})
    with serve_content((tmp_path / "a.mp4").read_bytes(), "video/mp4", has_length=True) as url:
        (video,) = dgseg.predict(model, url, tmp_path / "out", frame_masks=True, measure=True)
    directory = video.parents[1]
    measurements = list(csv.DictReader((directory / "measurements.csv").read_text().splitlines()))
    assert sum(int(row["pixel_count"]) for row in measurements) == 20 * 49 * 65
    rows = list(csv.DictReader((directory / "frames.csv").read_text().splitlines()))
    assert [(int(row["frame"]), float(row["seconds"])) for row in rows] == [(n, n / 25) for n in range(20)]
    with av.open(video) as written:
        assert [frame.time for frame in written.decode(video=0)] == pytest.approx(np.arange(20) / 25)
    for result in dgseg.stream(model, tmp_path / "a.mp4"):
        assert (
            np.asarray(Image.open(directory / f"masks/{result.frame:06}.png")) == result.mask
        ).mean() > 0.999
    assert not any(b"secret" in bytes(file) + file.read_bytes() for file in directory.rglob("*.*"))


def test_stream_reads_file_without_duration_and_reports_truncation(model, tmp_path):
    for name in ("a.ts", "a.mkv"):
        make_video(tmp_path / name, range(0, 1200, 40))
    with serve_content((tmp_path / "a.ts").read_bytes(), "video/mp2t", has_length=True) as url:
        assert [result.frame for result in dgseg.stream(model, url)] == list(range(30))
    content = (tmp_path / "a.mkv").read_bytes()
    with (
        serve_content(content[: len(content) // 2], "video/webm", True) as url,
        pytest.raises(DgsegError, match="ends before"),
    ):
        list(dgseg.stream(model, url))


def test_predict_names_invalid_stream_without_credentials(model, tmp_path):
    with (
        serve_content(b"<html>Log in</html>", "text/html", has_length=True) as url,
        pytest.raises(DgsegError) as error,
    ):
        dgseg.predict(model, url, tmp_path / "out")
    assert "stream-127.0.0.1 cannot be read" in str(error.value) and "secret" not in str(error.value)
    assert not (tmp_path / "out").exists()


def test_stream_rejects_playlist_with_local_file(model, tmp_path):
    make_video(tmp_path / "a.ts", [0, 40])
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{tmp_path}/a.ts\n#EXT-X-ENDLIST\n"
    with (
        serve_content(playlist.encode(), "application/vnd.apple.mpegurl", True) as url,
        pytest.raises(DgsegError),
    ):
        list(dgseg.stream(model, url))


def test_stream_converts_camera_frames_to_rgb_and_releases_camera(model, camera):
    with closing(dgseg.stream(model, 0)) as results:
        for result in islice(results, 3):
            assert np.array_equal(result.image, FRAMES[result.frame % 4])
    assert MockCamera.released


@pytest.mark.parametrize("ending", ["signal", "unplugged", "seconds"])
def test_recording_is_complete_however_camera_stops(model, camera, tmp_path, monkeypatch, ending):
    file, compute_output, calls = model.save(tmp_path / "m.safetensors"), dgseg.Predictor.compute_output, []

    def stop_after_three_frames(*arguments):
        calls.append(None)
        MockCamera.resumed.set()
        if len(calls) == 3 and ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        if len(calls) == 3 and ending == "unplugged":
            monkeypatch.setattr(MockCamera, "frames", 0)
        return compute_output(*arguments)

    monkeypatch.setattr(MockCamera, "resumed", Event())
    monkeypatch.setattr(dgseg.Predictor, "compute_output", stop_after_three_frames)
    options = ["--seconds", 0.2] if ending == "seconds" else []
    status = run_cli("predict", file, "0", "--out", tmp_path / "out", *options)
    assert re.match(
        {"signal": "143", "unplugged": ".*Camera 0 has stopped", "seconds": "0"}[ending], str(status)
    )
    (directory,) = (tmp_path / "out").glob("camera-0-*")
    rows = (directory / "frames.csv").read_text().splitlines()[1:]
    with av.open(directory / "overlays/video.mp4") as written:
        assert len(list(written.decode(video=0))) == len(rows) >= (1 if ending == "seconds" else 3)
    assert MockCamera.released


def test_predict_shows_overlay_in_preview(model, camera, monkeypatch):
    previews = []

    def read_preview(url):
        try:
            with urllib.request.urlopen(url) as response:
                length = int([response.readline() for _ in range(4)][2].split()[1])
                previews.append(decode_image(response.read(length)))
        finally:
            monkeypatch.setattr(MockCamera, "frames", 0)

    class PreviewClient(Progress):
        def note(self, message):
            for url in re.findall(r"http://127\.0\.0\.1\S+", message):
                Thread(target=read_preview, args=(url,)).start()

    with pytest.raises(DgsegError, match="has stopped"):
        dgseg.predict(model, 0, show=True, progress=PreviewClient())
    assert min(np.abs(previews[0].astype(int) - model.overlay(frame)).mean() for frame in FRAMES) < 10


def test_predict_rejects_invalid_live_arguments(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "1/a.png", FRAMES[0])
    for inputs, options, message in (
        ("rtps://me:secret@127.0.0.1:0", {"out": "out"}, "^(?!.*secret).*starts with rtps:"),
        (Path("rtsp://me:secret@127.0.0.1:0"), {"out": "out"}, "^(?!.*secret).*as a string"),
        (["0", "1"], {"out": "out"}, "only input"),
        ("1", {"out": "out", "show": True}, "for a camera"),
        ("1", {}, "Pass 'out'"),
        ("0", {"show": True, "seconds": 0}, "more than 0"),
    ):
        with pytest.raises(DgsegError, match=message):
            dgseg.predict(model, inputs, **options)
