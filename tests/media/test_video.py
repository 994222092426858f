"""Decoding videos, and predicting on them."""

import sys
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support import make_video, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.inference.overlay import draw_overlay
from dgseg.media.video import open_video


def decode_frames(path):
    with av.open(f"file:{path}") as container:
        return [
            (frame.time, frame.rotation, frame.to_ndarray(format="rgb24"))
            for frame in container.decode(video=0)
        ]


@pytest.mark.parametrize(
    ("name", "size", "rotation", "codec"),
    [
        ("odd.mp4", (49, 65), 0, "libx264"),
        ("sub/a:b.MOV", (48, 64), 90, "libx264"),
        ("phone.mp4", (48, 65), -90, "libx264"),
        ("web.webm", (48, 64), 0, "libvpx-vp9"),
    ],
)
def test_predict_keeps_frames_timestamps_and_orientation(tmp_path, revt_run, name, size, rotation, codec):
    times = np.cumsum([0, *[40] * 14, *[100] * 15]).tolist()  # its frame rate varies
    images, model = make_video(tmp_path / "in" / name, times, size, rotation, codec), dgseg.load(revt_run)
    (file,) = dgseg.predict(revt_run, tmp_path / "in", tmp_path / "out", frame_masks=True, precision="fp32")
    assert file == (tmp_path / "out/overlays" / name).with_suffix(".mp4")
    frames, masks = (
        decode_frames(file),
        sorted((tmp_path / "out/masks" / name).with_suffix(".frames").iterdir()),
    )
    assert [time for time, _, _ in frames] == pytest.approx([time / 1000 for time in times])
    for (_, overlay_rotation, overlay), image, mask in zip(
        frames, images, map(np.asarray, map(Image.open, masks)), strict=True
    ):
        assert (overlay_rotation, overlay.shape) == (0, image.shape)
        assert (mask == model.predict(image)).mean() > 0.9
        assert np.abs(overlay - draw_overlay(image, mask, model.colours).astype(int)).mean() < 8


def test_predict_keeps_frame_rate_and_duration_of_avi(tmp_path, revt_run):
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("mpeg4", Fraction(30000, 1001), width=64, height=48)
        for _ in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))))
        container.mux(stream.encode())
    with av.open(dgseg.predict(revt_run, tmp_path / "a.avi", tmp_path / "out")[0]) as result:
        stream = result.streams.video[0]
        assert (stream.frames, stream.average_rate, result.duration) == (30, Fraction(30000, 1001), 1_001_000)


@pytest.mark.slow
def test_predict_memory_is_independent_of_video_length(tmp_path, revt_run):
    peaks = []
    for frames in (10, 10, 100):
        make_video(tmp_path / "a.mp4", range(0, 40 * frames, 40), (200, 300))
        tracemalloc.start()
        dgseg.predict(revt_run, tmp_path / "a.mp4", tmp_path / "out")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * 200 * 300 * 3


