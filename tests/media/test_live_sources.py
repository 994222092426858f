"""Recognising live sources, and releasing a camera."""

import subprocess
import sys
from pathlib import Path

from dgseg.media.live_sources import LiveSource


def test_camera_is_released_at_interpreter_exit():
    program = """
import cv2, numpy, types
from dgseg.media.live_sources import LiveSource
frame = True, numpy.zeros((8, 8, 3), "uint8")
cv2.VideoCapture = lambda _: types.SimpleNamespace(read=lambda: frame, release=lambda: print("released"))
next(frames := LiveSource.parse(0).iter_newest_frames())
"""
    assert subprocess.run(
        [sys.executable, "-c", program], capture_output=True, timeout=60
    ).stdout.split() == [b"released"]


def test_live_source_parse_distinguishes_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    inputs = ["0", "/dev/video12", "RTSP://me:a@b@cam.local:554/x", "1", "2024", "rtsp.png", "00", Path("2")]
    inputs += ["rtsp://me:12/b@cam.local/x", "http://cam/v?user=me&word=P@ssword"]
    names = [source and source.name for source in map(LiveSource.parse, inputs)]
    assert names == ["camera-0", "camera-12", "stream-cam.local", *[None] * 5, *["stream-unnamed"] * 2]
