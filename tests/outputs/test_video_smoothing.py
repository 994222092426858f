"""Which inputs of `predict` and `stream` are smoothed over time."""

import csv
from itertools import cycle

import av
import numpy as np
import pytest
from PIL import Image
from support import make_model, make_synthetic_pair, run_cli, write_file

import dgseg
from dgseg import DgsegError
from dgseg.inference.base_runner import NumpyHardware, Runner
from dgseg.media.live_sources import LiveSource
from dgseg.media.network_streams import LiveFrame

IMAGE = make_synthetic_pair(np.random.default_rng(0))[0]
FLICKERING, STEADY = [0, 1, 0, 1], [0, 0, 0, 0]


class FlickeringRunner(Runner):
    """Prefers class 0 and class 1 in turn."""

    runtime, max_batch_pixels = "test", 0

    def __init__(self):
        super().__init__(NumpyHardware("fp32"))
        self.logits = cycle(np.array([[1, 0, -1], [0, 0.5, -1]], np.float32))

    def __call__(self, images):
        return np.tile(next(self.logits)[:, None, None], (1, 1, 12, 16))


@pytest.fixture
def model():
    return dgseg.Predictor(FlickeringRunner(), make_model().config)


def write_static_video(path, frame_count=4):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, height=len(IMAGE), width=IMAGE.shape[1])
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(IMAGE)))
        container.mux(stream.encode())
    return path


def list_classes(results):
    return [np.unique(result.mask).item() for result in results]


def test_stream_smooths_each_video_but_no_image_or_page(model, tmp_path):
    videos = [write_static_video(tmp_path / name, 3) for name in ("a.mp4", "b.mp4")]
    images = [write_file(tmp_path / name, IMAGE) for name in ("c.png", "d.png")]
    Image.fromarray(IMAGE).save(
        stack := tmp_path / "e.tif", save_all=True, append_images=[Image.fromarray(IMAGE)]
    )
    assert list_classes(dgseg.stream(model, [*videos, *images, stack])) == [0, 0, 0, 1, 1, 1, *FLICKERING]
    assert list_classes(dgseg.stream(model, videos, smoothing=False)) == [0, 1] * 3


@pytest.mark.parametrize(
    ("smoothing", "seconds", "expected"),
    [(True, 0.04, STEADY), (True, 2, FLICKERING), (False, 0.04, FLICKERING)],
)
def test_camera_is_smoothed_unless_frames_are_far_apart(
    model, tmp_path, monkeypatch, smoothing, seconds, expected
):
    def iter_frames(*_, **__):
        yield from (LiveFrame(IMAGE, index, index * seconds, True) for index in range(4))

    monkeypatch.setattr(LiveSource, "iter_newest_frames", iter_frames)
    assert list_classes(dgseg.stream(model, 0, smoothing=smoothing)) == expected
    dgseg.predict(model, 0, tmp_path, frame_masks=True, smoothing=smoothing)
    assert [Image.open(path).getpixel((0, 0)) for path in sorted(tmp_path.glob("*/masks/*.png"))] == expected


def test_predict_records_smoothing_for_videos_only(model, tmp_path, monkeypatch):
    def read_classes():
        return [Image.open(path).getpixel((0, 0)) for path in sorted(out.glob("masks/a.frames/*.png"))]

    video, out = write_static_video(tmp_path / "a.mp4"), tmp_path / "out"
    images = [write_file(tmp_path / name, IMAGE) for name in ("b.png", "c.png")]
    dgseg.predict(model, [video, *images], out, frame_masks=True)
    assert read_classes() == STEADY
    dgseg.predict(model, images, out, smoothing=False)
    with pytest.raises(DgsegError, match="no smoothing"):
        dgseg.predict(model, video, out, smoothing=False)
    monkeypatch.setattr("dgseg.api.predict.load", lambda *_, **__: model)
    assert (
        run_cli("predict", "m.onnx", video, "--out", out, "--frame-masks", "--no-smoothing", "--overwrite")
        == 0
    )
    assert read_classes() == FLICKERING
    rows = csv.DictReader((out / "summary.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {row["file"][0] for row in rows if "no smoothing" in row["options"]} == {"a"}