def test_predict_reports_corrupt_videos_and_continues(tmp_path, revt_run):
    directory, out = tmp_path / "in", tmp_path / "out"
    make_video(directory / "a.mp4", range(0, 1200, 40), options={"movflags": "+faststart"})
    write_file(directory / "a.png", np.zeros((4, 4, 3), np.uint8))
    content = (directory / "a.mp4").read_bytes()
    (directory / "cut.mp4").write_bytes(content[: len(content) // 2])
    write_file(directory / "playlist.mp4", "ffconcat version 1.0\nfile a.mp4\n")
    write_file(directory / "empty.mkv", "")
    message = run_cli("predict", revt_run, directory, "--out", out)
    assert all(text in message for text in ("3 of 5 files", "cut.mp4", "playlist.mp4", "empty.mkv"))
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("*.*")) == [
        *("masks/a.png", "overlays/a.jpg", "overlays/a.mp4", "overlays/cut.mp4", "summary.csv")
    ]
    dgseg.predict(revt_run, directory / "a.mp4", out)
    (out / "overlays/a.mp4").write_bytes(content)
    with pytest.raises(DgsegError, match="overwrite=True"):
        dgseg.predict(revt_run, directory / "a.mp4", out)


def test_predict_writes_images_without_video_extra(tmp_path, revt_run, monkeypatch):
    write_file(tmp_path / "in/a.mp4", "")
    write_file(tmp_path / "in/b.png", np.zeros((4, 4, 3), np.uint8))
    monkeypatch.setitem(sys.modules, "av", None)
    assert 'a.mp4: This needs av. Install it with: pip install "dgseg[video]"' in run_cli(
        "predict", revt_run, tmp_path / "in", "--out", tmp_path / "out"
    )
    assert (tmp_path / "out/masks/b.png").exists()


@pytest.mark.parametrize(("rotation", "corner"), [(0, (0, -1)), (90, (-1, -1)), (180, (-1, 0))])
def test_video_reader_applies_mirroring_display_matrix(tmp_path, rotation, corner):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:8, :8] = 255
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=48, height=32)
        stream.set_display_rotation(rotation, hflip=True)  # rotated anticlockwise, then flipped
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stored)), *stream.encode()])
    with open_video(tmp_path / "a.mp4") as video:
        (frame,) = video.iter_frames()
    assert frame.image[corner].min() > 200 and not video.decode_error


@pytest.mark.parametrize(("suffix", "codec"), [("mkv", "libx264"), ("avi", "mpeg4"), ("mp4", "libx264")])
def test_video_reader_detects_truncation_despite_longer_audio(tmp_path, suffix, codec):
    file, rng = tmp_path / f"a.{suffix}", np.random.default_rng(0)
    with av.open(file, "w", options={"movflags": "+faststart"} if suffix == "mp4" else {}) as container:
        stream = container.add_stream(codec, 25, width=64, height=48)
        audio = container.add_stream("aac", 8000, layout="mono")
        for _ in range(40):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)))
            )
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux([*stream.encode(), *audio.encode(silence), *audio.encode()])
    with open_video(file) as video:
        assert (len(list(video.iter_frames())), video.decode_error) == (40, "")
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 6 // 10])
    with open_video(file) as video:
        assert 0 < len(list(video.iter_frames())) < 40 and video.decode_error


def test_video_reader_accepts_non_utf8_metadata(tmp_path):
    make_video(file := tmp_path / "a.mp4", [0, 40])
    assert b"Lavf" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"Lavf", b"L\xe4\xfff"))
    with open_video(file) as video:
        assert len(list(video.iter_frames())) == 2


def test_predict_removes_outdated_frame_masks(tmp_path, revt_run):
    for times in ([0, 40, 80], [0]):
        make_video(tmp_path / "a.mp4", times)
        dgseg.predict(revt_run, tmp_path / "a.mp4", tmp_path / "out", frame_masks=True)
    assert [file.name for file in (tmp_path / "out/masks/a.frames").iterdir()] == ["000000.png"]


def write_16_bit_video(path, low, high):
    """A black frame, and then a ramp of 64 values from `low` to `high`."""
    ramp = np.tile(np.linspace(low, high, 64).astype(np.uint16), (48, 1))
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("ffv1", 25)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 48, 64, "gray16le"
        for samples in (0 * ramp, ramp):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(samples, "gray16le")))
        container.mux(stream.encode())
    return ramp


@pytest.mark.parametrize(("low", "high"), [(29_000, 30_500), (0, 4095)])
def test_16_bit_video_in_partial_range_is_rejected(tmp_path, low, high):
    write_16_bit_video(tmp_path / "a.mkv", low, high)
    with open_video(tmp_path / "a.mkv") as video, pytest.raises(DgsegError, match=f"{low} to {high}.*TIFF"):
        list(video.iter_frames())


def test_16_bit_video_in_full_range_is_scaled_to_8_bits(tmp_path):
    ramp = write_16_bit_video(tmp_path / "a.mkv", 0, 65_535)
    with open_video(tmp_path / "a.mkv") as video:
        _, frame = video.iter_frames()
    assert np.abs(frame.image[..., 0] - ramp / 257).max() < 2
