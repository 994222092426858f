"""Streams that stall, drop and resume, served on loopback."""

import io
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import av
import numpy as np
import pytest
from support import make_video

from dgseg import DgsegError
from dgseg.media import live_sources, network_streams
from dgseg.media.live_sources import LiveSource
from dgseg.media.network_streams import STREAM_URL_SCHEMES, NetworkStream, open_stream
from dgseg.progress import DEFAULT_PROGRESS

SAMPLE_RATE = 16000
RECONNECT_DELAYS = (0.02, 0.04, 0.08)


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(network_streams, "RECONNECT_DELAYS_SECONDS", RECONNECT_DELAYS)


def encode_media(frame_indices=(), audio_seconds=0, container_format="mpegts", frame_rate=100):
    """The grey level of a frame is four times its index."""
    with av.open(buffer := io.BytesIO(), "w", container_format) as container:
        if frame_indices:
            video = container.add_stream("libx264", frame_rate, {"tune": "zerolatency", "crf": "4"})
            video.codec_context.width, video.codec_context.height = 32, 32
        if audio_seconds:
            audio = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        for index in frame_indices:
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 4 * index, np.uint8))
            frame.pts = index
            container.mux(video.encode(frame))
        for offset in range(0, audio_seconds * SAMPLE_RATE, 1024):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
            frame.sample_rate, frame.pts = SAMPLE_RATE, offset
            container.mux(audio.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode())
    return buffer.getvalue()


def get_frame_indices(frames):
    return [round(frame.image.mean() / 4) for frame in frames]


def iter_all_frames(url):
    return NetworkStream(url, "stream", threading.Event(), DEFAULT_PROGRESS).iter_frames()


@contextmanager
def serve(get_chunks):
    """Yield the base URL. `get_chunks(path)` returns a file's bytes, a stream's chunks, or None for 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            chunks = get_chunks(self.path)
            self.send_response(404 if chunks is None else 200)
            if isinstance(chunks, bytes):
                self.send_header("Content-Length", str(len(chunks)))
                chunks = [chunks]
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks or ():
                    self.wfile.write(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://user:secret@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serve_in_order(*responses):
    remaining = iter(responses)
    return serve(lambda _: next(remaining, None))


def iter_stalling_chunks(keeps_audio):
    """Ten frames, and then only audio or no data at all, until the client disconnects."""
    yield encode_media(range(10), audio_seconds=10)
    audio_packets = encode_media(range(1), audio_seconds=10)[-188 * 20 :]
    for _ in range(1000):
        yield audio_packets if keeps_audio else b""
        time.sleep(0.02)


def build_playlist(*segments, is_complete=True, segment_seconds=0.1):
    entries = "".join(f"#EXTINF:{segment_seconds},\n{segment}\n" for segment in segments)
    end_tag = "#EXT-X-ENDLIST" if is_complete else ""
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}{end_tag}\n".encode()


def test_stream_reconnects_with_backoff_and_then_fails():
    responses = iter([[encode_media(range(10))], None, [encode_media(range(10, 20))]])
    request_times, frames = [], []

    def get_chunks(_):
        request_times.append(time.monotonic())
        return next(responses, None)

    with serve(get_chunks) as url, pytest.raises(DgsegError, match=r"3 attempts to reconnect.*404") as error:
        frames.extend(iter_all_frames(url))
    assert get_frame_indices(frames) == [frame.frame_index for frame in frames] == list(range(20))
    assert all(first.seconds < second.seconds for first, second in pairwise(frames))
    expected_delays = RECONNECT_DELAYS[:2] + RECONNECT_DELAYS
    assert len(request_times) == 6 and (np.diff(request_times) >= expected_delays).all()
    assert "secret" not in str(error.value)


def test_stream_does_not_retry_first_connection():
    with serve_in_order(None, [encode_media(range(10))]) as url, pytest.raises(DgsegError, match="404"):
        next(iter_all_frames(url))


def test_stream_yields_file_without_content_length_once():
    complete_file = [encode_media(range(20))]
    with serve_in_order([encode_media(range(10))], complete_file, complete_file) as url:
        assert get_frame_indices(iter_all_frames(url)) == list(range(20))


@pytest.mark.parametrize("keeps_audio", [True, False])
def test_stream_reconnects_after_video_stalls(keeps_audio, monkeypatch):
    monkeypatch.setattr(network_streams, "READ_TIMEOUT_SECONDS", 0.5)
    frames = []
    with (
        serve_in_order(iter_stalling_chunks(keeps_audio), [encode_media(range(10, 20))]) as url,
        pytest.raises(DgsegError, match="attempts to reconnect"),
    ):
        frames.extend(iter_all_frames(url))
    assert get_frame_indices(frames)[-10:] == list(range(10, 20))
    assert frames[-10].seconds >= 0.4


@pytest.mark.parametrize("keeps_audio", [True, False])
@pytest.mark.parametrize("limit", ["max_seconds", "should_stop"])
def test_stalled_stream_obeys_limit(keeps_audio, limit, monkeypatch):
    """If the limit were only noticed after the read timeout, a second request would be made."""
    monkeypatch.setattr(live_sources, "_JOIN_TIMEOUT_SECONDS", 0.1)
    frames, requests = [], []
    options = {"max_seconds": 1, "should_stop": lambda: frames}
    with serve(lambda path: requests.append(path) or iter_stalling_chunks(keeps_audio)) as url:
        frames.extend(LiveSource.parse(url).iter_newest_frames(**{limit: options[limit]}))
    assert frames and len(requests) == 1


def test_stream_fails_if_seconds_elapse_while_disconnected(monkeypatch):
    monkeypatch.setattr(network_streams, "RECONNECT_DELAYS_SECONDS", (60,))
    with serve_in_order([encode_media(range(10))]) as url, pytest.raises(DgsegError, match="did not resume"):
        list(LiveSource.parse(url.replace("http", "HTTP")).iter_newest_frames(max_seconds=2))


@pytest.mark.parametrize(
    ("media_type", "segment_name", "segment_format"),
    [("AUDIO", "a.aac", "adts"), ("AUDIO", "a.ts", "mpegts"), ("SUBTITLES", "a.vtt", None)],
)
def test_hls_ignores_other_renditions(media_type, segment_name, segment_format):
    master_playlist = (
        f'#EXTM3U\n#EXT-X-MEDIA:TYPE={media_type},GROUP-ID="g",NAME="en",DEFAULT=YES,URI="other.m3u8"\n'
        f'#EXT-X-STREAM-INF:BANDWIDTH=200000,{media_type}="g"\nvideo.m3u8\n'
    )
    subtitles = b"WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nText\n"
    files = {
        "/master.m3u8": master_playlist.encode(),
        "/video.m3u8": build_playlist("0.ts"),
        "/other.m3u8": build_playlist(segment_name),
        "/0.ts": encode_media(range(10)),
        f"/{segment_name}": encode_media((), 1, segment_format) if segment_format else subtitles,
    }
    with serve(files.get) as url:
        assert get_frame_indices(iter_all_frames(f"{url}/master.m3u8")) == list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [True, False])
def test_live_hls_ends_normally_only_with_endlist(is_finished, monkeypatch):
    """An abandoned playlist keeps listing its last segments, whose frames must not be repeated."""
    monkeypatch.setattr(network_streams, "READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(network_streams, "RECONNECT_DELAYS_SECONDS", (0.02,))
    segment, frames = encode_media(range(60), audio_seconds=10), []

    def get_chunks(path):
        is_complete = is_finished and bool(frames)
        return segment if path == "/0.ts" else build_playlist("0.ts", is_complete=is_complete)

    with (
        serve(get_chunks) as url,
        nullcontext() if is_finished else pytest.raises(DgsegError, match="reconnect"),
    ):
        frames.extend(iter_all_frames(f"{url}/live.m3u8"))
    assert len(frames) >= 50 and get_frame_indices(frames) == list(range(len(frames)))


@pytest.mark.parametrize("missing_index", [None, 1, 2])
def test_complete_hls_reports_missing_segment(missing_index):
    segments = {
        f"/{index}.ts": encode_media(range(20 * index, 20 * index + 20), frame_rate=10) for index in range(3)
    }
    files = segments | {"/video.m3u8": build_playlist(*segments, segment_seconds=2)}
    files.pop(f"/{missing_index}.ts", None)
    frames = []
    with (
        serve(files.get) as url,
        pytest.raises(DgsegError, match="lacks 2 s") if missing_index else nullcontext(),
    ):
        frames.extend(iter_all_frames(f"{url}/video.m3u8"))
    assert get_frame_indices(frames) == [index for index in range(60) if index // 20 != missing_index]


def test_tcp_stream_reconnects():
    def send_clips():
        with server:
            for indices in (range(10), range(10, 20)):
                with closing(server.accept()[0]) as connection:
                    connection.sendall(encode_media(indices))

    server, frames = socket.create_server(("127.0.0.1", 0)), []
    url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    threading.Thread(target=send_clips, daemon=True).start()
    with pytest.raises(DgsegError, match="attempts to reconnect"):
        frames.extend(iter_all_frames(url))
    assert get_frame_indices(frames) == list(range(20))


@pytest.mark.parametrize("scheme", STREAM_URL_SCHEMES)
def test_ffmpeg_implements_scheme(scheme, monkeypatch):
    monkeypatch.setattr(network_streams, "READ_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as reserved_socket:  # bound but not listening
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{reserved_socket.getsockname()[1]}/live"
        with pytest.raises(DgsegError) as error, open_stream(url, "stream", threading.Event()):
            pass
    assert "Protocol not found" not in str(error.value) and "Invalid argument" not in str(error.value)


def test_srt_is_rejected_with_supported_schemes():
    with pytest.raises(DgsegError, match=r"starts with srt:.*schemes rtsp, .*, rtp;"):
        LiveSource.parse("srt://127.0.0.1:9000?passphrase=secret")


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate")
@pytest.mark.filterwarnings("error::UserWarning")
def test_open_stream_requires_trusted_certificate(tmp_path, monkeypatch):
    make_video(tmp_path / "a.mkv", [0, 40])
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://localhost:{server.server_port}/a.mkv"
        with pytest.raises(DgsegError, match="cannot be read"), open_stream(url, "it", threading.Event()):
            pass
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with open_stream(url, "it", threading.Event()) as video:
            assert len(list(video.iter_frames())) == 2
        server.shutdown()
